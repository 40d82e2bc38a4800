"""What is asked of one protein: the passes that it takes, and the result that their rows make."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np

from lozenge.model.alphabet import MASK, STANDARD_RESIDUES, STANDARD_TOKENS, Tokens, encode, with_ends
from lozenge.model.config import Config
from lozenge.model.errors import NonFiniteError
from lozenge.model.options import Pooling
from lozenge.model.packing import Segment
from lozenge.model.proteins import Protein, UnfitProtein
from lozenge.model.results import Candidate, Embedding, Floats, Prediction, Site
from lozenge.model.windows import Plan, Positions

Result = TypeVar("Result")

NO_POSITIONS: Positions = np.zeros(0, np.int64)
# The work in one part of a task that can be divided. Saved jobs depend on this number.
PART_TOKENS = 1024
# What a result's Python objects take, beside its array: for each record, and for each position that it lists.
_RECORD_BYTES, _POSITION_BYTES = 1000, 3000


@dataclass
class Pass:
    """One segment to run, the tokens whose rows are wanted, and where in its task they go."""

    task: "Task[Any]"
    segment: Segment
    rows: Positions
    target: slice
    weights: Floats | None = None
    pooling: Literal["mean", "max"] | None = None  # makes one row of them, on the device
    last: bool = False
    only: bool = False  # its rows are then the task's whole array

    @property
    def row_count(self) -> int:
        return 1 if self.pooling else len(self.rows)

    def __len__(self) -> int:
        return len(self.segment)


class Task(ABC, Generic[Result]):
    """Gathers an array of `shape` from its passes, and presents that as a result.

    The two steps are apart so that a job can keep the arrays on disk, and present them later or elsewhere.
    """

    logits = False  # whether rows go through the language-model head

    def __init__(self, protein: Protein, config: Config, layer: int) -> None:
        self.protein, self.config, self.layer = protein, config, layer
        self.plan = Plan(protein.length, config)
        self._gathered: Floats | None = None
        self._finite = True

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def tokens(self) -> int:
        """About how many tokens go through the network, masked copies included."""

    @property
    def result_bytes(self) -> int:
        """About how much memory the result holds."""
        header = len(self.protein.id) + len(self.protein.description)
        return (
            4 * math.prod(self.shape) + _RECORD_BYTES + header + self.logits * self.shape[0] * _POSITION_BYTES
        )

    @property
    def working_bytes(self) -> int:
        """What it holds beyond that while it runs: the rows that are still to be pooled."""
        return 4 * (self._row_count * self.shape[-1] - math.prod(self.shape))

    @property
    def notes(self) -> tuple[str, ...]:
        return self.protein.notes + self.plan.notes

    @property
    def part_count(self) -> int:
        return 1

    def part(self, index: int) -> Self:
        """A task of its own, whose rows follow those of the part before it."""
        return self

    def passes(self) -> Iterator[Pass]:
        """Made as they are needed: a scan of a long protein has more masked copies than fit in memory."""
        passes = self._passes()
        first = held = next(passes)
        for following in passes:
            yield held
            held = following
        held.last, held.only = True, held is first
        yield held

    def make_room(self, done: Pass) -> None:
        """Apart from `receive`, so that running out of memory leaves no batch half received."""
        if self._gathered is None and not done.only:
            self._gathered = np.zeros((self._row_count, self.shape[-1]), np.float32)

    def receive(self, done: Pass, rows: Floats | None) -> None:
        """`rows` is None if the pass's values were not finite."""
        if rows is None:
            self._finite = False
        elif self._gathered is None:
            self._gathered = rows
        else:
            self._gathered[done.target] += rows if done.weights is None else rows * done.weights[:, None]

    def take_values(self) -> Floats:
        """Call once, after the last pass was received."""
        rows, self._gathered = self._gathered, None
        if rows is None or not self._finite:
            raise NonFiniteError(
                f"the model gave non-finite values for {self.protein.id!r}; use precision fp32"
            )
        return self._reduced(rows)

    @abstractmethod
    def present(self, values: Floats) -> Result: ...

    @abstractmethod
    def _passes(self) -> Iterator[Pass]: ...

    @property
    def _row_count(self) -> int:
        return self.shape[0]

    def _reduced(self, rows: Floats) -> Floats:
        return rows

    def _read(self, residues: Tokens, positions: Positions, offset: int = 0) -> Iterator[Pass]:
        """The passes that gather the rows of `positions`, from row `offset` on."""
        for window in self.plan.windows(positions):
            segment = Segment(with_ends(residues[window.start : window.stop]), window.band)
            target = slice(offset + window.wanted.start, offset + window.wanted.stop)
            yield Pass(self, segment, positions[window.wanted] - window.start + 1, target, window.weights)


