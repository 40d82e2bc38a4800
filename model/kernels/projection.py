"""Projections in whole numbers. Each row has its own scale, or its values would depend on its batch mates."""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from lozenge.model.kernels.compiling import inlined_step, kernel, step
from lozenge.model.kernels.simd import (
    add_lanes,
    address,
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
Quantised = tuple[NDArray[Any], NDArray[np.float32], NDArray[np.int32]]


@inlined_step
def _extremes(source: Pointer, width: int) -> tuple[float, float, float]:
    """How far a row reaches below zero and above it, and its norm, which is NaN if any value is."""
    below, above, squares = splat(0.0), splat(0.0), splat(0.0)
    for at in range(0, width, LANES):
        value = load(source + at)
        below, above = maximum(below, splat(0.0) - value), maximum(above, value)
        squares = squares + value * value
    return largest_lane(below), largest_lane(above), np.sqrt(add_lanes(squares))


@kernel
def quantise(
    x: NDArray[Any], values: NDArray[Any], scales: NDArray[np.float32], terms: NDArray[np.int32], trios: int
) -> None:
    """To int16, or to unsigned bytes around a zero of the row's own."""
    rows, width = x.shape
    for row in prange(rows):
        source, target = address(x) + np.int64(row) * width, address(values[row // ROWS, 0, row % ROWS])
        below, above, norm = _extremes(source, width)
        if values.itemsize == 1:
            scale = (below + above) / BYTE_STEPS + 0 * norm + 1e-30
            zero = np.ceil(below / scale - 0.5)
        else:
            scale, zero = np.maximum(max(below, above) / LARGEST_VALUE, norm / LARGEST_NORM) + 1e-30, 0.0
        for at in range(0, width, LANES):
            place = target + (at // RUN * RUN * ROWS + at % RUN)
            store_whole(place, load(source + at) * splat(1 / scale) + splat(zero))
        scales[row], terms[row] = scale, paired_term(target, trios) if trios else np.int32(zero)


@step
def _project_piece(
    inputs: Quantised,
    weights: Quantised,
    bias: NDArray[np.float32],
    out: NDArray[Any],
    options: tuple[int, bool],
    piece: tuple[int, int, int, int],
    sums: Pointer,
) -> None:
    (trios, activate), (first_row, last_row, first_column, last_column) = options, piece
    words, width = weights[0].shape[1], out.shape[1]
    for top in range(first_row, last_row, ROWS):
        for column in range(first_column, last_column, LANES):
            corner = address(out) + top * width + column
            for row in range(ROWS):
                for at in range(0, LANES, 64 // out.itemsize):
                    prefetch(corner + row * width + at)
            multiply_whole(
                sums,
                address(inputs[0]) + top * inputs[0].shape[1] * RUN,
                address(inputs[2]) + top,
                address(weights[0]) + column * words,
                address(weights[2]) + column,
                words,
                trios,
            )
            scales, offsets = load(address(weights[1]) + column), load(address(bias) + column)
            for row in range(min(ROWS, last_row - top)):
                value = load(sums + row * LANES) * (scales * splat(inputs[1][top + row])) + offsets
                if activate:
                    value = gelu(value)
                if out.itemsize == 4:
                    value = value + load(corner + row * width)
                store(corner + row * width, value)


@kernel
def project(
    values: NDArray[Any],  # [tile, run, ROWS, RUN]
    scales: NDArray[np.float32],
    terms: NDArray[np.int32],
    panels: NDArray[np.int32],  # [columns / LANES, word, LANES]
    column_scales: NDArray[np.float32],
    column_terms: NDArray[np.int32],
    bias: NDArray[np.float32],
    out: NDArray[Any],  # bf16 is overwritten; fp32 is the residual stream, and is added to
    trios: int,
    activate: bool,
    piece_rows: int,
    piece_columns: int,
    tickets: NDArray[np.int64],  # one zero
    sums: NDArray[np.float32],  # [thread, scratch]
) -> None:
    rows, columns = out.shape
    down = -(-rows // piece_rows)
    for thread in prange(len(sums)):
        ticket = take_ticket(address(tickets))
        while ticket // down * piece_columns < columns:
            row, column = ticket % down * piece_rows, ticket // down * piece_columns
            _project_piece(
                (values, scales, terms),
                (panels, column_scales, column_terms),
                bias,
                out,
                (trios, activate),
                (row, min(row + piece_rows, rows), column, min(column + piece_columns, columns)),
                address(sums[thread]),
            )
            ticket = take_ticket(address(tickets))
