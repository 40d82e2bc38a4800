"""What kernels can do with vectors of floats.

The element type behind a pointer says how numbers are stored there: float32 as themselves, uint16 as bf16,
and uint32 as a pair of bf16, which is what the bf16 dot product reads.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from lozenge.model.kernels.vectors import (
    FLOAT,
    FLOATS,
    LANES,
    ROWS,
    VECTOR,
    WORD,
    WORDS,
    Emitter,
    Pointer,
    Vector,
    operation,
)

# How many features `transpose_in` and `transpose_out` move at a time.
STRIP = 8


@operation(lambda array: types.CPointer(array.dtype))
def address(emit: Emitter, array: Any) -> Pointer:
    """An array's first element. Unlike arrays, pointers cost no reference counting in a hot loop."""
    return emit.context.make_array(emit.types[0])(emit.context, emit.builder, array).data


@operation(lambda pointer: pointer)
def _advance(emit: Emitter, pointer: Pointer, elements: Any) -> Pointer:
    return emit.gep(pointer, [elements])


@operation(types.int64)
def take_ticket(emit: Emitter, counter: Pointer) -> Any:
    """Add one to a counter that threads share, and return what it was."""
    return emit.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")


@operation(types.int64)
def packing(emit: Emitter, pointer: Pointer) -> Any:
    """How many numbers each element holds. It is a constant, so a branch on it is free."""
    return ir.IntType(64)(2 if emit.types[0].dtype == types.uint32 else 1)


