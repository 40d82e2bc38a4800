"""Opening any supported checkpoint, strictly, and writing Lozenge's own: a versioned config and safetensors."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from lozenge.model import esm2
from lozenge.model.config import Config
from lozenge.model.errors import CheckpointError, InputError
from lozenge.model.network import Network
from lozenge.model.operations import ModelIdentity
from lozenge.model.options import Precision, Storage
from lozenge.model.weight_files import (
    LazyWeights,
    locate,
    read_json,
    read_torch_file,
    read_weights,
    usual_name,
    weight_files,
)

FORMAT_VERSION = 1
SHARD_BYTES = 256 * 2**20
_SCALE = ".row_scale"


@dataclass
class Checkpoint:
    name: str
    config: Config
    weights: LazyWeights
    files: list[Path]
    is_esm2: bool = True

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 over the digests of the checkpoint's files."""
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def identity(self, precision: Precision, config: Config) -> ModelIdentity:
        return ModelIdentity(self.name, self.fingerprint, precision, config)

    def fill(self, module: nn.Module, prefix: str = "") -> None:
        """Read the weights under `prefix` into `module`, as fp32."""
        tensors = {}
        for name, expected in module.state_dict().items():
            tensors[name] = self.weights[prefix + name]().to(torch.float32, copy=True)
            if tensors[name].shape != expected.shape:
                raise CheckpointError(
                    f"in {self.name}, {prefix + name} has shape {tuple(tensors[name].shape)} where the config "
                    f"asks for {tuple(expected.shape)}; the config and the weights are of different models"
                )
        module.load_state_dict(tensors, assign=True)

    def network_without_blocks(self) -> Network:
        """A network whose blocks are still to be filled, so that a caller can hold one at a time."""
        network = Network(self.config)
        blocks, network.blocks = network.blocks, nn.ModuleList()
        self.fill(network)
        network.blocks = blocks
        return network

    def network(self) -> Network:
        network = Network(self.config)
        self.fill(network)
        return network


def open_checkpoint(model: str | Path) -> Checkpoint:
    """Find a model and check its weights' names. No weight is read yet."""
    path = locate(str(model))
    # A path is not a name: it would put the server's folders in every reply and output.
    name = path.resolve().name if path == Path(model).expanduser() else usual_name(str(model))
    try:
        if path.is_file():
            checkpoint = Checkpoint(name, *esm2.from_fair_esm(read_torch_file(path)), [path])
        else:
            checkpoint = _open_folder(name, path)
    except (AttributeError, KeyError, TypeError, ZeroDivisionError, InputError) as error:
        raise CheckpointError(f"the settings of {model} are incomplete or wrong: {error}") from error
    expected, found = Network(checkpoint.config).state_dict().keys(), checkpoint.weights.keys()
    for problem, names in (("lacks", expected - found), ("has unexpected", found - expected)):
        if names:
            raise CheckpointError(
                f"{model} {problem} weights ({', '.join(sorted(names)[:4])}; {len(names)} in all); "
                "give a complete masked language model that matches its config"
            )
    return checkpoint


def _open_folder(name: str, folder: Path) -> Checkpoint:
    settings = read_json(folder / "config.json")
    kind = settings.get("model_type")
    if kind not in ("esm", "lozenge"):
        raise CheckpointError(
            f"the architecture of {name} is {kind!r}; only ESM-2 and Lozenge models are supported"
        )
    files = weight_files(folder)
    if not files:
        raise CheckpointError(f"{folder} holds no model.safetensors; copy the model's whole folder")
    weights = {key: read for file in files for key, read in read_weights(file).items()}
    files = [folder / "config.json", *files]
    if kind == "esm":
        return Checkpoint(name, *esm2.from_hugging_face(settings, weights), files)
    if settings["format_version"] != FORMAT_VERSION:
        raise CheckpointError(
            f"{name} has format version {settings['format_version']}, and this Lozenge reads version "
            f"{FORMAT_VERSION}; upgrade Lozenge"
        )
    for key in [key for key in weights if key + _SCALE in weights]:
        weights[key] = partial(_widened, weights[key], weights.pop(key + _SCALE))
    return Checkpoint(name, Config.from_dict(settings["network"]), weights, files, is_esm2=False)


def quantise_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values, and the scale of each row."""
    scales = matrix.abs().amax(1).clamp(min=1e-30) / 127
    return (matrix / scales[:, None]).round().to(torch.int8), scales


def _widened(read_values: Any, read_scales: Any) -> Tensor:
    return read_values().float().mul_(read_scales()[:, None])


def stored_form(name: str, tensor: Tensor, storage: Storage) -> dict[str, Tensor]:
    """Only the blocks' matrices are narrowed: the rest is small, and more sensitive."""
    tensor = tensor.detach().cpu().float().contiguous()
    if not tensor.isfinite().all():
        raise CheckpointError(f"{name} is not finite, so no model was saved")
    if storage == "fp32" or tensor.ndim != 2 or not name.startswith("blocks."):
        return {name: tensor.clone()}
    if storage == "fp16":
        return {name: tensor.half()}
    return dict(zip((name, name + _SCALE), quantise_rows(tensor), strict=True))


def write_checkpoint(
    folder: Path,
    config: Config,
    weights: Iterable[tuple[str, Tensor]],
    storage: Storage,
    origin: dict[str, Any],
) -> None:
    """Write weights as they arrive, holding one shard at most. `origin` records how they were made."""
    folder.mkdir(parents=True, exist_ok=True)
    shard: dict[str, Tensor] = {}
    written = 0
    for name, tensor in weights:
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            written += 1
            (folder / f"model-{written:05}.safetensors").write_bytes(save(shard))
            shard = {}
        shard |= stored_form(name, tensor, storage)
    (folder / (f"model-{written + 1:05}.safetensors" if written else "model.safetensors")).write_bytes(
        save(shard)
    )
    settings = {
        "model_type": "lozenge",
        "format_version": FORMAT_VERSION,
        "network": dataclasses.asdict(config),
        "origin": origin,
    }
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
