"""Passes over whole rows, fused so that the fp32 residual stream is read once. Widths are multiples of LANES."""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from lozenge.model.kernels.compiling import inlined_step, kernel
from lozenge.model.kernels.simd import add_lanes, address, load, splat, store
from lozenge.model.kernels.vectors import LANES, Pointer


@inlined_step
def normalise_row(
    source: Pointer, target: Pointer, weight: Pointer, bias: Pointer, epsilon: float, width: int
) -> None:
    total = splat(0.0)
    for at in range(0, width, LANES):
        total = total + load(source + at)
    mean, total = splat(add_lanes(total) / width), splat(0.0)
    for at in range(0, width, LANES):
        centred = load(source + at) - mean
        total = total + centred * centred
    scale = splat(1 / np.sqrt(add_lanes(total) / width + epsilon))
    for at in range(0, width, LANES):
        store(target + at, (load(source + at) - mean) * scale * load(weight + at) + load(bias + at))


@kernel
def normalise(
    x: NDArray[np.float32],
    weight: NDArray[np.float32],
    bias: NDArray[np.float32],
    epsilon: float,
    out: NDArray[Any],
) -> None:
    rows, width = x.shape
    for row in prange(rows):
        at = np.int64(row) * width
        normalise_row(address(x) + at, address(out) + at, address(weight), address(bias), epsilon, width)


@kernel
def accumulate(residual: NDArray[np.float32], update: NDArray[Any]) -> None:
    rows, width = residual.shape
    for row in prange(rows):
        for at in range(np.int64(row) * width, np.int64(row + 1) * width, LANES):
            store(address(residual) + at, load(address(residual) + at) + load(address(update) + at))
