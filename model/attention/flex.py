"""The CUDA back end: flex_attention under a block mask that is built directly, compiled with its whole block."""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lozenge.model.attention import Attend
from lozenge.model.config import Config
from lozenge.model.packing import PackedBatch
from lozenge.model.transfers import upload

BLOCK = 128
MAX_COMPILATIONS = 64
MIN_HEAD_WIDTH = 16  # the least that Triton's matrix product takes

# Whoever asks for fp32 wants its accuracy.
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")


def in_whole_blocks(tokens: int) -> int:
    # Dynamo compiles again for a dimension of one, so there are never fewer than two blocks.
    return max(-(-tokens // BLOCK), 2) * BLOCK


def token_layout(batch: PackedBatch, config: Config) -> NDArray[np.int32]:
    """A row for each token of a whole number of blocks: its position, then each direction's first key and stop."""
    intervals = batch.key_intervals(config.attention).reshape(-1, len(batch))
    layout = np.zeros((in_whole_blocks(len(batch)), 1 + len(intervals)), np.int32)
    layout[: len(batch), 0] = batch.positions
    layout[: len(batch), 1:] = (intervals + batch.for_each_token(batch.starts)).T
    # A padding token sees only itself, so that no row of the softmax is empty.
    layout[len(batch) :, 1:] = np.arange(len(batch), len(layout))[:, None] + np.arange(len(intervals)) % 2
    return layout


def _block_tables(layout: Tensor, heads: int, backward: bool) -> list[Tensor]:
    """Counts and indices of the partial and the full blocks, by query and then, for `backward`, by key."""
    starts, stops = layout[:, 1:].T.reshape(-1, 2, len(layout) // BLOCK, BLOCK).unbind(1)
    (first_start, last_start), (first_stop, last_stop) = (
        each.aminmax(dim=-1, keepdim=True) for each in (starts, stops)
    )
    edges = torch.arange(0, len(layout), BLOCK, device=layout.device)
    # Every query sees itself, so the intervals of a block's queries join into one.
    visited = (edges + BLOCK > first_start) & (edges < last_stop)
    full = (edges >= last_start) & (edges + BLOCK <= first_stop)
    chosen = torch.stack([visited & ~full, full])  # [kind, direction, query block, key block]
    if backward:
        chosen = torch.cat([chosen, chosen.mT])
    counts, indices = chosen.sum(-1), chosen.argsort(dim=-1, descending=True, stable=True)
    return [
        table[kind, None].int().repeat_interleave(heads // len(starts), 1).clone()
        for kind in range(len(chosen))
        for table in (counts, indices)
    ]


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Without fullgraph, too many recompiles fall back silently to a kernel that stores every score.
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*arguments: object) -> Tensor:
        # Each shape of block, in each precision, is compiled apart, and a process may load many models.
        # DDP's splitting of graphs gains nothing within one block, and cannot split flex_attention.
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS, optimize_ddp=False):
            return compiled(*arguments)

    return call


def _of_any_size(tensor: Tensor, *dimensions: int) -> Tensor:
    """Only the counts of tokens and of blocks are left free, so that one compilation serves every batch."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dimensions))
    return tensor


class FlexAttention(Attend):
    name = "flex"

    def __init__(self, batch: PackedBatch, config: Config, rotary_frequencies: Tensor) -> None:
        self.heads, self.frequencies = config.heads, rotary_frequencies
        self.layout = _of_any_size(upload(token_layout(batch, config), rotary_frequencies.device), 0)
        self.read_layout()

    def read_layout(self) -> None:
        """All on the device, so that a CUDA graph can repeat it for another batch's layout."""
        tables = _block_tables(self.layout, self.heads, backward=torch.is_grad_enabled())
        self.blocks = [_of_any_size(table, *range(2, table.ndim)) for table in tables]
        angles = self.layout[:, 0, None] * self.frequencies.double()
        self.cos, self.sin = _of_any_size(angles.cos().float(), 0), _of_any_size(angles.sin().float(), 0)

    def mask(self) -> BlockMask:
        layout, count = self.layout, self.blocks[0].shape[-1]
        # Told to the compiler, which then has one free size, and knows that no block is cut short.
        torch._check(len(layout) == count * BLOCK)
        for size in (size for table in self.blocks for size in table.shape[2:]):
            torch._check(size == count)
        heads_each_way = self.heads // (layout.shape[1] // 2)

        def sees(_: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            column = 1 + 2 * (head // heads_each_way)
            return (key >= layout[query, column]) & (key < layout[query, column + 1])

        tables = [*self.blocks, None, None, None, None][:8]
        return BlockMask((len(layout), len(layout)), *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[arg-type,misc]

    def through(self, block: nn.Module, x: Tensor) -> Tensor:
        return _compiled(type(block).forward)(block, _of_any_size(x, 0), self)

    def __call__(self, qkv: Tensor, rotate: bool) -> Tensor:
        if torch.compiler.is_compiling():
            return self._attend(qkv, rotate)
        # A copy, of whole blocks, is one case to compile whatever `qkv` is a view of.
        padded = functional.pad(qkv, (0, 0, 0, 0, 0, 0, 0, len(self.layout) - len(qkv)))
        return _compiled(FlexAttention._attend)(self, _of_any_size(padded, 0), rotate)[: len(qkv)]

    def _attend(self, qkv: Tensor, rotate: bool) -> Tensor:
        mask, (tokens, _, _, width) = self.mask(), qkv.shape
        total = mask.seq_lengths[0]
        if tokens != total or width < MIN_HEAD_WIDTH:
            qkv = functional.pad(qkv, (0, max(MIN_HEAD_WIDTH - width, 0), 0, 0, 0, 0, 0, total - tokens))
        query, key, value = qkv.unbind(1)
        if rotate:
            query, key = self._rotated(query), self._rotated(key)
        query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
        if not qkv.is_cuda:
            # The CPU kernel, with which the block tables are tested, misreads views.
            query, key, value = (part.contiguous() for part in (query, key, value))
        attended = flex_attention(query, key, value, block_mask=mask, scale=width**-0.5)
        return attended[0, :, :tokens, :width].transpose(0, 1)

    def _rotated(self, x: Tensor) -> Tensor:
        cos, sin = self.cos[:, None], self.sin[:, None]
        pairs = cos.shape[-1]
        real, imaginary, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        turned = (real * cos - imaginary * sin, imaginary * cos + real * sin)
        return torch.cat([*(part.to(x.dtype) for part in turned), rest], -1)
