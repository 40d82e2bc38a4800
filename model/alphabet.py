"""ESM-2's vocabulary, which every Lozenge model shares."""

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.uint8]

MASK_TEXT = "<mask>"
VOCABULARY = ("<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", MASK_TEXT)
BOS, EOS, MASK = (VOCABULARY.index(token) for token in ("<cls>", "<eos>", MASK_TEXT))

STANDARD_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
STANDARD_TOKENS = [VOCABULARY.index(residue) for residue in STANDARD_RESIDUES]

_LETTERS = {ord(token): index for index, token in enumerate(VOCABULARY) if len(token) == 1}
_TOKEN_OF_BYTE = bytes(
    {**_LETTERS, ord("#"): MASK}.get(byte, VOCABULARY.index("<unk>")) for byte in range(256)
)


def encode(sequence: str) -> Tokens:
    """One token for each position of a cleaned sequence."""
    return np.frombuffer(sequence.replace(MASK_TEXT, "#").encode().translate(_TOKEN_OF_BYTE), np.uint8)


def with_ends(residues: Tokens) -> Tokens:
    """A copy of `residues` between BOS and EOS."""
    tokens = np.empty(len(residues) + 2, np.uint8)
    tokens[0], tokens[1:-1], tokens[-1] = BOS, residues, EOS
    return tokens
