"""The server's jobs: accepts them within a disk quota, and runs them one by one behind its requests."""

import json
import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lozenge.model.errors import LozengeError, TooLargeError
from lozenge.model.files import remove
from lozenge.model.proteins import Record
from lozenge.model.results import Floats
from lozenge.model.tasks import Task
from lozenge.server.batcher import Batcher, Unavailable, Work
from lozenge.server.jobs.index import Totals
from lozenge.server.jobs.runner import INDEX_FILE, Job
from lozenge.server.jobs.spec import JobSpec
from lozenge.server.jobs.store import JobStore, Status, StoredJob
from lozenge.server.sizes import size_text

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
_INDEX_BYTES_PER_RECORD = 300


class QuotaExceeded(TooLargeError):
    pass


class _Interrupted(Exception):
    pass


@dataclass
class Progress:
    job_id: str
    total: int
    done: int = 0
    resumed_at: int = 0
    started: float = field(default_factory=time.monotonic)
    waiting_for: str | None = None
    cancelled: bool = False
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def seconds_left(self) -> float | None:
        fresh = self.done - self.resumed_at
        return (self.total - self.done) * (time.monotonic() - self.started) / fresh if fresh else None


class Submission:
    """A job's folder while its input arrives and is checked."""

    def __init__(self, service: "JobService") -> None:
        self.id = secrets.token_hex(16)
        self.folder = service.folder / "incoming" / self.id
        self.input = self.folder / "input"
        self.claimed = self.uploaded = 0


