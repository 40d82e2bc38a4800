"""The one FASTA reader, for files as people really have them."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from Bio.SeqIO.FastaIO import SimpleFastaParser
from xopen import xopen

from lozenge.model.errors import InputError
from lozenge.model.options import MAX_RESIDUES
from lozenge.model.proteins import Intake, InvalidRecord, Protein, looks_like_nucleotides

_COMMENT_MARKS = "#;!"
_SEQUENCE_LIKE = re.compile(r"[ACDEFGHIKLMNPQRSTVWY]{12}|[A-Za-z]{25}|([a-z]{10} ){2}")
_PIR_HEADER = re.compile(r">[PF]1;")
_NOT_A_LETTER = re.compile(r"[\s0-9]")
# Sequences are wrapped at 50 to 120 columns. Shorter lines under no header may be a list of peptides.
_NARROWEST_WRAP = 30
# Leaves room for gaps and spaces, yet stops a genome or an endless line from filling memory.
_MAX_RECORD_CHARACTERS = 8 * MAX_RESIDUES
_NUCLEOTIDE_SAMPLE = 10_000


def read_fasta(
    source: str | Path | IO[bytes],
    on_invalid: Callable[[InvalidRecord], None] | None = None,
    intake: Intake | None = None,
) -> Iterator[Protein]:
    """Yield the proteins of a FASTA file, compressed or not.

    An invalid record raises, unless `on_invalid` is given: it is then handed over and skipped.
    """
    if isinstance(source, str | Path):
        with Path(source).open("rb") as file:
            yield from read_fasta(file, on_invalid, intake)
        return
    intake = intake or Intake()
    for header, text in _unless_nucleotides(SimpleFastaParser(_tidied(_lines(source)))):
        try:
            yield intake.admit(text, *header.split(maxsplit=1))
        except InvalidRecord as error:
            if on_invalid is None:
                raise
            on_invalid(error)


class _Nameless(io.RawIOBase):
    """Hides a file's name, so that its content decides the compression: browsers unpack files still named .gz."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def decompressed(source: IO[bytes]) -> IO[bytes]:
    return xopen(io.BufferedReader(_Nameless(source)), "rb", threads=0)


def _lines(source: IO[bytes]) -> Iterator[str]:
    try:
        with io.TextIOWrapper(decompressed(source), encoding="utf-8") as text:
            while line := text.readline(_MAX_RECORD_CHARACTERS + 1):
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError:
        raise InputError(
            "the input is not UTF-8 text (is it UTF-16, Latin-1, a Word file, or a zip or tar archive?); "
            "save it as plain FASTA in UTF-8"
        ) from None
    except InputError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"the compressed input is truncated or damaged ({error}); download or copy it again") from None


def _tidied(lines: Iterable[str]) -> Iterator[str]:
    """Headers and sequence lines only, starting with a header, which is what Biopython's parser needs."""
    preamble: list[tuple[int, str]] | None = []
    size = 0
    for number, raw in enumerate(lines, 1):
        # Files that were joined with `cat` have byte-order marks in the middle too.
        line = raw.lstrip("\ufeff").strip()
        size = len(raw) + (0 if line.startswith(">") else size)
        if size > _MAX_RECORD_CHARACTERS:
            raise InputError(
                f"the record at line {number} is far over the limit of {MAX_RESIDUES:,} residues; "
                "is this a genome, and not proteins?"
            )
        if not line or line[0] in _COMMENT_MARKS:
            continue
        if line[0] == ">":
            if preamble is not None:
                _check_title(preamble, line)
                preamble = None
            yield line
        elif preamble is None:
            yield _keeping_spaces(line)
        else:
            preamble.append((number, line))
            if len(preamble) == 3 and preamble[0][1][0] == "@" and line[0] == "+":
                raise InputError("the input is FASTQ, which holds sequencing reads; give protein sequences as FASTA")
    if preamble is not None:
        _check_bare_sequence(preamble)
        yield ">"
        yield from (_keeping_spaces(line) for _, line in preamble)


def _keeping_spaces(line: str) -> str:
    # The parser drops spaces silently, and every change to a sequence is to be reported.
    return line.replace(" ", "\t")


def _check_title(preamble: list[tuple[int, str]], first_header: str) -> None:
    if _PIR_HEADER.match(first_header):
        raise InputError("the input is in PIR format, whose second line is no sequence; convert it to FASTA")
    for number, line in preamble:
        if _SEQUENCE_LIKE.search(line):
            raise InputError(
                f"line {number} looks like a sequence but comes before the first header; "
                "give it a '>' header, or start the line with '#' if it is a comment"
            )


def _check_bare_sequence(lines: list[tuple[int, str]]) -> None:
    if not lines:
        raise InputError("the input is empty; give at least one protein sequence")
    widths = [len(_NOT_A_LETTER.sub("", line).rstrip("*")) for _, line in lines]
    wrapped = set(widths[:-1]) == {widths[0]} and widths[-1] <= widths[0] >= _NARROWEST_WRAP
    if len(lines) > 1 and (not wrapped or any(line.endswith("*") for _, line in lines[:-1])):
        raise InputError(
            "the input has no '>' header, and its lines are not one wrapped sequence; "
            "save it as FASTA, with a header above each protein"
        )


def _unless_nucleotides(entries: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Judge a file by its start. Short records say little alone, and much together."""
    head, sample = [], ""
    for entry in entries:
        head.append(entry)
        sample += re.sub("[^A-Za-z]", "", entry[1]).upper()
        if len(head) >= 2 and len(sample) + len(head) >= _NUCLEOTIDE_SAMPLE:
            break
    if looks_like_nucleotides(sample):
        raise InputError("the input looks like nucleotides (DNA or RNA); translate it to protein first")
    return chain(head, entries)
