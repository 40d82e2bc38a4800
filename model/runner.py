"""Passes in, rows out: all that happens between a batch's tokens and its tasks."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lozenge.model.devices import filled_size
from lozenge.model.errors import OutOfMemoryError, is_out_of_memory
from lozenge.model.network import Network
from lozenge.model.options import Precision
from lozenge.model.packing import PackedBatch, filled_up
from lozenge.model.results import Floats
from lozenge.model.tasks import Pass
from lozenge.model.transfers import Download, upload

Hook = Callable[[], object]
# Waits for passes that were started. Each comes with its rows, or with None if its values are not finite.
Awaited = Callable[[], list[tuple[Pass, Floats | None]]]


def _grouped(passes: Iterable[Pass], key: Callable[[Pass], Hashable]) -> list[list[Pass]]:
    groups = defaultdict(list)
    for each in passes:
        groups[key(each)].append(each)
    return list(groups.values())


class Runner:
    def __init__(self, network: Network, device: torch.device, precision: Precision) -> None:
        self._network, self._device, self._precision = network, device, precision
        self._lock = threading.RLock()
        self._graphs = None
        if device.type == "cuda":
            from lozenge.model.graphs import Graphs

            self._graphs = Graphs(network, device)

    def start(self, passes: Sequence[Pass], between_layers: Hook = lambda: None) -> Callable[[], None]:
        """Queue passes on the device. The call that is returned hands each its rows or, if it raises, none any.

        `between_layers` may run other batches, so that they need not wait for the whole of this one.
        """
        by_layer = _grouped(passes, lambda each: each.task.layer)
        started = [self._start_or_split(group, between_layers) for group in by_layer]

        def finish() -> None:
            done = [pair for wait in started for pair in wait()]
            for each, _ in done:
                each.task.make_room(each)
            for each, rows in done:
                each.task.receive(each, rows)

        return finish

    def _start_or_split(self, passes: list[Pass], between_layers: Hook) -> Awaited:
        try:
            with self._lock, torch.inference_mode():
                return self._start_together(passes, between_layers)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if len(passes) == 1:
                raise OutOfMemoryError(
                    f"{self._device} ran out of memory on {passes[0].task.protein.id!r} alone; "
                    "free some, use a smaller model, or set long_method to windows"
                ) from None
        # Outside the handler, whose traceback holds the failed batch's tensors.
        done = self._run_in_halves(passes, between_layers)
        return lambda: done

    def _run_in_halves(self, passes: list[Pass], between_layers: Hook) -> list[tuple[Pass, Floats | None]]:
        halves = passes[: len(passes) // 2], passes[len(passes) // 2 :]
        return [pair for half in halves for pair in self._start_or_split(half, between_layers)()]

    def _start_together(self, passes: list[Pass], between_layers: Hook) -> Awaited:
        groups = _grouped(passes, lambda each: (each.task.logits, each.pooling))
        segments = [each.segment for group in groups for each in group]
        size = filled_size(sum(map(len, segments)), self._device, self._precision)
        batch = PackedBatch(filled_up(segments, size))
        state = self._state(batch, passes[0].task.layer, between_layers)
        starts = iter(batch.starts)
        outputs = [self._rows(state, group, [each.rows + next(starts) for each in group]) for group in groups]
        logits = [output for output, group in zip(outputs, groups, strict=True) if group[0].task.logits]
        # A sum is finite only if all its terms are.
        download = Download([sum((each.sum() for each in logits), state.sum()), *outputs])

        def wait() -> list[tuple[Pass, Floats | None]]:
            total, *copies = download.wait()
            if not total.isfinite():
                # On a GPU one protein's overflow spreads to its neighbours, as zero times NaN.
                return self._run_in_halves(passes, between_layers) if passes[1:] else [(passes[0], None)]
            return [
                # Copied, so that a result keeps no batch alive; by torch, which uses every thread.
                (each, rows.clone().numpy())
                for group, copy in zip(groups, copies, strict=True)
                for each, rows in zip(group, copy.split([each.row_count for each in group]), strict=True)
            ]

        return wait

    def _state(self, batch: PackedBatch, layer: int, between_layers: Hook) -> Tensor:
        last = layer == self._network.config.layers
        if self._graphs and last and (state := self._graphs.last_state(batch)) is not None:
            return state
        states = self._network.states(batch)
        for _ in range(layer):
            next(states)
            between_layers()
        return next(states)

    def _rows(self, state: Tensor, group: list[Pass], wanted: list[np.ndarray]) -> Tensor:
        indices = upload(np.concatenate(wanted), self._device)
        if pooling := group[0].pooling:
            offsets = np.cumsum([0, *map(len, wanted[:-1])])
            return functional.embedding_bag(indices, state, upload(offsets, self._device), mode=pooling)
        rows = state.index_select(0, indices)
        return self._network.head(rows) if group[0].task.logits else rows
