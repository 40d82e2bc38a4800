"""What is asked of one protein: the passes that it takes, and the result that their rows make."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from lozenge.model.alphabet import MASK, STANDARD_RESIDUES, STANDARD_TOKENS, Tokens, encode, with_ends
from lozenge.model.config import Config
from lozenge.model.errors import InputError, NonFiniteError
from lozenge.model.options import LongMethod, Pooling
from lozenge.model.packing import Segment
from lozenge.model.proteins import Protein
from lozenge.model.windows import Plan, Positions

Floats = NDArray[np.float32]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Embedding:
    id: str
    original_id: str
    description: str
    length: int
    embedding: Floats  # [length, hidden], or [hidden] when pooled
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Candidate:
    residue: str
    probability: float


@dataclass(frozen=True)
class Site:
    position: int  # 1-based
    top: list[Candidate]


@dataclass(frozen=True)
class Prediction:
    id: str
    original_id: str
    length: int
    predictions: list[Site]
    notes: tuple[str, ...]


@dataclass
class Pass:
    """One segment to run, the tokens whose rows are wanted, and where in its task they go."""

    task: "Task[Any]"
    segment: Segment
    rows: Positions
    target: slice
    weights: Floats | None = None
    last: bool = False

    def __len__(self) -> int:
        return len(self.segment)


class Task(ABC, Generic[Result]):
    logits = False  # whether rows go through the language-model head

    def __init__(self, protein: Protein, plan: Plan, layer: int, row_count: int) -> None:
        self.protein, self.plan, self.layer = protein, plan, layer
        self._row_count = row_count
        self._rows: Floats | None = None

    def passes(self) -> Iterator[Pass]:
        """Made as they are needed: a scan of a long protein has more masked copies than fit in memory."""
        passes = self._passes()
        held = next(passes)
        for following in passes:
            yield held
            held = following
        held.last = True
        yield held

    def receive(self, done: Pass, rows: Floats) -> None:
        if self._rows is None:
            self._rows = np.zeros((self._row_count, rows.shape[1]), np.float32)
        self._rows[done.target] += rows if done.weights is None else rows * done.weights[:, None]

    def result(self) -> Result:
        """Call once, after the last pass was received."""
        rows, self._rows = self._rows, None
        assert rows is not None
        if not np.isfinite(rows).all():
            raise NonFiniteError(f"the model gave non-finite values for {self.protein.id!r}; use precision fp32")
        return self._finish(rows)

    @property
    def notes(self) -> tuple[str, ...]:
        return self.protein.notes + self.plan.notes

    @property
    def copies(self) -> int:
        """How many times the protein, or a window of it, goes through the network."""
        return 1

    def _read(self, residues: Tokens, positions: Positions, offset: int = 0) -> Iterator[Pass]:
        """The passes that put the rows of `positions` into the result, from row `offset` on."""
        for window in self.plan.windows(positions):
            segment = Segment(with_ends(residues[window.start : window.stop]), window.band)
            target = slice(offset + window.wanted.start, offset + window.wanted.stop)
            yield Pass(self, segment, positions[window.wanted] - window.start + 1, target, window.weights)

    @abstractmethod
    def _passes(self) -> Iterator[Pass]: ...

    @abstractmethod
    def _finish(self, rows: Floats) -> Result: ...


class EmbedTask(Task[Embedding]):
    def __init__(self, protein: Protein, config: Config, method: LongMethod, pooling: Pooling, layer: int) -> None:
        plan = Plan(protein.length, config, method)
        if pooling == "cls" and plan.method == "band":
            # Under a band BOS would see only the start of the protein.
            plan = Plan(protein.length, config, "windows")
        super().__init__(protein, plan, layer, 1 if pooling == "cls" else protein.length)
        self.pooling = pooling

    def _passes(self) -> Iterator[Pass]:
        for each in self._read(encode(self.protein.sequence), np.arange(self.protein.length)):
            if self.pooling == "cls":
                share = 1.0 if each.weights is None else each.weights.sum() / self.protein.length
                each = Pass(self, each.segment, np.array([0]), slice(0, 1), np.array([share], np.float32))
            yield each

    def _finish(self, rows: Floats) -> Embedding:
        if self.pooling == "max":
            rows = rows.max(0)
        elif self.pooling != "none":
            rows = rows.mean(0, dtype=np.float64).astype(np.float32)
        protein = self.protein
        return Embedding(protein.id, protein.original_id, protein.description, protein.length, rows, self.notes)


class MaskedTask(Task[Result]):
    """Reads the sequence's own <mask>s together, then each of `alone` masked by itself."""

    logits = True

    def __init__(self, protein: Protein, plan: Plan, together: Positions, alone: Positions) -> None:
        super().__init__(protein, plan, plan.config.layers, len(together) + len(alone))
        self.together, self.alone = together, alone

    @property
    def copies(self) -> int:
        return bool(len(self.together)) + len(self.alone)

    def _passes(self) -> Iterator[Pass]:
        residues = encode(self.protein.sequence).copy()
        if len(self.together):
            yield from self._read(residues, self.together)
        for index, position in enumerate(self.alone):
            original, residues[position] = residues[position], MASK
            yield from self._read(residues, self.alone[index : index + 1], len(self.together) + index)
            residues[position] = original


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class PredictTask(MaskedTask[Prediction]):
    def __init__(self, protein: Protein, config: Config, method: LongMethod, positions: Sequence[int], top_k: int) -> None:
        masks = np.flatnonzero(encode(protein.sequence) == MASK)
        if not len(masks) and not len(positions):
            raise InputError(
                f"record {protein.id!r} has nothing to predict; write <mask> in its sequence, or name positions"
            )
        for position in (min(positions, default=1), max(positions, default=1)):
            if not 1 <= position <= protein.length:
                raise InputError(
                    f"record {protein.id!r} has no position {position}; its positions run from 1 to {protein.length}"
                )
        alone = np.setdiff1d(np.array(positions, np.int64) - 1, masks)
        super().__init__(protein, Plan(protein.length, config, method), masks, alone)
        self.top_k = top_k

    def _finish(self, rows: Floats) -> Prediction:
        probabilities = np.exp(log_softmax(rows))[:, STANDARD_TOKENS]
        positions = np.concatenate([self.together, self.alone]) + 1
        sites = []
        for row in np.argsort(positions):
            ranked = np.argsort(-probabilities[row], stable=True)[: self.top_k]
            top = [Candidate(STANDARD_RESIDUES[rank], float(probabilities[row, rank])) for rank in ranked]
            sites.append(Site(int(positions[row]), top))
        return Prediction(self.protein.id, self.protein.original_id, self.protein.length, sites, self.notes)
