"""Sequences as people write them, made into proteins. Every door cleans and names its input here."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import PurePath
from typing import Any, NamedTuple

from Bio.Seq import MutableSeq, Seq
from Bio.SeqRecord import SeqRecord

from lozenge.model.alphabet import MASK_TEXT
from lozenge.model.errors import InputError
from lozenge.model.options import MAX_ID_CHARACTERS, MAX_RESIDUES

_CLEAN = re.compile(r"[A-IK-Z]+")
_MASK = re.compile(MASK_TEXT, re.IGNORECASE | re.ASCII)
_INVALID = re.compile(r"[^A-Za-z*]")
_REMOVED = [
    (re.compile(r"\s+"), "removed spaces"),
    (re.compile(r"[0-9]+"), "removed digits"),
    (re.compile(r"[-.]+"), "removed gaps"),
]
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_RESIDUE_RUN = re.compile(r"[A-Z]{20}")
_PROTEIN_ONLY = re.compile(r"^M|[EFIJLOPQZ<]")
# In a file of proteins, a record this long is no peptide that merely happens to spell DNA.
NUCLEOTIDE_RECORD = 50
_NUCLEOTIDE_SAMPLE = 10_000
# Dots are gaps and letters are residues, so a name would otherwise be read as a peptide.
_FILE_NAME = re.compile(r"\S{1,250}\.(fa|faa|fas|fasta|pep|txt|gz)")


class Record(NamedTuple):
    """As it was written."""

    text: str
    id: str = ""
    description: str = ""


@dataclass(frozen=True)
class Protein:
    id: str  # distinct within its input
    sequence: str  # upper-case residues, and <mask>
    original_id: str
    description: str = ""
    notes: tuple[str, ...] = ()

    @property
    def length(self) -> int:
        return count_positions(self.sequence)


One = str | Protein
Many = Iterable[str | tuple[str, str] | Protein] | Mapping[str, str]


class InvalidRecord(InputError):
    """One record is wrong; the others of its input may be fine."""

    def __init__(self, number: int, original_id: str, problem: str) -> None:
        super().__init__(f"record {number}{f' ({original_id[:80]!r})' if original_id else ''} {problem}")
        self.number, self.original_id, self.problem = number, original_id, problem


class UnfitProtein(InputError):
    """A valid protein, of which something was asked that it cannot answer."""

    def __init__(self, protein: Protein, problem: str) -> None:
        super().__init__(f"record {protein.id[:80]!r} {problem}")
        self.problem = problem


def count_positions(sequence: str) -> int:
    return len(sequence) - (len(MASK_TEXT) - 1) * sequence.count(MASK_TEXT)


def _looks_like_nucleotides(sequence: str) -> bool:
    """All four bases, next to nothing else, and no letter that only proteins use."""
    if len(sequence) < 8 or _PROTEIN_ONLY.search(sequence):
        return False
    counts = [sequence.count(base) for base in "ACG"] + [sequence.count("T") + sequence.count("U")]
    return all(counts) and sum(counts) + sequence.count("N") >= 0.95 * len(sequence)


def clean(text: str) -> tuple[str, tuple[str, ...]]:
    """A sequence that the model can read, and a note for each kind of change that was made to it."""
    if _CLEAN.fullmatch(text):
        return text, ()
    notes = []
    text = text.strip()
    if _FILE_NAME.fullmatch(text):
        raise InputError(
            "is a file's name; give its content, with curl's @FILE, read_fasta, or a Path for the client"
        )
    for pattern, note in _REMOVED:
        text, count = pattern.subn("", text)
        if count:
            notes.append(note)
    if text.endswith("*"):
        text = text.rstrip("*")
        notes.append("removed trailing *")
    pieces = _MASK.split(text)
    position = 0
    for piece in pieces:
        if invalid := _INVALID.search(piece):
            raise InputError(_describe_invalid(invalid[0], position + invalid.start() + 1))
        position += len(piece) + 1
    sequence = MASK_TEXT.join(piece.upper() for piece in pieces)
    for unknown, note in (("*", "replaced inner * with X"), ("J", "replaced J with X")):
        if unknown in sequence:
            sequence = sequence.replace(unknown, "X")
            notes.append(note)
    if not sequence:
        raise InputError("is empty; add its sequence or remove the record")
    return sequence, tuple(notes)


def _describe_invalid(character: str, position: int) -> str:
    remedies = {
        ":": "give each chain a record of its own",
        "/": "give each chain a record of its own",
        ">": "a header belongs on a line of its own, in a FASTA file",
        "<": f"write a masked residue as {MASK_TEXT}",
        "[": f"write a masked residue as {MASK_TEXT}, and a modified one as its plain letter",
    }
    remedy = remedies.get(character, "remove it, or write X for an unknown residue")
    return f"has the invalid character {character!r} at position {position}; {remedy}"


class Names:
    """Hands out distinct names: a second `a` becomes `a#2`."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def distinct(self, name: str) -> str:
        while (use := self._use(name)) > 1:
            name = f"{name}#{use}"
        return name

    def _use(self, name: str) -> int:
        self._uses[name] += 1
        return self._uses[name]


