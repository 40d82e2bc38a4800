"""Immutable files of computed values. A shard is named by the units that it holds, and appears whole.

Writing one twice, or two that overlap, is harmless: a unit's values are the same each time.
"""

import os
import re
import time
from bisect import bisect_right
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from lozenge.model.errors import LozengeError
from lozenge.model.files import replace_durably
from lozenge.server.jobs.index import Index

COMMIT_SECONDS = 2.0
_NAME = re.compile(r"(\d+)-(\d+)\.shard")


def _path(folder: Path, units: range) -> Path:
    return folder / f"{units.start:09}-{units.stop:09}.shard"


def committed(folder: Path, index: Index) -> list[range]:
    """The units of each sound shard, in order, leaving out shards that add nothing to those before them."""
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if match := _NAME.fullmatch(entry.name):
                start, stop = int(match[1]), int(match[2])
                if entry.stat().st_size == (index.start(stop) - index.start(start)) * index.spec.value_bytes:
                    found.append((start, -stop))
    cover: list[range] = []
    for start, negative_stop in sorted(found):
        if not cover or -negative_stop > cover[-1].stop:
            cover.append(range(start, -negative_stop))
    return cover


class ShardWriter:
    """Takes consecutive units, and commits them every few seconds while the next are being computed."""

    def __init__(self, folder: Path, first_unit: int) -> None:
        self._folder, self._units = folder, range(first_unit, first_unit)
        self._draft: IO[bytes] | None = None
        self._committer = ThreadPoolExecutor(1)
        self._commit: Future[None] | None = None
        self._since = time.monotonic()
        self._sound = True

    def add(self, arrays: list[NDArray[Any]]) -> None:
        self._sound = False  # until the unit is written whole
        self._draft = self._draft or (self._folder / f"{uuid4().hex}.partial").open("wb")
        self._draft.writelines(array.data for array in arrays)
        self._units, self._sound = range(self._units.start, self._units.stop + 1), True
        if time.monotonic() - self._since >= COMMIT_SECONDS:
            self._start_commit()

    def _start_commit(self) -> None:
        if self._commit:
            self._commit.result()
        if self._draft:
            draft, units, self._draft = self._draft, self._units, None
            self._units, self._since = range(units.stop, units.stop), time.monotonic()
            self._commit = self._committer.submit(self._publish, draft, units if self._sound else None)

    def _publish(self, draft: IO[bytes], units: range | None) -> None:
        try:
            draft.close()
            if units:
                replace_durably(Path(draft.name), _path(self._folder, units))
        finally:
            Path(draft.name).unlink(missing_ok=True)

    def close(self) -> None:
        with self._committer:
            self._start_commit()
            if self._commit:
                self._commit.result()


class ShardReader:
    """Reads stretches of the long array of values."""

    def __init__(self, folder: Path, index: Index) -> None:
        self._folder, self._dtype = folder, np.dtype(index.spec.dtype)
        self._shards = committed(folder, index)
        self._starts = [index.start(units.start) for units in self._shards]
        self._open: tuple[int, IO[bytes]] | None = None

    def read(self, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        values = np.empty(shape, self._dtype)
        unfilled = values.reshape(-1)
        while len(unfilled):
            shard = bisect_right(self._starts, start) - 1
            file = self._file(shard)
            file.seek((start - self._starts[shard]) * self._dtype.itemsize)
            got = file.readinto(unfilled.data) // self._dtype.itemsize  # type: ignore[attr-defined]
            if not got:
                raise LozengeError(f"the work in {self._folder} changed while it was read; run the job again")
            start, unfilled = start + got, unfilled[got:]
        return values

    def _file(self, shard: int) -> IO[bytes]:
        if self._open is None or self._open[0] != shard:
            self.close()
            self._open = shard, _path(self._folder, self._shards[shard]).open("rb", buffering=0)
        return self._open[1]

    def close(self) -> None:
        if self._open:
            self._open[1].close()
