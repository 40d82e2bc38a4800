"""What the measuring scripts share."""

import os
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from lozenge.model.alphabet import STANDARD_RESIDUES
from lozenge.server.formats.fasta import read_fasta

LOZENGE = [sys.executable, "-m", "lozenge.server.cli"]

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def made_up_proteins(count: int, length: int | None = None) -> list[str]:
    """Without a `length`, theirs are spread like a bacterium's."""
    generator = random.Random(count)
    lengths = (length or round(generator.lognormvariate(5.55, 0.62)) for _ in range(count))
    return ["M" + "".join(generator.choices(STANDARD_RESIDUES, k=each - 1)) for each in lengths]


def samples(fasta: Path | None, sizes: Sequence[int], longest: int = 1022) -> list[list[str]]:
    """Sets of about `sizes` residues in random order. None repeats a sequence, so no cache flatters anyone."""
    found = (
        (each.sequence for each in read_fasta(fasta)) if fasta else made_up_proteins(sum(sizes) // 100 + 50)
    )
    sequences = sorted({each for each in found if len(each) <= longest})
    random.Random(0).shuffle(sequences)
    sets: list[list[str]] = []
    for residues in sizes:
        sets.append([])
        while residues > 0:
            if not sequences:
                sys.exit(f"{fasta} has fewer than {sum(sizes):,} residues to give; ask for fewer")
            sets[-1].append(sequences.pop())
            residues -= len(sets[-1][-1])
    return sets


def timed(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    result = function(*arguments)
    seconds = time.perf_counter() - started
    del result  # only now, as a caller would
    return seconds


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
