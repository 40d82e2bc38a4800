import threading
from concurrent.futures import wait

import numpy as np
import pytest

from lozenge.model import load
from lozenge.model.errors import NonFiniteError
from lozenge.model.operations import Embed, Predict
from lozenge.model.proteins import as_proteins
from lozenge.server.batcher import Batcher, Unavailable, Work
from support import protein


class Bench:
    """A real batcher on a real model, whose first layer can be held up or made to fail."""

    def __init__(self, folder):
        self.batcher = Batcher(lambda: load(folder, device="cpu", precision="fp32", max_batch_tokens=500))
        self.open, self.entered = threading.Event(), threading.Event()
        self.batches, self.threads, self.fails = [], set(), lambda tokens: False
        self.batcher.engine.network.blocks[0].register_forward_hook(self._in_first_layer)

    def _in_first_layer(self, _, __, state):
        self.entered.set()
        self.open.wait()
        self.batches.append(len(state))
        self.threads.add(threading.current_thread().name)
        if self.fails(len(state)):
            raise RuntimeError("planted")

    def submit(self, *lengths, operation=None, batch_tokens=None):
        config = self.batcher.engine.config
        operation = (operation or Embed()).checked(config)
        tasks = [operation.task(each, config) for each in as_proteins(map(protein, lengths))]
        return self.batcher.submit(Work(tasks, batch_tokens))

    def hold(self, *lengths, **details):
        future = self.submit(*lengths, **details)
        self.entered.wait()
        return future


@pytest.fixture
def bench(tiny_folder, monkeypatch):
    # So that a batch's size says exactly which requests are in it.
    monkeypatch.setattr("lozenge.model.runner.filled_up", lambda segments, size: segments)
    bench = Bench(tiny_folder)
    yield bench
    bench.open.set()
    bench.batcher.stop()


def test_waiting_requests_merge_up_to_the_budget_on_one_thread(bench, tiny):
    bench.hold(8)
    futures = [bench.submit(98) for _ in range(6)] + [bench.submit(48, operation=Predict([1]))]
    bench.open.set()
    wait(futures)
    assert (bench.batches, bench.threads) == ([10, 500, 150], {"device"})
    np.testing.assert_allclose(futures[5].result()[0], tiny.embed(protein(98)).embedding, atol=1e-5)


def test_a_large_request_does_not_starve_a_small_one_nor_the_reverse(bench):
    large = bench.hold(*[398] * 20)
    small = bench.submit(198)
    bench.open.set()
    wait([large, small])
    assert bench.batches.index(200) <= 2
    assert len(large.result()) == 20


@pytest.mark.parametrize("slow", [{"lengths": [2000]}, {"lengths": [98, 98], "batch_tokens": 500}])
def test_a_request_runs_between_the_layers_of_a_huge_protein_or_a_job(bench, tiny, slow):
    lengths, order = slow.pop("lengths"), []
    futures = [bench.hold(*lengths, **slow), bench.submit(8)]
    for number, future in enumerate(futures):
        future.add_done_callback(lambda _, number=number: order.append(number))
    bench.open.set()
    np.testing.assert_allclose(futures[0].result()[0], tiny.embed(protein(lengths[0])).embedding, atol=1e-5)
    assert order[0] == 1


def test_steady_requests_do_not_stop_a_job(bench):
    requests, job = bench.hold(*[498] * 50), bench.submit(98, batch_tokens=500)
    bench.open.set()
    wait([requests, job])
    assert bench.batches.index(100) < 5


def test_cancelled_work_is_dropped(bench):
    running, waiting = bench.hold(*[498] * 10), bench.submit(98)
    running.cancel()
    waiting.cancel()
    bench.open.set()
    bench.submit(8).result()
    assert bench.batches == [500, 10]


def test_a_failing_input_affects_only_its_own_request(bench):
    bench.hold(8)
    bench.fails = lambda tokens: tokens % 10 == 3
    before, bad, after = bench.submit(18), bench.submit(31), bench.submit(28)
    bench.open.set()
    assert [len(each.result()[0]) for each in (before, after)] == [18, 28]
    assert str(bad.exception()) == "planted"
    bench.batcher.check()


def test_a_non_finite_result_affects_only_its_own_request(bench):
    bench.hold(1)
    bench.batcher.engine.network.embedder.tokens[32] = np.nan  # <mask>
    bad, good = bench.submit(20, operation=Predict([1])), bench.submit(20)
    bench.open.set()
    assert isinstance(bad.exception(), NonFiniteError)
    assert np.isfinite(good.result()[0]).all()


def test_after_a_fatal_error_everyone_gets_an_answer(bench):
    bench.fails = lambda tokens: True
    futures = [bench.hold(8), bench.submit(498), bench.submit(498, batch_tokens=500)]
    bench.open.set()
    assert all(isinstance(future.exception(10), Unavailable) for future in futures)
    with pytest.raises(Unavailable):
        bench.submit(8)
