"""Attention written from its definition, in float64. Slow, and what the other back ends are tested against."""

import torch
from torch import Tensor

from lozenge.model.attention import Attend
from lozenge.model.config import Config
from lozenge.model.packing import PackedBatch


class ReferenceAttention(Attend):
    name = "reference"

    def __init__(self, batch: PackedBatch, config: Config, rotary_frequencies: Tensor) -> None:
        self.segments = batch.segments
        self.config = config
        self.frequencies = rotary_frequencies.double().cpu()

    def __call__(self, qkv: Tensor, rotate: bool) -> Tensor:
        pieces = qkv.double().cpu().split([len(segment) for segment in self.segments])
        outputs = [
            torch.stack([self._head(piece, head, segment.band, rotate) for head in range(qkv.shape[2])], 1)
            for piece, segment in zip(pieces, self.segments, strict=True)
        ]
        return torch.cat(outputs).to(qkv)

    def _head(self, qkv: Tensor, head: int, band: int | None, rotate: bool) -> Tensor:
        query, key, value = qkv[:, :, head].unbind(1)  # each [length, width]
        if rotate:
            query, key = self._rotated(query), self._rotated(key)
        position = torch.arange(len(query))
        ahead = position[None, :] - position[:, None]  # key position minus query position
        if self.config.attention == "bidirectional":
            visible = torch.ones_like(ahead, dtype=torch.bool)
        elif self.config.attention == "causal" or head < self.config.heads // 2:
            visible = ahead <= 0
        else:
            visible = ahead >= 0
        if band is not None:
            visible &= ahead.abs() <= band
        scores = query @ key.T / query.shape[1] ** 0.5
        return scores.masked_fill(~visible, -torch.inf).softmax(1) @ value

    def _rotated(self, x: Tensor) -> Tensor:
        """Features i and i + pairs are a complex number, turned by position times frequency i."""
        pairs = len(self.frequencies)
        angles = torch.arange(len(x))[:, None] * self.frequencies
        turned = torch.complex(x[:, :pairs], x[:, pairs : 2 * pairs]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[:, 2 * pairs :]], 1)
