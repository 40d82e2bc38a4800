"""`embed`, `predict` and `merge`: the command line's door onto the job runner."""

import hashlib
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from lozenge.model.errors import InputError, LozengeError
from lozenge.model.files import remove
from lozenge.model.operations import Embed, Operation, Predict
from lozenge.model.proteins import Intake, InvalidRecord
from lozenge.model.tasks import Task
from lozenge.server.cli.arguments import settings_from
from lozenge.server.cli.streams import (
    check_output,
    counted,
    note,
    note_changes,
    progress,
    records_in,
    rereadable,
)
from lozenge.server.formats import json_lines
from lozenge.server.formats.outputs import FORMATS, check_suffix, embedding_format
from lozenge.server.jobs.runner import Job, skipped_list
from lozenge.server.jobs.spec import JobSpec
from lozenge.server.jobs.workers import ServerWorker, Workers, local_workers
from lozenge.server.settings import ModelSettings
from lozenge.server.sizes import size_text

_PROBLEMS_SHOWN = 20
_TIMED_UNITS = 8
_LAST_USED = "last-used"


def embed(arguments: Namespace) -> None:
    format_name = arguments.format or embedding_format(arguments.output)
    key = arguments.key or FORMATS[format_name].key
    run_job(arguments, Embed(arguments.pooling, arguments.layer), format_name, key=key, dtype=arguments.dtype)


def predict(arguments: Namespace) -> None:
    check_suffix(arguments.output, "jsonl")
    operation = Predict(arguments.positions, arguments.top_k)
    if arguments.output or arguments.dry_run:
        run_job(arguments, operation, "jsonl")
        return
    for result in streamed(arguments, operation):
        sys.stdout.buffer.write(json_lines.line(result))
        sys.stdout.buffer.flush()


def streamed(arguments: Namespace, operation: Operation) -> Iterator[Any]:
    """Results as they are computed, for standard output. The whole input is checked before the first."""
    if arguments.shard or arguments.ray or arguments.skip_invalid:
        raise InputError("--shard, --ray and --skip-invalid keep files beside the output; name one with -o")
    with rereadable(arguments.input) as file:
        engine = settings_from(arguments, ModelSettings).load()
        operation = operation.checked(engine.config)

        def tasks() -> Iterator[Task[Any]]:
            return (operation.task(protein, engine.config) for protein in Intake().proteins(records_in(file)))

        notes: Counter[str] = Counter()
        records = 0
        for task in tasks():
            notes.update(task.notes)
            records += 1
        note_changes(notes)
        yield from progress(
            "computing", "records", iterable=engine.run(tasks()), total=records, disable=sys.stdout.isatty()
        )


def _workers(arguments: Namespace) -> Workers:
    settings = settings_from(arguments, ModelSettings)
    if url := getattr(arguments, "server", None):
        if arguments.ray or any(getattr(arguments, name) is not None for name in vars(settings)):
            raise InputError(
                "with --server the server's model and settings are used; leave out --ray and the model's flags"
            )
        return ServerWorker(url)
    if arguments.ray:
        try:
            from lozenge.server.jobs.cluster import RayWorkers
        except ModuleNotFoundError:
            raise InputError("--ray needs Ray; install Lozenge with its `ray` extra") from None
        return RayWorkers(arguments.ray, settings)
    return local_workers(settings)


def _work_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.work")


@contextmanager
def _owning(output: Path, part: tuple[int, int] | None = None) -> Iterator[Path]:
    """The output's work folder, with one folder inside for each input and settings that were tried."""
    root = _work_folder(output)
    root.mkdir(exist_ok=True)
    try:
        lock = FileLock(root / (f"part-{part[0]}-of-{part[1]}.lock" if part else "whole.lock")).acquire(
            blocking=False
        )
    except Timeout:
        raise LozengeError(f"another run is writing {output}; wait for it, or give another output") from None
    try:
        with lock:
            yield root
    except BaseException as error:
        if any(root.glob("*/*.shard")):
            error.add_note(f"The work so far is kept in {root}, and the same command goes on from there")
        elif not part and not any(root.glob("part-*.lock")):
            remove(root)
        raise
    if not part:
        remove(root)


