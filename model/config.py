"""The shape of a network, and how it reads proteins longer than it was trained on."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from lozenge.model.alphabet import VOCABULARY
from lozenge.model.errors import InputError
from lozenge.model.options import LongMethod, check_choice

AttentionKind = Literal["dual_triangle", "bidirectional", "causal"]
PositionKind = Literal["rotary", "learned", "none"]


@dataclass(frozen=True)
class Config:
    layers: int
    hidden_size: int
    ffn_size: int
    # Under dual-triangle attention these count and measure sub-heads. The first half are down halves,
    # which see keys at or before the query; the rest are up halves.
    heads: int
    head_width: int
    attention: AttentionKind = "dual_triangle"
    positions: PositionKind = "rotary"
    rotary_width: int | None = None  # leading features of each head that rotate; None is all
    rotary_layers: tuple[int, ...] | None = None  # 1-based; None is all
    token_dropout: bool = False
    vocabulary_size: int = len(VOCABULARY)
    window: int = 1022  # residues in a training example, and so in a window
    full_pass_limit: int = 1022  # the longest protein that is read in one plain pass
    long_method: Literal["band", "windows", "full"] = "windows"
    band: int = 256  # how far a query looks under the band method

    def __post_init__(self) -> None:
        check_choice("attention", self.attention, AttentionKind)
        check_choice("positions", self.positions, PositionKind)
        check_choice("long_method", self.long_method, Literal["band", "windows", "full"])
        for name in ("layers", "hidden_size", "ffn_size", "heads", "head_width", "window", "band"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} is {value!r}; it must be a positive whole number")
        if self.attention == "dual_triangle" and self.heads % 2:
            raise InputError(f"heads is {self.heads}; dual-triangle attention needs an even number")
        if self.rotated_width % 2 or not 0 <= self.rotated_width <= self.head_width:
            raise InputError("rotary_width must be even, and at most head_width")
        if not set(self.rotary_layers or ()) <= set(range(1, self.layers + 1)):
            raise InputError(f"rotary_layers must lie between 1 and {self.layers}")
        if self.full_pass_limit < self.window:
            raise InputError("full_pass_limit must be at least window")
        if self.positions == "learned" and (
            self.long_method != "windows" or self.full_pass_limit > self.window
        ):
            raise InputError("learned positions end with the window, so longer proteins need windows")

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "Config":
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()}
        return cls(**values)

    def with_long_method(self, method: LongMethod) -> "Config":
        """A chosen method applies to every protein that is longer than a window."""
        check_choice("long_method", method, LongMethod)
        return self if method == "auto" else replace(self, long_method=method, full_pass_limit=self.window)

    @property
    def attention_size(self) -> int:
        return self.heads * self.head_width

    @property
    def rotated_width(self) -> int:
        if self.positions != "rotary":
            return 0
        return self.head_width if self.rotary_width is None else self.rotary_width

    def rotates(self, layer: int) -> bool:
        return self.rotated_width > 0 and (self.rotary_layers is None or layer in self.rotary_layers)
