"""Scores as CSV: one row for each mutant of each record."""

import csv
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from lozenge.model.results import Scores
from lozenge.server.formats.outputs import Attributes
from lozenge.server.formats.tables import write_rows


def rows(results: Iterable[Scores], method: object) -> Iterator[tuple[object, ...]]:
    yield ("id", "score") if method == "pll" else ("id", "mutant", "score")
    for result in results:
        for mutant, score in zip(result.mutants, result.scores, strict=True):
            yield (result.id, score) if method == "pll" else (result.id, mutant, score)


def write(path: Path, results: Iterable[tuple[str, Scores]], attributes: Attributes) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_rows(file, rows((result for _, result in results), attributes["method"]))


def count(path: Path) -> int:
    with path.open(encoding="utf-8", newline="") as file:
        return sum(1 for _ in groupby(row["id"] for row in csv.DictReader(file)))
