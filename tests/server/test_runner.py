"""Runs that are killed, interrupted, divided, or short of disk."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lozenge.model.engine import Engine
from support import LOZENGE, fasta, protein, read_h5, save_tiny_model, wait_until

SEQUENCES = [protein(20 + 37 * n % 400, n) for n in range(60)]
# The command line, with a shard for each unit.
COMMITTING = """
import sys
from lozenge.server.cli import main
from lozenge.server.jobs import shards
shards.COMMIT_SECONDS = 0
sys.exit(main())
"""
# It stalls after four units, so that a kill lands mid-run however slow the machine is.
STALLING = f"""
import signal, time
from lozenge.model.engine import Engine
# A shell's background job, as the tests may be, hands SIGINT down as ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
compute, pauses = Engine.compute, [600, 0, 0, 0, 0]
Engine.compute = lambda *arguments: time.sleep(pauses.pop()) or compute(*arguments)
{COMMITTING}"""


@pytest.fixture
def command(run, tiny_flags):
    Path("in.fasta").write_text(fasta(SEQUENCES + SEQUENCES[:5]))
    return ["embed", "in.fasta", *tiny_flags, "--max-batch-tokens", "300", "-o"]


@pytest.fixture
def expected(run, command):
    assert run(*command, "whole.h5").status == 0
    return read_h5("whole.h5")


@pytest.fixture
def computed(monkeypatch):
    """The sequences that go through the model in this process."""
    seen, compute = [], Engine.compute

    def recording(engine, tasks, batch_tokens):
        seen.extend(task.protein.sequence for task in tasks)
        return compute(engine, tasks, batch_tokens)

    monkeypatch.setattr(Engine, "compute", recording)
    return seen


def shards():
    return list(Path().glob(".out.h5.work/*/*.shard"))


def started(command):
    before = len(shards())
    process = subprocess.Popen(
        [sys.executable, "-c", STALLING, *command, "out.h5"], stderr=subprocess.PIPE, text=True
    )
    wait_until(lambda: len(shards()) >= before + 4)
    return process


def assert_finished(expected, atol=0):
    found = read_h5("out.h5")
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=atol, rtol=0)
    assert not Path(".out.h5.work").exists()


def test_input_order_is_kept_and_identical_sequences_are_computed_once(run, command, computed, tiny):
    run(*command, "out.h5")
    assert sorted(computed) == sorted(SEQUENCES)
    assert list(map(len, computed)) == sorted(map(len, SEQUENCES), reverse=True)
    assert_finished(
        {f"p{n}": each.embedding for n, each in enumerate(tiny.embed(SEQUENCES + SEQUENCES[:5]))}, 1e-5
    )


def test_a_run_goes_on_after_each_kind_of_stop_and_gives_the_same_bits(run, command, expected, computed):
    for stop in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        process = started(command)
        assert "another run is writing" in run(*command, "out.h5").err
        process.send_signal(stop)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert not Path("out.h5").exists()
    computed.clear()
    assert "resuming" in run(*command, "out.h5").err
    assert 0 < len(computed) < len(SEQUENCES) - 6
    assert_finished(expected)


@pytest.mark.parametrize("change", ["input", "setting", "weights"])
def test_a_change_never_resumes_onto_old_work(run, command, computed, tiny_folder, change):
    model = shutil.copytree(tiny_folder, "model")
    command = [*command[:-1], "--model", model, "-o", "out.h5"]
    run(*command, "--shard", "0/2")
    computed.clear()
    if change == "input":
        Path("in.fasta").write_text(Path("in.fasta").read_text().replace("W", "Y"))
    if change == "weights":
        save_tiny_model(Path(model), seed=1, long_method="band")
    assert "is not used" in run(*command, *(["--layer", "1"] if change == "setting" else [])).err
    assert len(computed) == len(SEQUENCES)


@pytest.mark.parametrize("numbers", [(0, 1, 2), (1, 2, 3)])
def test_parts_and_a_merge(run, command, expected, numbers):
    for number in numbers[:2]:
        assert run(*command, "out.h5", "--shard", f"{number}/3").status == 0
    assert f"again: {numbers[2] % 3}/3\n" in run("merge", "out.h5").err.replace(". The", "\n")
    run(*command, "out.h5", "--shard", f"{numbers[2]}/3")
    assert run("merge", "out.h5").status == 0
    assert_finished(expected)


def test_a_cut_shard_is_computed_again_and_overlapping_ones_agree(run, command, expected):
    run(*command, "out.h5", "--shard", "1/2")
    (shard,) = shards()
    shard.rename("aside")
    run(*command, "out.h5", "--shard", "0/4")
    os.truncate(shards()[0], 100)
    run(*command, "out.h5", "--shard", "1/3")
    Path("aside").rename(shard)
    assert run(*command, "out.h5").status == 0
    assert_finished(expected)


def test_a_merge_takes_the_work_that_was_asked_for_last(run, command, expected):
    for layer in (2, 1, 2):
        run(*command, "out.h5", "--shard", "0/1", "--layer", layer)
    assert run("merge", "out.h5").status == 0
    assert_finished(expected)


def test_several_devices(command, expected):
    subprocess.run([*LOZENGE, *command, "out.h5", "--device", "cpu,cpu"], check=True)
    assert_finished(expected, 1e-5)


def test_a_run_that_cannot_fit_is_refused_before_it_computes(run, command, computed, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2_000_000))
    assert "the job needs 3." in run(*command, "out.h5").err
    assert not computed


@pytest.mark.parametrize(
    ("limit", "output"), [(20_000, "out.h5"), (1_000_000, "out.h5"), (1_000_000, "out.parquet")]
)
def test_a_failed_write_loses_nothing(run, command, expected, limit, output):
    """A cap on file size fails a write part way, as a full disk does: of the index, or of the output."""
    capped = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n{COMMITTING}"
    failed = subprocess.run([sys.executable, "-c", capped, *command, output], capture_output=True, text=True)
    assert (failed.returncode, "Traceback" in failed.stderr, Path(output).exists()) == (1, False, False)
    assert ("resuming: 100%" in run(*command, output).err) == (limit > 20_000)
    if output == "out.h5":
        assert_finished(expected)