class EmbedTask(Task[Embedding]):
    def __init__(self, protein: Protein, config: Config, pooling: Pooling, layer: int) -> None:
        if pooling == "cls" and config.long_method == "band" and protein.length > config.full_pass_limit:
            # Under a band BOS would see only the start of the protein.
            config = config.with_long_method("windows")
        super().__init__(protein, config, layer)
        self.pooling = pooling

    @property
    def shape(self) -> tuple[int, ...]:
        return (
            (self.plan.length, self.config.hidden_size)
            if self.pooling == "none"
            else (self.config.hidden_size,)
        )

    @property
    def tokens(self) -> int:
        return self.plan.length + 2

    @property
    def _row_count(self) -> int:
        # Windows are blended before they are pooled.
        pooled = self.pooling == "cls" or (self.pooling != "none" and self.plan.method == "full")
        return 1 if pooled else self.plan.length

    def _passes(self) -> Iterator[Pass]:
        for each in self._read(encode(self.protein.sequence), np.arange(self.plan.length)):
            if self.pooling == "cls":
                share = 1.0 if each.weights is None else each.weights.sum() / self.plan.length
                each = Pass(self, each.segment, np.array([0]), slice(0, 1), np.array([share], np.float32))
            elif self.pooling != "none" and self.plan.method == "full":
                each.pooling = self.pooling
            yield each

    def _reduced(self, rows: Floats) -> Floats:
        if self.pooling == "none":
            return rows
        if len(rows) == 1:
            return rows[0]
        return rows.max(0) if self.pooling == "max" else rows.mean(0, dtype=np.float64).astype(np.float32)

    def present(self, values: Floats) -> Embedding:
        protein = self.protein
        return Embedding(
            protein.id, protein.original_id, protein.description, protein.length, values, self.notes
        )


class ResidueTask(Task[Result]):
    """Log-probabilities: at `together` with the sequence as it is, then at each of `alone` masked by itself."""

    logits = True

    def __init__(self, protein: Protein, config: Config, together: Positions, alone: Positions) -> None:
        super().__init__(protein, config, config.layers)
        self.together, self.alone = together, alone

    @property
    def positions(self) -> Positions:
        return np.concatenate([self.together, self.alone])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.together) + len(self.alone), self.config.vocabulary_size

    @property
    def tokens(self) -> int:
        return bool(len(self.together)) * (self.plan.length + 2) + len(self.alone) * self._site_tokens

    @property
    def part_count(self) -> int:
        return max(-(-len(self.alone) // self._sites_in_part), 1)

    def part(self, index: int) -> Self:
        part = copy.copy(self)
        part.together = NO_POSITIONS if index else self.together
        part.alone = self.alone[index * self._sites_in_part :][: self._sites_in_part]
        return part

    @property
    def _site_tokens(self) -> int:
        return self.plan.site_tokens

    @property
    def _sites_in_part(self) -> int:
        return max(PART_TOKENS // self._site_tokens, 1)

    def _passes(self) -> Iterator[Pass]:
        residues = encode(self.protein.sequence).copy()
        if len(self.together):
            yield from self._read(residues, self.together)
        for index, position in enumerate(self.alone):
            original, residues[position] = residues[position], MASK
            yield from self._read_site(residues, int(position), len(self.together) + index)
            residues[position] = original

    def _read_site(self, residues: Tokens, position: int, row: int) -> Iterator[Pass]:
        return self._read(residues, np.array([position]), row)

    def _reduced(self, rows: Floats) -> Floats:
        shifted = rows - rows.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


class PredictTask(ResidueTask[Prediction]):
    def __init__(self, protein: Protein, config: Config, positions: Sequence[int], top_k: int) -> None:
        masks = np.flatnonzero(encode(protein.sequence) == MASK)
        if not len(masks) and not len(positions):
            raise UnfitProtein(
                protein, "has nothing to predict; write <mask> in its sequence, or name positions"
            )
        for position in (min(positions, default=1), max(positions, default=1)):
            if not 1 <= position <= protein.length:
                raise UnfitProtein(
                    protein, f"has no position {position}; its positions run from 1 to {protein.length}"
                )
        super().__init__(protein, config, masks, np.setdiff1d(np.array(positions, np.int64) - 1, masks))
        self.top_k = top_k

    def present(self, values: Floats) -> Prediction:
        probabilities, positions = np.exp(values[:, STANDARD_TOKENS]), self.positions
        sites = []
        for row in np.argsort(positions):
            ranked = np.argsort(-probabilities[row], stable=True)[: self.top_k]
            top = [Candidate(STANDARD_RESIDUES[rank], float(probabilities[row, rank])) for rank in ranked]
            sites.append(Site(int(positions[row]) + 1, top))
        return Prediction(self.protein.id, self.protein.original_id, self.protein.length, sites, self.notes)
