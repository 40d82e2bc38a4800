"""What training minimises. Each objective returns its loss, and figures for the log."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import torch
from torch import Tensor, nn
from torch.nn import functional

from lozenge.model.config import Config
from lozenge.model.engine import Engine
from lozenge.model.errors import InputError
from lozenge.model.network import Block, Network
from lozenge.model.packing import PackedBatch
from lozenge.model.training.data import MaskedBatch
from lozenge.model.training.recipe import Recipe
from lozenge.model.training.regression import Regression
from lozenge.model.transfers import upload

Figures = dict[str, Tensor]

COMPARED_LAYER_STEP = 3


def _masked_figures(logits: Tensor, batch: MaskedBatch) -> Figures:
    """`logits` has a row for each scored position."""
    truth = upload(batch.originals[batch.scored], logits.device)
    scored = max(len(truth), 1)
    return {
        "masked_loss": functional.cross_entropy(logits.float(), truth, reduction="sum") / scored,
        "accuracy": (logits.argmax(1) == truth).sum() / scored,
    }


class MaskedModelling(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: MaskedBatch, inputs: PackedBatch) -> tuple[Tensor, Figures]:
        states = self.network(inputs)
        figures = _masked_figures(self.network.head(states[upload(batch.scored, states.device)]), batch)
        return figures["masked_loss"], figures


class Distillation(nn.Module):
    """The teacher's output at every position, and its states."""

    def __init__(self, network: Network, teacher: Engine, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.teacher, self.recipe = network, teacher, recipe
        last = network.config.layers
        alike = _shape(network.config) == _shape(teacher.config)
        self.inner_layers = range(COMPARED_LAYER_STEP, last, COMPARED_LAYER_STEP) if alike else range(0)

    def _states(self, network: Network, inputs: PackedBatch) -> tuple[list[Tensor], Tensor]:
        inner = []
        for layer, state in zip(count(), network.states(inputs)):
            if layer in self.inner_layers:
                inner.append(state if state.requires_grad else state.clone())
        return inner, state

    def forward(self, batch: MaskedBatch, inputs: PackedBatch) -> tuple[Tensor, Figures]:
        recipe, device = self.recipe, self.teacher.device
        # A teacher reads with no band: a banded student learns what the whole example implies.
        with _as_teacher(device):
            their_inner, their_last = self._states(self.teacher.network, batch.inputs)
            target = self.teacher.network.head(their_last).log_softmax(1)
        inner, last = self._states(self.network, inputs)
        with torch.autocast(device.type, enabled=False):
            logits = self.network.head(last)
            scored = upload(batch.scored, device)
            weights = logits.new_ones(len(logits)).index_fill_(0, scored, recipe.masked_weight)
            divergence = functional.kl_div(
                logits.log_softmax(1), target, reduction="none", log_target=True
            ).sum(1)
            figures = _masked_figures(logits.detach()[scored], batch)
            figures["masked_divergence"] = divergence[scored].sum() / max(len(scored), 1)
            loss = (divergence * weights).sum() / weights.sum()
            ours = last if last.shape == their_last.shape else _mapped_onto(last, their_last)
            figures["last_state_error"] = _relative_error(ours, their_last)
            loss = loss + recipe.last_state_weight * figures["last_state_error"]
            if inner:
                figures["inner_state_error"] = torch.stack(
                    list(map(_relative_error, inner, their_inner))
                ).mean()
                loss = loss + recipe.inner_state_weight * figures["inner_state_error"]
        return loss, figures


class AttentionMatching(nn.Module):
    """Each attention layer learns the teacher's output from the teacher's input.

    No gradient crosses a layer, so a step costs half of distillation's and can be ten times as large.
    """

    def __init__(self, network: Network, teacher: Engine) -> None:
        super().__init__()
        if _shape(network.config) != _shape(teacher.config):
            raise InputError("matching attention needs a teacher with the network's layers and hidden_size")
        self.network, self.teacher = network, teacher

    def forward(self, batch: MaskedBatch, inputs: PackedBatch) -> tuple[Tensor, Figures]:
        teacher, errors = self.teacher.network, []
        with _as_teacher(self.teacher.device):
            x, their_attention = teacher.embedder(batch.inputs), teacher.attention_for(batch.inputs)
        attention = self.network.attention_for(inputs)
        for ours, theirs in zip(self.network.blocks, teacher.blocks, strict=True):
            assert isinstance(ours, Block)
            assert isinstance(theirs, Block)
            output = ours.attention_out(ours.attended(x, attention))
            with _as_teacher(self.teacher.device):
                target = theirs.attention_out(theirs.attended(x, their_attention)).float()
                x = x + target
                x = theirs.ffn_out(theirs.expanded(x), residual=x)
            errors.append(_relative_error(output.float(), target))
        return torch.stack(errors).mean(), {}


@contextmanager
def _as_teacher(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _shape(config: Config) -> tuple[int, int]:
    return config.layers, config.hidden_size


def _relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Against the variance: a few features hold large constants, which are no trouble to match."""
    return functional.mse_loss(ours, theirs) / (theirs - theirs.mean(0)).square().mean()


def _mapped_onto(ours: Tensor, theirs: Tensor) -> Tensor:
    """By the linear map that fits this batch best. At a best fit the map's own gradient is zero."""
    with torch.no_grad():
        fit = Regression(ours.shape[1], theirs.shape[1], ours.device)
        fit.observe(ours, theirs)
        weight, bias = fit.solve()
    return functional.linear(ours, weight, bias)
