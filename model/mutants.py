"""Substitutions as people write them: A24G, or several as A1P:D2N."""

import re
from dataclasses import dataclass

from Bio.Data.IUPACData import protein_letters_3to1

from lozenge.model.alphabet import STANDARD_RESIDUES
from lozenge.model.errors import InputError

_SUBSTITUTION = re.compile(r"(?:P\.)?([A-Z]|[A-Z]{3})(-?[0-9]{1,9})([A-Z=]|[A-Z]{3})")
_SEPARATORS = re.compile(r"[:;,+/\s]+")
_ONE_LETTER = {name.upper(): letter for name, letter in protein_letters_3to1.items()}
_WILD_TYPE_NAMES = ("WT", "_WT", "WILDTYPE", "WILD-TYPE", "WILD_TYPE", "WILD TYPE")


@dataclass(frozen=True)
class Substitution:
    index: int  # 0-based, in the sequence
    original: str
    replacement: str


def parse_mutant(mutant: str, sequence: str, offset: int = 1) -> list[Substitution]:
    """Check a mutant against its wild type, whose first residue has the number `offset`."""
    # upper() would turn some other letters into ASCII ones.
    text = mutant.strip().encode("ascii", "replace").decode().upper()
    if text in _WILD_TYPE_NAMES:
        return []
    shown = repr(mutant[:80])
    substitutions = []
    for part in _SEPARATORS.split(text):
        if not (match := _SUBSTITUTION.fullmatch(part)):
            raise InputError(
                f"the mutant {shown} is not a substitution like A24G or A1P:D2N; leave out stop codons, and "
                "score insertions and deletions as whole sequences with the pll method"
            )
        original, replacement = (str(_ONE_LETTER.get(letters, letters)) for letters in (match[1], match[3]))
        number, index = int(match[2]), int(match[2]) - offset
        if not 0 <= index < len(sequence):
            raise InputError(
                f"the mutant {shown} lies outside the sequence, which is numbered from {offset} to "
                f"{offset + len(sequence) - 1}; set offset to the number of its first residue"
            )
        if original != sequence[index]:
            raise InputError(
                f"the mutant {shown} has {original} at position {number}, but the sequence has {sequence[index]} "
                "there; check the sequence, or set offset to the number of its first residue"
            )
        replacement = original if replacement == "=" else replacement
        if not {original, replacement} <= set(STANDARD_RESIDUES):
            raise InputError(f"the mutant {shown} names a residue outside the 20 standard ones; leave it out")
        substitutions.append(Substitution(index, original, replacement))
    if len({each.index for each in substitutions}) < len(substitutions):
        raise InputError(
            f"the mutant {shown} changes one position twice; give each change as a mutant of its own"
        )
    return substitutions


def apply_mutant(mutant: str, sequence: str, offset: int = 1) -> str:
    letters = list(sequence)
    for substitution in parse_mutant(mutant, sequence, offset):
        letters[substitution.index] = substitution.replacement
    return "".join(letters)
