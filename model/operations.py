"""What can be asked of a model, with its options. Every door turns proteins into tasks through these."""

import dataclasses
import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lozenge.model.alphabet import STANDARD_RESIDUES
from lozenge.model.config import Config
from lozenge.model.errors import InputError
from lozenge.model.mutants import apply_mutant
from lozenge.model.options import DEFAULT_TOP_K, Pooling, Precision, ScoreMethod, check_choice
from lozenge.model.proteins import Protein
from lozenge.model.results import Scores
from lozenge.model.scoring import ScoreTask
from lozenge.model.tasks import EmbedTask, PredictTask


@dataclass(frozen=True)
class ModelIdentity:
    """All about a loaded model that decides the values of its results."""

    name: str
    fingerprint: str
    precision: Precision
    config: Config

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ModelIdentity":
        return cls(
            stored["name"], stored["fingerprint"], stored["precision"], Config.from_dict(stored["config"])
        )

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Embed:
    pooling: Pooling = "none"
    layer: int = -1

    def checked(self, config: Config) -> "Embed":
        check_choice("pooling", self.pooling, Pooling)
        last = config.layers
        if not -last - 1 <= self.layer <= last:
            raise InputError(
                f"this model has no layer {self.layer}; choose from 0 to {last}, or -1 for the last"
            )
        return Embed(self.pooling, self.layer % (last + 1))

    def task(self, protein: Protein, config: Config) -> EmbedTask:
        return EmbedTask(protein, config, self.pooling, self.layer)

    def attributes(self, model: ModelIdentity) -> dict[str, str | int]:
        """What an output file records about how its values were made."""
        reading = {
            name: getattr(model.config, name) for name in ("long_method", "full_pass_limit", "window", "band")
        }
        made_by = {"model_name": model.name, "fingerprint": model.fingerprint, "precision": model.precision}
        return made_by | dataclasses.asdict(self) | reading


@dataclass(frozen=True)
class Predict:
    positions: Sequence[int] = ()
    top_k: int = DEFAULT_TOP_K

    def checked(self, config: Config) -> "Predict":
        if not 1 <= self.top_k <= len(STANDARD_RESIDUES):
            raise InputError(f"top_k is {self.top_k}; choose from 1 to {len(STANDARD_RESIDUES)}")
        try:
            return Predict(sorted(set(map(operator.index, self.positions))), self.top_k)
        except TypeError:
            raise InputError("positions must be a list of whole numbers, such as [5, 17]") from None

    def task(self, protein: Protein, config: Config) -> PredictTask:
        return PredictTask(protein, config, self.positions, self.top_k)


@dataclass(frozen=True)
class Score:
    method: ScoreMethod = "masked"
    offset: int = 1  # the number of the first residue

    def checked(self, config: Config) -> "Score":
        check_choice("method", self.method, ScoreMethod)
        return self

    def task(self, protein: Protein, config: Config) -> ScoreTask:
        return ScoreTask(protein, config, self.method, None, self.offset)

    def mutant_tasks(self, protein: Protein, config: Config, mutants: Sequence[str]) -> Iterator[ScoreTask]:
        """Tasks whose scores, joined by `joined_scores`, are those of `mutants`."""
        if not mutants:
            raise InputError("the list of mutants is empty; name some, or leave it out for a full scan")
        if self.method != "pll":
            yield ScoreTask(protein, config, self.method, mutants, self.offset)
            return
        for mutant in mutants:
            mutated = apply_mutant(mutant, protein.sequence, self.offset)
            yield self.task(dataclasses.replace(protein, id=mutant, sequence=mutated), config)


def joined_scores(name: str, parts: Iterable[Scores]) -> Scores:
    parts = list(parts)
    mutants = [mutant for part in parts for mutant in part.mutants]
    scores = [score for part in parts for score in part.scores]
    return Scores(name, mutants, scores, tuple(dict.fromkeys(note for part in parts for note in part.notes)))


Operation = Embed | Predict | Score
OPERATIONS: dict[str, type[Operation]] = {"embed": Embed, "predict": Predict, "score": Score}
