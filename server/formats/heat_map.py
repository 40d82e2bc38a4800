"""Single substitutions as a heat map."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from lozenge.model.mutants import parse_mutant
from lozenge.model.proteins import Protein
from lozenge.model.results import Scores

# Similar side chains are neighbours.
RESIDUE_ORDER = "GAVLIMFYWPCSTNQHKRDE"
_ROW_POSITIONS, _MOST_ROWS = 120, 24


def draw(path: Path, image_format: str, protein: Protein, scores: Scores, offset: int, model: str) -> None:
    sequence = protein.sequence
    grid = np.full((len(RESIDUE_ORDER), len(sequence)), np.nan)
    for mutant, score in zip(scores.mutants, scores.scores, strict=True):
        if len(changes := parse_mutant(mutant, sequence, offset)) == 1:
            grid[RESIDUE_ORDER.index(changes[0].replacement), changes[0].index] = score
    rows = min(-(-len(sequence) // _ROW_POSITIONS), _MOST_ROWS)
    width = max(-(-len(sequence) // rows), 20)
    reach = max(float(np.percentile(np.abs(np.nan_to_num(grid)), 99)), 1.0)
    colours = colormaps["RdBu"].with_extremes(bad="0.85")

    figure = Figure(figsize=(2.5 + 0.11 * min(width, _ROW_POSITIONS), 0.6 + 2.9 * rows), layout="constrained")
    all_axes = figure.subplots(rows, squeeze=False)[:, 0]
    for row, axes in enumerate(all_axes):
        start, letters = row * width + offset, sequence[row * width :][:width]
        extent = (start - 0.5, start + len(letters) - 0.5, len(RESIDUE_ORDER) - 0.5, -0.5)
        cells = grid[:, row * width :][:, :width]
        image = axes.imshow(
            cells, colours, vmin=-reach, vmax=reach, extent=extent, aspect="auto", interpolation="nearest"
        )
        axes.set_yticks(range(len(RESIDUE_ORDER)), list(RESIDUE_ORDER), fontsize=7)
        axes.set_xlim(start - 0.5, start + width - 0.5)
        axes.xaxis.get_major_locator().set_params(integer=True)
        if width <= _ROW_POSITIONS:
            own = [
                (start + at, RESIDUE_ORDER.index(letter))
                for at, letter in enumerate(letters)
                if letter in RESIDUE_ORDER
            ]
            axes.scatter([x for x, _ in own], [y for _, y in own], s=5, color="0.15")
            top = axes.secondary_xaxis("top")
            top.set_xticks(range(start, start + len(letters)), list(letters), fontsize=7)
            top.tick_params(length=0)
    all_axes[-1].set_xlabel("position (a dot marks the wild type)" if width <= _ROW_POSITIONS else "position")
    figure.suptitle(f"{protein.id[:80]}, scored by {model}", parse_math=False)
    figure.colorbar(
        image,
        ax=all_axes,
        shrink=min(1.5 / rows, 1),
        pad=0.01,
        extend="both",
        label="log p(mutant) - log p(wild type)",
    )
    figure.savefig(path, format=image_format, dpi=150)
