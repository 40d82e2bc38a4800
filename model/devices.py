"""Choosing a device and a precision, and readying a network for inference there."""

import torch

from lozenge.model.errors import InputError
from lozenge.model.network import Block, Projection
from lozenge.model.options import Precision, check_choice

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int16": torch.int16,
    "int8": torch.int8,
}
GPU_BATCH_TOKENS = 16_384
BATCH_TOKENS_PER_THREAD = 2048


def gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    if (indexed := "cuda:0" if name == "cuda" else name) in gpus():
        return torch.device(indexed)
    raise InputError(f"there is no device {name!r} here; choose one of {', '.join(['auto', 'cpu', *gpus()])}")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    from lozenge.model.kernels.vectors import HAS_BF16_DOT

    return HAS_BF16_DOT and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def choose_precision(precision: Precision, device: torch.device) -> Precision:
    check_choice("precision", precision, Precision)
    if device.type == "cuda":
        if precision.startswith("int"):
            raise InputError(f"{precision} runs on the CPU only; use fp16 on a GPU")
        # fp16 is as fast as bf16 and has three more bits.
        return "fp16" if precision == "auto" else precision
    from lozenge.model.kernels.vectors import FEATURES, HAS_WHOLE_DOT

    # Without an instruction for it, int8 would be less exact than the default and no faster.
    if precision != "auto" and (precision != "int8" or HAS_WHOLE_DOT):
        return precision
    if "+amx-bf16" in FEATURES and has_fast_bf16(device):
        return "bf16"
    return "int16" if "+avx2" in FEATURES else "fp32"


def batch_tokens_for(device: torch.device) -> int:
    """Enough to keep the device busy. On a CPU, more would only fall out of the cache."""
    on_cpu = min(BATCH_TOKENS_PER_THREAD * torch.get_num_threads(), GPU_BATCH_TOKENS)
    return on_cpu if device.type == "cpu" else GPU_BATCH_TOKENS


def filled_size(tokens: int, device: torch.device, precision: Precision) -> int:
    """What a batch of `tokens` is filled up to."""
    if device.type == "cuda":
        from lozenge.model.attention.flex import in_whole_blocks

        return in_whole_blocks(tokens)
    if not DTYPES[precision].is_floating_point:
        return tokens
    # oneDNN builds and keeps kernels for each size that it meets, which would add up to most of a gigabyte.
    return tokens + -tokens % (16 if tokens < 512 else 64)


def tune_block(block: Block, device: torch.device, precision: Precision) -> None:
    """Ready a block for inference, in place. Its products take `precision`; sums and norms stay in fp32."""
    if device.type == "cpu":
        from lozenge.model.cpu_layers import tune

        tune(block, DTYPES[precision])
        return
    for module in block.to(device).children():
        if isinstance(module, Projection):
            module.to(DTYPES[precision])