@operation(types.int64)
def bytes_of(emit: Emitter, pointer: Pointer) -> Any:
    """The size of an element, as a constant."""
    return ir.IntType(64)(emit.types[0].dtype.bitwidth // 8)


@operation(VECTOR)
def splat(emit: Emitter, number: Any) -> Vector:
    return emit.broadcast(emit.context.cast(emit.builder, number, emit.types[0], types.float32))


@operation(VECTOR)
def load(emit: Emitter, pointer: Pointer) -> Vector:
    return emit.widened(emit.read(pointer))


@operation(types.void)
def store(emit: Emitter, pointer: Pointer, value: Vector) -> None:
    """Store LANES numbers side by side."""
    emit.write(pointer, emit.narrowed(value, pointer))


@operation(types.void)
def store_two(emit: Emitter, pointer: Pointer, first: Vector, second: Vector) -> None:
    """Store two vectors as consecutive terms of a product: one after the other, or paired lane by lane."""
    if pointer.type.pointee == FLOAT:
        emit.write(pointer, first)
        emit.write(emit.at(pointer, LANES), second)
    else:
        low, high = (
            emit.lshr(emit.rounded(first), WORDS(16)),
            emit.and_(emit.rounded(second), WORDS(-65536)),
        )
        emit.write(pointer, emit.or_(low, high))


@operation(VECTOR)
def maximum(emit: Emitter, a: Vector, b: Vector) -> Vector:
    return emit.larger(a, b)


@operation(types.float32)
def add_lanes(emit: Emitter, value: Vector) -> Any:
    return emit.fold(value, emit.fadd)


@operation(types.float32)
def largest_lane(emit: Emitter, value: Vector) -> Any:
    return emit.fold(value, emit.larger)


@operation(types.void)
def prefetch(emit: Emitter, pointer: Pointer) -> None:
    emit.prefetch(pointer, level=1)


@operation(VECTOR)
def gelu(emit: Emitter, x: Vector) -> Vector:
    """Within 2e-5. GELU is max(x, 0) less a bump in |x|, which has died away by `reach`."""
    reach = 4.8
    bump = np.vectorize(lambda t: (t + reach / 2) * math.erfc((t + reach / 2) / math.sqrt(2)) / 2)
    distance = emit.invoke(f"llvm.fabs.v{LANES}f32", x)
    near = emit.select(emit.fcmp_ordered("<", distance, FLOATS(reach)), distance, FLOATS(reach))
    fit = emit.polynomial(bump, 10, reach / 2, emit.fsub(near, FLOATS(reach / 2)))
    return emit.fsub(emit.larger(FLOATS(0.0), x), fit)


@operation(VECTOR)
def keep_between(
    emit: Emitter, value: Vector, index: Any, start: Pointer, stop: Pointer, fill: Vector
) -> Vector:
    """`value` in the lanes where start <= index < stop, and `fill` in the others."""
    indices = emit.broadcast(emit.trunc(index, WORD))
    after, before = (
        emit.icmp_signed(">=", indices, emit.read(start)),
        emit.icmp_signed("<", indices, emit.read(stop)),
    )
    return emit.select(emit.and_(after, before), value, fill)


@operation(VECTOR)
def exp2(emit: Emitter, x: Vector, destination: Pointer) -> Vector:
    """2 ** x for x <= 0, as accurately as `destination` can store it.

    Results below 2 ** -60 are exactly zero: masked keys then add nothing, and no slow denormal arises.
    """
    degree = 5 if destination.type.pointee == FLOAT else 3
    x = emit.select(emit.fcmp_ordered("<", x, FLOATS(-60.0)), FLOATS(-127.0), x)
    # Adding this rounds x to an integer and leaves it, biased as an exponent, in the low bits.
    rounder = FLOATS(1.5 * 2**23 + 127)
    shifted = emit.fadd(x, rounder)
    fraction = emit.fsub(x, emit.fsub(shifted, rounder))
    result = emit.polynomial(np.exp2, degree, 0.5, fraction)
    return emit.fmul(result, emit.bitcast(emit.shl(emit.bitcast(shifted, WORDS), WORDS(23)), FLOATS))


@operation(types.void)
def transpose_in(emit: Emitter, vectors: Pointer, matrix: Pointer, stride: Any, rows: Any) -> None:
    """Turn STRIP columns of up to LANES matrix rows into STRIP vectors. Spare lanes repeat the last row."""
    strips = [emit.read(emit.row(matrix, row, stride, rows), STRIP) for row in range(LANES)]
    group = LANES // STRIP
    parts = [emit.widened(emit.join(strips[at : at + group])) for at in range(0, LANES, group)]
    for _ in range(STRIP.bit_length() - 1):
        neighbours = list(zip(parts[::2], parts[1::2], strict=True))
        parts = [emit.pick(a, b, range(odd, 2 * LANES, 2)) for odd in (0, 1) for a, b in neighbours]
    for column, part in enumerate(parts):
        emit.write(emit.at(vectors, column, LANES), part)


@operation(types.void)
def transpose_out(emit: Emitter, matrix: Pointer, vectors: Pointer, stride: Any, rows: Any) -> None:
    """The inverse of `transpose_in`."""
    parts = [emit.read(emit.at(vectors, column, LANES)) for column in range(STRIP)]
    zipped = [lane + side for lane in range(LANES) for side in (0, LANES)]
    for _ in range(STRIP.bit_length() - 1):
        opposites = zip(parts[: STRIP // 2], parts[STRIP // 2 :], strict=True)
        parts = [emit.pick(a, b, half) for a, b in opposites for half in (zipped[:LANES], zipped[LANES:])]
    strips = [strip for part in parts for strip in emit.cut(emit.narrowed(part, matrix), STRIP)]
    # Backwards, so that the last row's own values overwrite those of the spare lanes.
    for row in reversed(range(LANES)):
        emit.write(emit.row(matrix, row, stride, rows), strips[row])


class _BFloat(ir.Type):
    """LLVM's bf16, which llvmlite has no name for."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16_REGISTER = ir.VectorType(_BFloat(), 32)


def _multiply_add(emit: Emitter, total: Any, a: Any, b: Any) -> Any:
    if a.type.element == FLOAT:
        return emit.fma(a, b, total)
    sums = []
    for part, *pairs in zip(*(emit.cut(whole, 16) for whole in (total, a, b)), strict=True):
        factors = (emit.bitcast(words, _BF16_REGISTER) for words in pairs)
        sums.append(emit.invoke("llvm.x86.avx512bf16.dpbf16ps.512", part, *factors))
    return emit.join(sums)


@operation(types.void)
def multiply_rows(
    emit: Emitter,
    out: Pointer,
    carry: Vector,
    a: Pointer,
    row_step: Any,
    term_step: Any,
    b: Pointer,
    terms: Any,
) -> None:
    """For ROWS vectors: out[r] = carry * out[r] + sum over t of a[r * row_step + t * term_step] * b[t].

    With a `carry` of None, what `out` held is not read.
    """
    fresh = emit.types[1] == types.none
    targets = [emit.at(out, row, LANES) for row in range(ROWS)]
    totals = [
        cgutils.alloca_once_value(emit.builder, FLOATS(0.0) if fresh else emit.fmul(emit.read(target), carry))
        for target in targets
    ]
    with cgutils.for_range(emit.builder, terms) as loop:
        vector = emit.read(emit.at(b, loop.index, LANES))
        scalars = emit.at(a, emit.mul(loop.index, term_step))
        for row, total in enumerate(totals):
            scalar = emit.broadcast(emit.load(emit.at(scalars, row_step, row)))
            emit.store(_multiply_add(emit, emit.load(total), scalar, vector), total)
    for target, total in zip(targets, totals, strict=True):
        emit.write(target, emit.load(total))


def _define_operator(python_operator: Callable[[Any, Any], Any], instruction: str) -> None:
    @operation(VECTOR)
    def apply(emit: Emitter, a: Vector, b: Vector) -> Vector:
        return getattr(emit, instruction)(a, b)

    @overload(python_operator, strict=False)
    def choose(a: Any, b: Any) -> Any:
        if a == VECTOR and b == VECTOR:
            return lambda a, b: apply(a, b)
        if python_operator is operator.add and isinstance(a, types.CPointer):
            return lambda a, b: _advance(a, b)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
