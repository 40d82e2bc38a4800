"""The one table from failures to status codes, and the one shape of an error's body."""

import asyncio
import errno
import logging
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from lozenge.model.errors import InputError, LozengeError, NonFiniteError, OutOfMemoryError, TooLargeError
from lozenge.server.batcher import Unavailable
from lozenge.server.jobs.service import QuotaExceeded

log = logging.getLogger(__name__)


class Unauthorized(LozengeError):
    pass


class Forbidden(LozengeError):
    pass


class NotFound(LozengeError):
    pass


class TooSlow(LozengeError):
    pass


class NotReady(LozengeError):
    pass


class Busy(LozengeError):
    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


# The first row that matches decides.
_STATUS: list[tuple[type[Exception], int, str]] = [
    (Unauthorized, 401, "unauthorized"),
    (Forbidden, 403, "forbidden"),
    (NotFound, 404, "not_found"),
    (TooSlow, 408, "too_slow"),
    (NotReady, 409, "not_ready"),
    (QuotaExceeded, 413, "quota_exceeded"),
    (TooLargeError, 413, "too_large"),
    (OutOfMemoryError, 413, "out_of_memory"),
    (InputError, 422, "invalid_input"),
    (NonFiniteError, 422, "non_finite"),
    (Busy, 429, "busy"),
    (ClientDisconnect, 499, "client_gone"),
    (Unavailable, 503, "unavailable"),
]


def describe_invalid(errors: Sequence[Mapping[str, Any]], known: Iterable[str] = ()) -> str:
    """The first of pydantic's errors, without the input that it would echo."""
    error = errors[0]
    where = (
        ".".join(str(part)[:60] for part in error["loc"] if part not in ("query", "body", "path"))
        or "the body"
    )
    if error["type"] == "extra_forbidden":
        options = f", which takes {', '.join(known)}" if known and len(error["loc"]) == 1 else ""
        return f"{where!r} is not an option or field of this route{options}; see /docs"
    return f"{where}: {error['msg']}"


def error_response(error: BaseException) -> JSONResponse:
    headers: dict[str, str] = {}
    if isinstance(error, RequestValidationError):
        error = InputError(describe_invalid(error.errors()))
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = QuotaExceeded(f"the server's disk has no room ({error.strerror}); delete finished jobs")
    elif isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode == sqlite3.SQLITE_FULL:
        error = QuotaExceeded("the server's disk has no room; delete finished jobs")
    elif isinstance(error, asyncio.CancelledError):
        error = Unavailable("the server shut down before the request was done; try again when it is back")
    message = str(error)
    if isinstance(error, HTTPException):
        status, code, message = (
            error.status_code,
            error.detail.lower().replace(" ", "_"),
            f"{error.detail}; see /docs",
        )
        headers = dict(error.headers or {})
    elif row := next((row for row in _STATUS if isinstance(error, row[0])), None):
        _, status, code = row
    else:
        log.error("a request failed", exc_info=error)
        status, code, message = (
            500,
            "internal",
            "internal error; the server's log has it under this request's id",
        )
    if isinstance(error, Busy):
        headers["Retry-After"] = str(error.retry_seconds)
    return JSONResponse(
        {"error": {"code": code, "message": message.encode(errors="replace").decode()}}, status, headers
    )
