"""The gradient of tiled attention. Weights are computed again from each query's saved peak and total."""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from lozenge.model.kernels.attention import LOG2_E, Layout, Place, locate
from lozenge.model.kernels.compiling import kernel, step
from lozenge.model.kernels.simd import address, exp2, load, splat, store, take_ticket
from lozenge.model.kernels.tiles import (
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

SQUARE = LANES * LANES


def backward_scratch(length: int, width: int) -> tuple[int, int]:
    """The floats and the operand elements that a thread needs for a segment of `length` tokens."""
    tokens = (length // LANES + 1) * LANES
    return 3 * SQUARE + 2 * (LANES + tokens) * width, SQUARE + (4 * LANES + 3 * tokens) * width


@step
def _differentiate_segment(
    qkv: Pointer,
    out: Pointer,
    softmax: Pointer,
    out_grad: Pointer,
    qkv_grad: Pointer,
    place: Place,
    floats: Pointer,
    operands: Pointer,
) -> None:
    length, size, width, starts, stops, rotary, scale = place
    stride, area, one = 3 * size, width * LANES, splat(1.0)
    weights, score_grads, turned = floats, floats + SQUARE, floats + 2 * SQUARE
    tile, other = turned + SQUARE, turned + SQUARE + area
    sums = other + area  # for each tile: the keys' gradient, then the values'
    square, queries, queries_across = operands, operands + SQUARE, operands + SQUARE + area
    grads, grads_across = queries + 2 * area, queries + 3 * area
    prepared = queries + 4 * area  # for each tile: keys down, keys across, values down

    for key in range(0, length, LANES):
        rows, keys = min(LANES, length - key), prepared + 3 * key * width
        read_tile(tile, qkv + key * stride + size, stride, rows, width)
        rotate_tile(tile, rotary, key, 1.0)
        pack_down(keys, tile, width)
        pack_across(keys + area, tile, width)
        read_tile(tile, qkv + key * stride + 2 * size, stride, rows, width)
        pack_down(keys + 2 * area, tile, width)
        clear_tile(sums + 2 * key * width, 2 * width)

    for query in range(0, length, LANES):
        rows = min(LANES, length - query)
        read_tile(tile, qkv + query * stride, stride, rows, width)
        rotate_tile(tile, rotary, query, 1.0)
        pack_across(queries_across, tile, width)
        scale_tile(tile, splat(scale * LOG2_E), width)
        pack_down(queries, tile, width)
        read_tile(tile, out_grad + query * size, size, rows, width)
        read_tile(other, out + query * size, size, rows, width)
        pack_down(grads, tile, width)
        pack_across(grads_across, tile, width)
        expected = splat(0.0)
        for at in range(0, area, LANES):
            expected = expected + load(tile + at) * load(other + at)
        peak, share = load(softmax + 2 * query), one / load(softmax + 2 * query + LANES)
        clear_tile(tile, width)

        for key in range(starts[query] // LANES * LANES, stops[query + rows - 1], LANES):
            keys, key_sums = prepared + 3 * key * width, sums + 2 * key * width
            compare(weights, keys, queries, width)
            hide_unseen(weights, key, starts + query, stops + query, rows)
            compare(score_grads, keys + 2 * area, grads, width)
            for at in range(0, SQUARE, LANES):
                weight = exp2(load(weights + at) - peak, square) * share
                store(weights + at, weight)
                store(score_grads + at, weight * (load(score_grads + at) - expected))
            pack_down(square, score_grads, LANES)
            mix(tile, one, keys + area, square, width)
            # Keys move into the lanes. The spare lanes of a last tile are no queries, and add nothing.
            for target, source, factor in (
                (key_sums, score_grads, queries_across),
                (key_sums + area, weights, grads_across),
            ):
                read_tile(turned, source, LANES, LANES, LANES)
                clear_tile(turned + rows * LANES, LANES - rows)
                pack_down(square, turned, LANES)
                mix(target, one, factor, square, width)
        scale_tile(tile, splat(scale), width)
        rotate_tile(tile, rotary, query, -1.0)
        write_tile(qkv_grad + query * stride, tile, stride, rows, width)

    for key in range(0, length, LANES):
        rows, key_sums = min(LANES, length - key), sums + 2 * key * width
        scale_tile(key_sums, splat(scale), width)
        rotate_tile(key_sums, rotary, key, -1.0)
        write_tile(qkv_grad + key * stride + size, key_sums, stride, rows, width)
        write_tile(qkv_grad + key * stride + 2 * size, key_sums + area, stride, rows, width)


@step
def _work(tensors: tuple[NDArray[Any], ...], layout: Layout, floats: Pointer, operands: Pointer) -> None:
    qkv, out, softmax, out_grad, qkv_grad = tensors
    ticket = take_ticket(address(layout[-1]))
    while ticket < len(layout[0]) * qkv.shape[2]:
        head, span, place = locate(qkv, layout, ticket)
        _differentiate_segment(
            address(qkv[span[0], 0, head]),
            address(out[span[0], head]),
            address(softmax[head]) + 2 * span[1],
            address(out_grad[span[0], head]),
            address(qkv_grad[span[0], 0, head]),
            place,
            floats,
            operands,
        )
        ticket = take_ticket(address(layout[-1]))


@kernel
def attend_backward(
    qkv: NDArray[Any],
    out: NDArray[Any],
    softmax: NDArray[np.float32],
    out_grad: NDArray[Any],
    qkv_grad: NDArray[Any],
    spans: NDArray[np.int64],
    intervals: NDArray[np.int32],
    angles: NDArray[np.float32],
    pairs: int,
    scale: float,
    tickets: NDArray[np.int64],
    floats: NDArray[np.float32],
    operands: NDArray[Any],
) -> None:
    """Fill `qkv_grad`. The other arguments are those of `attend`, with one span for each segment."""
    for thread in prange(len(floats)):
        tensors, layout = (
            (qkv, out, softmax, out_grad, qkv_grad),
            (spans, intervals, angles, pairs, scale, tickets),
        )
        _work(tensors, layout, address(floats[thread]), address(operands[thread]))
