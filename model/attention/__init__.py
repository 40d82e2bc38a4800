"""Attention back ends. Each is built once for a batch, then called once for each layer."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from lozenge.model.config import Config
from lozenge.model.packing import PackedBatch


class Attend(ABC):
    name: ClassVar[str]

    @abstractmethod
    def __init__(self, batch: PackedBatch, config: Config, rotary_frequencies: Tensor) -> None: ...

    @abstractmethod
    def __call__(self, qkv: Tensor, rotate: bool) -> Tensor:
        """[tokens, 3, heads, width] to [tokens, heads, width]; `rotate` applies rotary positions first."""

    def through(self, block: nn.Module, x: Tensor) -> Tensor:
        """Run a whole block with this attention. A back end may call its `forward`, and so skip its hooks."""
        return block(x, self)


def backend_for(device: torch.device) -> type[Attend]:
    # Imported here so that each device pays only for its own compiler.
    if device.type == "cuda":
        from lozenge.model.attention.flex import FlexAttention

        return FlexAttention
    from lozenge.model.attention.cpu import CpuAttention

    return CpuAttention
