"""uvicorn waits for a request's headers without end. This closes connections whose headers stall."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def impatient_protocol(seconds: float) -> type[H11Protocol]:
    class Impatient(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._watch(None)

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def _watch(self, waited_after: object) -> None:
            """`waited_after` is the request after which headers were awaited at the last look, if they were."""
            # Between requests uvicorn's own keep-alive timer runs, until the first byte of the next.
            waiting = self.cycle is None or (
                self.cycle.response_complete and self.timeout_keep_alive_task is None
            )
            current = (self.cycle or self) if waiting else None
            if waiting and current is waited_after:
                self.transport.abort()
            self._timer = self.loop.call_later(seconds, self._watch, current)

    return Impatient
