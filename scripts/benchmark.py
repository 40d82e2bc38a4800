"""Lozenge and its peers, in turn on the same proteins: speed, and agreement with transformers in fp32."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import print_header, print_row, sample
from transformers import AutoTokenizer, EsmForMaskedLM
from transformers.utils import logging

from lozenge.model import load
from lozenge.model.alphabet import STANDARD_RESIDUES, encode, with_ends
from lozenge.model.devices import choose_device
from lozenge.model.oracles import agreement
from lozenge.model.weight_files import locate

# From strings to one host array for each protein.
Embedder = Callable[[list[str]], list[Any]]

PEER_BATCH_TOKENS = {"cpu": (1024, 2048, 4096, 8192), "cuda": (16_384, 65_536)}


def lozenge(model: str, device: torch.device, precision: Any) -> Embedder:
    engine = load(model, device=str(device), precision=precision)
    engine.warm_up()
    return lambda sequences: [each.embedding for each in engine.embed(sequences)]


@torch.inference_mode()
def length_sorted(network: Any, tokeniser: Any, batch_tokens: int, sequences: list[str]) -> list[Any]:
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    rows: list[Any] = [None] * len(sequences)
    while order:
        count = max(batch_tokens // (len(sequences[order[0]]) + 2), 1)
        batch, order = order[:count], order[count:]
        inputs = tokeniser([sequences[index] for index in batch], padding=True, return_tensors="pt")
        states = network.esm(**inputs.to(network.device)).last_hidden_state.float().cpu().numpy()
        for index, state in zip(batch, states, strict=True):
            rows[index] = state[1 : len(sequences[index]) + 1]
    return rows


def transformers(model: str, device: torch.device, dtype: torch.dtype, trial: list[str]) -> Embedder:
    """With SDPA, at whichever batch size is fastest here."""
    network: Any = EsmForMaskedLM.from_pretrained(locate(model), dtype=dtype, attn_implementation="sdpa")
    tokeniser = AutoTokenizer.from_pretrained("facebook/esm2_t6_8M_UR50D")
    network.to(device)
    choices = [
        partial(length_sorted, network, tokeniser, tokens) for tokens in PEER_BATCH_TOKENS[device.type]
    ]
    choices[0](trial[:4])
    return min(choices, key=lambda embed: timed(embed, trial)[0])


def timed(function: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(argument)
    return time.perf_counter() - started, result


def compare_embedding(arguments: argparse.Namespace, device: torch.device) -> None:
    sequences = sample(arguments.fasta, arguments.residues)
    trial = sample(arguments.fasta, arguments.residues // 3, seed=1)
    half = torch.float16 if device.type == "cuda" else torch.bfloat16
    peer = f"transformers {'fp16' if device.type == 'cuda' else 'bf16'}"
    contenders = {
        "transformers fp32": transformers(arguments.model, device, torch.float32, trial),
        peer: transformers(arguments.model, device, half, trial),
        **{f"Lozenge {each}": lozenge(arguments.model, device, each) for each in arguments.precisions},
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    rows = {}
    for _ in range(arguments.rounds):
        for name, embed in contenders.items():
            took, result = timed(embed, sequences)
            seconds[name].append(took)
            rows[name] = np.concatenate(result)
    residues = sum(map(len, sequences))
    print(f"{arguments.model} on {device}: {len(sequences)} proteins, {residues:,} residues\n")
    print_header("", "residues per second", f"ratio to {peer}", "mean cosine", "worst cosine")
    for name, times in seconds.items():
        median, (mean, worst, _) = statistics.median(times), agreement(rows[name], rows["transformers fp32"])
        ratio = statistics.median(seconds[peer]) / median
        print_row(name, f"{residues / median:,.0f}", f"{ratio:.2f}", f"{mean:.5f}", f"{worst:.4f}")


@torch.inference_mode()
def compare_scan(arguments: argparse.Namespace, device: torch.device) -> None:
    """A full scan against one fp32 transformers pass for each site."""
    sequence = max(sample(arguments.fasta, 20_000, longest=arguments.scan), key=len)
    engine, network = (
        load(arguments.model, device=str(device)),
        EsmForMaskedLM.from_pretrained(locate(arguments.model)),
    )
    network.to(device)  # type: ignore[arg-type]
    tokens = torch.from_numpy(with_ends(encode(sequence))).long()[None].to(device)
    standard = encode(STANDARD_RESIDUES).tolist()

    def site_by_site(sites: range) -> Any:
        scores = []
        for site in sites:
            masked = tokens.clone()
            masked[0, site] = network.config.mask_token_id
            row = network(masked).logits[0, site].log_softmax(-1)
            scores.append((row[standard] - row[tokens[0, site]]).cpu().numpy())
        return np.concatenate(scores)

    engine.warm_up()
    site_by_site(range(1, 3))
    theirs, expected = timed(site_by_site, range(1, len(sequence) + 1))
    ours, found = timed(engine.score, sequence)
    print(
        f"a scan of {len(sequence)} residues with {arguments.model}: transformers {theirs:.1f} s, "
        f"Lozenge {ours:.1f} s, ratio {theirs / ours:.2f}, "
        f"largest difference {np.abs(found.scores - expected).max():.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path)
    parser.add_argument("--model", default="esm2-35m")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precisions", nargs="+", default=["auto", "fp32"])
    parser.add_argument("--residues", type=int, default=24_000)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--scan", type=int, metavar="LENGTH", help="time a mutation scan instead")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    (compare_scan if arguments.scan else compare_embedding)(arguments, choose_device(arguments.device))


if __name__ == "__main__":
    main()