class Intake:
    """Numbers, names and cleans the records of one input.

    An invalid record raises, unless `on_invalid` is given: it is then handed over and skipped.
    """

    def __init__(
        self, on_invalid: Callable[[InvalidRecord], None] | None = None, names: Names | None = None
    ) -> None:
        self._on_invalid, self._names = on_invalid, names or Names()
        self._count = 0

    def proteins(self, records: Iterable[Record]) -> Iterator[Protein]:
        for text, original_id, description in _unless_nucleotides(iter(records)):
            self._count += 1
            try:
                _check_header(original_id, description, has_sequence=bool(text))
                sequence, notes = clean(text)
                _check_sequence(sequence)
            except InputError as error:
                self.reject(original_id, str(error))
            else:
                name = self._names.distinct(original_id or f"sequence_{self._count}")
                yield Protein(name, sequence, original_id, description, notes)

    def reject(self, original_id: str, problem: str) -> None:
        """Refuse the latest record."""
        error = InvalidRecord(self._count, original_id, problem)
        if self._on_invalid is None:
            raise error from None
        self._on_invalid(error)


def _check_header(original_id: str, description: str, has_sequence: bool) -> None:
    if not has_sequence and _RESIDUE_RUN.search(original_id + description):
        raise InputError("has its sequence on its header's line; break the line, or give curl --data-binary")
    if _NOT_TEXT.search(original_id + description):
        raise InputError("has a NUL or a broken character in its header; remove it")
    if len(original_id) > MAX_ID_CHARACTERS:
        raise InputError(f"has an id of over {MAX_ID_CHARACTERS:,} characters; shorten it")


def _check_sequence(sequence: str) -> None:
    length = count_positions(sequence)
    if length > MAX_RESIDUES:
        raise InputError(f"has {length:,} residues, over the limit of {MAX_RESIDUES:,}; is it one protein?")
    if length >= NUCLEOTIDE_RECORD and _looks_like_nucleotides(sequence):
        raise InputError("looks like nucleotides (DNA or RNA); translate it to protein first")


def _unless_nucleotides(records: Iterator[Record]) -> Iterator[Record]:
    """Judge an input by its start. Short records say little alone, and much together."""
    head, sample = [], ""
    for record in records:
        head.append(record)
        sample += re.sub("[^A-Za-z]", "", record.text[:_NUCLEOTIDE_SAMPLE]).upper()
        if len(head) >= 2 and len(sample) + len(head) >= _NUCLEOTIDE_SAMPLE:
            break
    if _looks_like_nucleotides(sample):
        raise InputError("the input looks like nucleotides (DNA or RNA); translate it to protein first")
    return chain(head, records)


def is_one(inputs: object) -> bool:
    """Each of these can be iterated, and would then be taken for as many proteins as it has letters."""
    return isinstance(inputs, str | Protein | Seq | MutableSeq | SeqRecord)


def only_protein(inputs: One | Many) -> Protein:
    proteins = list(islice(as_proteins(inputs), 2))
    if len(proteins) != 1:
        raise InputError("score takes one sequence; call it once for each protein")
    return proteins[0]


def as_proteins(inputs: One | Many) -> Iterator[Protein]:
    """Clean sequences, (id, sequence) pairs, a mapping of those, or Biopython's records. Proteins are clean."""
    if isinstance(inputs, PurePath):
        raise InputError("got a path; read the file with lozenge.server.formats.fasta.read_fasta")
    intake = Intake()
    items: Any = [inputs] if is_one(inputs) else inputs.items() if isinstance(inputs, Mapping) else inputs
    for already_clean, run in groupby(items, lambda item: isinstance(item, Protein)):
        if already_clean:
            yield from run
        else:
            yield from intake.proteins(map(_record, run))


def _record(item: Any) -> Record:
    match item:
        case str() | Seq() | MutableSeq():
            return Record(str(item))
        case SeqRecord():
            return Record(str(item.seq), item.id or "")
        case (str(name), sequence):
            return Record(_record(sequence).text, name)
    raise InputError(f"got a {type(item).__name__}; give strings, (id, sequence) pairs or proteins")
