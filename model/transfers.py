"""Copies between the host and a device, during which neither waits for the other."""

from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # From pageable memory, the copy would wait for all the work that is queued.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Download:
    """Tensors on their way to the host, while their device goes on with later work."""

    def __init__(self, tensors: list[Tensor]) -> None:
        # Held, so that the device does not reuse their memory before they are copied.
        self._sources = self._copies = tensors
        self._copied = None
        if (device := tensors[0].device).type == "cuda":
            stream = _copy_stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                self._copies = [each.to("cpu", non_blocking=True) for each in tensors]
            self._copied = stream.record_event()

    def wait(self) -> list[Tensor]:
        if self._copied:
            self._copied.synchronize()
        return self._copies
