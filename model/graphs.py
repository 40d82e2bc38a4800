"""CUDA graphs for small batches, whose kernels take less time to run than to launch."""

import torch
from torch import Tensor

from lozenge.model.attention.flex import FlexAttention, token_layout
from lozenge.model.network import Network
from lozenge.model.packing import PackedBatch
from lozenge.model.transfers import upload

MAX_TOKENS = 2048


class _Graph:
    def __init__(self, network: Network, batch: PackedBatch, stream: torch.cuda.Stream, pool: object) -> None:
        self.network, self.graph = network, torch.cuda.CUDAGraph()
        self.embedded = network.embedder(batch)
        self.attend = FlexAttention(batch, network.config, network.rotary_frequencies)
        stream.wait_stream(torch.cuda.current_stream())
        # `torch.cuda.graph` would also empty the allocators' caches, which large batches must then fill again.
        with torch.cuda.stream(stream):
            # Compiling cannot be captured, nor can cuBLAS's set-up for a new thread or stream.
            network.last_from(self.embedded, self.attend)
            stream.synchronize()
            self.graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                self.attend.read_layout()
                self.last = network.last_from(self.embedded, self.attend)
            finally:
                self.graph.capture_end()

    def replay(self, batch: PackedBatch) -> Tensor:
        self.embedded.copy_(self.network.embedder(batch))
        self.attend.layout.copy_(upload(token_layout(batch, self.network.config), self.embedded.device))
        self.graph.replay()
        return self.last


class Graphs:
    """One graph for each size of batch. They share memory, so a result holds only until the next call."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network, self._device = network, device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._met: set[int] = set()
        self._graphs: dict[int, _Graph | None] = {}

    def last_state(self, batch: PackedBatch) -> Tensor | None:
        """None if the batch must run in the plain way."""
        size = len(batch)
        if size > MAX_TOKENS:
            return None
        if size not in self._met:
            # A size that comes only once would not repay a capture.
            self._met.add(size)
            return None
        with torch.cuda.device(self._device):
            if size not in self._graphs:
                self._graphs[size] = self._captured(batch)
            return graph.replay(batch) if (graph := self._graphs[size]) else None

    def _captured(self, batch: PackedBatch) -> _Graph | None:
        try:
            return _Graph(self._network, batch, self._stream, self._pool)
        except torch.OutOfMemoryError:
            # The plain way may still fit. A pool whose only graph has failed cannot be used again.
            self._pool = torch.cuda.graph_pool_handle()
            return None
