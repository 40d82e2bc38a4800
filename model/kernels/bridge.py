"""Handing torch's tensors and threads to the kernels."""

import threading
from typing import Any

import numba
import torch
from numpy.typing import NDArray
from torch import Tensor

_shared = threading.local()


def as_array(tensor: Tensor) -> NDArray[Any]:
    """The same memory as an array. numpy has no bf16, so the kernels take its bits as uint16."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def share_threads() -> int:
    """Give numba as many threads as torch has on this thread, and return that number."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    if getattr(_shared, "threads", None) != threads:
        numba.set_num_threads(threads)
        _shared.threads = threads
        # The two share one OpenMP runtime, whose thread count numba overwrites as it starts.
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)
    return threads
