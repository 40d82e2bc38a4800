"""Networks as training needs them: with fresh weights, or stripped of their positions."""

import dataclasses

import torch
from torch import nn

from lozenge.model.config import Config
from lozenge.model.network import Network, Norm, Projection


def random_network(config: Config, seed: int) -> Network:
    network = Network(config)
    generator = torch.Generator().manual_seed(seed)
    for name, module in network.named_modules():
        if isinstance(module, Norm):
            nn.init.ones_(module.weight)
        elif isinstance(module, Projection):
            # What writes to the residual stream starts smaller, so that depth does not swamp the embeddings.
            depth = 2 * config.layers if name.endswith("_out") else 1
            nn.init.normal_(
                module.weight, std=(3 * depth * module.weight.shape[1]) ** -0.5, generator=generator
            )
        if isinstance(module, Norm | Projection):
            nn.init.zeros_(module.bias)
    for table in network.embedder.parameters():
        nn.init.normal_(table, std=0.2, generator=generator)
    return network


def drop_positions(network: Network) -> None:
    """DroPE: the network goes on without rotary positions."""
    network.config = dataclasses.replace(
        network.config, positions="none", rotary_width=None, rotary_layers=None
    )
    network.rotary_frequencies = network.rotary_frequencies[:0]
    for block in network.blocks:
        block.rotates = False  # type: ignore[assignment]
