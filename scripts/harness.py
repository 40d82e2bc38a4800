"""What the measuring scripts share."""

import os
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from lozenge.server.formats.fasta import read_fasta

LOZENGE = [sys.executable, "-m", "lozenge.server.cli"]

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def sample(fasta: Path, residues: int, longest: int = 1022, seed: int = 0) -> list[str]:
    """Distinct sequences in random order, so that no cache and no sorted file flatters anyone."""
    sequences = sorted({each.sequence for each in read_fasta(fasta) if each.length <= longest})
    random.Random(seed).shuffle(sequences)
    chosen = []
    while sequences and residues > 0:
        chosen.append(sequences.pop())
        residues -= len(chosen[-1])
    return chosen


def as_fasta(sequences: Sequence[str]) -> str:
    return "".join(f">p{number}\n{sequence}\n" for number, sequence in enumerate(sequences))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: object) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")


def memory_mib(pid: int, kind: str = "VmRSS") -> float:
    """Of a live process, on Linux. VmHWM is its peak."""
    found = re.search(rf"{kind}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


@contextmanager
def serving(*flags: object) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """A server on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with TemporaryDirectory() as folder, (Path(folder) / "log").open("w+") as log:
        arguments = [*LOZENGE, "serve", "--port", port, "--jobs-dir", folder, *flags]
        process = subprocess.Popen(list(map(str, arguments)), stderr=log)
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.2)
            yield url, process
        finally:
            process.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False
