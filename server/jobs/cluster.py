"""A job's units on a Ray cluster whose machines all see the job's folder. The only importer of Ray."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import ActorPool

from lozenge.model.errors import LozengeError
from lozenge.model.operations import ModelIdentity
from lozenge.model.results import Floats
from lozenge.model.tasks import Task
from lozenge.server.jobs.runner import INDEX_FILE, Advance, Job
from lozenge.server.jobs.workers import LocalWorker
from lozenge.server.settings import ModelSettings

MAX_CHUNK_UNITS = 64
MAX_FRUITLESS_ROUNDS = 3
START_SECONDS = 600.0
_POLL_SECONDS = 5.0


class _RemoteWorker(LocalWorker):
    def run_chunk(self, folder: Path, units: range) -> int:
        if not (folder / INDEX_FILE).exists():
            raise LozengeError(
                f"a worker cannot see {folder}; put the output on storage that every machine shares"
            )
        return self.run_folder(folder, [units])


class RayWorkers:
    """One actor for each GPU or, without any, for each machine."""

    def __init__(self, address: str, settings: ModelSettings) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise LozengeError(
                f"cannot join a Ray cluster at {address} ({error}); start one with `ray start`, from this environment"
            ) from None
        self._gpus = settings.device != "cpu" and "GPU" in ray.cluster_resources()
        if settings.device not in ("auto", "all", "cpu") and not (self._gpus and settings.device == "cuda"):
            raise LozengeError(f"the Ray cluster has no device {settings.device!r}; leave out --device")
        # A worker's working folder is not this one.
        model = str(Path(settings.model).resolve()) if Path(settings.model).exists() else settings.model
        self._settings = replace(settings, model=model, device="cuda" if self._gpus else "cpu")
        self._actors: list[Any] = []
        self._start_actors()

    @property
    def count(self) -> int:
        return len(self._actors)

    def _start_actors(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if self._gpus:
            demands = [{"num_gpus": 1, "num_cpus": 0}] * int(
                sum(machine.get("GPU", 0) for machine in machines)
            )
        else:
            # Ray sets an actor's OMP_NUM_THREADS to its CPUs.
            cpus = sorted((int(machine.get("CPU", 0)) for machine in machines), reverse=True)
            demands = [{"num_cpus": count} for count in cpus if count]
        if not demands:
            raise LozengeError("the Ray cluster has no live worker; start one")
        self._actors = [
            ray.remote(_RemoteWorker).options(**demand).remote(self._settings) for demand in demands
        ]

    def _ask(self, method: str, *arguments: Any) -> Any:
        """The answer of whichever actor gives one first."""
        asked = [getattr(actor, method).remote(*arguments) for actor in self._actors]
        ready, _ = ray.wait(asked, timeout=START_SECONDS)
        if not ready:
            raise LozengeError("no worker started; is the Ray cluster busy with other work?")
        try:
            return ray.get(ready[0])
        except RayError as error:
            raise _explained(error) from None

    def describe(self) -> tuple[ModelIdentity, int]:
        identity, batch_tokens = self._ask("describe")
        self._settings = replace(self._settings, precision=identity.precision)
        return identity, batch_tokens

    def compute(self, tasks: list[Task[Any]], batch_tokens: int) -> list[Floats]:
        return self._ask("compute", tasks, batch_tokens)

    def run(self, job: Job, gaps: list[range], advance: Advance) -> None:
        """When a worker is lost, the machines that are left start on whatever is still missing."""
        fruitless, left = 0, job.tokens_in(gaps)
        while gaps:
            heard = 0
            try:
                for tokens in self._round(job, gaps):
                    heard += tokens
                    advance(tokens)
                return
            except RayError as error:
                gaps, before = job.missing(), left
                left = job.tokens_in(gaps)
                advance(before - left - heard)
                fruitless = fruitless + 1 if left == before else 0
                if isinstance(error, RayTaskError) or fruitless >= MAX_FRUITLESS_ROUNDS:
                    raise _explained(error) from None
                self._start_actors()

    def _round(self, job: Job, gaps: list[range]) -> Any:
        size = min(max(sum(map(len, gaps)) // (8 * self.count), 1), MAX_CHUNK_UNITS)
        chunks = [gap[at : at + size] for gap in gaps for at in range(0, len(gap), size)]
        # An actor takes work only once it has started: on a busy or shrunken cluster some never do.
        starting = {actor.describe.remote(): actor for actor in self._actors}
        pool = ActorPool([])
        for chunk in chunks:
            pool.submit(lambda actor, units: actor.run_chunk.remote(job.folder.resolve(), units), chunk)
        for _ in chunks:
            while True:
                ready, _ = ray.wait(list(starting), timeout=0 if pool.has_next() else START_SECONDS)
                for reference in ready:
                    ray.get(reference)
                    pool.push(starting.pop(reference))
                if not pool.has_next():
                    raise LozengeError("no worker started; is the Ray cluster busy with other work?")
                try:
                    yield pool.get_next_unordered(timeout=_POLL_SECONDS)
                    break
                except TimeoutError as error:
                    if isinstance(error, RayError):  # a worker's own timeout, and not the poll's
                        raise


def _explained(error: RayError) -> BaseException:
    cause = getattr(error, "cause", None)
    if isinstance(cause, LozengeError | OSError):
        return cause
    return LozengeError(f"the Ray workers failed; is this version of Lozenge installed on each? {error}")
