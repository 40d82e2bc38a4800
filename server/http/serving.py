"""Starting and stopping the server."""

import logging
import math
import os
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import uvicorn

from lozenge.model.errors import InputError
from lozenge.server.batcher import Batcher
from lozenge.server.http.access import is_loopback
from lozenge.server.http.app import create_app
from lozenge.server.http.connections import impatient_protocol
from lozenge.server.jobs.service import JobService
from lozenge.server.logs import log_to_stderr
from lozenge.server.settings import Limits, ModelSettings, ServeSettings

log = logging.getLogger(__name__)

# The device thread takes the interpreter lock back after every operation. At Python's default of 5 ms,
# one thread that parses a large file would make a forward pass ten times slower.
_SWITCH_SECONDS = 0.0002


def serve(model: ModelSettings, settings: ServeSettings, limits: Limits) -> None:
    if not (is_loopback(settings.host) or settings.api_key or settings.no_auth):
        raise InputError(
            f"on {settings.host or 'every address'} other machines can reach the server; set LOZENGE_API_KEY "
            "(or --api-key), or give --no-auth if the network is trusted"
        )
    log_to_stderr(settings.log_format == "json")
    # uvicorn drains and then raises the signal again, which would end the process before the jobs are saved.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        listener = stack.enter_context(_bound(settings.host, settings.port))
        port = listener.getsockname()[1]
        batcher = Batcher(model.load)
        stack.callback(batcher.stop)
        if jobs := _job_service(batcher, settings, limits, port):
            stack.callback(jobs.stop)
            stack.callback(batcher.stop)  # first, so that the job does not wait for its batch
        sys.setswitchinterval(_SWITCH_SECONDS)
        config = uvicorn.Config(
            create_app(batcher, jobs, settings, limits),
            log_config=None,
            access_log=False,
            server_header=False,
            http=impatient_protocol(limits.transfer_timeout_seconds),
            ws="none",
            # Longer than clients and proxies keep an idle connection, so that they never reuse one as it closes.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=math.ceil(settings.drain_seconds),
        )
        listener.listen(config.backlog)
        engine, host = batcher.engine, f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info(
            "serving %s in %s on %s at http://%s:%d", engine.name, engine.precision, engine.device, host, port
        )
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a port in use is found at once."""
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    )
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(
            f"cannot listen on {host} port {port} ({error}); choose another --host or --port"
        ) from None
    return listener


def _job_service(batcher: Batcher, settings: ServeSettings, limits: Limits, port: int) -> JobService | None:
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    folder = settings.jobs_dir or data / "lozenge" / "jobs" / str(port)
    try:
        service = JobService(folder, batcher, limits.jobs_quota_bytes, settings.job_retention_hours)
    except OSError as error:
        if settings.jobs_dir:
            raise
        log.warning("jobs are off, since %s cannot be written (%s); give --jobs-dir", folder, error.strerror)
        return None
    log.info("keeping jobs in %s", folder)
    return service
