"""The Python API: `load` a model, then `embed`, `predict` or `score`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lozenge.model.engine import Engine, load
    from lozenge.model.errors import CheckpointError, InputError, LozengeError
    from lozenge.model.proteins import Protein
    from lozenge.model.results import Embedding, Prediction, Scores

__all__ = [
    "CheckpointError",
    "Embedding",
    "Engine",
    "InputError",
    "LozengeError",
    "Prediction",
    "Protein",
    "Scores",
    "load",
]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that reading FASTA or printing --help does not import torch.
    if name in __all__:
        for module in ("errors", "proteins", "results", "engine"):
            if found := getattr(import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
