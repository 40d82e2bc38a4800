"""Tables as spreadsheets save them, and tables that are safe to open in one."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from lozenge.model.errors import InputError
from lozenge.server.formats.text import TextInput

MAX_TABLE_BYTES = 2**30
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 50
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?\s*")


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]

    def column(self, *names: str) -> list[str] | None:
        """The cells under the first of `names` that the table has."""
        headings = [_plain(heading) for heading in self.columns]
        for name in map(_plain, names):
            if headings.count(name) > 1:
                raise InputError(f"the table has more than one column named {name!r}; rename the others")
            if name in headings:
                place = headings.index(name)
                return [row[place].strip() for row in self.rows]
        return None


def _plain(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().casefold())


def read_table(path: Path, names: Sequence[str]) -> Table:
    """Read a table whose header has a column with one of `names`. That row also shows the delimiter."""
    with path.open("rb") as file:
        try:
            lines = io.StringIO(TextInput(file, MAX_TABLE_BYTES).read()).readlines()
        except InputError as error:
            error.add_note(f'The table is {path}; from Excel, save it as "CSV UTF-8"')
            raise
    wanted = set(map(_plain, names))
    try:
        for number, line in enumerate(lines[:_HEADER_WITHIN_ROWS]):
            splits = [
                (next(csv.reader([line], delimiter=each, skipinitialspace=True)), each)
                for each in _DELIMITERS
            ]
            if headers := [split for split in splits if wanted & set(map(_plain, split[0]))]:
                return _table(path, lines[number:], number, max(headers, key=lambda split: len(split[0]))[1])
    except csv.Error as error:
        raise InputError(f"{path} is not a well-formed table ({error}); look for an unclosed quote") from None
    raise InputError(
        f"{path} has no column named {' or '.join(map(repr, names[:2]))}, and starts with "
        f"{''.join(lines[:1]).strip()[:200]!r}; add a header row with that name"
    )


def _table(path: Path, lines: list[str], skipped: int, delimiter: str) -> Table:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    columns, rows = next(reader), []
    # An unclosed quote would swallow the rows below it, and they would get no score.
    if sum(line.count('"') for line in lines) % 2:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    for row in reader:
        if any(cell.strip() for cell in row[len(columns) :]):
            raise InputError(
                f"line {skipped + reader.line_num} of {path} has more cells than the header; "
                f"put quotes around cells that hold {delimiter!r}"
            )
        comment = bool(row) and row[0].startswith("#") and not any(cell.strip() for cell in row[1:])
        if any(cell.strip() for cell in row) and not comment and row[: len(columns)] != columns:
            rows.append((row + [""] * len(columns))[: len(columns)])
    if not rows:
        raise InputError(f"{path} has a header and no rows")
    # Spreadsheets save columns that were once touched, with no heading and no cells.
    used = [
        place for place, heading in enumerate(columns) if heading.strip() or any(row[place] for row in rows)
    ]
    return Table([columns[place] for place in used], [[row[place] for place in used] for row in rows])


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers stay numbers."""
    if isinstance(cell, float):
        return f"{cell:.6f}"
    return (
        f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
    )


def write_rows(file: IO[str], rows: Iterable[Iterable[object]], delimiter: str = ",") -> None:
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(map(_inert, row) for row in rows)
