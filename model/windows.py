"""How a protein of any length becomes passes of bounded size."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lozenge.model.config import Config

Positions = NDArray[np.int64]  # 0-based and ascending

# A banded pass holds this many wanted residues at most, which bounds its memory. Human titin fits.
BANDED_PASS = 36_864


@dataclass(frozen=True)
class Window:
    """Residues `start` to `stop` go through the network, and yield the rows of `positions[wanted]`."""

    start: int
    stop: int
    wanted: slice
    band: int | None = None
    weights: NDArray[np.float32] | None = None  # this window's share of each of those rows; None is all


class Plan:
    def __init__(self, length: int, config: Config) -> None:
        self.length, self.config = length, config
        self.method = "full" if length <= config.full_pass_limit else config.long_method
        if self.method == "windows":
            overlap = math.ceil(config.window / 16)
            count = math.ceil((length - overlap) / max(config.window - overlap, 1))
            self._starts: list[int] = np.linspace(0, length - config.window, count).astype(int).tolist()

    @property
    def notes(self) -> tuple[str, ...]:
        if self.method == "band":
            return (f"long protein: read with a band of {self.config.band} residues",)
        if self.method == "windows":
            return (f"long protein: read in blended windows of {self.config.window} residues",)
        if self.length > self.config.full_pass_limit:
            return ("long protein: read in one full pass, longer than the model was trained on",)
        return ()

    @property
    def site_tokens(self) -> int:
        """About how many tokens go through the network for the row of a single position."""
        reach = {"full": self.length, "band": 2 * self._margin + 1, "windows": 2 * self.config.window}
        return min(reach[self.method], self.length) + 2

    @property
    def _margin(self) -> int:
        # Nothing travels farther than one band a layer, so a cut this far away changes no wanted row.
        return self.config.layers * self.config.band

    def windows(self, positions: Positions) -> Iterator[Window]:
        """The windows that the rows at `positions` need, and no others."""
        if self.method == "full":
            return iter([Window(0, self.length, slice(0, len(positions)))])
        return self._banded(positions) if self.method == "band" else self._blended(positions)

    def _banded(self, positions: Positions) -> Iterator[Window]:
        passes = math.ceil(self.length / BANDED_PASS)
        cuts = np.searchsorted(positions, np.linspace(0, self.length, passes + 1)).tolist()
        for first, last in pairwise(cuts):
            if first < last:
                start, stop = (
                    int(positions[first]) - self._margin,
                    int(positions[last - 1]) + 1 + self._margin,
                )
                yield Window(max(start, 0), min(stop, self.length), slice(first, last), self.config.band)

    def _blended(self, positions: Positions) -> Iterator[Window]:
        for start in self._starts_over(positions):
            stop = start + self.config.window
            wanted = slice(*np.searchsorted(positions, [start, stop]).tolist())
            if len(inside := positions[wanted]):
                total = sum(self._trust(other, inside) for other in self._starts_over(inside))
                yield Window(
                    start, stop, wanted, weights=(self._trust(start, inside) / total).astype(np.float32)
                )

    def _starts_over(self, positions: Positions) -> list[int]:
        first = bisect_right(self._starts, positions[0] - self.config.window)
        return self._starts[first : bisect_right(self._starts, positions[-1])]

    def _trust(self, start: int, positions: Positions) -> Positions:
        """Grows with the distance from where a window cuts the protein, and is zero outside the window."""
        stop = start + self.config.window
        after_cut = positions - start + 1 if start > 0 else self.length
        before_cut = stop - positions if stop < self.length else self.length
        return np.maximum(np.minimum(after_cut, before_cut), 0)
