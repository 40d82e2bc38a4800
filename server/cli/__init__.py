"""The `lozenge` command. Each subcommand is imported only when it runs, so `--help` answers at once."""

import atexit
import errno
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from lozenge.model.errors import LozengeError, is_out_of_memory
from lozenge.server.cli.arguments import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Python would otherwise spend a good part of a short run collecting torch's objects as it exits.
    atexit.register(gc.freeze)
    # A scheduler's SIGTERM then saves work and removes drafts, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        arguments = parse_arguments(argv)
        module, function = arguments.handler.split(":")
        getattr(import_module(f"{__name__}.{module}"), function)(arguments)
    except LozengeError as error:
        return _fail(str(error), error)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check the path"
        return _fail(
            f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or error}; {remedy}", error
        )
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail("out of memory; free some, or use a smaller model or smaller batches", error)
    except KeyboardInterrupt as error:
        return _fail("interrupted", error, 128 + signal.SIGINT)
    return 0


def _fail(message: str, error: BaseException, status: int = 1) -> int:
    print(f"lozenge: {'. '.join([message, *getattr(error, '__notes__', [])])}", file=sys.stderr)
    return status
