"""Attention over key intervals, tile by tile. A tile of keys that no query of a tile sees is never visited."""

import math
from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from lozenge.model.kernels.compiling import kernel, step
from lozenge.model.kernels.simd import (
    address,
    exp2,
    load,
    maximum,
    packing,
    splat,
    store,
    store_two,
    take_ticket,
)
from lozenge.model.kernels.tiles import (
    HIDDEN_SCORE,
    Rotary,
    clear_tile,
    compare,
    hide_unseen,
    mix,
    pack_across,
    pack_down,
    read_tile,
    rotate_tile,
    scale_tile,
    write_tile,
)
from lozenge.model.kernels.vectors import LANES, Pointer

LOG2_E = math.log2(math.e)

# The arguments of `attend` from `spans` to `tickets`.
Layout = tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.float32], int, float, NDArray[np.int64]]
# A segment's length, heads x width, width, its queries' key starts and stops, the angles, the score scale.
Place = tuple[int, int, int, Pointer, Pointer, Rotary, float]


def forward_scratch(keys: int, width: int) -> tuple[int, int]:
    """The floats and the operand elements that a thread needs for a span that sees `keys` keys."""
    return (width + LANES) * LANES, (width + LANES) * LANES + 2 * (keys + 2 * LANES) * width


@step
def _attend_span(
    qkv: Pointer,
    out: Pointer,
    softmax: Pointer,
    span: tuple[int, int],
    place: Place,
    floats: Pointer,
    operands: Pointer,
) -> None:
    """One head, for a span of one segment's queries. Pointers are at that head and the segment's start."""
    length, size, width, starts, stops, rotary, scale = place
    stride, packed = 3 * size, width // packing(operands)
    first_key, last_key = starts[span[0]] // LANES * LANES, stops[span[1] - 1]
    scores, tile = floats, floats + LANES * LANES
    weights, queries = operands, operands + LANES * LANES
    prepared = queries + width * LANES + -2 * first_key * packed  # keys, then values, for each tile

    for key in range(first_key, last_key, LANES):
        rows = min(LANES, length - key)
        read_tile(tile, qkv + key * stride + size, stride, rows, width)
        rotate_tile(tile, rotary, key, 1.0)
        pack_down(prepared + 2 * key * packed, tile, width)
        read_tile(tile, qkv + key * stride + 2 * size, stride, rows, width)
        pack_across(prepared + (2 * key + LANES) * packed, tile, width)

    for query in range(span[0], span[1], LANES):
        rows = min(LANES, length - query)
        read_tile(tile, qkv + query * stride, stride, rows, width)
        rotate_tile(tile, rotary, query, 1.0)
        scale_tile(tile, splat(scale * LOG2_E), width)
        pack_down(queries, tile, width)
        clear_tile(tile, width)
        # The peak starts above a hidden score, so that hidden keys weigh nothing before any is seen.
        peak, total = splat(HIDDEN_SCORE / 2), splat(0.0)
        for key in range(starts[query] // LANES * LANES, stops[query + rows - 1], LANES):
            compare(scores, prepared + 2 * key * packed, queries, width)
            hide_unseen(scores, key, starts + query, stops + query, rows)
            old_peak = peak
            for at in range(0, LANES * LANES, 2 * LANES):
                peak = maximum(peak, maximum(load(scores + at), load(scores + at + LANES)))
            carry = exp2(old_peak - peak, scores)
            total = total * carry
            for at in range(0, LANES * LANES, 2 * LANES):
                first = exp2(load(scores + at) - peak, weights)
                second = exp2(load(scores + at + LANES) - peak, weights)
                total = total + (first + second)
                store_two(weights + at // packing(weights), first, second)
            mix(tile, carry, prepared + (2 * key + LANES) * packed, weights, width)
        scale_tile(tile, splat(1.0) / total, width)
        write_tile(out + query * size, tile, size, rows, width)
        store(softmax + 2 * query, peak)
        store(softmax + 2 * query + LANES, total)


@step
def locate(qkv: NDArray[Any], layout: Layout, ticket: int) -> tuple[int, NDArray[np.int64], Place]:
    """The head and the span that a ticket stands for, and where they lie."""
    spans, intervals, angles, pairs, scale, _ = layout
    _, _, heads, width = qkv.shape
    span, turn = spans[ticket // heads], ticket % heads
    # Threads work on distant heads, whose outputs share no cache line.
    head = turn // 2 + turn % 2 * ((heads + 1) // 2)
    direction = head * len(intervals) // heads
    starts, stops = address(intervals[direction, 0]) + span[0], address(intervals[direction, 1]) + span[0]
    rotary = address(angles[0]), address(angles[1]), angles.shape[2], pairs
    return head, span, (span[2], heads * width, width, starts, stops, rotary, scale)


@step
def _work(
    qkv: NDArray[Any],
    out: NDArray[Any],
    softmax: NDArray[Any],
    layout: Layout,
    floats: Pointer,
    operands: Pointer,
) -> None:
    ticket = take_ticket(address(layout[-1]))
    while ticket < len(layout[0]) * qkv.shape[2]:
        head, span, place = locate(qkv, layout, ticket)
        _attend_span(
            address(qkv[span[0], 0, head]),
            address(out[span[0], head]),
            address(softmax[head]) + 2 * span[1],
            (span[3], span[4]),
            place,
            floats,
            operands,
        )
        ticket = take_ticket(address(layout[-1]))


@kernel
def attend(
    qkv: NDArray[Any],  # [tokens, 3, heads, width]
    out: NDArray[Any],  # [tokens, heads, width]
    softmax: NDArray[np.float32],  # [heads, 2 * tokens in whole tiles]: each tile's peaks and totals
    spans: NDArray[np.int64],  # [span, (segment start, its tiled start, length, first query, last query)]
    intervals: NDArray[np.int32],  # [direction, (start, stop), tokens + LANES]
    angles: NDArray[np.float32],  # [(cos, sin), pair, position]
    pairs: int,
    scale: float,
    tickets: NDArray[np.int64],  # one zero
    floats: NDArray[np.float32],  # [thread, scratch]
    operands: NDArray[Any],  # [thread, scratch]
) -> None:
    for thread in prange(len(floats)):
        layout = spans, intervals, angles, pairs, scale, tickets
        _work(qkv, out, softmax, layout, address(floats[thread]), address(operands[thread]))
