"""JSON Lines: one result a line."""

from collections.abc import Iterable
from pathlib import Path

import orjson

from lozenge.model.results import Prediction
from lozenge.server.formats.outputs import Attributes


def line(result: Prediction) -> bytes:
    return orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE)


def write(path: Path, results: Iterable[tuple[str, Prediction]], attributes: Attributes) -> None:
    with path.open("wb") as file:
        file.writelines(line(result) for _, result in results)


def count(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)
