"""How well a protein tolerates substitutions, and how likely whole sequences are."""

from collections.abc import Iterator, Sequence

import numpy as np

from lozenge.model.alphabet import (
    MASK_TEXT,
    STANDARD_RESIDUES,
    STANDARD_TOKENS,
    VOCABULARY,
    Tokens,
    encode,
    with_ends,
)
from lozenge.model.config import Config
from lozenge.model.mutants import parse_mutant
from lozenge.model.options import ScoreMethod
from lozenge.model.packing import Segment
from lozenge.model.proteins import Protein, UnfitProtein
from lozenge.model.results import Floats, Scores
from lozenge.model.tasks import NO_POSITIONS, Pass, ResidueTask

_MUTANT_BYTES = 200  # of Python objects, for a mutant and for each of its substitutions


class ScoreTask(ResidueTask[Scores]):
    """Scores of `mutants`, or without them of all 20 residues at every position, or the sequence's own.

    masked: the sum, over a mutant's sites, of log p(mutant) - log p(wild type), each site masked alone in
    the wild type. wildtype: the same from one pass with nothing masked. pll: the sum of log p(residue)
    with each masked alone.
    """

    def __init__(
        self,
        protein: Protein,
        config: Config,
        method: ScoreMethod,
        mutants: Sequence[str] | None,
        offset: int,
    ) -> None:
        if MASK_TEXT in protein.sequence:
            raise UnfitProtein(protein, f"has a {MASK_TEXT}; scoring needs the wild-type residue there")
        self.method, self.mutants, self.offset = method, mutants, offset
        self._substitutions = [parse_mutant(mutant, protein.sequence, offset) for mutant in mutants or ()]
        standard = np.flatnonzero(np.isin(encode(protein.sequence), STANDARD_TOKENS))
        if not len(standard):
            raise UnfitProtein(protein, "has no standard residue to score; remove it")
        self._leaves_out = mutants is None and len(standard) < protein.length
        named = {each.index for mutant in self._substitutions for each in mutant}
        # A task has at least one pass, even if all its mutants are the wild type.
        sites = standard if mutants is None else np.array(sorted(named or {0}))
        super().__init__(
            protein, config, *((sites, NO_POSITIONS) if method == "wildtype" else (NO_POSITIONS, sites))
        )

    @property
    def result_bytes(self) -> int:
        return super().result_bytes + _MUTANT_BYTES * sum(1 + len(mutant) for mutant in self._substitutions)

    @property
    def notes(self) -> tuple[str, ...]:
        notes = super().notes
        if self._cut_to_sites and self.method != "wildtype":
            notes = (
                *self.protein.notes,
                f"long protein: each site was read in a window of {self._site_tokens} tokens",
            )
        return (*notes, "left out positions with no standard residue") if self._leaves_out else notes

    @property
    def _cut_to_sites(self) -> bool:
        return self.plan.length > self.config.window and self.config.long_method != "full"

    @property
    def _site_tokens(self) -> int:
        return (self.config.window if self._cut_to_sites else self.plan.length) + 2

    def _read_site(self, residues: Tokens, position: int, row: int) -> Iterator[Pass]:
        # As ProteinGym does it: centred on the site, and cut after BOS and EOS were added.
        tokens, size = with_ends(residues), self._site_tokens
        start = min(max(position + 1 - size // 2, 0), len(tokens) - size)
        segment = Segment(tokens[start : start + size].copy())
        yield Pass(self, segment, np.array([position + 1 - start]), slice(row, row + 1))

    def present(self, values: Floats) -> Scores:
        sites, sequence = self.positions.tolist(), self.protein.sequence
        own = values[np.arange(len(sites)), encode(sequence)[sites]]
        if self.method == "pll":
            return Scores(self.protein.id, [self.protein.id], [float(own.sum(dtype=np.float64))], self.notes)
        gains = values - own[:, None]
        if self.mutants is None:
            names = [
                f"{sequence[site]}{site + self.offset}{new}" for site in sites for new in STANDARD_RESIDUES
            ]
            return Scores(self.protein.id, names, gains[:, STANDARD_TOKENS].ravel().tolist(), self.notes)
        row_of = {site: row for row, site in enumerate(sites)}
        scores = [
            float(sum(gains[row_of[each.index], VOCABULARY.index(each.replacement)] for each in mutant))
            for mutant in self._substitutions
        ]
        return Scores(self.protein.id, list(self.mutants), scores, self.notes)
