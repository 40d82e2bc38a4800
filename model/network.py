"""The one network: a pre-norm transformer over packed tokens, for every attention type and both families."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lozenge.model.alphabet import MASK
from lozenge.model.attention import Attend, backend_for
from lozenge.model.config import Config
from lozenge.model.packing import PackedBatch
from lozenge.model.transfers import upload

NORM_EPSILON = 1e-5
# ESM-2 trained with 15% x 80% of its embeddings zeroed, and rescales every input to that share.
TRAINING_SHARE_UNMASKED = 0.88


def _unset(*shape: int) -> nn.Parameter:
    # Left uninitialised: a checkpoint or the trainer fills every parameter.
    return nn.Parameter(torch.empty(shape))


class Projection(nn.Module):
    """A linear layer, with the GELU or the residual sum that follows it, so that a device can fuse them."""

    def __init__(self, inputs: int, outputs: int, gelu: bool = False) -> None:
        super().__init__()
        self.weight = _unset(outputs, inputs)
        self.bias = _unset(outputs)
        self.gelu = gelu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = functional.linear(x.to(self.weight.dtype), self.weight, self.bias)
        if self.gelu:
            y = functional.gelu(y)
        return y if residual is None else residual + y


class Norm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = _unset(size)
        self.bias = _unset(size)

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, NORM_EPSILON)


class Embedder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.token_dropout = config.token_dropout
        self.tokens = _unset(config.vocabulary_size, config.hidden_size)
        learned = config.positions == "learned"
        self.positions = _unset(config.window + 2, config.hidden_size) if learned else None

    def forward(self, batch: PackedBatch) -> Tensor:  # [tokens, hidden]
        device = self.tokens.device
        x = functional.embedding(upload(batch.tokens, device), self.tokens)
        if self.token_dropout:
            unmasked = batch.tokens != MASK
            share = np.add.reduceat(unmasked, batch.starts, dtype=np.int64) / batch.lengths
            scale = unmasked * TRAINING_SHARE_UNMASKED / batch.for_each_token(share)
            x = x * upload(scale.astype(np.float32), device)[:, None]
        if self.positions is not None:
            x = x + functional.embedding(upload(batch.positions, device), self.positions)
        return x


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.rotates = config.rotates(layer)
        self.attention_norm = Norm(config.hidden_size)
        self.qkv = Projection(config.hidden_size, 3 * config.attention_size)
        self.attention_out = Projection(config.attention_size, config.hidden_size)
        self.ffn_norm = Norm(config.hidden_size)
        self.ffn_in = Projection(config.hidden_size, config.ffn_size, gelu=True)
        self.ffn_out = Projection(config.ffn_size, config.hidden_size)

    def attended(self, x: Tensor, attend: Attend) -> Tensor:  # [tokens, heads * head width]
        qkv = self.qkv(self.attention_norm(x))
        return attend(qkv.unflatten(1, (3, self.heads, -1)), self.rotates).flatten(1)

    def expanded(self, x: Tensor) -> Tensor:  # [tokens, ffn]
        return self.ffn_in(self.ffn_norm(x))

    def forward(self, x: Tensor, attend: Attend) -> Tensor:  # [tokens, hidden]
        x = self.attention_out(self.attended(x, attend), residual=x)
        return self.ffn_out(self.expanded(x), residual=x)


class Head(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dense = Projection(config.hidden_size, config.hidden_size, gelu=True)
        self.norm = Norm(config.hidden_size)
        self.decoder = Projection(config.hidden_size, config.vocabulary_size)

    def forward(self, x: Tensor) -> Tensor:  # [rows, vocabulary]
        return self.decoder(self.norm(self.dense(x)))


class Network(nn.Module):
    rotary_frequencies: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedder = Embedder(config)
        self.blocks = nn.ModuleList(Block(config, layer + 1) for layer in range(config.layers))
        self.final_norm = Norm(config.hidden_size)
        self.head = Head(config)
        # Stored with the weights: ESM-2's were rounded to fp16, and the exact ones give other embeddings.
        pairs = config.rotated_width // 2
        self.register_buffer("rotary_frequencies", 10_000.0 ** (-torch.arange(pairs) / max(pairs, 1)))

    def attention_for(self, batch: PackedBatch) -> Attend:
        return backend_for(self.rotary_frequencies.device)(batch, self.config, self.rotary_frequencies)

    def states(self, batch: PackedBatch, attend: Attend | None = None) -> Iterator[Tensor]:
        """Yield layers 0 (the embeddings) to the last, each [tokens, hidden]. Only the last is normalised.

        A network that is tuned for inference reuses a state's memory for the next one.
        """
        return self._states_from(self.embedder(batch), attend or self.attention_for(batch))

    def _states_from(self, x: Tensor, attend: Attend) -> Iterator[Tensor]:
        for block in self.blocks:
            yield x
            x = attend.through(block, x)
        yield self.final_norm(x)

    def last_from(self, embedded: Tensor, attend: Attend) -> Tensor:
        return next(islice(self._states_from(embedded, attend), self.config.layers, None))

    def forward(self, batch: PackedBatch, attend: Attend | None = None) -> Tensor:
        """The last layer's states."""
        return self.last_from(self.embedder(batch), attend or self.attention_for(batch))
