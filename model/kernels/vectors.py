"""Explicit vectors for numba, which on its own will not keep a tile of a matrix product in registers.

A vector is LANES floats. LLVM splits it into whatever registers the processor has, so one source serves
AVX-512, AVX2 and NEON.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

Pointer = Any
Vector = Any

# Of the processor that numba compiles for.
FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
HAS_BF16_DOT = "+avx512bf16" in FEATURES
HAS_WHOLE_DOT = "+avx512vnni" in FEATURES
# ROWS vectors of running sums fill half the register file.
LANES, ROWS = (32, 8) if "+avx512f" in FEATURES else (16, 4)

FLOAT, WORD = ir.FloatType(), ir.IntType(32)
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(WORD, LANES)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("lozenge_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


class Emitter:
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

    def larger(self, a: Any, b: Any) -> Any:
        """`b`, if either is NaN."""
        return self.select(self.fcmp_ordered(">", a, b), a, b)

    def fold(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        while value.type.count > 1:
            value = combine(*self.cut(value, value.type.count // 2))
        return self.extract_element(value, WORD(0))

    def polynomial(self, function: Callable[[Any], Any], degree: int, reach: float, x: Any) -> Any:
        """Close to `function` of x, between -reach and reach."""
        fit = np.polynomial.Chebyshev.interpolate(function, degree, [-reach, reach])
        result, *lower = (
            FLOATS(float(each)) for each in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]
        )
        for coefficient in lower:
            result = self.fma(result, x, coefficient)
        return result

    def pick(self, a: Any, b: Any, lanes: range | list[int]) -> Any:
        return self.shuffle_vector(a, b, ir.VectorType(WORD, len(lanes))(list(lanes)))

    def join(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [self.pick(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def cut(self, whole: Any, size: int) -> list[Any]:
        return [self.pick(whole, whole, range(at, at + size)) for at in range(0, whole.type.count, size)]

    def broadcast(self, scalar: Any) -> Any:
        single = self.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, WORD(0))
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

    def prefetch(self, pointer: Any, level: int) -> None:
        """Into the cache of that level. An address that does not exist is ignored."""
        byte = self.bitcast(pointer, ir.IntType(8).as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [byte.type, WORD, WORD, WORD])
        function = cgutils.get_or_insert_function(self.module, signature, "llvm.prefetch.p0")
        self.call(function, [byte, WORD(0), WORD(4 - level), WORD(1)])

    def widened(self, stored: Any) -> Any:
        if stored.type.element == FLOAT:
            return stored
        return self.bitcast(self.shl(self.zext(stored, WORDS), WORDS(16)), FLOATS)

    def rounded(self, floats: Any) -> Any:
        """Words whose top halves are the nearest bf16 values."""
        return self.add(self.bitcast(floats, WORDS), WORDS(0x8000))

    def narrowed(self, floats: Any, pointer: Any) -> Any:
        if pointer.type.pointee == FLOAT:
            return floats
        return self.trunc(self.lshr(self.rounded(floats), WORDS(16)), ir.VectorType(ir.IntType(16), LANES))

    def row(self, pointer: Any, row: int, stride: Any, rows: Any) -> Any:
        """Row `row`, or the last row that exists."""
        index = rows.type(row)
        index = self.select(self.icmp_signed("<", index, rows), index, self.sub(rows, rows.type(1)))
        return self.at(pointer, self.mul(index, stride))


def operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits instructions into one that compiled kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(Emitter(context, builder, signature.args), *arguments)
            return context.get_dummy_value() if value is None else value

        @wraps(emit)
        def typer(_: Any, *argument_types: Any) -> Any:
            returned = result if isinstance(result, types.Type) else result(argument_types[0])
            return returned(*map(types.unliteral, argument_types)), generate

        return intrinsic(typer)

    return decorate
