"""The command line's input, output and notes."""

import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from tqdm import tqdm

from lozenge.model.errors import InputError
from lozenge.model.proteins import Intake, Protein, Record
from lozenge.server.formats.fasta import fasta_records
from lozenge.server.formats.text import TextInput

_LOGGED_PROGRESS_SECONDS = 30


def note(text: str) -> None:
    print(text, file=sys.stderr)


def note_changes(counts: Mapping[str, int]) -> None:
    for text, records in counts.items():
        note(f"note: {text} ({counted(records, 'record')})")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def progress(description: str, unit: str, **details: Any) -> "tqdm[Any]":
    """A bar on a terminal. In a log, which is how clusters show it, the bar is drawn only now and then."""
    seldom = {} if sys.stderr.isatty() else {"mininterval": _LOGGED_PROGRESS_SECONDS, "maxinterval": 3600}
    delay = 0.5 if sys.stderr.isatty() else 3
    return tqdm(desc=description, unit=f" {unit}", unit_scale=True, delay=delay, **seldom, **details)  # type: ignore[call-overload]


@contextmanager
def opened(name: str) -> Iterator[IO[bytes]]:
    if name == "-":
        yield sys.stdin.buffer
    else:
        with Path(name).open("rb") as file:
            yield file


@contextmanager
def rereadable(name: str, scratch: Path | None = None) -> Iterator[IO[bytes]]:
    """The input as a file that can be read twice; a pipe is first copied into `scratch`."""
    with opened(name) as file:
        if name != "-" and file.seekable():
            yield file
            return
        with TemporaryFile(dir=scratch) as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def records_in(file: IO[bytes]) -> Iterator[Record]:
    file.seek(0)
    yield from fasta_records(TextInput(file))


def proteins_in(name: str) -> Iterator[Protein]:
    with opened(name) as file:
        yield from Intake().proteins(fasta_records(TextInput(file)))


def check_output(
    output: Path, force: bool, *inputs: str | Path | None, is_own: Callable[[Path], bool] | None = None
) -> None:
    """Refuse now what could not be written later. For a folder, `is_own` knows the files that it may hold."""
    if not output.name:
        raise InputError(f"{output} is a folder; give the output's own name")
    if not output.parent.is_dir():
        raise InputError(f"the folder of {output} does not exist; create it, or give another output")
    if not output.exists():
        return
    if any(source and Path(source).exists() and output.samefile(source) for source in inputs):
        raise InputError(f"{output} is also an input; give another output")
    if output.is_dir():
        # Replacing a folder deletes it, which --force must never do to a folder of other things.
        if not is_own or not all(map(is_own, output.iterdir())):
            raise InputError(f"{output} is a folder that this command did not write; give a new name")
        if not any(output.iterdir()):
            return
    elif not output.is_file():
        raise InputError(f"{output} is a device or a pipe; give a file's name")
    if not force:
        raise InputError(f"{output} already exists; give --force to replace it")
