"""Why a triangle carries order: position, read by a probe from one untrained attention layer with no positions."""

import argparse

import numpy as np
import torch
from harness import print_header, print_row
from paper_common import ATTENTIONS, shape_for, spread
from torch import Tensor
from torch.nn import functional

from lozenge.model.config import Config
from lozenge.model.packing import PackedBatch, Segment
from lozenge.model.training.networks import random_network
from lozenge.model.training.regression import Regression

SEQUENCES, TOKENS = 1000, 256


@torch.no_grad()
def outputs(attention: str, length: int, seed: int) -> Tensor:
    shape = shape_for(attention, layers=1, hidden_size=128, heads=4)
    network = random_network(Config.from_dict(shape | {"positions": "none", "vocabulary_size": TOKENS}), seed)
    tokens = np.random.default_rng(seed).integers(TOKENS, size=(SEQUENCES, length), dtype=np.uint8)
    batch = PackedBatch(list(map(Segment, tokens)))
    return network.blocks[0].attended(network.embedder(batch), network.attention_for(batch))


def error(features: Tensor, length: int) -> float:
    """The mean distance from the true position of a ridge probe that was fitted on the other half."""
    known, unknown = ((features - features.mean(0)) / features.std(0)).chunk(2)
    positions = torch.arange(len(known))[:, None] % length * 1.0
    fit = Regression(features.shape[1], 1, features.device)
    fit.observe(known, positions)
    return (functional.linear(unknown, *fit.solve()) - positions).abs().mean().item()


def log_norms(output: Tensor) -> Tensor:
    """Of each half of the heads. A mean of m values has a norm that falls like the root of m."""
    return output.unflatten(1, (2, -1)).norm(dim=2).log()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    length = arguments.length
    print_header(f"error in positions; chance is {length / 4:g}", "from the output", "from its two norms")
    for attention in ATTENTIONS:
        found = [outputs(attention, length, seed) for seed in range(arguments.seeds)]
        print_row(
            attention,
            spread([error(each, length) for each in found], 1),
            spread([error(log_norms(each), length) for each in found], 1),
        )


if __name__ == "__main__":
    main()
