"""Stand-ins for `Projection` and `Norm` that run inference faster on a CPU."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lozenge.model.checkpoint import quantise_rows
from lozenge.model.kernels import projection, rows
from lozenge.model.kernels.bridge import as_array, share_threads
from lozenge.model.kernels.vectors import LANES, ROWS
from lozenge.model.kernels.whole_numbers import PAIRS_TERMS, RUN
from lozenge.model.network import NORM_EPSILON, Block, Norm, Projection

# A thread holds a block of rows in its level 2 cache while all the weights pass by.
BLOCK_BYTES, LEAST_BLOCK_ROWS = 256 * 1024, 128
# Each projection of a block, after the norm that feeds it.
_STAGES = [("attention_norm", "qkv"), ("", "attention_out"), ("ffn_norm", "ffn_in"), ("", "ffn_out")]


def _added(y: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return y
    if y.shape[1] % LANES:
        return residual.add_(y)
    rows.accumulate(as_array(residual), as_array(y))
    return residual


@lru_cache(maxsize=32)
def _scratch(
    caller: int, threads: int, block_rows: int, width: int, dtype: torch.dtype
) -> list[NDArray[Any]]:
    """Kept for each calling thread. From torch, which aligns it to cache lines."""
    sizes = (
        (block_rows * width, dtype),
        (ROWS * LANES + width + block_rows, torch.float32),
        (block_rows, torch.int32),
    )
    return [torch.zeros(threads, size, dtype=kind).numpy() for size, kind in sizes]


class PackedProjection(nn.Module):
    """oneDNN's product, with the weights laid out for it once and the bias and GELU fused in.

    These are the operators that torch's own compiler emits. On AMD processors they also double the fp32
    speed of `functional.linear`, which goes to MKL.
    """

    def __init__(self, source: Projection, dtype: torch.dtype) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(source.weight.detach().to(dtype), None)
        self.bias = source.bias.detach().to(dtype)
        self.activation: tuple[str, list[float], str] = (
            ("gelu", [], "none") if source.gelu else ("none", [], "")
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.bias.dtype)
        return _added(
            torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, *self.activation), residual
        )


class WholeProjection(nn.Module):
    """A product in int16 or int8, with the norm, bias, GELU and residual sum fused in. Its results are bf16."""

    def __init__(self, source: Projection, dtype: torch.dtype, norm: Norm | None) -> None:
        super().__init__()
        weight = source.weight.detach()
        columns, features = weight.shape
        self.bias, self.gelu = as_array(source.bias), source.gelu
        self.norm = as_array(torch.stack([norm.weight, norm.bias]) if norm else torch.empty(0, features))
        self.dtype = torch.int16 if dtype == torch.int16 else torch.uint8
        self.trios = features // (3 * RUN) if dtype == torch.int16 and PAIRS_TERMS else 0
        if dtype == torch.int16:
            tiles = np.empty((columns // ROWS, features // RUN, ROWS, RUN), np.int16)
            scales, terms = np.empty(columns, np.float32), np.empty(columns, np.int32)
            projection.quantise_weights(as_array(weight), tiles, scales, terms, self.trios)
            values = tiles.swapaxes(1, 2).reshape(columns, features)
        else:
            values, scales = map(as_array, quantise_rows(weight))
            terms = values.sum(1, dtype=np.int32)
        words = torch.from_numpy(values).view(torch.int32).unflatten(0, (-1, LANES)).mT
        order, paired = np.arange(words.shape[1]), self.trios * 3 * RUN // 2
        order[:paired] = order[:paired].reshape(-1, 3, RUN // 2).mT.flatten()
        panels = words.index_select(1, torch.from_numpy(order))
        self.weights = as_array(panels), scales, terms
        self.block_rows = max(BLOCK_BYTES // (features * dtype.itemsize) // ROWS * ROWS, LEAST_BLOCK_ROWS)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = torch.empty(len(x), len(self.bias), dtype=torch.bfloat16) if residual is None else residual
        threads, (count, width) = share_threads(), x.shape
        # With few rows, threads share blocks, and each reads less of the weights.
        side_by_side = min(threads, max(count // LEAST_BLOCK_ROWS, 1))
        blocks = -(-count // (self.block_rows * side_by_side)) * side_by_side
        projection.project(
            as_array(x.contiguous()),
            self.norm,
            NORM_EPSILON,
            *self.weights,
            self.bias,
            as_array(out),
            self.trios,
            self.gelu,
            np.zeros((blocks, 8), np.int64),
            *_scratch(threading.get_ident(), threads, self.block_rows, width, self.dtype),
        )
        return out


class FusedNorm(nn.Module):
    """Normalises in fp32 and stores in the precision of the product that follows."""

    def __init__(self, norm: Norm, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.dtype = as_array(norm.weight), as_array(norm.bias), dtype

    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape, dtype=self.dtype)
        share_threads()
        rows.normalise(as_array(x), self.weight, self.bias, NORM_EPSILON, as_array(out))
        return out


def tune(block: Block, dtype: torch.dtype) -> None:
    """Put faster modules in the block's place, where there are any. They add to the residual stream in place."""
    share_threads()
    for norm_name, name in _STAGES:
        norm, source = getattr(block, norm_name, None), getattr(block, name)
        fits = not any(size % RUN for size in source.weight.shape)
        if fits and not dtype.is_floating_point:
            faster: nn.Module = WholeProjection(source, dtype, norm)
            faster_norm: nn.Module | None = nn.Identity()
        else:
            stored = dtype if dtype.is_floating_point else torch.float32
            faster = PackedProjection(source, stored) if _can_pack(stored) else source.to(stored)
            faster_norm = FusedNorm(norm, stored) if norm and fits and stored != torch.float16 else norm
        setattr(block, name, faster)
        if norm:
            setattr(block, norm_name, faster_norm)


def _can_pack(dtype: torch.dtype) -> bool:
    # Arm builds of oneDNN choose layouts in their own way, and `functional.linear` already uses them.
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    bf16 = x86 and dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bf16 or (x86 and dtype == torch.float32)
