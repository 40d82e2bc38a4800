"""The server's log. It never holds a sequence or a key."""

import json
import logging
import traceback
from contextvars import ContextVar
from typing import Any

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__(datefmt="%Y-%m-%dT%H:%M:%S%z")
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = dict(getattr(record, "fields", {}))
        if request_id.get():
            fields["request_id"] = request_id.get()
        # Where an exception came from and what type it has, but not its text, which may quote the input.
        trace = ""
        if record.exc_info and record.exc_info[0]:
            trace = "".join(traceback.format_tb(record.exc_info[2])) + record.exc_info[0].__name__
        head = {
            "time": self.formatTime(record, self.datefmt),
            "level": record.levelname,
            "message": record.getMessage(),
        }
        if self._as_json:
            return json.dumps(head | fields | ({"trace": trace} if trace else {}))
        line = " ".join([*head.values(), *(f"{name}={value}" for name, value in fields.items())])
        return f"{line}\n{trace}" if trace else line


def log_to_stderr(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("lozenge").setLevel(logging.INFO)
    # Its warnings quote the bytes of a malformed body.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
