"""ESM-2 checkpoints, as Hugging Face and fair-esm store them, under this network's names."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lozenge.model.alphabet import VOCABULARY
from lozenge.model.config import Config
from lozenge.model.errors import CheckpointError
from lozenge.model.network import NORM_EPSILON
from lozenge.model.weight_files import LazyWeights, lazy

# Our name for each module, then patterns for Hugging Face's and fair-esm's.
_MODULES = [
    ("embedder.tokens", r"embeddings\.word_embeddings\.weight|embed_tokens\.weight"),
    ("final_norm", r"(encoder\.)?emb_layer_norm_after"),
    ("head.dense", r"lm_head\.dense"),
    ("head.norm", r"lm_head\.layer_norm"),
    ("head.decoder", r"lm_head(\.decoder)?"),
    ("rotary_frequencies", r".*\.inv_freq"),
]
_BLOCK_MODULES = [
    ("attention_norm", r"attention\.LayerNorm|self_attn_layer_norm"),
    ("query", r"attention\.self\.query|self_attn\.q_proj"),
    ("key", r"attention\.self\.key|self_attn\.k_proj"),
    ("value", r"attention\.self\.value|self_attn\.v_proj"),
    ("attention_out", r"attention\.output\.dense|self_attn\.out_proj"),
    ("ffn_norm", r"LayerNorm|final_layer_norm"),
    ("ffn_in", r"intermediate\.dense|fc1"),
    ("ffn_out", r"output\.dense|fc2"),
]
# Saved with the model, but no part of embedding or prediction.
_UNUSED = re.compile(r"contact_head\.|pooler\.|embeddings\.position_")


def _config(layers: int, hidden_size: int, ffn_size: int, heads: int, token_dropout: bool) -> Config:
    return Config(
        layers=layers,
        hidden_size=hidden_size,
        ffn_size=ffn_size,
        heads=heads,
        head_width=hidden_size // heads,
        attention="bidirectional",
        token_dropout=token_dropout,
    )


def from_hugging_face(settings: dict[str, Any], weights: LazyWeights) -> tuple[Config, LazyWeights]:
    # Each setting's value in ESM-2, and the one that transformers assumes when it is absent.
    required = {
        "position_embedding_type": ("rotary", "absolute"),
        "vocab_size": (len(VOCABULARY), None),
        "layer_norm_eps": (NORM_EPSILON, 1e-12),
        "emb_layer_norm_before": (False, False),
        "is_folding_model": (False, False),
        "is_decoder": (False, False),
    }
    for name, (expected, default) in required.items():
        if (found := settings.get(name) or default) != expected:
            raise CheckpointError(
                f"this ESM model has {name} = {found!r}, so it is not ESM-2; ESM-1, ESMFold and models with "
                "other vocabularies are not supported"
            )
    sizes = (
        settings[name]
        for name in ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    )
    config = _config(*sizes, token_dropout=settings.get("token_dropout", False))  # type: ignore[misc]
    return config, _renamed(weights, config)


def from_fair_esm(stored: Any) -> tuple[Config, LazyWeights]:
    if not isinstance(stored, dict) or "cfg" not in stored:
        architecture = (
            getattr(stored.get("args"), "arch", "unknown") if isinstance(stored, dict) else "unknown"
        )
        raise CheckpointError(
            f"this file's architecture is {architecture}; of fair-esm's models only ESM-2 is supported"
        )
    settings = stored["cfg"]["model"]
    hidden = settings.encoder_embed_dim
    config = _config(
        settings.encoder_layers, hidden, 4 * hidden, settings.encoder_attention_heads, settings.token_dropout
    )
    tensors = {
        re.sub(r"^encoder\.(sentence_encoder\.)?", "", name): value for name, value in stored["model"].items()
    }
    return config, _renamed(lazy(tensors), config)


def _our_name(name: str) -> str:
    """The network's name for a weight. One that is not known keeps its own, and is refused as extra."""
    # transformers 5 saves a LayerNorm under TensorFlow's names.
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    tables = [("", name, _MODULES)]
    if block := re.fullmatch(r"(?:encoder\.layer|layers)\.(\d+)\.(.*)", name):
        tables.append((f"blocks.{block[1]}.", block[2], _BLOCK_MODULES))
    for prefix, rest, table in tables:
        for ours, theirs in table:
            if match := re.fullmatch(rf"(?:{theirs})(?P<kind>\.weight|\.bias)?", rest):
                return prefix + ours + (match["kind"] or "")
    return name


def _renamed(stored: LazyWeights, config: Config) -> LazyWeights:
    names = {name.removeprefix("esm."): read for name, read in stored.items()}
    weights = {_our_name(name): read for name, read in names.items() if not _UNUSED.match(name)}
    if "embedder.tokens" in weights:
        weights.setdefault("head.decoder.weight", weights["embedder.tokens"])
    # Some versions of transformers save no frequencies, and then compute them like this.
    pairs = config.head_width // 2
    weights.setdefault("rotary_frequencies", lambda: 1 / 10_000 ** (torch.arange(pairs) / pairs))
    for layer in range(config.layers):
        for kind in ("weight", "bias"):
            parts = [f"blocks.{layer}.{part}.{kind}" for part in ("query", "key", "value")]
            if all(part in weights for part in parts):
                weights[f"blocks.{layer}.qkv.{kind}"] = partial(
                    _stacked, {part: weights.pop(part) for part in parts}
                )
    return weights


def _stacked(parts: LazyWeights) -> Tensor:
    return torch.cat([read() for read in parts.values()])
