"""Finding a model's files, and reading tensors from them one at a time, without running any stored code."""

import argparse
import json
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lozenge.model.errors import CheckpointError
from lozenge.model.options import DEFAULT_MODEL, HUB_MODELS

# Each weight's name, and a function that reads it.
LazyWeights = dict[str, Callable[[], Tensor]]

BUNDLED = Path(__file__).parent / "weights" / DEFAULT_MODEL
# Exact, so that a copy such as model_best.safetensors is not taken for a shard.
_WEIGHT_PATTERNS = (
    "model.safetensors",
    "model-[0-9]*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-[0-9]*.bin",
)


def usual_name(model: str) -> str:
    """ESM2-8M and fair-esm's esm2_t6_8M_UR50D are both esm2-8m."""
    spellings = {Path(repository).name.lower(): name for name, repository in HUB_MODELS.items()}
    return model.lower() if model.lower() in HUB_MODELS else spellings.get(model.lower(), model)


def locate(model: str) -> Path:
    """The folder or file that `--model` names, downloaded if need be."""
    if model == DEFAULT_MODEL:
        return BUNDLED
    path = Path(model).expanduser()
    if model not in HUB_MODELS and model and path.exists():
        return path
    repository = HUB_MODELS.get(usual_name(model), model)
    if repository.count("/") != 1 or repository[0] in "./~" or path.suffix == ".pt":
        names = ", ".join([DEFAULT_MODEL, *HUB_MODELS])
        raise CheckpointError(
            f"there is no model or path {model!r}; give one of {names}, a Hugging Face id, a folder or a .pt file"
        )
    return _download(repository)


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    # A cached model loads with no network call, which a cluster's compute nodes may only time out on.
    cached = try_to_load_from_cache(repository, "config.json") if repository.isascii() else None
    if isinstance(cached, str) and _is_complete(Path(cached).parent):
        return Path(cached).parent
    try:
        folder = Path(snapshot_download(repository, allow_patterns=["config.json"]))
        # The weights of another architecture may be huge, and would only be refused.
        if read_json(folder / "config.json").get("model_type") in ("esm", "lozenge"):
            for pattern in _WEIGHT_PATTERNS:
                if not _is_complete(folder):
                    snapshot_download(repository, revision=folder.name, allow_patterns=[pattern])
    except CheckpointError:
        raise
    except Exception as error:  # the hub's errors share no base with those of its HTTP client
        raise CheckpointError(
            f"cannot download {repository} from Hugging Face ({type(error).__name__}); check the name and "
            "the connection, or copy the model's folder here and give its path"
        ) from error
    return folder


def _is_complete(folder: Path) -> bool:
    files = weight_files(folder)
    # Shards are named like model-00001-of-00003.
    return bool(files) and ("-of-" not in files[0].stem or len(files) == int(files[0].stem.split("-")[-1]))


def weight_files(folder: Path) -> list[Path]:
    return next((files for pattern in _WEIGHT_PATTERNS if (files := sorted(folder.glob(pattern)))), [])


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}, so it is not a model's folder") from None
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged ({error}); restore it from the original") from error


def read_torch_file(path: Path) -> Any:
    try:
        # fair-esm stores its settings in a Namespace, which is plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged, is not a checkpoint, or holds pickled code, which is never run; "
            "download it again, or give the model's folder"
        ) from error


def lazy(tensors: dict[str, Tensor]) -> LazyWeights:
    return {name: tensor.detach for name, tensor in tensors.items()}


def read_weights(path: Path) -> LazyWeights:
    if path.suffix != ".safetensors":
        return lazy(read_torch_file(path))
    try:
        with safe_open(path, "pt") as file:
            return {name: partial(_read_tensor, path, name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged ({error}); download or copy it again") from error


def _read_tensor(path: Path, name: str) -> Tensor:
    # Opened for each tensor: pages of a mapped file count as this process's memory until it is closed.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
