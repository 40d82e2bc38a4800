"""What the tests share: small models, made-up proteins, and real servers."""

import os
import random
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import h5py
import httpx

from lozenge.model.checkpoint import write_checkpoint
from lozenge.model.config import Config
from lozenge.model.training.networks import random_network

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "proteins.fasta"
LOZENGE = [sys.executable, "-m", "lozenge.server.cli"]
UBIQUITIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"


def tiny_config(**changes):
    return Config(**{"layers": 2, "hidden_size": 32, "ffn_size": 64, "heads": 4, "head_width": 16} | changes)


def save_tiny_model(folder, seed=0, **changes):
    config = tiny_config(**changes)
    write_checkpoint(folder, config, random_network(config, seed).state_dict().items(), "fp32", {})
    return folder


def protein(length, seed=0):
    return "M" + "".join(random.Random(f"{length} {seed}").choices("ACDEFGHIKLMNPQRSTVWY", k=length - 1))


def fasta(sequences):
    named = (
        sequences.items() if isinstance(sequences, dict) else ((f"p{n}", s) for n, s in enumerate(sequences))
    )
    return "".join(f">{name}\n{sequence}\n" for name, sequence in named)


def read_h5(source):
    with h5py.File(source) as file:
        return {name: dataset[()] for name, dataset in file.items()}


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        wait_until(lambda: "serving" in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port = int(re.search(r"at http://\S+:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120)

    @property
    def log(self):
        return self._log.read_text()

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0.0

    def finished(self, job):
        def state():
            reply = self.http.get(f"/v1/jobs/{job['id']}").json()
            return reply["status"] not in ("queued", "running") and reply

        return wait_until(state)


@contextmanager
def serving(folder, *flags, command=LOZENGE, env=None):
    """A real server, in a process of its own, on a free loopback port."""
    folder.mkdir(exist_ok=True)
    arguments = [*command, "serve", "--port", "0", "--jobs-dir", folder / "jobs", *flags]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, arguments)), stderr=log, env=os.environ | (env or {}))
    try:
        server = Server(process, folder / "log")
        with server.http:
            yield server
    finally:
        process.kill()
        process.wait()
