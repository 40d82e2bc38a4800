"""Runs of tokens laid end to end, with no padding between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lozenge.model.alphabet import BOS, Tokens
from lozenge.model.config import AttentionKind

Item = TypeVar("Item")


@dataclass(frozen=True)
class Segment:
    """Tokens that attend only to one another: a protein, or a window of one, with BOS and EOS."""

    tokens: Tokens
    band: int | None = None  # the farthest key that a query sees

    def __len__(self) -> int:
        return len(self.tokens)


class PackedBatch:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.lengths = np.array([len(segment) for segment in segments])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.tokens = np.concatenate([segment.tokens for segment in segments]).astype(np.int64)
        self.positions = np.arange(len(self.tokens)) - self.for_each_token(self.starts)

    def __len__(self) -> int:
        return len(self.tokens)

    def for_each_token(self, per_segment: NDArray[np.generic]) -> NDArray[np.int64]:
        return np.repeat(per_segment, self.lengths)

    def key_intervals(self, attention: AttentionKind) -> NDArray[np.int32]:
        """The keys that each query sees, as [direction, (start, stop), token], counted within its segment.

        Dual-triangle attention has two directions, down then up; the others have one. Heads are split
        evenly among directions. Neither end ever decreases along a segment, and the kernels rely on that.
        """
        reach = self.for_each_token(np.array([segment.band or len(segment) for segment in self.segments]))
        start = np.maximum(self.positions - reach, 0)
        stop = np.minimum(self.positions + reach + 1, self.for_each_token(self.lengths))
        down, up = (start, self.positions + 1), (self.positions, stop)
        directions = {"dual_triangle": [down, up], "causal": [down], "bidirectional": [(start, stop)]}
        return np.array(directions[attention], np.int32)


def filled_up(segments: list[Segment], size: int) -> list[Segment]:
    """With fillers at the end, up to `size` tokens. None is longer than a real segment, whose positions exist."""
    spare, longest = np.full(size - sum(map(len, segments)), BOS, np.uint8), max(map(len, segments))
    return segments + [Segment(spare[start : start + longest]) for start in range(0, len(spare), longest)]


def fill_batches(items: Iterable[Item], budget: float, size: Callable[[Item], float]) -> Iterator[list[Item]]:
    """Group items in order, up to a total size of `budget`. A larger item is a batch of its own."""
    batch: list[Item] = []
    used = 0.0
    for item in items:
        if batch and used + size(item) > budget:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size(item)
    if batch:
        yield batch
