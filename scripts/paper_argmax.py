"""The argmax probe: can a network name the position of the largest of 64 random tokens, with no positions?"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import torch
from harness import print_header, print_row
from paper_common import ATTENTIONS, shape_for, spread
from torch import Tensor
from torch.nn import functional

from lozenge.model.config import Config
from lozenge.model.network import Network
from lozenge.model.packing import PackedBatch, Segment
from lozenge.model.training.networks import random_network
from lozenge.model.training.optimiser import Optimiser
from lozenge.model.training.recipe import Recipe

# Each condition's positions, and whether its labels are drawn at random.
CONDITIONS = {
    "learned positions": ("learned", False),
    "no positions": ("none", False),
    "random labels": ("learned", True),
}
BATCH, TESTED = 32, 2048
POOLING_SHARPNESS = 4.0


def guesses(network: Network, tokens: np.ndarray) -> Tensor:
    """Pooled by a softmax over one feature, which knows no order. There are as many tokens as positions."""
    states = network(PackedBatch(list(map(Segment, tokens)))).unflatten(0, tokens.shape)
    return network.head((states * (POOLING_SHARPNESS * states[..., :1]).softmax(1)).sum(1))


def accuracy(attention: str, condition: str, seed: int, length: int, steps: int) -> float:
    torch.set_num_threads(1)
    positions, random_labels = CONDITIONS[condition]
    shape = shape_for(attention, layers=2, hidden_size=32, heads=2)
    shape |= {"positions": positions, "vocabulary_size": length, "window": length, "full_pass_limit": length}
    network, random = random_network(Config.from_dict(shape), seed), np.random.default_rng(seed)
    recipe = Recipe(
        network=shape, steps=steps, muon_rate=0.01, adamw_rate=0.01, momentum=0.9, decay_share=0.7
    )
    optimiser = Optimiser(network, recipe)

    def examples(count: int) -> tuple[np.ndarray, Tensor]:
        tokens = random.integers(length, size=(count, length), dtype=np.uint8)
        # Of equal tokens, the first counts.
        return tokens, torch.from_numpy(
            random.integers(length, size=count) if random_labels else tokens.argmax(1)
        )

    for step in range(steps):
        tokens, labels = examples(BATCH)
        functional.cross_entropy(guesses(network, tokens), labels).backward()
        optimiser.step(step)
    tokens, labels = examples(TESTED)
    with torch.no_grad():
        return 100 * (guesses(network, tokens).argmax(1) == labels).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = {
            cell: [
                pool.submit(accuracy, *cell, seed, arguments.length, arguments.steps)
                for seed in range(arguments.seeds)
            ]
            for cell in product(ATTENTIONS, CONDITIONS)
        }
        print_header("accuracy, %", *CONDITIONS)
        for attention in ATTENTIONS:
            print_row(
                attention,
                *(spread([run.result() for run in runs[attention, each]], 1) for each in CONDITIONS),
            )


if __name__ == "__main__":
    main()
