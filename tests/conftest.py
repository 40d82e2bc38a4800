import os
import signal
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from lozenge.model import CheckpointError, load
from lozenge.model.weight_files import locate
from lozenge.server.cli import main
from support import save_tiny_model, serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("LOZENGE_")]:
        del os.environ[name]
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0", NO_PROXY="127.0.0.1,localhost"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def need():
    """Skips a test whose outside tool is missing. In CI that is a failure."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture(scope="session")
def esm2_8m(need):
    try:
        return locate("esm2-8m")
    except CheckpointError:
        need(False, "ESM-2 8M from Hugging Face")


@pytest.fixture(scope="session")
def small():
    return load(device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny", long_method="band")


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load(tiny_folder, device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def tiny_flags(tiny_folder):
    return ["--model", str(tiny_folder), "--precision", "fp32", "--device", "cpu"]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The bundled model, with default limits."""
    with serving(tmp_path_factory.mktemp("server"), "--precision", "fp32", "--device", "cpu") as running:
        yield running


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def invoke(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit_:
            status = exit_.code
        return Outcome(status, *capfd.readouterr())

    yield invoke
    signal.signal(signal.SIGTERM, handler)
