"""A loaded model on a device: runs tasks in packed batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, overload

import torch

from lozenge.model.alphabet import STANDARD_RESIDUES, VOCABULARY
from lozenge.model.attention import backend_for
from lozenge.model.checkpoint import Checkpoint, open_checkpoint
from lozenge.model.config import Config
from lozenge.model.devices import (
    batch_tokens_for,
    choose_device,
    choose_precision,
    tune_block,
)
from lozenge.model.errors import CheckpointError
from lozenge.model.network import Block
from lozenge.model.operations import Embed, ModelIdentity, Operation, Predict, Score, joined_scores
from lozenge.model.options import DEFAULT_MODEL, DEFAULT_TOP_K, LongMethod, Pooling, Precision, ScoreMethod
from lozenge.model.packing import fill_batches
from lozenge.model.proteins import Many, One, as_proteins, is_one, only_protein
from lozenge.model.results import Embedding, Floats, Prediction, Scores
from lozenge.model.runner import Runner
from lozenge.model.tasks import Result, Task


def resolve(
    checkpoint: Checkpoint,
    device: str,
    precision: Precision,
    long_method: LongMethod,
    batch_tokens: int | None,
) -> tuple[torch.device, Precision, Config, int]:
    """What each "auto" comes to on this machine. No weight is read."""
    if checkpoint.config.vocabulary_size != len(VOCABULARY):
        raise CheckpointError(f"{checkpoint.name} was not trained on the protein vocabulary")
    config, chosen = checkpoint.config.with_long_method(long_method), choose_device(device)
    return chosen, choose_precision(precision, chosen), config, batch_tokens or batch_tokens_for(chosen)


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "auto",
        precision: Precision = "auto",
        long_method: LongMethod = "auto",
        max_batch_tokens: int | None = None,
    ) -> None:
        self.checkpoint, self.name = checkpoint, checkpoint.name
        self.device, self.precision, self.config, self.max_batch_tokens = resolve(
            checkpoint, device, precision, long_method, max_batch_tokens
        )
        self.attention_backend = backend_for(self.device).name
        self.network = checkpoint.network_without_blocks()
        # One block at a time, so that the fp32 weights are never all in memory.
        for index, block in enumerate(self.network.blocks):
            assert isinstance(block, Block)
            checkpoint.fill(block, f"blocks.{index}.")
            tune_block(block, self.device, self.precision)
        self.network.to(self.device).requires_grad_(False)
        self.runner = Runner(self.network, self.device, self.precision)

    @cached_property
    def identity(self) -> ModelIdentity:
        return self.checkpoint.identity(self.precision, self.config)

    @overload
    def embed(self, inputs: One, pooling: Pooling = ..., layer: int = ...) -> Embedding: ...  # type: ignore[overload-overlap]
    @overload
    def embed(self, inputs: Many, pooling: Pooling = ..., layer: int = ...) -> list[Embedding]: ...
    def embed(self, inputs: One | Many, pooling: Pooling = "none", layer: int = -1) -> Any:
        """Embed one sequence or many. Layer 0 is the token embeddings, and -1 the last layer."""
        return self._apply(Embed(pooling, layer), inputs)

    def iter_embed(self, inputs: Many, pooling: Pooling = "none", layer: int = -1) -> Iterator[Embedding]:
        """Like `embed`, but reads the input and yields results as it goes."""
        return self.run(self._tasks(Embed(pooling, layer), inputs))

    @overload
    def predict(self, inputs: One, positions: Sequence[int] = ..., top_k: int = ...) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, inputs: Many, positions: Sequence[int] = ..., top_k: int = ...) -> list[Prediction]: ...
    def predict(self, inputs: One | Many, positions: Sequence[int] = (), top_k: int = DEFAULT_TOP_K) -> Any:
        """The likeliest residues at every <mask>, and at each of the 1-based `positions` masked alone."""
        return self._apply(Predict(positions, top_k), inputs)

    def score(
        self,
        sequence: One | Many,
        mutants: Sequence[str] | None = None,
        method: ScoreMethod = "masked",
        offset: int = 1,
    ) -> Scores:
        """Score mutants such as "A24G" and "A1P:D2N", or without any, all 20 residues at every position.

        `offset` is the number of the sequence's first residue.
        """
        operation, protein = Score(method, offset).checked(self.config), only_protein(sequence)
        if mutants is None:
            return self._apply(operation, protein)
        tasks = operation.mutant_tasks(
            protein, self.config, [mutants] if isinstance(mutants, str) else list(mutants)
        )
        return joined_scores(protein.id, self.run(list(tasks)))

    @overload
    def pseudo_log_likelihood(self, inputs: One) -> float: ...  # type: ignore[overload-overlap]
    @overload
    def pseudo_log_likelihood(self, inputs: Many) -> list[float]: ...
    def pseudo_log_likelihood(self, inputs: One | Many) -> Any:
        """For each sequence, the sum of its residues' log-probabilities, each masked alone."""
        results = self._apply(Score("pll"), inputs)
        return results.scores[0] if is_one(inputs) else [each.scores[0] for each in results]

    def _tasks(self, operation: Operation, inputs: One | Many) -> Iterator[Task[Any]]:
        operation = operation.checked(self.config)
        return (operation.task(protein, self.config) for protein in as_proteins(inputs))

    def _apply(self, operation: Operation, inputs: One | Many) -> Any:
        # Listed first, so that a bad record is found before any work is done.
        results = list(self.run(list(self._tasks(operation, inputs))))
        return results[0] if is_one(inputs) else results

    def run(
        self, tasks: Iterable[Task[Result]], advance: Callable[[int], object] | None = None
    ) -> Iterator[Result]:
        """Yield each task's result, in order. `advance` hears the tokens of each batch."""
        return (
            task.present(task.take_values()) for task in self._finished(tasks, self.max_batch_tokens, advance)
        )

    def compute(self, tasks: Iterable[Task[Any]], batch_tokens: int) -> list[Floats]:
        """Each task's array. The same tasks and `batch_tokens` make the same batches, and so the same bits."""
        return [task.take_values() for task in self._finished(tasks, batch_tokens)]

    def _finished(
        self, tasks: Iterable[Task[Result]], batch_tokens: int, advance: Callable[[int], object] | None = None
    ) -> Iterator[Task[Result]]:
        batches = fill_batches((each for task in tasks for each in task.passes()), batch_tokens, len)
        started = ((batch, self.runner.start(batch)) for batch in batches)
        if self.device.type == "cuda":
            # The next batch is queued before this one is awaited, so that the GPU never waits for the host.
            started = (each for each, _ in pairwise(chain(started, [None])) if each)
        for batch, finish in started:
            finish()
            if advance:
                advance(sum(map(len, batch)))
            yield from (each.task for each in batch if each.last)

    def warm_up(self) -> None:
        """Compile and allocate now, on the calling thread, what requests would otherwise wait for."""
        peptide = STANDARD_RESIDUES * 5
        self.embed([peptide] * max(self.max_batch_tokens // (len(peptide) + 2), 1), "mean")
        self.predict(peptide, [1])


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