def run_job(arguments: Namespace, operation: Operation, format_name: str, **storage: Any) -> None:
    output, part = arguments.output, arguments.shard
    is_own = FORMATS[format_name].is_own_member
    if not arguments.dry_run:
        check_output(output, arguments.force, arguments.input, is_own=is_own)
    with ExitStack() as stack:
        scratch = output.parent if output else None
        file = stack.enter_context(rereadable(arguments.input, scratch))
        if arguments.dry_run:
            root = Path(stack.enter_context(TemporaryDirectory(prefix=".lozenge-", dir=scratch)))
        else:
            root = stack.enter_context(_owning(output, part))
        workers = _workers(arguments)
        model, batch_tokens = workers.describe()
        skip = arguments.skip_invalid or arguments.dry_run
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        spec = JobSpec(
            operation.checked(model.config), model, format_name, digest, skip_invalid=skip, **storage
        )
        job = stack.enter_context(closing(_prepared(root, spec, file, batch_tokens)))
        if arguments.dry_run:
            _report(job, workers)
            return
        if not part:
            job.discard_drafts()
        (job.folder / _LAST_USED).touch()
        job.check_room()
        _compute(job, workers, part or (0, 1))
        if part:
            note(f"this part is done; when all {part[1]} are, run `lozenge merge {output}`")
        else:
            # A run that ended meanwhile may have written it.
            check_output(output, arguments.force, is_own=is_own)
            _assemble(job, output)


def _prepared(root: Path, spec: JobSpec, file: IO[bytes], batch_tokens: int) -> Job:
    if any(shard.parent.name != spec.digest for shard in islice(root.glob("*/*.shard"), 1)):
        note("note: earlier work for this output had another input, model or settings, and is not used")
    with progress("checking", "records", leave=False) as bar:
        try:
            return Job.prepare(
                root / spec.digest,
                spec,
                records_in(file),
                batch_tokens,
                lambda totals: bar.update(totals.records - bar.n),
            )
        except InvalidRecord as error:
            error.add_note("--skip-invalid goes on without such records")
            raise


def _compute(job: Job, workers: Workers, part: tuple[int, int]) -> None:
    note_changes(job.totals.notes)
    gaps = job.missing(part)
    total = job.tokens_in([job.units(part)])
    if done := total - job.tokens_in(gaps):
        note(f"resuming: {done / total:.0%} was done before")
    with progress("computing", "tokens", total=total, initial=done) as bar:
        workers.run(job, gaps, bar.update)


def _assemble(job: Job, output: Path) -> None:
    totals, model = job.totals, job.spec.model
    with progress("writing", "records", total=totals.records, leave=False) as bar:
        job.assemble(output, bar.update)
    note(
        f"wrote {counted(totals.records, 'record')} ({totals.residues:,} residues) to {output}, "
        f"with {model.name} in {model.precision}"
    )
    if totals.skipped:
        note(f"skipped {counted(totals.skipped, 'invalid record')}, listed in {skipped_list(output)}")


def _report(job: Job, workers: Workers) -> None:
    totals = job.totals
    sample = sorted({totals.units * (2 * step + 1) // (2 * _TIMED_UNITS) for step in range(_TIMED_UNITS)})
    workers.compute(job.index.tasks(totals.units - 1), totals.batch_tokens)  # warms the model
    tokens, started = 0, time.perf_counter()
    for unit in sample:
        workers.compute(job.index.tasks(unit), totals.batch_tokens)
        tokens += job.tokens_in([range(unit, unit + 1)])
    seconds = (time.perf_counter() - started) * totals.tokens / tokens / workers.count
    print(
        f"records: {totals.records:,} ({totals.distinct:,} distinct sequences, {totals.residues:,} residues)"
    )
    print(f"problems: {totals.skipped:,}")
    for problem in islice(job.index.skipped(), _PROBLEMS_SHOWN):
        print(f"  {InvalidRecord(*problem)}")
    for text, records in totals.notes.items():
        print(f"note: {text} ({counted(records, 'record')})")
    print(f"output: about {totals.output_bytes:,} bytes ({size_text(totals.output_bytes)})")
    print(f"disk while it runs: {size_text(totals.output_bytes + totals.shard_bytes)}")
    print(
        f"time: about {tqdm.format_interval(max(seconds, 1))} with {job.spec.model.name} in {job.spec.model.precision}"
    )


def merge(arguments: Namespace) -> None:
    output = arguments.output
    if not any(_work_folder(output).glob(f"*/{_LAST_USED}")):
        raise InputError(
            f"no part of {output} has been computed here; give the output that the parts were given"
        )
    with _owning(output) as root, ExitStack() as stack:
        jobs = [stack.enter_context(closing(Job(used.parent))) for used in root.glob(f"*/{_LAST_USED}")]
        # Older work is for an input or settings that the user has since changed.
        job = max(jobs, key=lambda each: (each.folder / _LAST_USED).stat().st_mtime_ns)
        check_output(output, arguments.force, is_own=FORMATS[job.spec.format].is_own_member)
        if job.missing():
            counts = {int(lock.stem.rpartition("-")[2]) for lock in root.glob("part-*.lock")}
            parts = [
                f"{which}/{count}"
                for count in counts
                for which in range(count)
                if job.missing((which, count))
            ]
            differing = "; some parts had another input, model or precision" if len(jobs) > 1 else ""
            raise InputError(
                f"the work is not complete{differing}; run these parts again: {' '.join(parts) or 'all'}"
            )
        job.discard_drafts()
        job.check_room()
        _assemble(job, output)
