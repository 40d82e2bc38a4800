"""A corpus in memory, and the seeded stream of masked batches that is drawn from it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lozenge.model.alphabet import MASK, STANDARD_TOKENS, Tokens, encode, with_ends
from lozenge.model.errors import InputError
from lozenge.model.packing import PackedBatch, Segment, filled_up
from lozenge.model.proteins import Protein

MASK_RATE = 0.15


class Corpus:
    """One byte for each residue."""

    def __init__(self, proteins: Iterable[Protein]) -> None:
        residues, ends = bytearray(), [0]
        for protein in proteins:
            residues += encode(protein.sequence).data
            ends.append(len(residues))
        if not residues:
            raise InputError("the corpus holds no proteins")
        self._residues, self._ends = np.frombuffer(residues, np.uint8), np.array(ends)
        self.residues = len(residues)
        self.digest = hashlib.sha256(residues).hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Tokens:
        return self._residues[self._ends[index] : self._ends[index + 1]]


@dataclass(frozen=True)
class MaskedBatch:
    inputs: PackedBatch
    originals: NDArray[np.int64]  # the tokens before masking
    scored: NDArray[np.int64]  # the indices at which the loss counts

    def banded(self, band: int, share: float, random: np.random.Generator) -> PackedBatch:
        """The inputs, with a share of the segments that a band would affect put under one."""
        segments = self.inputs.segments
        return PackedBatch(
            [Segment(each.tokens, band if random.random() < share else None) for each in segments]
        )


class BatchStream:
    """Endless batches of a fixed number of tokens. `cursor` is its whole state, so a run resumes exactly."""

    def __init__(
        self, corpus: Corpus, tokens: int, crop: int, seed: int, unmasked_share: float = 0.0
    ) -> None:
        self.corpus, self.tokens, self.crop, self.seed = corpus, tokens, crop, seed
        self.unmasked_share = unmasked_share
        self.cursor = 0
        self._epoch, self._order = -1, np.arange(0)

    def __iter__(self) -> "BatchStream":
        return self

    def __next__(self) -> MaskedBatch:
        random = np.random.default_rng([self.seed, 1, self.cursor])
        examples = []
        room = self.tokens
        while room > 2:
            residues = self._next_protein()
            length = min(len(residues), self.crop, room - 2)
            start = random.integers(len(residues) - length + 1)
            original = with_ends(residues[start : start + length])
            rate = 0.0 if random.random() < self.unmasked_share else MASK_RATE
            examples.append((original, *corrupt(original, rate, random)))
            room -= length + 2
        originals, inputs, scored = zip(*examples, strict=True)
        return MaskedBatch(
            PackedBatch(filled_up([Segment(tokens) for tokens in inputs], self.tokens)),
            np.concatenate(originals).astype(np.int64),
            np.flatnonzero(np.concatenate(scored)),
        )

    def _next_protein(self) -> Tokens:
        epoch, index = divmod(self.cursor, len(self.corpus))
        if epoch != self._epoch:
            self._epoch, self._order = (
                epoch,
                np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.corpus)),
            )
        self.cursor += 1
        return self.corpus[self._order[index]]


def corrupt(tokens: Tokens, rate: float, random: np.random.Generator) -> tuple[Tokens, NDArray[np.bool_]]:
    """Choose residues at `rate`; mask 80% of those, change 10% at random, and leave 10%."""
    chosen = random.random(len(tokens)) < rate
    chosen[[0, -1]] = False
    fate = random.random(len(tokens))
    replacement = np.where(fate < 0.8, MASK, random.choice(STANDARD_TOKENS, len(tokens)))
    return np.where(chosen & (fate < 0.9), replacement, tokens).astype(np.uint8), chosen
