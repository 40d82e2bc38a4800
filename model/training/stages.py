"""From a teacher to the model that distillation starts from. Each stage has a folder in the run's."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from lozenge.model.checkpoint import open_checkpoint
from lozenge.model.errors import InputError
from lozenge.model.files import published
from lozenge.model.training.conversion import convert
from lozenge.model.training.data import Corpus
from lozenge.model.training.recipe import Recipe
from lozenge.model.weight_files import read_json

FOLDERS = {"matching": "matched", "rematching": "rematched"}
INPUTS_FILE = "inputs.json"


def check_unchanged(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := [key for key, value in now.items() if saved.get(key) != value]:
        raise InputError(
            f"the run in {folder} differs in {', '.join(changed)}; restore that, or choose another folder"
        )


def converted_teacher(
    recipe: Recipe, corpus: Corpus, run: Path, device: torch.device, train: Callable[[Recipe, Path], None]
) -> Path:
    """Convert, and then match and refit for each stage. Work that is there is used only if it would be the same."""

    def refit(heads: int, name: str = "", stage: Recipe | None = None) -> Path:
        trained = run / FOLDERS.get(name, "converted")
        folder = trained.with_name(f"{trained.name}-refitted") if stage else trained
        inputs = {key: recipe.by_name()[key] for key in ("teacher", "conversion_tokens", "seed")}
        inputs |= {"heads": heads, "the training sequences": corpus.digest}
        if stage:
            inputs[name] = stage.by_name() | {"save_every_seconds": None}
        if folder.exists():
            check_unchanged(run, read_json(folder / INPUTS_FILE), inputs)
        else:
            if stage:
                train(stage, trained)
            if not distributed.is_initialized() or distributed.get_rank() == 0:
                with published(folder) as draft:
                    convert(
                        open_checkpoint(recipe.teacher),
                        corpus,
                        draft,
                        tokens=recipe.conversion_tokens,
                        device=device,
                        heads=heads or None,
                        seed=recipe.seed,
                        attention_from=open_checkpoint(trained) if stage else None,
                    )
                    (draft / INPUTS_FILE).write_text(json.dumps(inputs, indent=2) + "\n")
        if distributed.is_initialized():
            distributed.barrier()
        return folder

    model = refit(0 if recipe.matching else recipe.heads)
    for name, changes in recipe.stages().items():
        model = refit(recipe.heads, name, recipe.matching_stage(changes, str(model)))
    return model
