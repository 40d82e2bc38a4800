"""The one job runner, behind the command line, the jobs API and clusters."""

import errno
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from lozenge.model.errors import LozengeError, NonFiniteError
from lozenge.model.files import published, remove, replace_durably
from lozenge.model.proteins import Record
from lozenge.model.results import Floats
from lozenge.model.tasks import Task
from lozenge.server.formats.outputs import FORMATS
from lozenge.server.formats.tables import write_rows
from lozenge.server.jobs.index import Index, Totals
from lozenge.server.jobs.indexing import build_index
from lozenge.server.jobs.shards import ShardReader, ShardWriter, committed
from lozenge.server.jobs.spec import JobSpec
from lozenge.server.sizes import size_text

# Takes a unit's tasks and the tokens in a batch, and returns each task's array.
Compute = Callable[[list[Task[Any]], int], list[Floats]]
# Hears of progress, and may raise to stop the job.
Advance = Callable[[int], object]

INDEX_FILE = "index.sqlite"


class Job:
    """A folder that holds an index and the shards computed so far. Any process that sees it can add to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = Index(folder / INDEX_FILE)
        self.spec, self.totals = self.index.spec, self.index.totals

    @classmethod
    def prepare(
        cls,
        folder: Path,
        spec: JobSpec,
        records: Iterable[Record],
        batch_tokens: int,
        watch: Callable[[Totals], object] = lambda _: None,
    ) -> Self:
        """Check and index `records`, unless that was done before."""
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "index.lock"):
            if not (folder / INDEX_FILE).exists():
                with published(folder / INDEX_FILE) as draft:
                    build_index(draft, spec, records, batch_tokens, watch)
        return cls(folder)

    def close(self) -> None:
        self.index.close()

    def units(self, part: tuple[int, int]) -> range:
        """One of several equal parts: (which, of how many)."""
        return range(*(self.totals.units * edge // part[1] for edge in (part[0], part[0] + 1)))

    def missing(self, part: tuple[int, int] = (0, 1)) -> list[range]:
        """The units still to be computed."""
        start, stop = self.units(part).start, self.units(part).stop
        gaps = []
        for units in [*committed(self.folder, self.index), range(stop, stop)]:
            if gap := range(start, min(units.start, stop)):
                gaps.append(gap)
            start = max(start, units.stop)
        return gaps

    def tokens_in(self, gaps: Iterable[range]) -> int:
        return sum(map(self.index.tokens, gaps))

    def discard_drafts(self) -> None:
        """For the job's only owner: free what a killed run was still writing."""
        for draft in self.folder.glob("*.partial"):
            remove(draft)

    def check_room(self) -> None:
        """The shards stay until the output is whole, so the disk must hold both."""
        values = sum(self.index.start(gap.stop) - self.index.start(gap.start) for gap in self.missing())
        needed, free = (
            values * self.spec.value_bytes + self.totals.output_bytes,
            shutil.disk_usage(self.folder).free,
        )
        if needed > free:
            raise OSError(
                errno.ENOSPC, f"the job needs {size_text(needed)} of disk, and {size_text(free)} is free"
            )

    def compute(self, gaps: Iterable[range], compute: Compute, advance: Advance = lambda _: None) -> None:
        """`advance` hears the tokens of each finished unit."""
        for gap in gaps:
            with closing(ShardWriter(self.folder, gap.start)) as writer:
                for unit in gap:
                    tasks = self.index.tasks(unit)
                    writer.add(list(map(self._stored, tasks, compute(tasks, self.totals.batch_tokens))))
                    advance(sum(task.tokens for task in tasks))

    def _stored(self, task: Task[Any], values: Floats) -> NDArray[Any]:
        if values.shape != task.shape:
            raise LozengeError(
                f"{task.protein.id!r} came back with shape {values.shape}, and not {task.shape}"
            )
        if self.spec.dtype == "float16" and np.abs(values).max() > np.finfo(np.float16).max:
            raise NonFiniteError(
                f"the values of {task.protein.id!r} are too large for float16; store float32"
            )
        return np.ascontiguousarray(values, self.spec.dtype)

    def assemble(self, output: Path, advance: Advance = lambda _: None) -> None:
        """Write the output in input order. It takes its name only once its records have been counted."""
        if self.missing():
            raise LozengeError("some of the work is missing; run the job again")
        format_ = FORMATS[self.spec.format]
        with (
            published(self.folder / "output") as draft,
            closing(ShardReader(self.folder, self.index)) as reader,
        ):
            format_.write(draft, self._results(reader, advance), self.spec.attributes)
            if (found := format_.count(draft)) != self.totals.records:
                raise LozengeError(
                    f"the output holds {found:,} of {self.totals.records:,} records, so it was not kept"
                )
        skipped = skipped_list(output)
        remove(skipped)
        if self.totals.skipped:
            with published(skipped) as draft, draft.open("w", encoding="utf-8", newline="") as file:
                write_rows(file, [("record", "id", "problem")], "\t")
                write_rows(file, self.index.skipped(), "\t")
        replace_durably(self.folder / "output", output)

    def _results(self, reader: ShardReader, advance: Advance) -> Iterator[tuple[str, Any]]:
        for key, task, start in self.index.records():
            yield key, task.present(reader.read(start, task.shape))
            advance(1)


def skipped_list(output: Path) -> Path:
    return output.with_name(f"{output.name}.skipped.tsv")
