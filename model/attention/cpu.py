"""The CPU back end: lays a batch out for the tiled kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lozenge.model.attention import Attend
from lozenge.model.config import Config
from lozenge.model.kernels.attention import attend, forward_scratch
from lozenge.model.kernels.attention_backward import attend_backward, backward_scratch
from lozenge.model.kernels.bridge import as_array, share_threads
from lozenge.model.kernels.simd import STRIP
from lozenge.model.kernels.vectors import HAS_BF16_DOT, LANES
from lozenge.model.packing import PackedBatch

# Queries in one piece of work. The keys and values that a banded span sees then stay in the cache.
SPAN = 2048


class CpuAttention(Attend):
    name = "cpu-tiles"

    def __init__(self, batch: PackedBatch, config: Config, rotary_frequencies: Tensor) -> None:
        self.scale = config.head_width**-0.5
        # Padded, because the last tile is read whole.
        self.intervals = np.pad(batch.key_intervals(config.attention), ((0, 0), (0, 0), (0, LANES)))
        tiled_lengths = -(-batch.lengths // LANES) * LANES
        self.tiled_tokens = int(tiled_lengths.sum())
        segments = np.stack([batch.starts, np.cumsum(tiled_lengths) - tiled_lengths, batch.lengths], 1)
        # Longest first, so that the threads finish together.
        self.segments: list[list[int]] = segments[np.argsort(-batch.lengths)].tolist()
        self.most_keys = max(min(len(s), SPAN + 2 * (s.band or len(s))) for s in batch.segments)
        angles = rotary_frequencies.double()[:, None] * torch.arange(int(tiled_lengths.max()))
        self.angles = torch.stack([angles.cos(), angles.sin()]).float().numpy()

    def __call__(self, qkv: Tensor, rotate: bool) -> Tensor:
        width = qkv.shape[-1]
        if width % STRIP:
            return self(functional.pad(qkv, (0, -width % STRIP)), rotate)[..., :width]
        if qkv.dtype not in (torch.float32, torch.bfloat16):
            return self(qkv.float(), rotate).to(qkv.dtype)
        if qkv.requires_grad:
            return _Differentiable.apply(qkv.contiguous(), rotate, self)
        return self.forward(qkv.contiguous(), rotate)[0]

    def forward(self, qkv: Tensor, rotate: bool) -> tuple[Tensor, Tensor]:
        tokens, _, heads, width = qkv.shape
        out = qkv.new_empty(tokens, heads, width)
        softmax = torch.empty(heads, 2 * self.tiled_tokens)
        self._launch(attend, [qkv, out, softmax], rotate, SPAN, forward_scratch(self.most_keys, width))
        return out, softmax

    def backward(self, qkv: Tensor, out: Tensor, softmax: Tensor, out_grad: Tensor, rotate: bool) -> Tensor:
        qkv_grad = torch.empty_like(qkv)
        longest = self.segments[0][-1]
        tensors = [qkv, out, softmax, out_grad.contiguous(), qkv_grad]
        # A key's gradient sums over queries, so one thread takes a whole segment.
        self._launch(attend_backward, tensors, rotate, longest, backward_scratch(longest, qkv.shape[-1]))
        return qkv_grad

    def _launch(
        self,
        kernel: Callable[..., None],
        tensors: list[Tensor],
        rotate: bool,
        span: int,
        scratch: tuple[int, int],
    ) -> None:
        spans = [
            (start, tiled_start, length, query, min(query + span, length))
            for start, tiled_start, length in self.segments
            for query in range(0, length, span)
        ]
        paired = HAS_BF16_DOT and tensors[0].dtype == torch.bfloat16
        threads = share_threads()
        kernel(
            *map(as_array, tensors),
            np.array(spans),
            self.intervals,
            self.angles,
            self.angles.shape[1] if rotate else 0,
            self.scale,
            np.zeros(1, np.int64),
            torch.empty(threads, scratch[0]).numpy(),
            torch.empty(threads, scratch[1], dtype=torch.uint32 if paired else torch.float32).numpy(),
        )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, qkv: Tensor, rotate: bool, attention: CpuAttention) -> Tensor:
        out, softmax = attention.forward(qkv, rotate)
        context.save_for_backward(qkv, out, softmax)
        context.rotate, context.attention = rotate, attention
        return out

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return context.attention.backward(*context.saved_tensors, *grads, context.rotate), None, None
