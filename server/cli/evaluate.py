"""`evaluate`: one JSON line for each measurement."""

import math
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson

from lozenge.model.engine import Engine
from lozenge.model.errors import InputError
from lozenge.model.training import downstream
from lozenge.model.training.masked_loss import masked_scores, summarise
from lozenge.server.cli.arguments import settings_from
from lozenge.server.cli.streams import progress
from lozenge.server.formats.fasta import read_fasta
from lozenge.server.formats.tables import read_table
from lozenge.server.settings import ModelSettings

LENGTH_EDGES = (0, 128, 256, 512, 1022, 2048, math.inf)

Figures = dict[str, Any]


def evaluate(arguments: Namespace) -> None:
    a = arguments
    if not (a.input or a.secondary_structure or a.localization or a.scop or a.assays):
        raise InputError("there is nothing to measure; give a FASTA file, or one of the sets in --help")
    # Tables are read before anything runs, so that a mistake in the last costs no time.
    chains = [_rows(path, "sequence", "ss3", "resolved") for path in a.secondary_structure or ()]
    places = [_rows(path, "sequence", "label") for path in a.localization or ()]
    domains = _rows(a.scop, "sequence", "label") if a.scop else None
    assays = list(_assays(*a.assays)) if a.assays else []
    engine = settings_from(arguments, ModelSettings).load()

    def report(task: str, figures: Figures) -> None:
        print(orjson.dumps({"model": engine.name, "task": task, **figures}).decode(), flush=True)

    for path in a.input:
        for figures in _masked(engine, path):
            report("masked", figures)
    if chains:
        report("secondary_structure", downstream.secondary_structure(engine, chains[0], chains[1], a.full))
    if places:
        report("localization", downstream.localization(engine, places[0], places[1], a.full))
    if domains:
        report("scop", downstream.superfamily_retrieval(engine, domains, a.full))
    correlations = []
    for name, sequence, mutants, measured in assays:
        correlations.append(downstream.spearman(engine.score(sequence, mutants).scores, measured))
        report("assay", {"assay": name, "mutants": len(mutants), "spearman": correlations[-1]})
    if assays:
        report("assays", {"assays": len(assays), "mean_spearman": sum(correlations) / len(assays)})


def _rows(path: Path, *names: str) -> list[Any]:
    table = read_table(path, names[:1])
    columns = [table.column(name) for name in names]
    if None in columns:
        raise InputError(f"{path} needs the columns {', '.join(names)}")
    return list(zip(*columns, strict=True))


def _assays(folder: Path, wild_types: Path) -> Iterator[tuple[str, str, list[str], list[float]]]:
    for protein in read_fasta(wild_types):
        path = folder / f"{Path(protein.id).name}.csv"
        mutants, cells = zip(*_rows(path, "mutant", "DMS_score"), strict=True)
        try:
            measured = [float(cell) for cell in cells]
        except ValueError as error:
            raise InputError(
                f"in {path}, a DMS_score is not a number with a decimal point ({error})"
            ) from None
        if not all(map(math.isfinite, measured)):
            raise InputError(f"in {path}, a DMS_score is not finite; remove its row")
        yield protein.id, protein.sequence, list(mutants), measured


def _masked(engine: Engine, path: Path) -> Iterator[Figures]:
    proteins = list(read_fasta(path))
    scores = list(
        progress(
            path.name, "records", iterable=masked_scores(engine, proteins), total=len(proteins), leave=False
        )
    )
    yield {"file": path.name, "lengths": "all", **summarise(scores)}
    for low, high in pairwise(LENGTH_EDGES):
        if band := [score for score in scores if low < score.length <= high]:
            yield {
                "file": path.name,
                "lengths": f"{low + 1}-{high if high < math.inf else ''}",
                **summarise(band),
            }
