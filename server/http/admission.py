"""Bounds on the work and the memory that requests may hold. Used from the event loop only."""

import math
from collections.abc import Sequence
from typing import Any

from lozenge.model.errors import TooLargeError
from lozenge.model.tasks import Pass, Task
from lozenge.server.http.errors import Busy
from lozenge.server.settings import Limits
from lozenge.server.sizes import size_text

USE_A_JOB = "split it, or submit it as a job with POST /v1/jobs"
MAX_RETRY_SECONDS = 60


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.tokens = self.bytes = 0
        self._tokens_per_second = 1000.0

    def observe(self, passes: list[Pass], seconds: float) -> None:
        self._tokens_per_second += 0.1 * (sum(map(len, passes)) / seconds - self._tokens_per_second)

    def busy(self, excess_tokens: int) -> Busy:
        seconds = min(max(math.ceil(excess_tokens / self._tokens_per_second), 1), MAX_RETRY_SECONDS)
        return Busy(f"the server is busy; try again in {seconds} s", seconds)


class Allowance:
    """What one request holds."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._tokens = self._bytes = 0

    def hold_bytes(self, size: int) -> None:
        admission, limit = self._admission, self._admission.limits.max_held_bytes
        if self._bytes + size > limit:
            raise TooLargeError(
                f"the request and its reply would take {size_text(self._bytes + size)}, over the limit of "
                f"{size_text(limit)}; {USE_A_JOB}"
            )
        if admission.bytes + size > limit:
            raise admission.busy(0)
        admission.bytes += size
        self._bytes += size

    def admit(self, tasks: Sequence[Task[Any]], reply_bytes: int) -> None:
        """Take the request whole, or not at all."""
        admission, limits = self._admission, self._admission.limits
        tokens, most = (
            sum(task.tokens for task in tasks),
            min(limits.max_request_tokens, limits.max_queued_tokens),
        )
        if tokens > most:
            raise TooLargeError(
                f"the request comes to {tokens:,} tokens, masked copies included, "
                f"over the limit of {most:,}; {USE_A_JOB}"
            )
        self.hold_bytes(reply_bytes)
        if (excess := admission.tokens + tokens - limits.max_queued_tokens) > 0:
            raise admission.busy(excess)
        admission.tokens += tokens
        self._tokens += tokens

    def release_tokens(self) -> None:
        self._admission.tokens -= self._tokens
        self._tokens = 0

    def release(self) -> None:
        self.release_tokens()
        self._admission.bytes -= self._bytes
        self._bytes = 0
