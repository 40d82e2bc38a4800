"""Sequences as people write them, made into proteins. Every door cleans and names its input here."""

import re
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass

from lozenge.model.alphabet import MASK_TEXT
from lozenge.model.errors import InputError
from lozenge.model.options import MAX_RESIDUES

_CLEAN = re.compile(r"[A-IK-Z]+")
_MASK = re.compile(MASK_TEXT, re.IGNORECASE | re.ASCII)
_INVALID = re.compile(r"[^A-Za-z*]")
_REMOVED = [
    (re.compile(r"\s+"), "removed spaces"),
    (re.compile(r"[0-9]+"), "removed digits"),
    (re.compile(r"[-.]+"), "removed gaps"),
]
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_PROTEIN_ONLY = re.compile(r"^M|[EFIJLOPQZ<]")
# In a file of proteins, a record this long is no peptide that merely happens to spell DNA.
NUCLEOTIDE_RECORD = 50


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


class InvalidRecord(InputError):
    """One record is wrong; the others of its input may be fine."""

    def __init__(self, number: int, original_id: str, problem: str) -> None:
        super().__init__(f"record {number}{f' ({original_id[:80]!r})' if original_id else ''} {problem}")
        self.number, self.original_id, self.problem = number, original_id, problem


def count_positions(sequence: str) -> int:
    return len(sequence) - (len(MASK_TEXT) - 1) * sequence.count(MASK_TEXT)


def looks_like_nucleotides(sequence: str) -> bool:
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
        ">": "a FASTA header starts on a line of its own",
        "<": f"write a masked residue as {MASK_TEXT}",
    }
    remedy = remedies.get(character, "remove it, or write X for an unknown residue")
    return f"has the invalid character {character!r} at position {position}; {remedy}"


class Intake:
    """Numbers, names and cleans the records of one input."""

    def __init__(self, uses: MutableMapping[str, int] | None = None) -> None:
        self._uses = {} if uses is None else uses  # how often each id has been asked for
        self._count = 0

    def admit(self, text: str, original_id: str = "", description: str = "") -> Protein:
        self._count += 1
        try:
            if _NOT_TEXT.search(original_id + description):
                raise InputError("has a NUL or a broken character in its header; remove it")
            sequence, notes = clean(text)
            if (length := count_positions(sequence)) > MAX_RESIDUES:
                raise InputError(f"has {length:,} residues, over the limit of {MAX_RESIDUES:,}; is it one protein?")
            if length >= NUCLEOTIDE_RECORD and looks_like_nucleotides(sequence):
                raise InputError("looks like nucleotides (DNA or RNA); translate it to protein first")
        except InputError as error:
            raise InvalidRecord(self._count, original_id, str(error)) from None
        return Protein(self._distinct(original_id or f"sequence_{self._count}"), sequence, original_id, description, notes)

    def _distinct(self, name: str) -> str:
        while uses := self._uses.get(name):
            self._uses[name] = uses + 1
            name = f"{name}#{uses + 1}"
        self._uses[name] = 1
        return name


def as_proteins(inputs: Iterable[str | tuple[str, str] | Protein]) -> Iterator[Protein]:
    """Clean bare sequences and (id, sequence) pairs. Proteins are clean already."""
    intake = Intake()
    for item in inputs:
        match item:
            case Protein():
                yield item
            case str():
                yield intake.admit(item)
            case (str(name), str(sequence)):
                yield intake.admit(sequence, name)
            case _:
                raise InputError(f"got a {type(item).__name__}; give strings, (id, sequence) pairs or proteins")
