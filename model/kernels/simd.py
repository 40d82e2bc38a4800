"""Explicit vectors for numba, which on its own will not keep a tile of a matrix product in registers.

A vector is LANES floats. LLVM splits it into whatever registers the processor has, so one source serves
AVX-512, AVX2 and NEON. The element type behind a pointer says how numbers are stored there: float32 as
themselves, uint16 as bf16, and uint32 as a pair of bf16, which is what the bf16 dot product reads.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

Pointer = Any
Vector = Any

# Of the processor that numba compiles for.
FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
HAS_BF16_DOT = "+avx512bf16" in FEATURES
# ROWS vectors of running sums fill half the register file.
LANES, ROWS = (32, 8) if "+avx512f" in FEATURES else (16, 4)
# How many features `transpose_in` and `transpose_out` move at a time.
STRIP = 8

_FLOAT, _WORD = ir.FloatType(), ir.IntType(32)
_FLOATS, _WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_WORD, LANES)


class _VectorType(types.Type):
    pass


_vector = _VectorType("lozenge_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


class _Emitter:
    """LLVM's instruction builder, with the steps that the operations below share."""

    def __init__(self, context: Any, builder: Any, argument_types: Any) -> None:
        self.context, self.builder, self.types = context, builder, argument_types

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def invoke(self, name: str, *arguments: Any) -> Any:
        signature = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), arguments)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.invoke(f"llvm.fmuladd.v{LANES}f32", a, b, c)

    def pick(self, a: Any, b: Any, lanes: range | list[int]) -> Any:
        return self.shuffle_vector(a, b, ir.VectorType(_WORD, len(lanes))(list(lanes)))

    def join(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [self.pick(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def cut(self, whole: Any, size: int) -> list[Any]:
        return [self.pick(whole, whole, range(at, at + size)) for at in range(0, whole.type.count, size)]

    def broadcast(self, scalar: Any) -> Any:
        single = self.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _WORD(0))
        return self.pick(single, single, [0] * LANES)

    def at(self, pointer: Any, index: Any, stride: int = 1) -> Any:
        index = ir.IntType(64)(index) if isinstance(index, int) else index
        return self.gep(pointer, [self.mul(index, index.type(stride))])

    def read(self, pointer: Any, count: int = LANES) -> Any:
        return self.load(
            self.bitcast(pointer, ir.VectorType(pointer.type.pointee, count).as_pointer()), align=2
        )

    def write(self, pointer: Any, value: Any) -> None:
        self.store(value, self.bitcast(pointer, value.type.as_pointer()), align=2)

    def widened(self, stored: Any) -> Any:
        if stored.type.element == _FLOAT:
            return stored
        return self.bitcast(self.shl(self.zext(stored, _WORDS), _WORDS(16)), _FLOATS)

    def rounded(self, floats: Any) -> Any:
        """Words whose top halves are the nearest bf16 values."""
        return self.add(self.bitcast(floats, _WORDS), _WORDS(0x8000))

    def narrowed(self, floats: Any, pointer: Any) -> Any:
        if pointer.type.pointee == _FLOAT:
            return floats
        return self.trunc(self.lshr(self.rounded(floats), _WORDS(16)), ir.VectorType(ir.IntType(16), LANES))

    def row(self, pointer: Any, row: int, stride: Any, rows: Any) -> Any:
        """Row `row`, or the last row that exists."""
        index = rows.type(row)
        index = self.select(self.icmp_signed("<", index, rows), index, self.sub(rows, rows.type(1)))
        return self.at(pointer, self.mul(index, stride))


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits instructions into one that compiled kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(_Emitter(context, builder, signature.args), *arguments)
            return context.get_dummy_value() if value is None else value

        @wraps(emit)
        def typer(_: Any, *argument_types: Any) -> Any:
            returned = result if isinstance(result, types.Type) else result(argument_types[0])
            return returned(*map(types.unliteral, argument_types)), generate

        return intrinsic(typer)

    return decorate


@_operation(lambda array: types.CPointer(array.dtype))
def address(emit: _Emitter, array: Any) -> Pointer:
    """An array's first element. Unlike arrays, pointers cost no reference counting in a hot loop."""
    return emit.context.make_array(emit.types[0])(emit.context, emit.builder, array).data


@_operation(lambda pointer: pointer)
def _advance(emit: _Emitter, pointer: Pointer, elements: Any) -> Pointer:
    return emit.gep(pointer, [elements])


@_operation(types.int64)
def take_ticket(emit: _Emitter, counter: Pointer) -> Any:
    """Add one to a counter that threads share, and return what it was."""
    return emit.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")


@_operation(types.int64)
def packing(emit: _Emitter, pointer: Pointer) -> Any:
    """How many numbers each element holds. It is a constant, so a branch on it is free."""
    return ir.IntType(64)(2 if emit.types[0].dtype == types.uint32 else 1)


@_operation(_vector)
def splat(emit: _Emitter, number: Any) -> Vector:
    return emit.broadcast(emit.context.cast(emit.builder, number, emit.types[0], types.float32))


@_operation(_vector)
def load(emit: _Emitter, pointer: Pointer) -> Vector:
    return emit.widened(emit.read(pointer))


@_operation(types.void)
def store(emit: _Emitter, pointer: Pointer, value: Vector) -> None:
    """Store LANES numbers side by side."""
    emit.write(pointer, emit.narrowed(value, pointer))


@_operation(types.void)
def store_two(emit: _Emitter, pointer: Pointer, first: Vector, second: Vector) -> None:
    """Store two vectors as consecutive terms of a product: one after the other, or paired lane by lane."""
    if pointer.type.pointee == _FLOAT:
        emit.write(pointer, first)
        emit.write(emit.at(pointer, LANES), second)
    else:
        low, high = (
            emit.lshr(emit.rounded(first), _WORDS(16)),
            emit.and_(emit.rounded(second), _WORDS(-65536)),
        )
        emit.write(pointer, emit.or_(low, high))


@_operation(_vector)
def maximum(emit: _Emitter, a: Vector, b: Vector) -> Vector:
    return emit.select(emit.fcmp_ordered(">", a, b), a, b)


@_operation(types.float32)
def add_lanes(emit: _Emitter, value: Vector) -> Any:
    while value.type.count > 1:
        value = emit.fadd(*emit.cut(value, value.type.count // 2))
    return emit.extract_element(value, _WORD(0))


@_operation(_vector)
def keep_between(
    emit: _Emitter, value: Vector, index: Any, start: Pointer, stop: Pointer, fill: Vector
) -> Vector:
    """`value` in the lanes where start <= index < stop, and `fill` in the others."""
    indices = emit.broadcast(emit.trunc(index, _WORD))
    after, before = (
        emit.icmp_signed(">=", indices, emit.read(start)),
        emit.icmp_signed("<", indices, emit.read(stop)),
    )
    return emit.select(emit.and_(after, before), value, fill)


@_operation(_vector)
def exp2(emit: _Emitter, x: Vector, destination: Pointer) -> Vector:
    """2 ** x for x <= 0, as accurately as `destination` can store it.

    Results below 2 ** -60 are exactly zero: masked keys then add nothing, and no slow denormal arises.
    """
    degree = 5 if destination.type.pointee == _FLOAT else 3
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, [-0.5, 0.5]).convert(
        kind=np.polynomial.Polynomial
    )
    x = emit.select(emit.fcmp_ordered("<", x, _FLOATS(-60.0)), _FLOATS(-127.0), x)
    # Adding this rounds x to an integer and leaves it, biased as an exponent, in the low bits.
    rounder = _FLOATS(1.5 * 2**23 + 127)
    shifted = emit.fadd(x, rounder)
    fraction = emit.fsub(x, emit.fsub(shifted, rounder))
    result = _FLOATS(float(fit.coef[-1]))
    for coefficient in fit.coef[-2::-1]:
        result = emit.fma(result, fraction, _FLOATS(float(coefficient)))
    return emit.fmul(result, emit.bitcast(emit.shl(emit.bitcast(shifted, _WORDS), _WORDS(23)), _FLOATS))


@_operation(types.void)
def transpose_in(emit: _Emitter, vectors: Pointer, matrix: Pointer, stride: Any, rows: Any) -> None:
    """Turn STRIP columns of up to LANES matrix rows into STRIP vectors. Spare lanes repeat the last row."""
    strips = [emit.read(emit.row(matrix, row, stride, rows), STRIP) for row in range(LANES)]
    group = LANES // STRIP
    parts = [emit.widened(emit.join(strips[at : at + group])) for at in range(0, LANES, group)]
    for _ in range(STRIP.bit_length() - 1):
        neighbours = list(zip(parts[::2], parts[1::2], strict=True))
        parts = [emit.pick(a, b, range(odd, 2 * LANES, 2)) for odd in (0, 1) for a, b in neighbours]
    for column, part in enumerate(parts):
        emit.write(emit.at(vectors, column, LANES), part)


@_operation(types.void)
def transpose_out(emit: _Emitter, matrix: Pointer, vectors: Pointer, stride: Any, rows: Any) -> None:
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


def _multiply_add(emit: _Emitter, total: Any, a: Any, b: Any) -> Any:
    if a.type.element == _FLOAT:
        return emit.fma(a, b, total)
    sums = []
    for part, *pairs in zip(*(emit.cut(whole, 16) for whole in (total, a, b)), strict=True):
        factors = (emit.bitcast(words, _BF16_REGISTER) for words in pairs)
        sums.append(emit.invoke("llvm.x86.avx512bf16.dpbf16ps.512", part, *factors))
    return emit.join(sums)


@_operation(types.void)
def multiply_rows(
    emit: _Emitter,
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
        cgutils.alloca_once_value(
            emit.builder, _FLOATS(0.0) if fresh else emit.fmul(emit.read(target), carry)
        )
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
    @_operation(_vector)
    def apply(emit: _Emitter, a: Vector, b: Vector) -> Vector:
        return getattr(emit, instruction)(a, b)

    @overload(python_operator, strict=False)
    def choose(a: Any, b: Any) -> Any:
        if a == _vector and b == _vector:
            return lambda a, b: apply(a, b)
        if python_operator is operator.add and isinstance(a, types.CPointer):
            return lambda a, b: _advance(a, b)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