class JobService:
    def __init__(self, folder: Path, batcher: Batcher, quota: int, retention_hours: float) -> None:
        self.folder, self._batcher, self.quota, self._retention = (
            folder,
            batcher,
            quota,
            retention_hours * 3600,
        )
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._ownership = FileLock(folder / "lock", thread_local=False)
        try:
            self._ownership.acquire(blocking=False)
        except Timeout:
            raise LozengeError(
                f"another server keeps its jobs in {folder}; give this one its own --jobs-dir"
            ) from None
        self.store = JobStore(folder / "jobs.sqlite")
        self._tidy()
        self.running: Progress | None = None
        self._submissions: set[Submission] = set()
        self._stored_bytes = self.store.bytes_used()
        self._lock, self._wake, self._stopping = threading.RLock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_jobs, name="jobs", daemon=True)
        self._thread.start()

    def _tidy(self) -> None:
        """Free what a crash left between two steps."""
        remove(self.folder / "incoming")
        for job in self.store.all():
            if job.status != "queued":
                remove(self.folder / job.id / "work" if job.status == "succeeded" else self.folder / job.id)

    def result_path(self, job_id: str) -> Path:
        return self.folder / job_id / "result"

    @contextmanager
    def submission(self) -> Iterator[Submission]:
        submission = Submission(self)
        try:
            submission.folder.mkdir(parents=True)
            self._submissions.add(submission)
            yield submission
        finally:
            self._submissions.discard(submission)
            remove(submission.folder)

    def claim(self, submission: Submission, size: int) -> None:
        submission.claimed = size
        others = self._stored_bytes + sum(each.claimed for each in self._submissions.copy()) - size
        if size + others > self.quota:
            remedy = (
                "delete finished jobs" if size <= self.quota else "split the input, or pool the embeddings"
            )
            raise QuotaExceeded(
                f"this job needs at least {size_text(size)} of the server's {size_text(self.quota)} for jobs, "
                f"of which {size_text(others)} is in use; {remedy}"
            )

    def accept(self, submission: Submission, spec: JobSpec, records: Iterable[Record]) -> StoredJob:
        """Check the whole input, and queue the job."""

        def watch(totals: Totals) -> None:
            if self._stopping.is_set():
                raise Unavailable("the server is shutting down; submit the job again when it is back")
            index = totals.residues + (totals.records + totals.skipped) * _INDEX_BYTES_PER_RECORD
            self.claim(submission, submission.uploaded + index + totals.shard_bytes + totals.output_bytes)

        work = submission.folder / "work"
        with closing(Job.prepare(work, spec, records, self._batcher.engine.max_batch_tokens, watch)) as job:
            remove(submission.input)
            job.check_room()
        totals = job.totals
        size = (work / INDEX_FILE).stat().st_size + totals.shard_bytes + totals.output_bytes
        counts = totals.records, totals.skipped, totals.residues, totals.tokens
        stored = StoredJob(
            submission.id,
            "queued",
            spec.task_name,
            spec.format,
            spec.model.name,
            *counts,
            json.dumps(totals.notes),
            size,
            time.time(),
        )
        with self._changing():
            self.store.add(stored)
            submission.folder.rename(self.folder / submission.id)
            submission.claimed = 0
        self._wake.set()
        return stored

    def delete(self, job: StoredJob) -> StoredJob:
        """Free a job's disk. One that had not finished stays listed as cancelled, until it is deleted again."""
        with self._changing():
            running = self.running if self.running and self.running.job_id == job.id else None
            if running:
                running.cancelled = True
            if job.status == "queued":
                self.store.finish(job.id, "cancelled", time.time())
            else:
                remove(self.folder / job.id)
                self.store.delete(job.id)
        if running:
            self._wake.set()
            running.ended.wait()
        remove(self.folder / job.id)
        return replace(job, status="cancelled" if job.status == "queued" else job.status, bytes=0)

    def stop(self) -> None:
        """The running job keeps its shards, and goes on at the next start."""
        self._stopping.set()
        self._wake.set()
        self._thread.join()
        self.store.close()
        self._ownership.release()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._stored_bytes = self.store.bytes_used()

    def _run_jobs(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                self._expire()
                if not self._run_next():
                    self._wake.wait(min(self._retention or RETRY_SECONDS, RETRY_SECONDS))
            except Unavailable:
                return
            except (OSError, sqlite3.Error):
                log.exception("the store of jobs cannot be written")
                self._wake.wait(RETRY_SECONDS)

    def _expire(self) -> None:
        for job_id in self.store.finished_before(time.time() - self._retention) if self._retention else ():
            if job := self.store.get(job_id):
                self.delete(job)

    def _run_next(self) -> bool:
        with self._lock:
            stored = self.store.next_queued()
            if stored is None:
                return False
            progress = self.running = Progress(stored.id, stored.tokens)
        try:
            self._run_until_done(progress)
            self._finish(progress, "succeeded")
        except _Interrupted:
            pass
        except (Unavailable, sqlite3.OperationalError):
            raise
        except Exception as error:
            known = isinstance(error, LozengeError)
            if not known:
                log.exception("a job failed")
            self._finish(progress, "failed", str(error) if known else "internal error; see the server's log")
        finally:
            self.running = None
            progress.ended.set()
        return True

    def _run_until_done(self, progress: Progress) -> None:
        """A full disk or a lost mount passes, and the work done so far is still good."""
        while True:
            try:
                return self._run(progress)
            except FileNotFoundError:
                raise LozengeError(
                    "the job's files were removed from the server's disk; submit it again"
                ) from None
            except OSError as error:
                progress.waiting_for = f"waiting to try again: {error.strerror}"
                self._wake.wait(RETRY_SECONDS)
                self._wake.clear()

    def _run(self, progress: Progress) -> None:
        def advance(tokens: int) -> None:
            if progress.cancelled or self._stopping.is_set():
                raise _Interrupted
            progress.done += tokens

        def compute(tasks: list[Task[Any]], batch_tokens: int) -> list[Floats]:
            return self._batcher.submit(Work(tasks, batch_tokens)).result()

        advance(0)
        with closing(Job(self.folder / progress.job_id / "work")) as job:
            if job.spec.model != self._batcher.engine.identity:
                raise LozengeError(
                    f"the job was submitted to {job.spec.model.name} in {job.spec.model.precision}, and the server "
                    "now has another model or other settings; submit it again"
                )
            job.discard_drafts()
            job.check_room()
            gaps = job.missing()
            progress.done = progress.resumed_at = progress.total - job.tokens_in(gaps)
            progress.started, progress.waiting_for = time.monotonic(), None
            job.compute(gaps, compute, advance)
            job.assemble(self.result_path(progress.job_id), lambda _: advance(0))

    def _finish(self, progress: Progress, status: Status, error: str | None = None) -> None:
        folder = self.folder / progress.job_id
        with self._changing():
            if not progress.cancelled:
                size = (
                    sum(file.stat().st_size for file in folder.glob("result*"))
                    if status == "succeeded"
                    else 0
                )
                self.store.finish(progress.job_id, status, time.time(), size, error)
                # Failing to tidy must not fail the job. The next start tries again.
                with suppress(OSError):
                    remove(folder / "work" if status == "succeeded" else folder)
