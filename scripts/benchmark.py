"""Lozenge and its peers, in turn on the same proteins: speed, memory, and agreement with fp32.

Each contender has a process of its own, and runs at whichever of its settings is fastest on a trial. Every
round has proteins that none has seen. A dual-triangle model is set beside the peers' ESM-2 35M.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from contenders import Embedder, contenders_on, is_peer
from harness import made_up_proteins, memory_mib, print_header, print_row, samples, timed

from lozenge.model.alphabet import MASK, VOCABULARY
from lozenge.model.checkpoint import open_checkpoint
from lozenge.model.devices import choose_device
from lozenge.model.options import DEFAULT_MODEL
from lozenge.model.oracles import agreement, reference_rows

LEAST_COSINE = 0.999  # of a peer that counts
CHECKED_PROTEINS = 6
# Layers, hidden size and heads.
SHAPES = {
    "esm2-8m": (6, 320, 20),
    "esm2-35m": (12, 480, 20),
    "esm2-150m": (30, 640, 20),
    "esm2-650m": (33, 1280, 20),
    "esm2-3b": (36, 2560, 40),
}

# What this process runs, if it is a contender's.
_embedders: list[Embedder] = []


def prepare(name: str, model: str, device: torch.device, warm_up: list[str]) -> list[Any]:
    """Load and compile, and return the rows of `warm_up`."""
    _embedders[:] = contenders_on(device)[name](model, device)
    for embed in _embedders[1:]:
        embed(warm_up if device.type == "cuda" or name == "papers-way" else warm_up[:1])
    return np.concatenate(_embedders[0](warm_up)[:CHECKED_PROTEINS])


def choose_settings(trial: list[str]) -> None:
    if len(_embedders) > 1:
        _embedders[:] = [min(_embedders, key=lambda embed: timed(embed, trial))]


def seconds_for(sequences: list[str]) -> float:
    return timed(_embedders[0], sequences)


def peak_mib(device: torch.device) -> float:
    on_gpu = device.type == "cuda"
    return torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else memory_mib(os.getpid(), "VmHWM")


def fp32_rows(model: str, device: torch.device, sequences: list[str]) -> Any:
    if (checkpoint := open_checkpoint(model)).is_esm2:
        return np.concatenate(contenders_on(device)["transformers-fp32"](model, device)[0](sequences))
    return reference_rows(checkpoint, sequences)


def save_random_weights(model: str, folder: Path, device: torch.device) -> str:
    from transformers import EsmConfig, EsmForMaskedLM

    layers, hidden, heads = SHAPES[model]
    config = EsmConfig(
        vocab_size=len(VOCABULARY),
        mask_token_id=MASK,
        pad_token_id=VOCABULARY.index("<pad>"),
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_attention_heads=heads,
        position_embedding_type="rotary",
        layer_norm_eps=1e-5,
        emb_layer_norm_before=False,
        token_dropout=True,
    )
    torch.manual_seed(0)
    with device:
        EsmForMaskedLM(config).save_pretrained(folder / model)
    return str(folder / model)


def compare(arguments: argparse.Namespace, device: torch.device, stack: ExitStack) -> None:
    def process() -> ProcessPoolExecutor:
        return stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

    is_esm2 = arguments.model in SHAPES or open_checkpoint(arguments.model).is_esm2
    theirs = arguments.model if is_esm2 else "esm2-35m"
    if arguments.random_weights:
        theirs = save_random_weights(theirs, Path(stack.enter_context(TemporaryDirectory())), device)
    ours = theirs if is_esm2 else arguments.model
    names = arguments.only or [name for name in contenders_on(device) if name != "papers-way" or not is_esm2]
    models = {name: theirs if is_peer(name) else ours for name in names}
    residues = arguments.residues or (400_000 if device.type == "cuda" else 12_000)
    sizes = [residues // 3] * 2 + [residues] * arguments.rounds
    warm_up, trial, *rounds = samples(arguments.fasta, sizes, arguments.longest)

    workers = {name: process() for name in names}
    prepared = {}
    for name in names:
        prepared[name] = workers[name].submit(prepare, name, models[name], device, warm_up)
        if device.type == "cpu":
            prepared[name].exception()  # one at a time: thread pools that share cores spin against each other
    with process() as own:
        checked = warm_up[:CHECKED_PROTEINS]
        expected = {
            each: own.submit(fp32_rows, each, device, checked).result() for each in {*models.values()}
        }
    cosines = {
        name: agreement(rows.result(), expected[models[name]])[:2]
        for name, rows in prepared.items()
        if _is_installed(name, rows)
    }
    for name in cosines:
        workers[name].submit(choose_settings, trial).result()
    seconds = dict.fromkeys(cosines, 0.0)
    for sequences in rounds:
        for name in seconds:
            seconds[name] += workers[name].submit(seconds_for, sequences).result()

    total = sum(len(each) for sequences in rounds for each in sequences)
    counted = [name for name in seconds if is_peer(name) and cosines[name][0] >= LEAST_COSINE] or names[:1]
    best = min(counted, key=seconds.__getitem__)
    where = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    )
    print(f"{arguments.model}, {where}: {sum(map(len, rounds)):,} proteins, {total:,} residues\n")
    print_header("", "residues per second", f"ratio to {best}", "peak MiB", "mean cosine", "worst cosine")
    for name, (mean, worst) in cosines.items():
        speed, memory = total / seconds[name], workers[name].submit(peak_mib, device).result()
        ratio = seconds[best] / seconds[name]
        print_row(name, f"{speed:,.0f}", f"{ratio:.2f}", f"{memory:,.0f}", f"{mean:.5f}", f"{worst:.4f}")
    if device.type == "cuda":
        print()
        for name in cosines:
            times = [workers[name].submit(seconds_for, [each]).result() for each in made_up_proteins(41, 300)]
            print(f"{name}: one protein of 300 residues takes {statistics.median(times) * 1000:.2f} ms")


def _is_installed(name: str, prepared: Future[Any]) -> bool:
    if isinstance(error := prepared.exception(), ModuleNotFoundError):
        print(f"{name} is left out: {error}", file=sys.stderr)
    return not isinstance(error, ModuleNotFoundError)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path, nargs="?", help="without one, random proteins of usual lengths")
    parser.add_argument("--model", default="esm2-35m")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these contenders, as the table names them")
    parser.add_argument("--residues", type=int, help="in a round: 12,000 on a CPU and 400,000 on a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--longest", type=int, default=1022, help="longer proteins are left out")
    parser.add_argument("--random-weights", action="store_true", help="ESM-2's shape, with no download")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    if unknown := set(arguments.only or ()) - set(known := contenders_on(device)):
        parser.error(f"there is no contender {min(unknown)}; choose from {', '.join(known)}")
    if arguments.random_weights and arguments.model not in (*SHAPES, DEFAULT_MODEL):
        parser.error(f"--random-weights knows the shapes of {', '.join(SHAPES)}")
    started = time.perf_counter()
    with ExitStack() as stack:
        compare(arguments, device, stack)
    print(f"\nThis took {time.perf_counter() - started:.0f} s.\n")


if __name__ == "__main__":
    main()
