"""Muon for the blocks' matrices, and AdamW for the rest."""

from typing import Any

import torch
from torch import nn

from lozenge.model.errors import NonFiniteError
from lozenge.model.network import Network
from lozenge.model.training.recipe import Recipe

MAX_GRADIENT_NORM = 1.0


class Optimiser:
    def __init__(self, network: Network, recipe: Recipe) -> None:
        self.recipe = recipe
        matrices, others = [], []
        for name, parameter in network.named_parameters():
            if recipe.match_attention and ".qkv." not in name and ".attention_out." not in name:
                parameter.requires_grad_(False)
            elif name.startswith("blocks.") and parameter.ndim == 2:
                matrices.append(parameter)
            else:
                others.append(parameter)
        self.parameters = matrices + others
        self.muon = torch.optim.Muon(
            matrices,
            weight_decay=recipe.weight_decay,
            momentum=recipe.momentum,
            adjust_lr_fn="match_rms_adamw",
        )
        self.adamw = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.0, fused=True)

    def step(self, step: int) -> float:
        """Apply and clear the gradients, and return their norm."""
        norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        for optimiser, rate in ((self.muon, self.recipe.muon_rate), (self.adamw, self.recipe.adamw_rate)):
            optimiser.param_groups[0]["lr"] = rate * self.recipe.rate_factor(step)
            optimiser.step()
            optimiser.zero_grad()
        # Read last, so that a GPU has the whole step queued before the host waits.
        if not norm.isfinite():
            raise NonFiniteError(
                f"the gradient is not finite at step {step + 1}; lower muon_rate and adamw_rate"
            )
        return norm.item()

    def state_dict(self) -> dict[str, Any]:
        return {"muon": self.muon.state_dict(), "adamw": self.adamw.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.muon.load_state_dict(state["muon"])
        self.adamw.load_state_dict(state["adamw"])
