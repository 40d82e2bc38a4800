"""What a model's embeddings and scores are good for. Nothing here is tuned to a model or to a test set."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from lozenge.model.engine import Engine
from lozenge.model.errors import InputError
from lozenge.model.training.regression import Regression

# A chain's sequence, its three-state structure, and "1" wherever a residue is resolved.
Chain = tuple[str, str, str]
Labelled = tuple[str, str]  # a sequence and its class

STATES = "CEH"
# The subsets that are used unless all rows are asked for.
TRAINING_CHAINS = 500
LOCALIZATION_TEST_STEP = 3
SUPERFAMILY_STEP = 4
# Of the kernel's mean diagonal; the best is chosen by leaving each training protein out.
_RIDGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)


def _resolved_rows(engine: Engine, chains: Sequence[Chain]) -> Iterable[tuple[Tensor, Tensor]]:
    for number, (result, (_, states, resolved)) in enumerate(
        zip(engine.iter_embed(c[0] for c in chains), chains, strict=True), 1
    ):
        if not result.length == len(states) == len(resolved) or not set(states) <= set(STATES):
            raise InputError(f"chain {number} needs one of {STATES} and one of 0 and 1 for each residue")
        keep = torch.tensor([flag == "1" for flag in resolved])
        yield (
            torch.from_numpy(result.embedding)[keep],
            torch.tensor([STATES.index(state) for state in states])[keep],
        )


def secondary_structure(
    engine: Engine, train: Sequence[Chain], test: Sequence[Chain], full: bool
) -> dict[str, float]:
    """Q3 of a ridge probe on each resolved residue's row."""
    train = train if full else train[:TRAINING_CHAINS]
    fit = Regression(engine.config.hidden_size, len(STATES), torch.device("cpu"))
    for rows, states in _resolved_rows(engine, train):
        if len(rows):
            fit.observe(rows, functional.one_hot(states, len(STATES)).float())
    probe = fit.solve()
    right = torch.cat(
        [functional.linear(rows, *probe).argmax(1) == states for rows, states in _resolved_rows(engine, test)]
    )
    return {"train": len(train), "test": len(test), "q3": right.double().mean().item()}


def _means(engine: Engine, rows: Sequence[Labelled]) -> Tensor:
    return torch.from_numpy(
        np.stack([each.embedding for each in engine.iter_embed((row[0] for row in rows), "mean")])
    ).double()


def localization(
    engine: Engine, train: Sequence[Labelled], test: Sequence[Labelled], full: bool
) -> dict[str, float]:
    """Accuracy of a ridge probe on standardised mean embeddings."""
    test = test if full else test[::LOCALIZATION_TEST_STEP]
    classes = sorted({label for _, label in train})
    known, unknown = _means(engine, train), _means(engine, test)
    centre, spread = known.mean(0), known.std(0).clamp(min=1e-6)
    known, unknown = (known - centre) / spread, (unknown - centre) / spread
    targets = functional.one_hot(torch.tensor([classes.index(label) for _, label in train])).double()
    prior = targets.mean(0)
    left, singular, right = torch.linalg.svd(known, full_matrices=False)
    projected = left.T @ (targets - prior)

    def left_out_error(ridge: float) -> float:
        kept = singular**2 / (singular**2 + ridge)
        leverage = left**2 @ kept + 1 / len(known)
        return (
            ((targets - prior - left @ (kept[:, None] * projected)) / (1 - leverage[:, None]))
            .square()
            .mean()
            .item()
        )

    ridge = min((share * known.shape[1] for share in _RIDGES), key=left_out_error)
    weights = right.T @ ((singular / (singular**2 + ridge))[:, None] * projected)
    guesses = (unknown @ weights + prior).argmax(1).tolist()
    accuracy = np.mean([classes[guess] == label for guess, (_, label) in zip(guesses, test, strict=True)])
    return {"train": len(train), "test": len(test), "accuracy": float(accuracy)}


def superfamily_retrieval(engine: Engine, domains: Sequence[Labelled], full: bool) -> dict[str, float]:
    """How often a domain's nearest other domain, by the cosine of centred means, is of its superfamily."""
    domains = [(sequence, ".".join(label.split(".")[:3])) for sequence, label in domains]
    domains = [each for each in domains if full or zlib.crc32(each[1].encode()) % SUPERFAMILY_STEP == 0]
    sizes = Counter(label for _, label in domains)
    queries = [number for number, (_, label) in enumerate(domains) if sizes[label] > 1]
    if not queries:
        raise InputError("no superfamily in the subset has two domains; give more, or use --full")
    means = _means(engine, domains)
    units = functional.normalize(means - means.mean(0)).float()
    right = 0
    for some in torch.tensor(queries).split(1024):
        nearest = (units[some] @ units.T).scatter_(1, some[:, None], -2.0).argmax(1)
        right += sum(
            domains[query][1] == domains[found][1] for query, found in zip(some, nearest, strict=True)
        )
    return {"domains": len(domains), "queries": len(queries), "accuracy": right / len(queries)}


def _ranks(values: ArrayLike) -> np.ndarray:
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[groups]  # ties share their mean rank


def spearman(a: ArrayLike, b: ArrayLike) -> float:
    return float(np.corrcoef(_ranks(a), _ranks(b))[0, 1])
