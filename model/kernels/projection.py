"""Projections in whole numbers. Each row has its own scale, or its values would depend on its batch mates."""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from lozenge.model.kernels.compiling import inlined_step, kernel, step
from lozenge.model.kernels.rows import normalise_row
from lozenge.model.kernels.simd import (
    add_lanes,
    address,
    bytes_of,
    gelu,
    largest_lane,
    load,
    maximum,
    prefetch,
    splat,
    store,
    take_ticket,
)
from lozenge.model.kernels.vectors import LANES, ROWS, Pointer
from lozenge.model.kernels.whole_numbers import RUN, multiply_whole, paired_term, store_whole

# Two values can then be added in 16 bits.
LARGEST_VALUE = 2**14 - 1
# The product of two rows is at most that of their norms, which then fits 32 bits, rounding included.
LARGEST_NORM = 46_000
# One step of the 255 is kept for the rounding of the zero.
BYTE_STEPS = 254

# Whole numbers, each row's scale, and the term that `multiply_whole` needs of each row.
Places = tuple[Pointer, Pointer, Pointer]


@inlined_step
def _extremes(source: Pointer, width: int) -> tuple[float, float, float]:
    """How far a row reaches below zero and above it, and its norm, which is NaN if any value is."""
    below, above, squares = splat(0.0), splat(0.0), splat(0.0)
    for at in range(0, width, LANES):
        value = load(source + at)
        below, above = maximum(below, splat(0.0) - value), maximum(above, value)
        squares = squares + value * value
    return largest_lane(below), largest_lane(above), np.sqrt(add_lanes(squares))


@step
def _quantise(source: Pointer, width: int, into: Places, row: int, trios: int) -> None:
    """To int16, or to unsigned bytes around a zero of the row's own."""
    values, scales, terms = into
    target = values + (row // ROWS * ROWS * width + row % ROWS * RUN)
    below, above, norm = _extremes(source, width)
    if bytes_of(values) == 1:
        scale = (below + above) / BYTE_STEPS + 0 * norm + 1e-30
        zero = np.ceil(below / scale)
    else:
        scale, zero = np.maximum(max(below, above) / LARGEST_VALUE, norm / LARGEST_NORM) + 1e-30, 0.0
    for at in range(0, width, LANES):
        place = target + (at // RUN * RUN * ROWS + at % RUN)
        store_whole(place, load(source + at) * splat(1 / scale) + splat(zero))
    scales[row], terms[row] = scale, paired_term(target, trios) if trios else np.int32(zero)


@kernel
def quantise_weights(
    weight: NDArray[np.float32],
    values: NDArray[np.int16],  # [tile, run, ROWS, RUN]
    scales: NDArray[np.float32],
    terms: NDArray[np.int32],
    trios: int,
) -> None:
    rows, width = weight.shape
    for row in prange(rows):
        into = address(values), address(scales), address(terms)
        _quantise(address(weight) + np.int64(row) * width, width, into, np.int64(row), trios)


@step
def _multiply(
    inputs: Places,
    weights: tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.int32]],
    bias: Pointer,
    out: NDArray[Any],
    options: tuple[int, bool],
    tickets: Pointer,
    sums: Pointer,
) -> None:
    (trios, activate), (rows, width), words = options, out.shape, weights[0].shape[1]
    adds = bytes_of(address(out)) == 4
    # Each tile fetches its share of the next panel, which may have to come from main memory.
    pace = -(-LANES // -(-rows // ROWS))
    coming = take_ticket(tickets) * LANES
    while coming < width:
        column, coming = coming, take_ticket(tickets) * LANES
        panel = address(weights[0]) + column * words
        scales, offsets = load(address(weights[1]) + column), load(bias + column)
        for top in range(0, rows, ROWS):
            corner = address(out) + top * width + column
            for row in range(ROWS):
                for at in range(0, LANES, 64 // bytes_of(corner)):
                    prefetch(corner + row * width + at)
            multiply_whole(
                sums,
                inputs[0] + top * words * (4 // bytes_of(inputs[0])),
                inputs[2] + top,
                panel,
                address(weights[2]) + column,
                words,
                trios,
                address(weights[0]) + (coming + top // ROWS * pace) * words,
                pace,
            )
            for row in range(ROWS):
                factors = scales * splat(inputs[1][top + row])
                store(sums + row * LANES, load(sums + row * LANES) * factors + offsets)
            if activate:
                for row in range(ROWS):
                    store(sums + row * LANES, gelu(load(sums + row * LANES)))
            for row in range(min(ROWS, rows - top)):
                value = load(sums + row * LANES)
                store(corner + row * width, value + load(corner + row * width) if adds else value)


@kernel
def project(
    x: NDArray[Any],
    norm: NDArray[np.float32],  # a weight and a bias to normalise `x` with, or no rows
    epsilon: float,
    panels: NDArray[np.int32],  # [columns / LANES, word, LANES]
    column_scales: NDArray[np.float32],
    column_terms: NDArray[np.int32],
    bias: NDArray[np.float32],
    out: NDArray[Any],  # bf16 is overwritten; fp32 is the residual stream, and is added to
    trios: int,
    activate: bool,
    tickets: NDArray[np.int64],  # [block of rows, a cache line of zeros]: counts the panels that are taken
    values: NDArray[Any],  # [thread, a block of rows]
    floats: NDArray[np.float32],  # [thread, a tile of sums, a normalised row, then a block's scales]
    terms: NDArray[np.int32],  # [thread, row of a block]
) -> None:
    """A thread starts on the same rows in every projection, so that activations stay in its core's caches.

    It then helps with the panels that others have not reached, so that none waits for a slow core.
    """
    for thread in prange(len(values)):
        blocks, tiles = len(tickets), -(-len(x) // ROWS)
        sums, width = address(floats[thread]), x.shape[1]
        normalised = sums + ROWS * LANES
        inputs = address(values[thread]), normalised + width, address(terms[thread])
        for turn in range(blocks):
            block = (np.int64(thread) * blocks // len(values) + turn) % blocks
            # Only a glance, which may be out of date: the ticket decides.
            if tickets[block, 0] >= len(panels):
                continue
            top, bottom = tiles * block // blocks * ROWS, tiles * (block + 1) // blocks * ROWS
            for row in range(top, min(bottom, len(x))):  # type: ignore[call-overload]
                source = address(x) + row * width
                if len(norm):
                    normalise_row(source, normalised, address(norm), address(norm) + width, epsilon, width)
                    _quantise(normalised, width, inputs, row - top, trios)
                else:
                    _quantise(source, width, inputs, row - top, trios)
            _multiply(
                inputs,
                (panels, column_scales, column_terms),
                address(bias),
                out[top:bottom],
                (trios, activate),
                address(tickets[block]),
                sums,
            )
