"""Ridge regression from running sums, so that memory does not grow with the calibration text."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lozenge.model.transfers import upload

RIDGE = 1e-3  # of the Gram matrix's mean diagonal


def _inner_products(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b. oneDNN, where torch has it, is twice as fast as the default on AMD processors."""
    if a.device.type == "cpu" and torch.backends.mkldnn.is_available():
        return functional.linear(a.T.contiguous().to_mkldnn(), b.T.contiguous().to_mkldnn()).to_dense()
    return a.T @ b


class Regression:
    """Fits the weight and bias of a projection. The bias is the last column of every matrix here."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self._sums = torch.zeros(inputs + 1, inputs + 1 + outputs, device=device)

    def observe(self, inputs: Tensor, targets: Tensor) -> None:
        design = functional.pad(inputs.float(), (0, 1), value=1.0)
        self._sums += _inner_products(design, torch.cat([design, targets], 1))

    def _system(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = len(self._sums)
        kept = upload(np.append(columns.numpy(), size - 1), self._sums.device)
        gram, cross = self._sums[kept[:, None], kept].double(), self._sums[kept, size:].double()
        penalty = RIDGE * gram.diagonal().mean()
        gram.diagonal().add_(penalty)
        return gram, cross, penalty

    def solve(
        self, columns: Tensor | None = None, toward: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The weight over `columns` (all by default) and the bias, shrunk `toward` old ones or to zero."""
        gram, cross, penalty = self._system(torch.arange(len(self._sums) - 1) if columns is None else columns)
        if toward is not None:
            cross += penalty * torch.cat([toward[0].T, toward[1][None]]).to(cross)
        solution = torch.linalg.solve_ex(gram, cross).result.float()
        return solution[:-1].T.contiguous(), solution[-1]

    def removal_costs(self, groups: Tensor) -> Tensor:
        """How much the squared error would grow without each of [group, column] `groups`, after a refit."""
        gram, cross, _ = self._system(groups.flatten())
        inverse = torch.linalg.inv(gram)
        places = torch.arange(groups.numel(), device=gram.device).view_as(groups)
        weights = (inverse @ cross)[places]  # [group, column, output]
        blocks = inverse[places[:, :, None], places[:, None, :]]
        return (weights * torch.linalg.solve(blocks, weights)).sum((1, 2))
