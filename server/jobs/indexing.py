"""Reading a job's whole input once, to check it and to build its index."""

import dataclasses
import errno
import hashlib
import json
import math
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from lozenge.model.errors import InputError
from lozenge.model.proteins import Intake, InvalidRecord, Names, Record, UnfitProtein
from lozenge.model.tasks import Task
from lozenge.server.formats.keys import key_for
from lozenge.server.jobs.index import SCHEMA, Totals
from lozenge.server.jobs.spec import JobSpec

# Sequences are sorted by length within a window of this many tokens, which fills batches more evenly.
SORTING_WINDOW_TOKENS = 200_000
_WATCH_EVERY_RECORDS = 1000


def build_index(
    path: Path,
    spec: JobSpec,
    records: Iterable[Record],
    batch_tokens: int,
    watch: Callable[[Totals], object] = lambda _: None,
) -> None:
    """`watch` sees the totals now and then, and may raise to stop."""
    try:
        with closing(sqlite3.connect(path)) as db:
            # The file is a draft until it is whole, so it needs no journal.
            db.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -8192;" + SCHEMA
            )
            totals = _Builder(db, spec, batch_tokens).read(records, watch)
            db.execute(
                "INSERT INTO job VALUES (?, ?)", (spec.to_json(), json.dumps(dataclasses.asdict(totals)))
            )
            db.commit()
    except sqlite3.OperationalError as error:
        full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if full else errno.EIO, str(error), str(path.parent)) from error


class _StoredNames(Names):
    def __init__(self, db: sqlite3.Connection, space: int) -> None:
        self._db, self._space = db, space

    def _use(self, name: str) -> int:
        row = self._space, name
        if self._db.execute("INSERT OR IGNORE INTO names VALUES (?, ?, 1)", row).rowcount:
            return 1
        self._db.execute("UPDATE names SET uses = uses + 1 WHERE space = ? AND name = ?", row)
        return self._db.execute("SELECT uses FROM names WHERE space = ? AND name = ?", row).fetchone()[0]


class _Builder:
    def __init__(self, db: sqlite3.Connection, spec: JobSpec, batch_tokens: int) -> None:
        self._db, self._spec, self._totals = db, spec, Totals(batch_tokens)
        self._keys = _StoredNames(db, 1)
        self._window: dict[bytes, Task[Any]] = {}
        self._window_tokens = 0
        self._values = 0
        # The unit being filled: its first place and part, and the values and tokens before it.
        self._unit_from, self._unit_parts = (0, 0, 0, 0), 0

    def read(self, records: Iterable[Record], watch: Callable[[Totals], object]) -> Totals:
        spec, totals = self._spec, self._totals

        def skip(error: InvalidRecord) -> None:
            self._skip(error)
            watch(totals)

        intake = Intake(skip if spec.skip_invalid else None, _StoredNames(self._db, 0))
        for protein in intake.proteins(records):
            try:
                self._add(spec.operation.task(protein, spec.model.config))
            except UnfitProtein as error:
                intake.reject(protein.original_id, error.problem)
            if totals.records % _WATCH_EVERY_RECORDS == 0:
                watch(totals)
        if not totals.records:
            first = self._db.execute("SELECT * FROM skipped").fetchone()
            raise InputError(
                f"no record is valid: {InvalidRecord(*first)}" if first else "the input holds no records"
            )
        self._place_window()
        self._next_unit(0)
        self._store_unit()
        watch(totals)
        return totals

    def _skip(self, error: InvalidRecord) -> None:
        self._totals.skipped += 1
        name = error.original_id[:1000].encode(errors="replace").decode()
        self._db.execute("INSERT INTO skipped VALUES (?, ?, ?)", (error.number, name, error.problem))

    def _add(self, task: Task[Any]) -> None:
        protein, totals, spec = task.protein, self._totals, self._spec
        digest = hashlib.sha256(protein.sequence.encode()).digest()[:16]
        key = protein.id if spec.key == "id" else self._keys.distinct(key_for(protein, spec.key))
        row = digest, key, protein.id, protein.original_id, protein.description, "\n".join(protein.notes)
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", row)
        totals.records += 1
        totals.residues += task.plan.length
        totals.output_bytes += spec.output_bytes(task)
        renamed = (
            ("repeated id: kept with a suffix such as #2",)
            if protein.original_id not in ("", protein.id)
            else ()
        )
        for note in task.notes + renamed:
            totals.notes[note] = totals.notes.get(note, 0) + 1
        if (
            digest in self._window
            or self._db.execute("SELECT 1 FROM sequences WHERE digest = ?", (digest,)).fetchone()
        ):
            return
        self._window[digest] = task
        self._window_tokens += task.plan.length + 2
        if self._window_tokens >= SORTING_WINDOW_TOKENS:
            self._place_window()

    def _place_window(self) -> None:
        totals = self._totals
        for digest, task in sorted(self._window.items(), key=lambda entry: -entry[1].plan.length):
            row = totals.distinct, digest, task.protein.id, self._values, task.protein.sequence
            self._db.execute("INSERT INTO sequences VALUES (?, ?, ?, ?, ?)", row)
            for number in range(task.part_count):
                part = task.part(number)
                if (
                    self._unit_parts
                    and totals.tokens + part.tokens - self._unit_from[3] > totals.batch_tokens
                ):
                    self._next_unit(number)
                self._unit_parts += 1
                self._values += math.prod(part.shape)
                totals.tokens += part.tokens
            totals.distinct += 1
        totals.shard_bytes = self._values * self._spec.value_bytes
        self._window, self._window_tokens = {}, 0

    def _next_unit(self, first_part: int) -> None:
        self._store_unit()
        self._totals.units += 1
        self._unit_from, self._unit_parts = (
            (self._totals.distinct, first_part, self._values, self._totals.tokens),
            0,
        )

    def _store_unit(self) -> None:
        place, first_part, start, tokens_before = self._unit_from
        row = self._totals.units, place, first_part, self._unit_parts, start, tokens_before
        self._db.execute("INSERT INTO units VALUES (?, ?, ?, ?, ?, ?)", row)
