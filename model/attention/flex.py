"""The CUDA back end: one compiled flex_attention call a layer, under a block mask that is built directly."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lozenge.model.config import Config
from lozenge.model.packing import PackedBatch

BLOCK = 128
MAX_KERNELS = 64
MIN_HEAD_WIDTH = 16  # the least that Triton's matrix product takes


def padded_intervals(batch: PackedBatch, config: Config) -> NDArray[np.int32]:
    """Key intervals counted from the start of the batch, for a whole number of blocks."""
    # Dynamo compiles again for a dimension of one, so there are never fewer than two blocks.
    total = max(-(-len(batch) // BLOCK), 2) * BLOCK
    real = batch.key_intervals(config.attention) + batch.for_each_token(batch.starts)
    # A padding token sees only itself, so that no row of the softmax is empty.
    padding = np.arange(len(batch), total) + np.array([[0], [1]])
    return np.concatenate([real, np.broadcast_to(padding, (len(real), *padding.shape))], -1).astype(np.int32)


def block_mask(intervals: NDArray[np.int32], heads: int, device: torch.device, backward: bool) -> BlockMask:
    """The mask for [direction, (start, stop), token] intervals, without evaluating any query-key pair."""
    directions, _, total = intervals.shape
    starts, stops = intervals.reshape(directions, 2, -1, BLOCK).swapaxes(0, 1)
    edges = np.arange(0, total, BLOCK)
    # Every query sees itself, so the intervals of a block's queries join into one.
    visited = (edges + BLOCK > starts.min(-1)[..., None]) & (edges < stops.max(-1)[..., None])
    full = (edges >= starts.max(-1)[..., None]) & (edges + BLOCK <= stops.min(-1)[..., None])

    def for_each_head(table: NDArray[np.integer], axis: int) -> Tensor:
        tensor = torch.from_numpy(table.astype(np.int32)).to(device)
        return _with_fixed_heads(tensor.repeat_interleave(heads // directions, axis))

    def counts_and_indices(chosen: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        return for_each_head(chosen.sum(-1)[None], 1), for_each_head(
            np.argsort(~chosen, stable=True)[None], 1
        )

    ends = for_each_head(intervals, 0)  # [heads, (start, stop), tokens]

    def sees(_: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= ends[head, 0, query]) & (key < ends[head, 1, query])

    mask = BlockMask.from_kv_blocks(
        *counts_and_indices(visited & ~full),
        *counts_and_indices(full),
        BLOCK_SIZE=BLOCK,
        mask_mod=sees,
        compute_q_blocks=backward,
    )
    if backward:
        for name in ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices"):
            setattr(mask, name, _with_fixed_heads(getattr(mask, name)))
    return mask


def _with_fixed_heads(table: Tensor) -> Tensor:
    # Sizes that are equal when the kernel is compiled must stay equal, or it is compiled again. So only
    # the counts of tokens and of blocks are left free, and the clone hides the sizes of a view's base.
    table = table.clone()
    torch._dynamo.mark_static(table, [0, 1])
    return table


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    # Without fullgraph, too many recompiles fall back silently to a kernel that stores every score.
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=True)
    # Each shape of head, in each precision, is a kernel of its own, and a process may load many models.
    return torch._dynamo.config.patch(recompile_limit=MAX_KERNELS)(compiled)


class FlexAttention:
    name = "flex"

    def __init__(self, batch: PackedBatch, config: Config, rotary_frequencies: Tensor) -> None:
        device = rotary_frequencies.device
        intervals = padded_intervals(batch, config)
        self.total = intervals.shape[-1]
        self.mask = block_mask(intervals, config.heads, device, backward=torch.is_grad_enabled())
        angles = (
            torch.from_numpy(batch.positions).to(device)[:, None, None, None] * rotary_frequencies.double()
        )
        self.cos, self.sin = angles.cos().float(), angles.sin().float()

    def __call__(self, qkv: Tensor, rotate: bool) -> Tensor:
        tokens, _, _, width = qkv.shape
        if rotate:
            qkv = torch.cat([self._rotated(qkv[:, :2]), qkv[:, 2:]], 1)
        padded = functional.pad(qkv, (0, max(MIN_HEAD_WIDTH - width, 0), 0, 0, 0, 0, 0, self.total - tokens))
        query, key, value = (
            part.transpose(0, 1)[None].clone(memory_format=torch.contiguous_format)
            for part in padded.unbind(1)
        )
        attended = _compiled_flex()(query, key, value, block_mask=self.mask, scale=width**-0.5)
        return attended[0, :, :tokens, :width].transpose(0, 1)

    def _rotated(self, x: Tensor) -> Tensor:
        pairs = self.cos.shape[-1]
        real, imaginary, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        turned = (real * self.cos - imaginary * self.sin, imaginary * self.cos + real * self.sin)
        return torch.cat([*(part.to(x.dtype) for part in turned), rest], -1)
