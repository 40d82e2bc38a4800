"""A loaded model on a device: runs tasks in packed batches."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import overload

import numpy as np
import torch

from lozenge.model.alphabet import STANDARD_RESIDUES, VOCABULARY
from lozenge.model.attention import backend_for
from lozenge.model.checkpoint import Checkpoint, open_checkpoint
from lozenge.model.devices import choose_device, choose_precision, tune_block
from lozenge.model.errors import CheckpointError, InputError
from lozenge.model.network import Block
from lozenge.model.options import DEFAULT_MODEL, DEFAULT_TOP_K, LongMethod, Pooling, Precision, check_choice
from lozenge.model.packing import PackedBatch, fill_batches
from lozenge.model.proteins import Protein, as_proteins
from lozenge.model.tasks import Embedding, EmbedTask, Pass, Prediction, PredictTask, Result, Task

Inputs = Iterable[str | tuple[str, str] | Protein] | Mapping[str, str]

GPU_BATCH_TOKENS = 16_384
BATCH_TOKENS_PER_THREAD = 1024


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "auto",
        precision: Precision = "auto",
        long_method: LongMethod = "auto",
        max_batch_tokens: int | None = None,
    ) -> None:
        self.checkpoint, self.config, self.name = checkpoint, checkpoint.config, checkpoint.name
        if self.config.vocabulary_size != len(VOCABULARY):
            raise CheckpointError(f"{self.name} was not trained on the protein vocabulary")
        check_choice("long_method", long_method, LongMethod)
        if self.config.positions == "learned" and long_method in ("band", "full"):
            raise InputError(f"{self.name} has learned positions, so it reads long proteins only in windows")
        self.long_method = long_method
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device)
        self.attention_backend = backend_for(self.device).name
        on_cpu = min(BATCH_TOKENS_PER_THREAD * torch.get_num_threads(), GPU_BATCH_TOKENS)
        self.max_batch_tokens = max_batch_tokens or (on_cpu if self.device.type == "cpu" else GPU_BATCH_TOKENS)
        self._lock = threading.Lock()
        self.network = checkpoint.network_without_blocks().requires_grad_(False)
        # One block at a time, so that the fp32 weights are never all in memory.
        for index, block in enumerate(self.network.blocks):
            assert isinstance(block, Block)
            checkpoint.fill(block, f"blocks.{index}.")
            tune_block(block, self.device, self.precision)
        self.network.to(self.device)

    @property
    def settings(self) -> dict[str, str | int]:
        """All that decides the values of a result, beside its own options."""
        auto = self.long_method == "auto"
        return {
            "model_name": self.name,
            "fingerprint": self.checkpoint.fingerprint,
            "precision": self.precision,
            "long_method": self.config.long_method if auto else self.long_method,
            "full_pass_limit": self.config.full_pass_limit if auto else self.config.window,
            "window": self.config.window,
            "band": self.config.band,
        }

    @overload
    def embed(self, inputs: str | Protein, pooling: Pooling = ..., layer: int = ...) -> Embedding: ...  # type: ignore[overload-overlap]
    @overload
    def embed(self, inputs: Inputs, pooling: Pooling = ..., layer: int = ...) -> list[Embedding]: ...
    def embed(self, inputs: Inputs | Protein, pooling: Pooling = "none", layer: int = -1) -> Embedding | list[Embedding]:
        """Embed one sequence or many. Layer 0 is the token embeddings, and -1 the last layer."""
        return self._all(inputs, self.embed_tasks(inputs, pooling, layer))

    def iter_embed(self, inputs: Inputs, pooling: Pooling = "none", layer: int = -1) -> Iterator[Embedding]:
        """Like `embed`, but reads the input and yields results as it goes."""
        return self.run(self.embed_tasks(inputs, pooling, layer))

    @overload
    def predict(self, inputs: str | Protein, positions: Sequence[int] = ..., top_k: int = ...) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, inputs: Inputs, positions: Sequence[int] = ..., top_k: int = ...) -> list[Prediction]: ...
    def predict(
        self, inputs: Inputs | Protein, positions: Sequence[int] = (), top_k: int = DEFAULT_TOP_K
    ) -> Prediction | list[Prediction]:
        """The likeliest residues at every <mask>, and at each of the 1-based `positions` masked alone."""
        return self._all(inputs, self.predict_tasks(inputs, positions, top_k))

    def embed_tasks(self, inputs: Inputs | Protein, pooling: Pooling, layer: int) -> Iterator[EmbedTask]:
        check_choice("pooling", pooling, Pooling)
        layer = self.resolve_layer(layer)
        return (EmbedTask(each, self.config, self.long_method, pooling, layer) for each in _proteins(inputs))

    def predict_tasks(self, inputs: Inputs | Protein, positions: Sequence[int], top_k: int) -> Iterator[PredictTask]:
        if not 1 <= top_k <= len(STANDARD_RESIDUES):
            raise InputError(f"top_k is {top_k}; choose from 1 to {len(STANDARD_RESIDUES)}")
        return (PredictTask(each, self.config, self.long_method, positions, top_k) for each in _proteins(inputs))

    def resolve_layer(self, layer: int) -> int:
        last = self.config.layers
        if not -last - 1 <= layer <= last:
            raise InputError(f"{self.name} has no layer {layer}; choose from 0 to {last}, or -1 for the last")
        return layer % (last + 1)

    def run(self, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
        """Yield each task's result, in order."""
        for batch in fill_batches((each for task in tasks for each in task.passes()), self.max_batch_tokens, len):
            self.run_batch(batch)
            yield from (each.task.result() for each in batch if each.last)

    def run_batch(self, passes: Sequence[Pass]) -> None:
        """Run passes together, and hand each its rows."""
        by_layer = defaultdict(list)
        for each in passes:
            by_layer[each.task.layer].append(each)
        with self._lock, torch.inference_mode():
            for layer, group in by_layer.items():
                self._run_to_layer(group, layer)

    def _run_to_layer(self, passes: list[Pass], layer: int) -> None:
        batch = PackedBatch([each.segment for each in passes])
        states = self.network(batch, layer)
        for logits in {each.task.logits for each in passes}:
            chosen = [(each, start) for each, start in zip(passes, batch.starts, strict=True) if each.task.logits == logits]
            wanted = np.concatenate([each.rows + start for each, start in chosen])
            rows = states.index_select(0, torch.from_numpy(wanted).to(self.device))
            rows = (self.network.head(rows) if logits else rows).cpu()
            for (each, _), own in zip(chosen, rows.split([len(each.rows) for each, _ in chosen]), strict=True):
                each.task.receive(each, own.numpy())

    def warm_up(self) -> None:
        """Compile and allocate now, on the calling thread, what requests would otherwise wait for."""
        peptide = STANDARD_RESIDUES * 5
        self.embed([peptide] * max(self.max_batch_tokens // (len(peptide) + 2), 1), "mean")
        self.predict(peptide, [1])

    def _all(self, inputs: Inputs | Protein, tasks: Iterable[Task[Result]]) -> Result | list[Result]:
        # Listed first, so that a bad record is found before any work is done.
        results = list(self.run(list(tasks)))
        return results[0] if isinstance(inputs, str | Protein) else results


def _proteins(inputs: Inputs | Protein) -> Iterator[Protein]:
    if isinstance(inputs, str | Protein):
        return as_proteins([inputs])
    return as_proteins(inputs.items() if isinstance(inputs, Mapping) else inputs)


def load(
    model: str | Path = DEFAULT_MODEL,
    *,
    device: str = "auto",
    precision: Precision = "auto",
    long_method: LongMethod = "auto",
    max_batch_tokens: int | None = None,
) -> Engine:
    """Load a model by name, Hugging Face id, folder or fair-esm file."""
    return Engine(open_checkpoint(model), device, precision, long_method, max_batch_tokens)
