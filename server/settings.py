"""Settings, each of which is also a command-line flag. Importing this module costs nothing."""

import gc
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lozenge.model.options import DEFAULT_MODEL, HUB_MODELS, LongMethod, Precision
from lozenge.server.sizes import parse_size

if TYPE_CHECKING:
    from lozenge.model.engine import Engine
    from lozenge.model.operations import ModelIdentity


def _flag(default: Any, explanation: str, **details: Any) -> Any:
    return field(default=default, metadata={"help": explanation, **details})


def _size(default: str, explanation: str) -> Any:
    return _flag(parse_size(default), explanation, parse=parse_size, shown=default)


@dataclass(frozen=True)
class ModelSettings:
    model: str = _flag(
        DEFAULT_MODEL, f"{DEFAULT_MODEL}, {', '.join(HUB_MODELS)}, a Hugging Face id, a folder or a .pt file"
    )
    device: str = _flag(
        "auto", "auto, cpu, cuda or cuda:N; a run that writes a file also takes all, or a list"
    )
    precision: Precision = _flag("auto", "of the matrix products")
    long_method: LongMethod = _flag("auto", "how a protein longer than the model's window is read")
    max_batch_tokens: int = _flag(0, "tokens in one batch; 0 chooses by device", least=0)

    def load(self) -> "Engine":
        # Importing torch and numba makes many lasting objects, which the collector would scan again and again.
        gc.disable()
        try:
            from lozenge.model.engine import load

            return load(
                self.model,
                device=self.device,
                precision=self.precision,
                long_method=self.long_method,
                max_batch_tokens=self.max_batch_tokens,
            )
        finally:
            gc.enable()

    def describe(self) -> tuple["ModelIdentity", int]:
        """What `load` would give, and its tokens in a batch, without loading the weights."""
        from lozenge.model.checkpoint import open_checkpoint
        from lozenge.model.engine import resolve

        checkpoint = open_checkpoint(self.model)
        _, precision, config, batch_tokens = resolve(
            checkpoint, self.device, self.precision, self.long_method, self.max_batch_tokens
        )
        return checkpoint.identity(precision, config), batch_tokens


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = _size("16M", "of a request's body, as sent")
    max_decompressed_bytes: int = _size("16M", "of a request's body, once decompressed")
    max_records: int = _flag(10_000, "in one request")
    max_mutants: int = _flag(1_000_000, "scored in one request")
    max_header_characters: int = _flag(65_536, "in a record's id and description")
    max_request_tokens: int = _flag(2_000_000, "residues in one request, with each masked copy counted")
    max_queued_tokens: int = _flag(4_000_000, "over all requests that are waiting or running")
    max_held_bytes: int = _size("2G", "of bodies and replies in memory, over all requests")
    transfer_timeout_seconds: float = _flag(30.0, "in which a client must send or take the next 64 KiB")
    jobs_quota_bytes: int = _size("100G", "of disk for all jobs' inputs, work and results")


@dataclass(frozen=True)
class ServeSettings:
    host: str = _flag("127.0.0.1", "address to listen on; any but loopback needs --api-key or --no-auth")
    port: int = _flag(8000, "0 takes a free one", least=0)
    api_key: str = _flag(
        "", "required of clients as a bearer token; prefer the variable, which `ps` does not show"
    )
    no_auth: bool = _flag(False, "serve beyond loopback with no key")
    allowed_hosts: str = _flag(
        "", "further host names, separated by commas, at which a proxy offers this server"
    )
    jobs_dir: Path | None = _flag(
        None, "where jobs are kept (default: ~/.local/share/lozenge/jobs/PORT)", parse=Path
    )
    job_retention_hours: float = _flag(0.0, "delete a finished job after this long; 0 keeps it", least=0)
    drain_seconds: float = _flag(60.0, "how long requests may go on after SIGTERM")
    log_format: Literal["text", "json"] = _flag("text", "of the log on stderr")
