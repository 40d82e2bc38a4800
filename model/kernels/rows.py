"""Passes over whole rows, fused so that the fp32 residual stream is read once. Widths are multiples of LANES."""

from functools import partial
from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from lozenge.model.kernels.compiling import kernel
from lozenge.model.kernels.simd import LANES, add_lanes, address, load, splat, store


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
        source, target = address(x) + np.int64(row) * width, address(out) + np.int64(row) * width
        total = splat(0.0)
        for at in range(0, width, LANES):
            total = total + load(source + at)
        mean, total = splat(add_lanes(total) / width), splat(0.0)
        for at in range(0, width, LANES):
            centred = load(source + at) - mean
            total = total + centred * centred
        scale = splat(1 / np.sqrt(add_lanes(total) / width + epsilon))
        for at in range(0, width, LANES):
            scaled = (load(source + at) - mean) * scale
            store(target + at, scaled * load(address(weight) + at) + load(address(bias) + at))


@kernel
def accumulate(residual: NDArray[np.float32], update: NDArray[Any]) -> None:
    rows, width = residual.shape
    for row in prange(rows):
        for at in range(np.int64(row) * width, np.int64(row + 1) * width, LANES):
            store(address(residual) + at, load(address(residual) + at) + load(address(update) + at))


@partial(kernel, fastmath={"contract", "nnan", "nsz", "reassoc"})
def quantise(x: NDArray[np.float32], out: NDArray[np.int8], scales: NDArray[np.float32]) -> None:
    """Each token has its own scale, or its values would depend on its batch mates."""
    for row in prange(len(x)):
        source, target, peak = x[row], out[row], np.float32(1e-30)
        for at in range(len(source)):
            peak = max(peak, abs(source[at]))
        scales[row] = peak / 127
        factor = np.float32(127) / peak
        for at in range(len(source)):
            target[at] = np.int32(np.rint(source[at] * factor))


@kernel
def dequantise(
    products: NDArray[np.int32],
    row_scales: NDArray[np.float32],
    column_scales: NDArray[np.float32],
    bias: NDArray[np.float32],
    out: NDArray[np.float32],
) -> None:
    for row in prange(len(out)):
        source, target, scale = products[row], out[row], row_scales[row]
        for at in range(len(source)):
            target[at] = np.float32(source[at]) * scale * column_scales[at] + bias[at]
