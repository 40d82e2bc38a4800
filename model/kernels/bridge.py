"""Handing torch's tensors and threads to the kernels."""

from typing import Any

import numba
import torch
from numpy.typing import NDArray
from torch import Tensor


def as_array(tensor: Tensor) -> NDArray[Any]:
    """The same memory as an array. numpy has no bf16, so the kernels take its bits as uint16."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def share_threads() -> int:
    """Give numba as many threads as torch has on this thread, and return that number."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    # The two share one OpenMP runtime, whose thread count numba overwrites as it starts.
    if torch.get_num_threads() != wanted:
        torch.set_num_threads(wanted)
    return threads
