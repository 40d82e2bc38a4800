"""What comes back for one protein. The fields are also those of the JSON replies."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Embedding:
    id: str
    original_id: str
    description: str
    length: int
    embedding: Floats  # [length, hidden], or [hidden] when pooled
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Candidate:
    residue: str
    probability: float


@dataclass(frozen=True)
class Site:
    position: int  # 1-based
    top: list[Candidate]


@dataclass(frozen=True)
class Prediction:
    id: str
    original_id: str
    length: int
    predictions: list[Site]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Scores:
    """A score for each mutant. Higher is more likely to be tolerated."""

    id: str
    mutants: list[str]
    scores: list[float]
    notes: tuple[str, ...]
