"""The one thread that owns the device. It merges the passes of waiting requests into batches.

There is no batching timer: whatever has arrived while one batch ran forms the next, so batches grow with load.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lozenge.model.errors import LozengeError
from lozenge.model.results import Floats
from lozenge.model.tasks import Pass, Task

if TYPE_CHECKING:
    from lozenge.model.engine import Engine

log = logging.getLogger(__name__)


class Unavailable(LozengeError):
    """The model takes no more work."""


class Work:
    """One request's tasks. Cancelling `future` drops the passes that have not run."""

    def __init__(self, tasks: Sequence[Task[Any]], batch_tokens: int | None = None) -> None:
        """With `batch_tokens` it is part of a job: it gives way to requests, and its batches are its own."""
        self.future: Future[list[Floats]] = Future()
        self.batch_tokens = batch_tokens
        self.started_at = time.perf_counter()
        self._started = False
        self._passes = (each for task in tasks for each in task.passes())
        self.next_pass: Pass | None = next(self._passes)
        self._values: list[Floats] = []

    def take(self) -> Pass:
        assert self.next_pass is not None
        if not self._started:
            self._started, self.started_at = True, time.perf_counter()
        taken, self.next_pass = self.next_pass, next(self._passes, None)
        return taken

    def collect(self, done: list[Pass]) -> None:
        self._values += [each.task.take_values() for each in done if each.last]
        if self.next_pass is None:
            with suppress(InvalidStateError):
                self.future.set_result(self._values)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


Batch = dict[Work, list[Pass]]


class Batcher:
    engine: "Engine"

    def __init__(self, load: Callable[[], "Engine"]) -> None:
        """Returns once the model is warm. Compiler settings are per thread, so it is loaded where it runs."""
        self.on_batch: Callable[[list[Pass], float], None] = lambda passes, seconds: None
        self._requests: deque[Work] = deque()
        self._background: deque[Work] = deque()
        self._unfinished: set[Future[list[Floats]]] = set()
        self._changed = threading.Condition()
        self._refusal: str | None = None
        ready: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._own_device, args=(load, ready), name="device", daemon=True
        )
        self._thread.start()
        ready.result()

    def check(self) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)

    def submit(self, work: Work) -> Future[list[Floats]]:
        with self._changed:
            self.check()
            (self._background if work.batch_tokens else self._requests).append(work)
            self._unfinished.add(work.future)
            self._changed.notify()
        work.future.add_done_callback(self._unfinished.discard)
        return work.future

    def stop(self) -> None:
        self._refuse("the server is shutting down; try again when it is back")
        self._thread.join()

    def _refuse(self, reason: str) -> None:
        with self._changed:
            self._refusal = self._refusal or reason
            self._changed.notify()
            unfinished = self._unfinished.copy()
        for future in unfinished:
            with suppress(InvalidStateError):
                future.set_exception(Unavailable(self._refusal))

    def _own_device(self, load: Callable[[], "Engine"], ready: Future[None]) -> None:
        try:
            self.engine = load()
            self.engine.warm_up()
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        try:
            while self._wait_for_work():
                # Both get a turn, so that steady requests slow a job and never stop it.
                for queue in (self._requests, self._background):
                    if queue:
                        self._run_from(queue)
        except BaseException:
            if not self._refusal:
                log.exception("the model has stopped working")
        finally:
            self._refuse("the model has stopped working; restart the server")

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._refusal or self._requests or self._background)
            return not self._refusal

    def _run_from(self, queue: deque[Work], nested: bool = False) -> None:
        background = queue is self._background
        budget = queue[0].batch_tokens or self.engine.max_batch_tokens
        batch = self._fill(queue, budget, allow_oversized=not nested)
        if not batch:
            return
        # A job's batch, or a protein that is larger than a batch, lets requests in between its layers.
        slow = background or sum(len(each) for passes in batch.values() for each in passes) > budget
        self._run(batch, self._let_requests_in if slow else self.check)
        with self._changed:
            queue.extend(work for work in batch if not work.future.done())

    def _let_requests_in(self) -> None:
        self.check()
        if self._requests:
            self._run_from(self._requests, nested=True)

    def _fill(self, queue: deque[Work], budget: int, allow_oversized: bool) -> Batch:
        """Take a pass from each request in turn, so that a large one cannot starve the others."""
        batch: Batch = {}
        passed_over: list[Work] = []
        room = budget
        with self._changed:
            while queue and room > 0:
                work = queue.popleft()
                if work.future.done() or work.next_pass is None:
                    continue
                size = len(work.next_pass)
                if size <= room or (allow_oversized and not batch):
                    batch.setdefault(work, []).append(work.take())
                    room -= size
                    queue.append(work)
                elif work not in batch:
                    passed_over.append(work)
            waiting = [*passed_over, *(work for work in queue if work not in batch)]
            queue.clear()
            queue.extend(waiting)
        return batch

    def _run(self, batch: Batch, between_layers: Callable[[], None]) -> None:
        passes = [each for own in batch.values() for each in own]
        started = time.perf_counter()
        try:
            self.engine.runner.start(passes, between_layers)()
        except Unavailable:
            raise
        except Exception as error:
            if not isinstance(error, LozengeError):
                # Raises, and ends this thread, if the device is at fault and not the input.
                self.engine.embed("MKT")
            if len(batch) == 1:
                next(iter(batch)).fail(error)
                return
            for work, own in batch.items():
                self._run({work: own}, between_layers)
            return
        self.on_batch(passes, time.perf_counter() - started)
        for work, own in batch.items():
            try:
                work.collect(own)
            except (LozengeError, MemoryError) as error:
                work.fail(error)
