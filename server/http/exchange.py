"""What surrounds every request: access, an id, an allowance, timings, and an answer to any failure."""

import asyncio
import logging
import re
import time
from dataclasses import dataclass, field
from uuid import uuid4

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lozenge.server.batcher import Batcher
from lozenge.server.http.access import Access
from lozenge.server.http.admission import Admission, Allowance
from lozenge.server.http.errors import Unauthorized, error_response
from lozenge.server.http.metrics import Metrics
from lozenge.server.jobs.service import JobService
from lozenge.server.logs import request_id
from lozenge.server.settings import Limits

log = logging.getLogger(__name__)

TRANSFER_STEP_BYTES = 64 * 1024
_REQUEST_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_POLLED = ("/health", "/metrics")


@dataclass(frozen=True)
class Services:
    batcher: Batcher
    jobs: JobService | None  # None where there is no folder to keep them in
    limits: Limits
    admission: Admission
    metrics: Metrics
    # Parsing holds the interpreter lock and many times a body's size in memory, so few run at once.
    parsing: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    indexing: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


@dataclass
class Exchange:
    services: Services
    allowance: Allowance
    stages: dict[str, float] = field(default_factory=dict)  # seconds
    _mark: float = field(default_factory=time.perf_counter)

    @staticmethod
    def of(request: Request) -> "Exchange":
        return request.scope["lozenge"]

    def end_stage(self, name: str, moment: float | None = None) -> None:
        moment = moment or time.perf_counter()
        self.stages[name], self._mark = moment - self._mark, moment


class ExchangeMiddleware:
    def __init__(self, app: ASGIApp, services: Services, access: Access) -> None:
        self._app, self._services, self._access = app, services, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, status, unsent = Headers(scope=scope), 0, 0
        offered = headers.get("x-request-id", "")
        identifier = offered if _REQUEST_ID.fullmatch(offered) else uuid4().hex
        request_id.set(identifier)
        exchange = scope["lozenge"] = Exchange(self._services, Allowance(self._services.admission))

        async def send_labelled(message: Message) -> None:
            nonlocal status, unsent
            if message["type"] == "http.response.start":
                status, labels = message["status"], MutableHeaders(scope=message)
                labels["X-Request-ID"], labels["X-Content-Type-Options"] = identifier, "nosniff"
                if exchange.stages:
                    timings = (
                        f"{name};dur={1000 * seconds:.2f}" for name, seconds in exchange.stages.items()
                    )
                    labels["Server-Timing"] = ", ".join(timings)
            await self._send_in_time(send, message, unsent)
            unsent = len(message.get("body", b""))

        try:
            self._access.check(scope["path"], headers)
            await self._app(scope, receive, send_labelled)
        except (Exception, asyncio.CancelledError) as error:  # uvicorn cancels what outlasts the drain
            response = error_response(error)
            if isinstance(error, Unauthorized):
                response.headers["WWW-Authenticate"] = (
                    'Basic realm="Lozenge"' if scope["path"] == "/docs" else "Bearer"
                )
            if status:
                status = response.status_code
            else:
                await response(scope, receive, send_labelled)
        finally:
            exchange.allowance.release()
            self._record(scope, exchange, status)
        return None

    async def _send_in_time(self, send: Send, message: Message, unsent: int) -> None:
        """A client that stops reading must not keep its reply in memory for good.

        What uvicorn waits for here is the `unsent` bytes of the message before.
        """
        seconds = self._services.limits.transfer_timeout_seconds
        try:
            async with asyncio.timeout(seconds * (1 + unsent // TRANSFER_STEP_BYTES)):
                await send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    def _record(self, scope: Scope, exchange: Exchange, status: int) -> None:
        # The route's pattern, since the path and the query are the client's own text.
        route, metrics = getattr(scope.get("route"), "path", "other"), self._services.metrics
        metrics.requests.labels(route, status).inc()
        if status >= 400:
            metrics.errors.labels(status).inc()
        worked = bool(exchange.stages)
        exchange.end_stage("reply")
        for name, seconds in exchange.stages.items() if worked else ():
            metrics.stages.labels(name).observe(seconds)
        if route not in _POLLED or status >= 400:
            milliseconds = round(1000 * sum(exchange.stages.values()), 1)
            log.info(
                "request", extra={"fields": {"route": route, "status": status, "milliseconds": milliseconds}}
            )
