"""The one FASTA reader, for files as people really have them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from Bio.SeqIO.FastaIO import SimpleFastaParser

from lozenge.model.errors import InputError, TooLargeError
from lozenge.model.options import MAX_RESIDUES
from lozenge.model.proteins import Intake, Protein, Record
from lozenge.server.formats.text import TextInput

_COMMENT_MARKS = "#;!"
_SEQUENCE_LIKE = re.compile(r"[ACDEFGHIKLMNPQRSTVWY]{12}|[A-Za-z]{25}|([a-z]{10} ){2}")
_PIR_HEADER = re.compile(r">[PF]1;")
_NOT_A_LETTER = re.compile(r"[\s0-9]")
# Sequences are wrapped at 50 to 120 columns. Shorter lines under no header may be a list of peptides.
_NARROWEST_WRAP = 30
# Leaves room for gaps and spaces, yet stops a genome or an endless line from filling memory.
_MAX_RECORD_CHARACTERS = 8 * MAX_RESIDUES


def read_fasta(path: str | Path) -> Iterator[Protein]:
    """Yield the proteins of a FASTA file, compressed or not."""
    with Path(path).open("rb") as file:
        yield from Intake().proteins(fasta_records(TextInput(file)))


def fasta_records(text: TextInput) -> Iterator[Record]:
    lines = iter(lambda: text.readline(_MAX_RECORD_CHARACTERS + 1), "")
    for header, sequence in SimpleFastaParser(_tidied(lines)):
        yield Record(sequence, *header.split(maxsplit=1))


def _tidied(lines: Iterable[str]) -> Iterator[str]:
    """Headers and sequence lines only, starting with a header, which is what Biopython's parser needs."""
    preamble: list[tuple[int, str]] | None = []
    size = 0
    for number, raw in enumerate(lines, 1):
        # Files that were joined with `cat` have byte-order marks in the middle too.
        line = raw.lstrip("\ufeff").strip()
        size = len(raw) + (0 if line.startswith(">") else size)
        if size > _MAX_RECORD_CHARACTERS:
            raise TooLargeError(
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
                raise InputError(
                    "the input is FASTQ, which holds sequencing reads; give protein sequences as FASTA"
                )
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
