"""`verify`: this machine's device and precision against references that share none of its fast paths."""

import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

from lozenge.model.errors import LozengeError
from lozenge.model.oracles import agreement, fair_esm_rows, reference_rows
from lozenge.model.proteins import Protein
from lozenge.server.cli.arguments import settings_from
from lozenge.server.cli.streams import proteins_in
from lozenge.server.settings import ModelSettings

EXAMPLE = Path(__file__).parents[1] / "http" / "page" / "example.fasta"
MOST_PROTEINS = 12
# The least mean and the least worst cosine of a residue's row to the reference.
LEAST_COSINE = {
    "fp32": (0.999999, 0.99999),
    "bf16": (0.9999, 0.998),
    "fp16": (0.9999, 0.998),
    "int16": (0.9999, 0.998),
    "int8": (0.99, 0.9),
}
_TIMED_SECONDS = 1.0


def _sample(name: str, window: int) -> Iterator[Protein]:
    """Cut to one window: the references know no long-protein method."""
    for protein in islice(proteins_in(name), MOST_PROTEINS):
        yield replace(protein, sequence=protein.sequence.replace("<mask>", "X")[:window])


def verify(arguments: Namespace) -> None:
    engine = settings_from(arguments, ModelSettings).load()
    proteins = list(_sample(arguments.input or str(EXAMPLE), engine.config.window))
    sequences = [protein.sequence for protein in proteins]
    engine.warm_up()
    rows = np.concatenate([each.embedding for each in engine.embed(proteins)])
    rounds, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _TIMED_SECONDS:
        engine.embed(proteins)
        rounds += 1
    print(f"{engine.name} in {engine.precision} on {engine.device}, attention by {engine.attention_backend}")
    print(f"speed: {rounds * len(rows) / seconds:,.0f} residues per second, on {len(rows):,} residues")

    references = {"the fp32 reference": reference_rows}
    if engine.checkpoint.is_esm2:
        if find_spec("esm") and find_spec("esm.model.esm2"):
            references["fair-esm"] = fair_esm_rows
        else:
            print("fair-esm: not installed, so not compared; it is in the `esm` extra")
    least_mean, least_worst = LEAST_COSINE[engine.precision]
    if arguments.input:
        least_mean = (
            least_worst  # the bound on the mean is over varied proteins, and a file may hold just one
        )
    sound = True
    for name, reference in references.items():
        mean, worst, error = agreement(rows, reference(engine.checkpoint, sequences))
        sound &= mean >= least_mean and worst >= least_worst
        print(f"against {name}: mean cosine {mean:.6f}, worst {worst:.6f}, largest error {error:.2g}")
    if not sound:
        remedy = "--precision fp32" + ("" if engine.device.type == "cpu" else ", or --device cpu")
        raise LozengeError(
            f"{engine.precision} should reach a mean cosine of {least_mean} and a worst of {least_worst}; "
            f"use {remedy}"
        )
    print("ok")
