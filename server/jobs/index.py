"""A job's checked input, and its division into units of work. It lives in SQLite, so memory stays flat.

Each distinct sequence has a place in one long array of values. A unit is a stretch of that array, about
one batch's worth, fixed here so that a job makes the same batches however often it is interrupted.
"""

import dataclasses
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lozenge.model.proteins import Protein
from lozenge.model.tasks import Task
from lozenge.server.jobs.spec import JobSpec

SCHEMA = """
CREATE TABLE job (spec TEXT, totals TEXT);
CREATE TABLE records (digest BLOB, key TEXT, id TEXT, original_id TEXT, description TEXT, notes TEXT);
CREATE TABLE skipped (record INTEGER, original_id TEXT, problem TEXT);
CREATE TABLE sequences (place INTEGER PRIMARY KEY, digest BLOB UNIQUE, id TEXT, start INTEGER, sequence TEXT);
-- A last unit with no parts marks the end. `start` and `tokens_before` count from the first unit.
CREATE TABLE units (
    unit INTEGER PRIMARY KEY, place INTEGER, first_part INTEGER, parts INTEGER, start INTEGER, tokens_before INTEGER
);
CREATE TABLE names (space INTEGER, name TEXT, uses INTEGER, PRIMARY KEY (space, name)) WITHOUT ROWID;
"""


@dataclass
class Totals:
    batch_tokens: int
    records: int = 0
    distinct: int = 0
    skipped: int = 0
    residues: int = 0
    units: int = 0
    tokens: int = 0
    shard_bytes: int = 0
    output_bytes: int = 0
    notes: dict[str, int] = dataclasses.field(default_factory=dict)  # how many records have each


class Index:
    def __init__(self, path: Path) -> None:
        # Immutable: no locks, which shared file systems get wrong.
        self._db = sqlite3.connect(
            f"{path.resolve(strict=True).as_uri()}?immutable=1", uri=True, check_same_thread=False
        )
        spec, totals = self._db.execute("SELECT spec, totals FROM job").fetchone()
        self.spec, self.totals = JobSpec.from_json(spec), Totals(**json.loads(totals))

    def close(self) -> None:
        self._db.close()

    def start(self, unit: int) -> int:
        """Where a unit's values start in the long array."""
        return self._db.execute("SELECT start FROM units WHERE unit = ?", (unit,)).fetchone()[0]

    def tokens(self, units: range) -> int:
        query = "SELECT max(tokens_before) - min(tokens_before) FROM units WHERE unit IN (?, ?)"
        return self._db.execute(query, (units.start, units.stop)).fetchone()[0]

    def tasks(self, unit: int) -> list[Task[Any]]:
        query = "SELECT place, first_part, parts FROM units WHERE unit = ?"
        place, first_part, parts = self._db.execute(query, (unit,)).fetchone()
        rows = self._db.execute(
            "SELECT id, sequence FROM sequences WHERE place >= ? ORDER BY place", (place,)
        )
        wholes = (self._task(Protein(name, sequence, name)) for name, sequence in rows)
        divided = (
            map(whole.part, range(0 if later else first_part, whole.part_count))
            for later, whole in enumerate(wholes)
        )
        return list(islice(chain.from_iterable(divided), parts))

    def records(self) -> Iterator[tuple[str, Task[Any], int]]:
        """In input order: each record's key, its task, and where its values start."""
        # CROSS JOIN keeps records as the outer loop, so that nothing has to be sorted.
        query = """SELECT key, records.id, sequence, original_id, description, notes, start
            FROM records CROSS JOIN sequences USING (digest) ORDER BY records.rowid"""
        for key, name, sequence, original_id, description, notes, start in self._db.execute(query):
            yield (
                key,
                self._task(Protein(name, sequence, original_id, description, tuple(notes.splitlines()))),
                start,
            )

    def skipped(self) -> Iterator[tuple[int, str, str]]:
        return iter(self._db.execute("SELECT record, original_id, problem FROM skipped"))

    def _task(self, protein: Protein) -> Task[Any]:
        return self.spec.operation.task(protein, self.spec.model.config)
