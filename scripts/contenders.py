"""Lozenge and its peers, each as the ways in which it can turn strings into one host array for each protein."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from lozenge.model import load
from lozenge.model.alphabet import VOCABULARY, encode, with_ends
from lozenge.model.attention import Attend
from lozenge.model.checkpoint import open_checkpoint
from lozenge.model.network import Projection
from lozenge.model.oracles import fair_esm_model
from lozenge.model.packing import PackedBatch, Segment
from lozenge.model.weight_files import locate, weight_files

Embedder = Callable[[list[str]], list[Any]]
# From [protein, token] ids, and where they are not padding, to [protein, token, feature] states.
Forward = Callable[[np.ndarray, np.ndarray], Any]

PAD = VOCABULARY.index("<pad>")
# A batch of one token is one protein at a time, with no padding.
BATCH_TOKENS = {"cpu": (1024, 1, 2048), "cuda": (16_384, 8192, 32_768)}


@torch.inference_mode()
def _length_sorted(forward: Forward, batch_tokens: int, sequences: list[str]) -> list[Any]:
    """Peers get Lozenge's tokeniser, which is far faster than their own."""
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    rows: list[Any] = [None] * len(sequences)
    while order:
        width = len(sequences[order[0]]) + 2
        count = max(batch_tokens // width, 1)
        batch, order = order[:count], order[count:]
        ids = np.full((len(batch), width), PAD)
        for row, index in zip(ids, batch, strict=True):
            row[: len(sequences[index]) + 2] = with_ends(encode(sequences[index]))
        states = torch.as_tensor(forward(ids, ids != PAD)).float().cpu().numpy()
        for index, state in zip(batch, states, strict=True):
            rows[index] = state[1 : len(sequences[index]) + 1]
    return rows


def _in_batches(forward: Forward, device: torch.device) -> list[Embedder]:
    return [partial(_length_sorted, forward, tokens) for tokens in BATCH_TOKENS[device.type]]


def lozenge(precision: Any, model: str, device: torch.device) -> list[Embedder]:
    engine = load(model, device=str(device), precision=precision)
    return [lambda sequences: [each.embedding for each in engine.embed(sequences)]]


def _hugging_face(model: str, dtype: torch.dtype) -> Any:
    from transformers import EsmForMaskedLM
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return EsmForMaskedLM.from_pretrained(locate(model), dtype=dtype, attn_implementation="sdpa").esm


def transformers(dtype: torch.dtype, model: str, device: torch.device) -> list[Embedder]:
    network = _hugging_face(model, dtype).to(device)

    def forward(*arrays: np.ndarray) -> Tensor:
        return network(*(torch.from_numpy(each).to(device) for each in arrays)).last_hidden_state

    return _in_batches(forward, device)


def fair_esm(model: str, device: torch.device) -> list[Embedder]:
    network = fair_esm_model(open_checkpoint(model)).to(device)
    last = network.num_layers
    return _in_batches(
        lambda ids, _: network(torch.from_numpy(ids).to(device), [last])["representations"][last], device
    )


def esm_cpp(int8: bool, model: str, _: torch.device) -> list[Embedder]:
    """Its batches give only logits. They are timed all the same, in case they are its faster way."""
    import esm_cpp

    network = esm_cpp.Model.load_from_safetensors(str(weight_files(locate(model))[0]))
    if int8:
        network.quantize_weights()

    def ids(sequences: list[str]) -> list[Any]:
        return [with_ends(encode(each)).astype(np.int32) for each in sequences]

    return [
        lambda sequences: [network.forward_with_hidden_states(each)[1][-1][1:-1] for each in ids(sequences)],
        lambda sequences: network.forward_scheduled(ids(sequences), max_batch_size=16),
    ]


class _RotaryTable(torch.nn.Module):
    """Cosines and sines worked out in fp32 beforehand. In bf16 the angles themselves are far too coarse."""

    def __init__(self, rotary: torch.nn.Module) -> None:
        super().__init__()
        self.cos, self.sin = (each[0] for each in rotary(torch.zeros(1), torch.arange(40_000)[None]))

    def forward(self, _: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.cos[positions], self.sin[positions]


class _Exported(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor, real: Tensor) -> Tensor:
        return self.network(ids, real).last_hidden_state


def openvino(exact_angles: bool, model: str, device: torch.device) -> list[Embedder]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    network = _hugging_face(model, torch.float32)
    if exact_angles:
        network.rotary_emb = _RotaryTable(network.rotary_emb)
    ids = torch.tensor([[0, 5, 6, 7, 2], [0, 5, 2, PAD, PAD]])
    with warnings.catch_warnings(action="ignore"):
        converted = openvino.convert_model(_Exported(network), example_input=(ids, ids != PAD))
    together, apart = (
        openvino.compile_model(converted, "CPU", settings)
        for settings in ({"PERFORMANCE_HINT": "LATENCY"}, {"NUM_STREAMS": torch.get_num_threads()})
    )

    def a_protein_to_each_core(sequences: list[str]) -> list[Any]:
        queue, rows = openvino.AsyncInferQueue(apart), {}
        queue.set_callback(
            lambda request, index: rows.update({index: request.get_output_tensor().data[0, 1:-1].copy()})
        )
        for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
            ids = with_ends(encode(sequences[index])).astype(np.int64)[None]
            queue.start_async([ids, ids != PAD], index)
        queue.wait_all()
        return [rows[index] for index in range(len(sequences))]

    return [a_protein_to_each_core, *_in_batches(lambda *arrays: together(list(arrays))[0], device)]


class _PaddedAttention(Attend):
    flex = staticmethod(torch.compile(flex_attention, dynamic=True, fullgraph=True))

    def __init__(self, real: Tensor, heads: int, frequencies: Tensor) -> None:
        self.shape = count, length = real.shape
        lengths = real.sum(1)

        def sees(protein: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            side = torch.where(head < heads // 2, key <= query, key >= query)
            return side & ((key < lengths[protein]) | (key == query))

        self.mask = create_block_mask(sees, count, heads, length, length, real.device)
        angles = torch.arange(length, device=real.device)[:, None] * frequencies.repeat(2)
        self.cos, self.sin = angles.cos(), angles.sin()

    def __call__(self, qkv: Tensor, rotate: bool) -> Tensor:
        parts = qkv.unflatten(0, self.shape).permute(2, 0, 3, 1, 4)
        first, second = parts[:2].chunk(2, -1)
        turned = (parts[:2] * self.cos + torch.cat([-second, first], -1) * self.sin).to(qkv.dtype)
        query, key, value = (
            each.clone(memory_format=torch.contiguous_format) for each in (*turned, parts[2])
        )
        return self.flex(query, key, value, block_mask=self.mask).transpose(1, 2).flatten(0, 1)


def papers_way(dtype: torch.dtype, model: str, device: torch.device) -> list[Embedder]:
    """Padded batches, `create_block_mask` and compiled flex_attention, between torch's own layers."""
    network = open_checkpoint(model).network().to(device)
    for module in network.blocks.modules():
        if isinstance(module, Projection):
            module.to(dtype)
    torch._dynamo.config.recompile_limit = 64

    def forward(ids: np.ndarray, real: np.ndarray) -> Tensor:
        attend = _PaddedAttention(
            torch.from_numpy(real).to(device), network.config.heads, network.rotary_frequencies
        )
        return network(PackedBatch(list(map(Segment, ids))), attend).unflatten(0, ids.shape)

    return _in_batches(forward, device)


def is_peer(name: str) -> bool:
    return not name.startswith(("lozenge", "papers"))


def contenders_on(device: torch.device) -> dict[str, Callable[[str, torch.device], list[Embedder]]]:
    name, half = ("fp16", torch.float16) if device.type == "cuda" else ("bf16", torch.bfloat16)
    on_cpu = {
        "esm-cpp-fp32": partial(esm_cpp, False),
        "esm-cpp-int8": partial(esm_cpp, True),
        "openvino-as-exported": partial(openvino, False),
        "openvino-fp32-angles": partial(openvino, True),
        "lozenge-int8": partial(lozenge, "int8"),
    }
    return {
        "fair-esm": fair_esm,
        "transformers-fp32": partial(transformers, torch.float32),
        f"transformers-{name}": partial(transformers, half),
        **(on_cpu if device.type == "cpu" else {}),
        "papers-way": partial(papers_way, half),
        "lozenge-fp32": partial(lozenge, "fp32"),
        "lozenge": partial(lozenge, "auto"),
    }
