"""Where a job's units are computed: in this process, on every local GPU, or by a server."""

import multiprocessing.connection
import os
import signal
import threading
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lozenge.model.errors import InputError, LozengeError
from lozenge.model.operations import ModelIdentity
from lozenge.model.results import Floats
from lozenge.model.tasks import EmbedTask, Task
from lozenge.server.jobs.runner import Advance, Job
from lozenge.server.settings import ModelSettings

if TYPE_CHECKING:
    from lozenge.model.engine import Engine

_POLL_SECONDS = 2.0


class Workers(Protocol):
    def describe(self) -> tuple[ModelIdentity, int]:
        """The model that they run, and the tokens in one of their batches."""

    def run(self, job: Job, gaps: list[range], advance: Advance) -> None: ...

    def compute(self, tasks: list[Task[Any]], batch_tokens: int) -> list[Floats]:
        """One unit on one worker, for an estimate of the time."""

    @property
    def count(self) -> int: ...


class LocalWorker:
    count = 1

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings

    @cached_property
    def engine(self) -> "Engine":
        return self.settings.load()

    def describe(self) -> tuple[ModelIdentity, int]:
        return self.engine.identity, self.engine.max_batch_tokens

    def compute(self, tasks: list[Task[Any]], batch_tokens: int) -> list[Floats]:
        return self.engine.compute(tasks, batch_tokens)

    def run(self, job: Job, gaps: list[range], advance: Advance) -> None:
        job.compute(gaps, self.compute, advance)

    def run_folder(self, folder: Path, gaps: list[range]) -> int:
        """Work on a job that another process prepared, and return the tokens done."""
        with closing(Job(folder)) as job:
            if self.engine.identity != job.spec.model:
                raise LozengeError(
                    f"a worker has other weights or another precision ({self.engine.precision}) than the job; "
                    "give every machine the same model, and name the precision"
                )
            job.compute(gaps, self.compute)
            return job.tokens_in(gaps)


class DeviceWorkers(LocalWorker):
    """One process for each device, each with an equal share of the units."""

    def __init__(self, settings: ModelSettings, devices: list[str]) -> None:
        super().__init__(replace(settings, device=devices[0]))
        self.devices, self.count = devices, len(devices)

    def describe(self) -> tuple[ModelIdentity, int]:
        return self.settings.describe()

    def run(self, job: Job, gaps: list[range], advance: Advance) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        left = job.tokens_in(job.missing())
        # The workers end when this pipe closes, which it does however this process dies.
        lifeline, held_end = context.Pipe(duplex=False)
        pool = ProcessPoolExecutor(self.count, context, _start_worker, (lifeline, self.count))
        try:
            waiting = {
                pool.submit(
                    LocalWorker(replace(self.settings, device=device)).run_folder,
                    job.folder,
                    self._share(gaps, n),
                )
                for n, device in enumerate(self.devices)
            }
            while waiting:
                done, waiting = wait(waiting, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                before, left = left, job.tokens_in(job.missing())
                advance(before - left)
        except BrokenProcessPool:
            raise LozengeError("a worker process died, perhaps for lack of memory") from None
        finally:
            held_end.close()
            pool.shutdown()

    def _share(self, gaps: list[range], worker: int) -> list[range]:
        return [gap[len(gap) * worker // self.count : len(gap) * (worker + 1) // self.count] for gap in gaps]


def _start_worker(lifeline: Any, workers: int) -> None:
    import torch

    def exit_with_parent() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(max(torch.get_num_threads() // workers, 1))


def local_workers(settings: ModelSettings) -> Workers:
    """`settings.device` may also be "all", or several devices with commas between them."""
    from lozenge.model.devices import choose_device, gpus

    devices = (gpus() or ["cpu"]) if settings.device == "all" else settings.device.split(",")
    if len({choose_device(device).type for device in devices}) > 1:
        raise InputError("a CPU and a GPU round differently; give devices of one kind")
    return (
        DeviceWorkers(settings, devices)
        if len(devices) > 1
        else LocalWorker(replace(settings, device=devices[0]))
    )


class ServerWorker:
    """A Lozenge server computes; the index, the shards and the output stay on this machine."""

    count = 1
    _BATCHES_IN_UNIT = 4

    def __init__(self, url: str) -> None:
        from lozenge.server.client import Client

        self._client = Client(url)

    def describe(self) -> tuple[ModelIdentity, int]:
        return self._client.model, self._BATCHES_IN_UNIT * self._client.info["max_batch_tokens"]

    def compute(self, tasks: list[Task[Any]], batch_tokens: int) -> list[Floats]:
        first = tasks[0]
        assert isinstance(first, EmbedTask)
        results = self._client.embed([task.protein for task in tasks], first.pooling, first.layer)
        return [result.embedding for result in results]

    def run(self, job: Job, gaps: list[range], advance: Advance) -> None:
        job.compute(gaps, self.compute, advance)
