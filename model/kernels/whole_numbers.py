"""A tile of a matrix product in whole numbers. A word is two int16 or four 8-bit terms of a sum.

AMD's cores have two pipes that multiply and two more that only add. Winograd's inner product (1968),

    a1 w1 + a2 w2 = (a1 + w2) (a2 + w1) - a1 a2 - w1 w2,

trades one multiplication for two additions; the last two terms belong to a row and to a column, and are
summed beforehand. With two terms in three paired in this way all four pipes are busy, and int16 runs at one
and a half times the multipliers' peak. Sums wrap around, so the result is exact whenever it fits 32 bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from lozenge.model.kernels.vectors import (
    FEATURES,
    FLOATS,
    HAS_WHOLE_DOT,
    LANES,
    ROWS,
    WORD,
    WORDS,
    Emitter,
    Pointer,
    Vector,
    operation,
)

# Only AMD's processors have SSE4a.
PAIRS_TERMS = HAS_WHOLE_DOT and "+sse4a" in FEATURES
# A tile's inputs lie as [run, row, RUN terms], so that every row is at a fixed distance from one address.
# Of a trio of runs, the first two are paired with each other, and the third is multiplied as it is.
RUN = 32

_WORDS_AHEAD, _WORDS_IN_LINE = 768, 16
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


@operation(types.void)
def store_whole(emit: Emitter, pointer: Pointer, value: Vector) -> None:
    """Adding 1.5 * 2 ** 23 rounds a float to a whole number, and leaves that in its low bits."""
    words = emit.bitcast(emit.fadd(value, FLOATS(1.5 * 2**23)), WORDS)
    emit.write(pointer, emit.trunc(words, ir.VectorType(pointer.type.pointee, LANES)))


def _dot(emit: Emitter, total: Any, a: Any, b: Any, bytewise: bool) -> Any:
    """Add to each lane of `total` the products of the terms in that lane's words."""
    if HAS_WHOLE_DOT:
        # As text, which LLVM may not reorder: it would hoist every load, and run out of registers.
        binding.initialize_native_asmparser()
        register = ir.VectorType(WORD, 16)
        signature = ir.FunctionType(register, [register] * 3)
        text = f"{'vpdpbusd' if bytewise else 'vpdpwssd'} $3, $2, $0"
        parts = zip(*(emit.cut(whole, 16) for whole in (total, a, b)), strict=True)
        return emit.join([emit.asm(signature, text, "=v,0,v,v", each, side_effect=True) for each in parts])
    assert not bytewise
    terms = 2 * total.type.count
    halves, wide = ir.VectorType(ir.IntType(16), terms), ir.VectorType(WORD, terms)
    products = emit.mul(*(emit.sext(emit.bitcast(each, halves), wide) for each in (a, b)))
    return emit.add(total, emit.add(*(emit.pick(products, products, range(odd, terms, 2)) for odd in (0, 1))))


@operation(types.int32)
def paired_term(emit: Emitter, row: Pointer, trios: Any) -> Any:
    """What pairing leaves over of one row of a tile."""
    register = ir.VectorType(WORD, RUN // 2)
    row, total = emit.bitcast(row, WORD.as_pointer()), cgutils.alloca_once_value(emit.builder, register(0))
    with cgutils.for_range(emit.builder, trios) as loop:
        trio = emit.at(row, loop.index, 3 * ROWS * register.count)
        first, second = (
            emit.read(emit.at(trio, run, ROWS * register.count), register.count) for run in (0, 1)
        )
        emit.store(_dot(emit, emit.load(total), first, second, bytewise=False), total)
    return emit.fold(emit.load(total), emit.add)


@operation(types.void)
def multiply_whole(
    emit: Emitter,
    sums: Pointer,
    inputs: Pointer,
    row_terms: Pointer,
    weights: Pointer,
    column_terms: Pointer,
    words: Any,
    trios: Any,
    ahead: Pointer,
    pace: Any,
) -> None:
    """ROWS vectors of `sums`, from as many rows of `words` words and a panel of [word, LANES] weights.

    The panel's first words are in the order in which `trios` trios read them. For int16, the terms are those
    that pairing leaves over. For 8 bits, they are each row's zero and each column's sum. Meanwhile, `pace`
    words from `ahead` on are fetched for each word that is multiplied.
    """
    bytewise = inputs.type.pointee.width == 8
    run_words = RUN * inputs.type.pointee.width // 32
    inputs = emit.bitcast(inputs, WORD.as_pointer())
    columns = emit.read(column_terms)
    combine = emit.mul if bytewise else emit.add
    totals = [
        cgutils.alloca_once_value(
            emit.builder, emit.neg(combine(emit.broadcast(emit.load(emit.at(row_terms, row))), columns))
        )
        for row in range(ROWS)
    ]

    def scalars(word: Any, runs: int) -> Callable[..., Any]:
        """Reads a row's word in a loop that goes through `runs` runs side by side, and fetches ahead for it."""
        coming = emit.at(emit.at(inputs, word, runs * ROWS), _WORDS_AHEAD)
        for line in range(0, runs * ROWS, _WORDS_IN_LINE):
            emit.prefetch(emit.at(coming, line), level=1)
        start = emit.at(emit.at(inputs, word), emit.and_(word, word.type(-run_words)), runs * ROWS - 1)
        return lambda row, run=0: emit.broadcast(emit.load(emit.at(start, (run * ROWS + row) * run_words)))

    def add_products(total: Any, a: Any, b: Any) -> None:
        emit.store(_dot(emit, emit.load(total), a, b, bytewise), total)

    def add_halves(a: Any, b: Any) -> Any:
        return emit.bitcast(emit.add(emit.bitcast(a, _HALVES), emit.bitcast(b, _HALVES)), WORDS)

    paired = emit.mul(trios, trios.type(run_words))
    if PAIRS_TERMS and not bytewise:
        with cgutils.for_range(emit.builder, paired) as loop:
            scalar, panel = scalars(loop.index, 3), emit.at(weights, loop.index, 3 * LANES)
            emit.prefetch(emit.at(ahead, emit.mul(loop.index, pace), 3), level=2)
            first, second, third = (emit.read(emit.at(panel, run, LANES)) for run in range(3))
            for row, total in enumerate(totals):
                add_products(total, add_halves(scalar(row), second), add_halves(scalar(row, 1), first))
                # The two kinds take turns, and on distant rows, so that neither waits for the other.
                distant = (row + ROWS // 2) % ROWS
                add_products(totals[distant], scalar(distant, 2), third)
    with cgutils.for_range(emit.builder, words, emit.mul(paired, paired.type(3))) as loop:
        scalar, vector = scalars(loop.index, 1), emit.read(emit.at(weights, loop.index, LANES))
        emit.prefetch(emit.at(ahead, emit.mul(loop.index, pace)), level=2)
        for row, total in enumerate(totals):
            add_products(total, scalar(row), vector)
    for row, total in enumerate(totals):
        emit.write(emit.at(sums, row, LANES), emit.sitofp(emit.load(total), FLOATS))
