"""Stand-ins for `Projection` and `Norm` that run inference faster on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from lozenge.model.checkpoint import quantise_rows
from lozenge.model.kernels import rows
from lozenge.model.kernels.bridge import as_array
from lozenge.model.kernels.simd import LANES
from lozenge.model.network import NORM_EPSILON, Norm, Projection


def _added(y: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return y
    if y.shape[1] % LANES:
        return residual.add_(y)
    rows.accumulate(as_array(residual), as_array(y))
    return residual


class PackedProjection(nn.Module):
    """oneDNN's product, with the weights laid out for it once and the bias and GELU fused in.

    These are the operators that torch's own compiler emits. On AMD processors they also double the fp32
    speed of `functional.linear`, which goes to MKL.
    """

    def __init__(self, projection: Projection, dtype: torch.dtype) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(projection.weight.detach().to(dtype), None)
        self.bias = projection.bias.detach().to(dtype)
        self.activation: tuple[str, list[float], str] = (
            ("gelu", [], "none") if projection.gelu else ("none", [], "")
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.bias.dtype)
        return _added(
            torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, *self.activation), residual
        )


class Int8Projection(nn.Module):
    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self.weight, self.scales = quantise_rows(projection.weight.detach())
        self.bias = projection.bias.detach()
        self.gelu = projection.gelu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        quantised, token_scales = torch.empty(x.shape, dtype=torch.int8), torch.empty(len(x))
        rows.quantise(*map(as_array, (x.contiguous(), quantised, token_scales)))
        products = torch._int_mm(quantised, self.weight.T)
        y = torch.empty(products.shape)
        rows.dequantise(*map(as_array, (products, token_scales, self.scales, self.bias, y)))
        return _added(functional.gelu(y) if self.gelu else y, residual)


class FusedNorm(nn.Module):
    """Normalises in fp32 and stores in the precision of the product that follows."""

    def __init__(self, norm: Norm, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.dtype = as_array(norm.weight), as_array(norm.bias), dtype

    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape, dtype=self.dtype)
        rows.normalise(as_array(x), self.weight, self.bias, NORM_EPSILON, as_array(out))
        return out


def stand_in(module: nn.Module, dtype: torch.dtype) -> nn.Module | None:
    """A faster module with the same result, where there is one."""
    if dtype == torch.float16:
        return None
    if isinstance(module, Norm):
        stored = torch.float32 if dtype == torch.int8 else dtype
        return None if len(module.weight) % LANES else FusedNorm(module, stored)
    assert isinstance(module, Projection)
    if dtype == torch.int8:
        return Int8Projection(module)
    # Arm builds of oneDNN choose layouts in their own way, and `functional.linear` already uses them.
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    if x86 and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return PackedProjection(module, dtype)
    return None
