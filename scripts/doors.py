"""Every way into Lozenge, timed against the bare engine: `inputs`, `clients`, `request`, `start` and `scan`."""

import argparse
import http.client
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from harness import LOZENGE, as_fasta, print_header, print_row, samples, serving, timed

from lozenge.model import load
from lozenge.model.alphabet import STANDARD_TOKENS, encode, with_ends
from lozenge.model.weight_files import locate
from lozenge.server.client import Client
from lozenge.server.formats.fasta import read_fasta

CLIENTS = 32
REPLIES = {
    "pooled JSON": ("mean", "json"),
    "per-residue npz": ("none", "npz"),
    "per-residue JSON": ("none", "json"),
}


def _post(connection: http.client.HTTPConnection, pooling: str, format_name: str, body: str) -> None:
    """With the lightest of clients, which shares the server's cores."""
    connection.request("POST", f"/v1/embed?pooling={pooling}&format={format_name}", body)
    reply = connection.getresponse()
    if not reply.read() or reply.status != 200:
        sys.exit(f"the server answered {reply.status}")


def _connect(url: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(url.removeprefix("http://"))


def _command(*arguments: object) -> None:
    subprocess.run([*LOZENGE, *map(str, arguments)], check=True, capture_output=True)


def _cut(sequences: list[str], lengths: range) -> list[str]:
    text, random = "".join(sequences), np.random.default_rng(0)
    ends = np.cumsum(random.choice(lengths, len(text) // lengths.stop))
    return [text[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


def inputs(arguments: argparse.Namespace, folder: Path) -> None:
    """Residues per second from FASTA or strings to per-residue rows. The command's start-up is taken off."""
    proteins, *others = samples(arguments.fasta, [arguments.residues] * 3)
    sets = {
        "peptides": _cut(others[0], range(8, 31)),
        "antibody-sized": _cut(others[1], range(105, 131)),
        "proteins": proteins,
    }
    if arguments.long:
        sets["the longest protein"] = [max((each.sequence for each in read_fasta(arguments.long)), key=len)]
    engine, file = load(arguments.model), folder / "in.fasta"
    engine.warm_up()
    command = partial(_command, "embed", file, "-o", folder / "out.h5", "--force", "--model", arguments.model)
    file.write_text(as_fasta(["MKT"]))
    start_up = min(timed(command) for _ in range(2))
    print_header("", "Python", "command", "route", "client", "job")
    with serving("--model", arguments.model) as (url, _), Client(url) as client:

        def job() -> None:
            client.download(client.wait(client.submit(file)["id"])["id"], folder / "job.h5")
            (folder / "job.h5").unlink()

        for name, sequences in sets.items():
            file.write_text(as_fasta(sequences))
            seconds = [
                timed(engine.embed, sequences),
                timed(command) - start_up,
                timed(_post, _connect(url), "none", "npz", file.read_text()),
                timed(client.embed, file),
                timed(job),
            ]
            print_row(name, *(f"{sum(map(len, sequences)) / each:,.0f}" for each in seconds))


def clients(arguments: argparse.Namespace, _: Path) -> None:
    """Many clients that each send one protein at a time. They and the engine take turns."""
    engine = load(arguments.model)
    engine.warm_up()
    sets = iter(samples(arguments.fasta, [arguments.residues] * len(REPLIES) * arguments.rounds))
    print_header(f"{CLIENTS} clients", "share of the bare engine")
    with serving("--model", arguments.model) as (url, _server):
        own = threading.local()

        def send(reply: tuple[str, str], sequence: str) -> None:
            own.connection = getattr(own, "connection", None) or _connect(url)
            _post(own.connection, *reply, sequence)

        def send_all(reply: tuple[str, str], sequences: list[str]) -> None:
            list(pool.map(partial(send, reply), sequences))

        with ThreadPoolExecutor(CLIENTS) as pool:
            for name, reply in REPLIES.items():
                bare = served = 0.0
                for sequences in (next(sets) for _round in range(arguments.rounds)):
                    bare += timed(engine.embed, sequences, reply[0])
                    served += timed(send_all, reply, sequences)
                print_row(name, f"{bare / served:.0%}")


def request(arguments: argparse.Namespace, _: Path) -> None:
    """What an idle server adds to the engine's time for one protein of 300 residues."""
    engine = load(arguments.model)
    engine.warm_up()
    sequences = _cut(samples(arguments.fasta, [arguments.residues])[0], range(300, 301))
    print_header("300 residues", "engine, ms", "the server adds, ms")
    with serving("--model", arguments.model) as (url, _server):
        post = partial(_post, _connect(url))
        for name, reply in REPLIES.items():
            times = []
            for sequence in sequences:
                for step in (partial(engine.embed, pooling=reply[0]), partial(post, *reply)):
                    time.sleep(0.03)  # until the other process's threads have stopped spinning
                    times.append(1000 * timed(step, sequence))
            added = statistics.median(np.subtract(times[1::2], times[::2]))
            print_row(name, f"{statistics.median(times[::2]):.1f}", f"{added:.1f}")


def start(arguments: argparse.Namespace, folder: Path) -> None:
    """`lozenge embed` on ten proteins, from its second run on."""
    sequences = samples(arguments.fasta, [20_000])[0][:10]
    (folder / "in.fasta").write_text(as_fasta(sequences))
    embed = partial(
        _command, "embed", folder / "in.fasta", "-o", folder / "out.h5", "--force", "--model", arguments.model
    )
    embed()
    bare = partial(subprocess.check_call, [sys.executable, "-c", "import torch"])
    ours, torchs = np.median([(timed(embed), timed(bare)) for _ in range(5)], 0)
    print(
        f"ten proteins, {sum(map(len, sequences)):,} residues: {ours:.2f} s; `import torch`: {torchs:.2f} s"
    )


@torch.inference_mode()
def scan(arguments: argparse.Namespace, _: Path) -> None:
    """A full scan of 150 residues with an ESM-2 model, against one fp32 transformers pass for each site."""
    from transformers import EsmForMaskedLM

    sequence = _cut(samples(arguments.fasta, [2000])[0], range(150, 151))[0]
    engine, network = (
        load(arguments.model, device="cpu"),
        EsmForMaskedLM.from_pretrained(locate(arguments.model)),
    )
    tokens, theirs, ours = torch.from_numpy(with_ends(encode(sequence))).long()[None], [], []

    def site_by_site() -> None:
        for site in range(1, len(sequence) + 1):
            masked = tokens.clone()
            masked[0, site] = network.config.mask_token_id
            row = network(masked).logits[0, site]
            theirs.extend((row[STANDARD_TOKENS] - row[tokens[0, site]]).tolist())

    engine.warm_up()
    network(tokens)
    slow, fast = timed(site_by_site), timed(lambda: ours.extend(engine.score(sequence).scores))
    difference = np.abs(np.subtract(ours, theirs)).max()
    print(
        f"transformers {slow:.1f} s, Lozenge {fast:.1f} s, ratio {slow / fast:.1f}, largest difference {difference:.3f}"
    )


def main() -> None:
    measurements = {each.__name__: each for each in (inputs, clients, request, start, scan)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("fasta", type=Path, help="a proteome")
    parser.add_argument("--long", type=Path, help="for `inputs`: a FASTA file with a very long protein")
    parser.add_argument("--model", default="lozenge-small")
    parser.add_argument("--residues", type=int, default=40_000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    with TemporaryDirectory(dir=".") as folder:
        measurements[arguments.measurement](arguments, Path(folder))


if __name__ == "__main__":
    main()
