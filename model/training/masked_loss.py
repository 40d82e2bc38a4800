"""How well a model fills in masked residues."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lozenge.model.alphabet import MASK_TEXT, encode
from lozenge.model.config import Config
from lozenge.model.engine import Engine
from lozenge.model.options import LongMethod
from lozenge.model.proteins import Protein, UnfitProtein
from lozenge.model.results import Floats
from lozenge.model.tasks import NO_POSITIONS, ResidueTask
from lozenge.model.training.data import MASK_RATE


@dataclass(frozen=True)
class MaskedScore:
    length: int
    masked: int
    summed_loss: float
    correct: int


class _LossTask(ResidueTask[MaskedScore]):
    def __init__(self, protein: Protein, config: Config) -> None:
        if MASK_TEXT in protein.sequence:
            raise UnfitProtein(protein, f"has a {MASK_TEXT}, whose true residue is unknown")
        # Seeded by the sequence, so that every model and every subset sees the same masks.
        random = np.random.default_rng(zlib.crc32(protein.sequence.encode()))
        count = max(round(MASK_RATE * protein.length), 1)
        positions = np.sort(random.choice(protein.length, count, replace=False))
        letters = list(protein.sequence)
        for position in positions:
            letters[position] = MASK_TEXT
        self.truth = encode(protein.sequence)[positions]
        super().__init__(replace(protein, sequence="".join(letters)), config, positions, NO_POSITIONS)

    def present(self, values: Floats) -> MaskedScore:
        loss = -values[np.arange(len(values)), self.truth].sum()
        return MaskedScore(
            self.protein.length, len(values), float(loss), int((values.argmax(1) == self.truth).sum())
        )


def masked_scores(
    engine: Engine, proteins: Iterable[Protein], method: LongMethod = "auto"
) -> Iterator[MaskedScore]:
    """Replace 15% of each protein's residues with <mask>, all at once, and score the model on them."""
    config = engine.config.with_long_method(method)
    return engine.run(_LossTask(each, config) for each in proteins)


def summarise(scores: Iterable[MaskedScore]) -> dict[str, float]:
    """Means over masked residues, not over proteins."""
    scores = list(scores)
    masked = sum(score.masked for score in scores)
    return {
        "proteins": len(scores),
        "loss": sum(score.summed_loss for score in scores) / masked,
        "accuracy": sum(score.correct for score in scores) / masked,
    }
