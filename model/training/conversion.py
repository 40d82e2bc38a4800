"""Turning ESM-2 into a dual-triangle model in closed form.

Each head becomes a down and an up sub-head with its weights. Then, from the bottom layer up, ridge
regression sets the two projections that write to the residual stream, so that the student's stream
matches the teacher's. One layer's weights are in memory at a time, and activations wait on disk.
"""

import copy
import dataclasses
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lozenge.model.attention import Attend, backend_for
from lozenge.model.checkpoint import Checkpoint, write_checkpoint
from lozenge.model.config import Config
from lozenge.model.devices import choose_precision, tune_block
from lozenge.model.errors import InputError
from lozenge.model.network import Block, Projection
from lozenge.model.options import Storage
from lozenge.model.packing import PackedBatch
from lozenge.model.training.data import BatchStream, Corpus
from lozenge.model.training.regression import Regression

BATCH_TOKENS = 4096
UNMASKED_SHARE = 0.3


def convert(
    teacher: Checkpoint,
    corpus: Corpus,
    folder: Path,
    *,
    tokens: int,
    device: torch.device,
    heads: int | None = None,
    storage: Storage = "fp16",
    seed: int = 0,
    attention_from: Checkpoint | None = None,
) -> None:
    """Write a dual-triangle model to `folder`, pruned to `heads` sub-heads if that is given.

    A teacher that is dual-triangle already is only pruned and refitted. `attention_from` is an earlier
    conversion, pruned or not, whose trained queries, keys and values take the place of the twins.
    """
    if teacher.config.attention == "causal":
        raise InputError(f"{teacher.name} is causal, so its heads have no up half; give an ESM-2 model")
    twins = 2 if teacher.config.attention == "bidirectional" else 1
    available = attention_from.config.heads if attention_from else twins * teacher.config.heads
    whole = dataclasses.replace(teacher.config, attention="dual_triangle", heads=available)
    if heads is not None and (heads % 2 or not 2 <= heads <= whole.heads):
        raise InputError(f"heads is {heads}; choose an even number from 2 to {whole.heads}")
    needed = 4 * max(whole.ffn_size, whole.attention_size)
    if min(tokens, corpus.residues) < needed:
        raise InputError(
            f"{min(tokens, corpus.residues):,} residues of calibration text cannot determine {teacher.name}'s "
            f"weights; give at least {needed:,}, and 200,000 or more for a good model"
        )
    student = dataclasses.replace(whole, heads=heads or whole.heads)
    stream = BatchStream(corpus, BATCH_TOKENS, whole.window, seed, UNMASKED_SHARE)
    batches = [batch.inputs for batch in islice(stream, -(-tokens // BATCH_TOKENS))]
    origin = {"converted_from": teacher.name, "calibration_tokens": sum(map(len, batches)), "seed": seed}
    folder.mkdir(parents=True, exist_ok=True)
    # Beside the output: the system's temporary folder is often in memory.
    with TemporaryDirectory(dir=folder) as scratch, torch.no_grad():
        refit = _Refit(teacher, whole, student, batches, Path(scratch), device)
        write_checkpoint(folder, student, refit.weights(attention_from), storage, origin)


class _Refit:
    def __init__(
        self,
        teacher: Checkpoint,
        whole: Config,
        student: Config,
        batches: list[PackedBatch],
        scratch: Path,
        device: torch.device,
    ) -> None:
        self.teacher, self.whole, self.student = teacher, whole, student
        self.batches, self.scratch, self.device = batches, scratch, device
        self.shared = teacher.network_without_blocks()
        self.shared.blocks = nn.ModuleList()

    def weights(self, attention_from: Checkpoint | None) -> Iterator[tuple[str, Tensor]]:
        yield from self.shared.state_dict().items()
        for index, batch in enumerate(self.batches):
            torch.save(self.shared.embedder(batch).repeat(2, 1, 1), self.scratch / str(index))
        for index in tqdm(range(self.student.layers), "refitting", unit="layer", disable=None):
            yield from self._refit_block(index, attention_from).state_dict(prefix=f"blocks.{index}.").items()

    def _streams(self) -> Iterator[tuple[PackedBatch, Tensor, Tensor]]:
        """Each batch with the teacher's and the student's residual streams. Changes to those are kept."""
        for index, batch in enumerate(self.batches):
            streams = torch.load(self.scratch / str(index), self.device, weights_only=True)
            yield batch, streams[0], streams[1]
            torch.save(streams, self.scratch / str(index))

    def _attention(self, batch: PackedBatch, config: Config) -> Attend:
        return backend_for(self.device)(batch, config, self.shared.rotary_frequencies.to(self.device))

    def _tuned(self, block: Block) -> Block:
        tuned = copy.deepcopy(block)
        tune_block(tuned, self.device, choose_precision("auto", self.device))
        return tuned

    def _refit_block(self, index: int, attention_from: Checkpoint | None) -> Block:
        block = Block(self.teacher.config, index + 1)
        self.teacher.fill(block, f"blocks.{index}.")
        teacher = self._tuned(block)
        _choose_heads(block, torch.arange(self.whole.heads) % block.heads)
        if attention_from:
            attention_from.fill(block.qkv, f"blocks.{index}.qkv.")

        student = self._tuned(block)
        fit = Regression(self.whole.attention_size, self.whole.hidden_size, self.device)
        for batch, theirs, ours in self._streams():
            theirs += teacher.attention_out(
                teacher.attended(theirs, self._attention(batch, self.teacher.config))
            )
            fit.observe(student.attended(ours, self._attention(batch, self.whole)), theirs - ours)
        columns = torch.arange(self.whole.attention_size).view(self.whole.heads, -1)
        kept = _prune(fit, columns, self.student.heads)
        _choose_heads(block, kept)
        _assign(block.attention_out, *fit.solve(columns[kept].flatten()))

        student = self._tuned(block)
        fit = Regression(self.whole.ffn_size, self.whole.hidden_size, self.device)
        for batch, theirs, ours in self._streams():
            theirs += teacher.ffn_out(teacher.expanded(theirs))
            ours += student.attention_out(student.attended(ours, self._attention(batch, self.student)))
            fit.observe(student.expanded(ours), theirs - ours)
        _assign(block.ffn_out, *fit.solve(toward=(block.ffn_out.weight, block.ffn_out.bias)))

        student = self._tuned(block)
        for _, _, ours in self._streams():
            ours += student.ffn_out(student.expanded(ours))
        return block


def _assign(projection: Projection, weight: Tensor, bias: Tensor) -> None:
    projection.weight, projection.bias = nn.Parameter(weight.cpu()), nn.Parameter(bias.cpu())


def _choose_heads(block: Block, heads: Tensor) -> None:
    """Make the block's heads copies of `heads`. Its output projection is then still to be fitted."""
    weight, bias = (
        each.unflatten(0, (3, block.heads, -1))[:, heads].flatten(0, 2) for each in block.qkv.parameters()
    )
    _assign(block.qkv, weight, bias)
    block.heads = len(heads)


def _prune(fit: Regression, columns: Tensor, count: int) -> Tensor:
    """The `count` sub-heads left after dropping the least useful down and up ones in turn."""
    kept = list(range(len(columns)))
    while len(kept) > count:
        costs = fit.removal_costs(columns[kept]).tolist()
        up = len(kept) % 2
        candidates = [place for place, head in enumerate(kept) if (head >= len(columns) // 2) == up]
        del kept[min(candidates, key=costs.__getitem__)]
    return torch.tensor(kept)
