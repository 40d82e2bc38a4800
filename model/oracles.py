"""Slow, plain computations of a model's embeddings, to check the engine against."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lozenge.model.alphabet import encode, with_ends
from lozenge.model.attention.reference import ReferenceAttention
from lozenge.model.checkpoint import Checkpoint
from lozenge.model.packing import PackedBatch, Segment
from lozenge.model.results import Floats

_FAIR_ESM_MODULES = {
    "attention_norm": "self_attn_layer_norm",
    "attention_out": "self_attn.out_proj",
    "ffn_norm": "final_layer_norm",
    "ffn_in": "fc1",
    "ffn_out": "fc2",
    "blocks": "layers",
    "final_norm": "emb_layer_norm_after",
    "embedder.tokens": "embed_tokens.weight",
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
    "head.decoder": "lm_head",
}


def agreement(rows: Floats, reference: Floats) -> tuple[float, float, float]:
    """The mean and the worst cosine between rows, and the largest difference."""
    ours, theirs = rows.astype(np.float64), reference.astype(np.float64)
    cosines = (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)
    return float(cosines.mean()), float(cosines.min()), float(np.abs(ours - theirs).max())


@torch.no_grad()
def reference_rows(checkpoint: Checkpoint, sequences: Sequence[str]) -> Floats:
    """One protein at a time, on the CPU, with torch's own fp32 layers and float64 attention."""
    network, rows = checkpoint.network(), []
    for sequence in sequences:
        batch = PackedBatch([Segment(with_ends(encode(sequence)))])
        rows.append(
            network(batch, attend=ReferenceAttention(batch, network.config, network.rotary_frequencies))[1:-1]
        )
    return torch.cat(rows).numpy()


def fair_esm_model(checkpoint: Checkpoint) -> Any:
    """fair-esm's own network, filled with an ESM-2 checkpoint's weights."""
    from esm.model.esm2 import ESM2

    config = checkpoint.config
    model = ESM2(config.layers, config.hidden_size, config.heads, token_dropout=config.token_dropout)
    weights = {name: value for name, value in model.state_dict().items() if name.startswith("contact_head")}
    for name, read in checkpoint.weights.items():
        for ours, theirs in _FAIR_ESM_MODULES.items():
            name = name.replace(ours, theirs)
        if name == "rotary_frequencies":
            weights |= {
                f"layers.{layer}.self_attn.rot_emb.inv_freq": read() for layer in range(config.layers)
            }
        elif ".qkv." in name:
            weights |= {
                name.replace("qkv", f"self_attn.{part}_proj"): each
                for part, each in zip("qkv", read().chunk(3), strict=True)
            }
        else:
            weights[name] = read()
    model.load_state_dict(weights)
    return model.eval()


@torch.no_grad()
def fair_esm_rows(checkpoint: Checkpoint, sequences: Sequence[str]) -> Floats:
    model, last = fair_esm_model(checkpoint), checkpoint.config.layers
    tokenise = model.alphabet.get_batch_converter()
    states = (
        model(tokenise([("", each)])[2], repr_layers=[last])["representations"][last] for each in sequences
    )
    return torch.cat([state[0, 1:-1] for state in states]).numpy()
