"""Protein language models from scratch, for each attention and kind of position, at two lengths.

The same stretches of long proteins are scored whole, and cut in four to the training length. Runs that are
finished in the folder are not repeated.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import torch
from harness import print_header, print_row
from paper_common import ATTENTIONS, shape_for, spread

from lozenge.model import load
from lozenge.model.proteins import as_proteins
from lozenge.model.training.data import Corpus
from lozenge.model.training.loop import train
from lozenge.model.training.masked_loss import masked_scores, summarise
from lozenge.model.training.recipe import read_recipe
from lozenge.server.formats.fasta import read_fasta

POSITIONS = {"rotary": [], "none": ["network.positions=none"], "DroPE": ["drop_positions_at=0.7"]}
SHORT = 254
LONG = 4 * SHORT


def pieces(sequences: list[str], length: int) -> list[str]:
    return [each[stop - length : stop] for each in sequences for stop in range(length, len(each) + 1, length)]


def scores(attention: str, positions: str, arguments: argparse.Namespace) -> list[tuple[float, float, float]]:
    """For each seed: accuracy and loss at the training length, and loss at four times it."""
    torch.set_num_threads(1)
    corpus = Corpus(read_fasta(arguments.train))
    stretches = pieces([each.sequence for each in read_fasta(arguments.long)], LONG)
    shape = shape_for(attention, layers=3, hidden_size=128, heads=4)
    changes = [f"network.{name}={value}" for name, value in shape.items()] + POSITIONS[positions]
    changes += [f"steps={arguments.steps}", "batch_tokens=4096", "batches_per_step=1", "warmup_steps=40"]
    changes += ["muon_rate=3e-3", "adamw_rate=3e-3"]
    found = []
    for seed in range(arguments.seeds):
        folder = arguments.folder / f"{attention}-{positions}-{seed}"
        train(read_recipe("paper", [*changes, f"seed={seed}"]), corpus, folder, arguments.device)
        engine = load(folder, device=arguments.device, long_method="full")
        short, long = (
            summarise(masked_scores(engine, as_proteins(pieces(stretches, each)))) for each in (SHORT, LONG)
        )
        found.append((short["accuracy"], short["loss"], long["loss"]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a FASTA file to train on")
    parser.add_argument("long", type=Path, help=f"other proteins, of {LONG:,} residues or more")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    # One of these models is too small to share between cores, or to keep a GPU busy.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = {cell: pool.submit(scores, *cell, arguments) for cell in product(ATTENTIONS, POSITIONS)}
        print_header(
            "attention", "positions", f"accuracy at {SHORT}", f"loss at {SHORT}", f"loss at {LONG:,}"
        )
        for cell, run in runs.items():
            print_row(*cell, *(spread(figures, 3) for figures in zip(*run.result(), strict=True)))


if __name__ == "__main__":
    main()
