"""The steps of attention on tiles. A tile is one head of LANES tokens, as one vector for each feature.

With tokens in the lanes, a softmax needs no sum across lanes, and any head width fills the registers.
"""

from lozenge.model.kernels.compiling import inlined_step, step
from lozenge.model.kernels.simd import (
    STRIP,
    keep_between,
    load,
    multiply_rows,
    packing,
    splat,
    store,
    store_two,
    transpose_in,
    transpose_out,
)
from lozenge.model.kernels.vectors import LANES, ROWS, Pointer, Vector

HIDDEN_SCORE = -1e30

# The cosine and sine tables, each [pair, position]; the length of their rows; and how many pairs rotate.
Rotary = tuple[Pointer, Pointer, int, int]


@step
def read_tile(tile: Pointer, matrix: Pointer, stride: int, rows: int, width: int) -> None:
    for feature in range(0, width, STRIP):
        transpose_in(tile + feature * LANES, matrix + feature, stride, rows)


@step
def write_tile(matrix: Pointer, tile: Pointer, stride: int, rows: int, width: int) -> None:
    for feature in range(0, width, STRIP):
        transpose_out(matrix + feature, tile + feature * LANES, stride, rows)


@inlined_step
def scale_tile(tile: Pointer, factor: Vector, width: int) -> None:
    for at in range(0, width * LANES, LANES):
        store(tile + at, load(tile + at) * factor)


@inlined_step
def clear_tile(tile: Pointer, width: int) -> None:
    for at in range(0, width * LANES, LANES):
        store(tile + at, splat(0.0))


@step
def rotate_tile(tile: Pointer, rotary: Rotary, position: int, sign: float) -> None:
    cosines, sines, stride, pairs = rotary
    for pair in range(pairs):
        at = pair * stride + position
        cos, sin = load(cosines + at), load(sines + at) * splat(sign)
        first, second = tile + pair * LANES, tile + (pair + pairs) * LANES
        real, imaginary = load(first), load(second)
        store(first, real * cos - imaginary * sin)
        store(second, imaginary * cos + real * sin)


@inlined_step
def pack_down(operand: Pointer, tile: Pointer, vectors: int) -> None:
    """Ready a tile for a product that sums over its vectors."""
    for at in range(0, vectors * LANES, 2 * LANES):
        store_two(operand + at // packing(operand), load(tile + at), load(tile + at + LANES))


@inlined_step
def pack_across(operand: Pointer, tile: Pointer, vectors: int) -> None:
    """Ready a tile for a product that sums over its lanes."""
    for vector in range(vectors):
        store(operand + vector * (LANES // packing(operand)), load(tile + vector * LANES))


@inlined_step
def compare(scores: Pointer, keys: Pointer, queries: Pointer, width: int) -> None:
    """scores[key] = the vector of every query's dot product with that key. Both are packed down."""
    for key in range(0, LANES, ROWS):
        multiply_rows(scores + key * LANES, None, keys + key, 1, LANES, queries, width // packing(keys))


@inlined_step
def mix(tile: Pointer, carry: Vector, values: Pointer, weights: Pointer, width: int) -> None:
    """tile = carry * tile + the weighted sum of a tile of values. Values are packed across, weights down."""
    terms = LANES // packing(values)
    for feature in range(0, width, ROWS):
        multiply_rows(tile + feature * LANES, carry, values + feature * terms, terms, 1, weights, terms)


@inlined_step
def hide_unseen(scores: Pointer, first_key: int, starts: Pointer, stops: Pointer, queries: int) -> None:
    """Hide the keys outside each query's interval. Most tiles lie inside all of them and cost nothing."""
    if first_key < starts[queries - 1] or first_key + LANES > stops[0]:
        for key in range(LANES):
            at = scores + key * LANES
            store(at, keep_between(load(at), first_key + key, starts, stops, splat(HIDDEN_SCORE)))
