"""The settings of a training run, read from TOML."""

import dataclasses
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_origin

from lozenge.model.errors import InputError
from lozenge.model.options import Storage, check_choice

RECIPES = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class Recipe:
    # Where the weights start: `start`'s; else random ones of the shape in `network`; else `teacher`, converted.
    start: str = ""
    network: dict[str, Any] = field(default_factory=dict)
    teacher: str = ""  # distil from this model; without one, train on the masked residues themselves
    conversion_tokens: int = 400_000
    # Two optional stages after conversion, as changes to these settings. Each has `match_attention`, and ends in
    # a refit. Pruning comes between them.
    matching: dict[str, Any] = field(default_factory=dict)
    heads: int = 0  # the sub-heads to keep; 0 is all
    rematching: dict[str, Any] = field(default_factory=dict)

    steps: int = 1000
    batch_tokens: int = 4096  # in one pass on one device
    batches_per_step: int = 1  # over all devices, so that a run is the same on any number of them
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    # With `match_attention`, only the attention layers are trained, each on the teacher's input and output.
    match_attention: bool = False
    muon_rate: float = 1e-3  # for the blocks' matrices, with updates scaled to the size of AdamW's
    adamw_rate: float = 1e-3  # for all else
    momentum: float = 0.95
    weight_decay: float = 0.0
    warmup_steps: int = 20
    decay_share: float = 0.3  # the rate falls to zero over this last share of the steps
    drop_positions_at: float = 1.0  # the share of the steps after which rotary positions are removed
    banded_share: float = 0.0  # of the examples, read under the model's band

    masked_weight: float = 4.0  # of a masked position in the divergence from the teacher; others count 1
    last_state_weight: float = 1.0
    inner_state_weight: float = 1.0

    storage: Storage = "fp32"
    save_every_seconds: float = 300.0

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            name, value, kind = setting.name, getattr(self, setting.name), setting.type
            if get_origin(kind) is Literal:
                check_choice(name, value, kind)
            elif type(value) is not (get_origin(kind) or kind) and not (kind is float and type(value) is int):
                raise InputError(f"{name} is {value!r}; it must be of type {getattr(kind, '__name__', kind)}")
            elif kind in (int, float) and not value >= 0:
                raise InputError(f"{name} is {value}; it cannot be negative")
        if self.batches_per_step < 1 or self.batch_tokens < 16:
            raise InputError("batches_per_step must be at least 1, and batch_tokens at least 16")
        if not self.steps and (self.start or self.network):
            raise InputError(
                "steps may be 0 only where a teacher is converted; otherwise nothing would be learned"
            )
        for name in ("decay_share", "drop_positions_at", "banded_share", "momentum"):
            if getattr(self, name) > 1:
                raise InputError(f"{name} must lie between 0 and 1")
        if self.match_attention and not self.teacher:
            raise InputError("match_attention needs a teacher")
        if self.heads and (self.start or self.network):
            raise InputError(
                "heads prunes a converted teacher; to prune another model, use `lozenge convert`"
            )
        for name, changes in self.stages().items():
            if self.start or self.network:
                raise InputError(
                    f"[{name}] follows a teacher's conversion; for another model, set match_attention"
                )
            self.matching_stage(changes, "converted")  # so that a mistake in it is found at once
        if bool(self.start) == bool(self.network) and (self.start or not self.teacher):
            raise InputError(
                "a recipe needs either a model to `start` from, a `network` to build, or a `teacher` to convert"
            )

    def by_name(self) -> dict[str, Any]:
        """The settings with no folders in them, so that a run can be moved, or resumed from elsewhere."""
        return dataclasses.asdict(self) | {"start": Path(self.start).name, "teacher": Path(self.teacher).name}

    def stages(self) -> dict[str, dict[str, Any]]:
        return {name: changes for name in ("matching", "rematching") if (changes := getattr(self, name))}

    def check_divides(self, devices: int) -> None:
        for prefix, changes in [("", {}), *((f"{name}.", each) for name, each in self.stages().items())]:
            if (batches := changes.get("batches_per_step", self.batches_per_step)) % devices:
                raise InputError(
                    f"{prefix}batches_per_step is {batches}; make it a multiple of {devices} devices"
                )

    def matching_stage(self, changes: dict[str, Any], start: str) -> "Recipe":
        stage = {"start": start, "match_attention": True, "drop_positions_at": 1.0, "storage": "fp32"}
        no_stages = {"matching": {}, "heads": 0, "rematching": {}}
        return _recipe(dataclasses.asdict(self) | changes | stage | no_stages)

    def rate_factor(self, step: int) -> float:
        """Rises, holds, then falls in a line. Until it falls, a run can be given more steps."""
        rise = (step + 1) / (self.warmup_steps + 1)
        return min(rise, 1.0, (self.steps - step) / max(self.decay_share * self.steps, 1))


DEFAULTS = {
    setting.name: setting.default_factory() if callable(setting.default_factory) else setting.default
    for setting in dataclasses.fields(Recipe)
}


def read_recipe(name: str, changes: Iterable[str] = ()) -> Recipe:
    """A bundled recipe or a TOML file, with changes such as "steps=100" or "network.positions=none"."""
    bundled = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    path = bundled.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"there is no recipe {name!r}; give a TOML file or one of {', '.join(bundled)}")
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    for change in changes:
        key, equals, text = change.partition("=")
        if not equals:
            raise InputError(f"{change!r} sets nothing; write it as name=value")
        owner, _, key = key.rpartition(".")
        table = settings.setdefault(owner, {}) if owner else settings
        if not isinstance(table, dict):
            raise InputError(f"{owner} is not a table, so {change!r} sets nothing")
        try:
            table[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            table[key] = text
    return _recipe(settings)


def _recipe(settings: dict[str, Any]) -> Recipe:
    if unknown := sorted(settings.keys() - DEFAULTS.keys()):
        raise InputError(f"a recipe has no setting {unknown[0]!r}; the settings are {', '.join(DEFAULTS)}")
    return Recipe(**settings)
