"""The server's record of its jobs, in SQLite."""

import dataclasses
import sqlite3
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lozenge.model.errors import LozengeError

SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, status TEXT, task TEXT, format TEXT, model TEXT, records INTEGER, skipped INTEGER,
    residues INTEGER, tokens INTEGER, notes TEXT, bytes INTEGER, created_at REAL, finished_at REAL, error TEXT
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class StoredJob:
    id: str
    status: Status  # never "running" on disk: a job that a crash interrupted is simply still queued
    task: str
    format: str
    model: str
    records: int
    skipped: int
    residues: int
    tokens: int
    notes: str  # JSON
    bytes: int  # of the quota
    created_at: float
    finished_at: float | None = None
    error: str | None = None


class JobStore:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._db = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        # A journal that stays allocated lets a job be deleted when the disk is full.
        self._run("PRAGMA journal_mode = PERSIST")
        version = self._run("PRAGMA user_version")[0][0]
        if version == 0:
            self._db.executescript(_SCHEMA)
        elif version != SCHEMA_VERSION:
            raise LozengeError(
                f"{path} has schema version {version}, from a newer Lozenge; upgrade to open it"
            )

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._db.execute(statement, values).fetchall()

    def add(self, job: StoredJob) -> None:
        values = dataclasses.astuple(job)
        self._run(f"INSERT INTO jobs VALUES ({', '.join('?' * len(values))})", *values)

    def get(self, job_id: str) -> StoredJob | None:
        return next((StoredJob(*row) for row in self._run("SELECT * FROM jobs WHERE id = ?", job_id)), None)

    def all(self) -> list[StoredJob]:
        return [StoredJob(*row) for row in self._run("SELECT * FROM jobs ORDER BY rowid")]

    def next_queued(self) -> StoredJob | None:
        rows = self._run("SELECT * FROM jobs WHERE status = 'queued' ORDER BY rowid LIMIT 1")
        return StoredJob(*rows[0]) if rows else None

    def finished_before(self, moment: float) -> list[str]:
        return [job_id for (job_id,) in self._run("SELECT id FROM jobs WHERE finished_at < ?", moment)]

    def bytes_used(self) -> int:
        return int(self._run("SELECT total(bytes) FROM jobs")[0][0])

    def counts(self) -> dict[str, int]:
        return dict(self._run("SELECT status, count(*) FROM jobs GROUP BY status"))

    def finish(
        self, job_id: str, status: Status, moment: float, size: int = 0, error: str | None = None
    ) -> None:
        update = "UPDATE jobs SET status = ?, finished_at = ?, bytes = ?, error = ? WHERE id = ?"
        self._run(update, status, moment, size, error, job_id)

    def delete(self, job_id: str) -> None:
        self._run("DELETE FROM jobs WHERE id = ?", job_id)

    def close(self) -> None:
        self._db.close()
