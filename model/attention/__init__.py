"""Attention back ends. Each is built once for a batch, then called once for each layer."""

from typing import Protocol

import torch
from torch import Tensor

from lozenge.model.config import Config
from lozenge.model.packing import PackedBatch


class Attend(Protocol):
    def __call__(self, qkv: Tensor, rotate: bool) -> Tensor:
        """[tokens, 3, heads, width] to [tokens, heads, width]; `rotate` applies rotary positions first."""


class Backend(Protocol):
    name: str

    def __call__(self, batch: PackedBatch, config: Config, rotary_frequencies: Tensor) -> Attend: ...


def backend_for(device: torch.device) -> Backend:
    # Imported here so that each device pays only for its own compiler.
    if device.type == "cuda":
        from lozenge.model.attention.flex import FlexAttention

        return FlexAttention
    from lozenge.model.attention.cpu import CpuAttention

    return CpuAttention
