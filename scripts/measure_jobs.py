"""The job runner's promises, measured: `kills`, `memory`, `speed` and `latency`."""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import httpx
import numpy as np
from harness import LOZENGE, as_fasta, memory_mib, print_header, print_row, samples, serving

from lozenge.model import load
from lozenge.model.alphabet import STANDARD_RESIDUES
from lozenge.model.checkpoint import write_checkpoint
from lozenge.model.config import Config
from lozenge.model.training.networks import random_network
from lozenge.server.client import Client


def kills(arguments: argparse.Namespace, folder: Path) -> None:
    """Kill one run 20 times at random moments, and compare its output with an undisturbed run's."""
    (folder / "in.fasta").write_text(as_fasta(samples(arguments.fasta, [arguments.residues])[0]))
    command = [*LOZENGE, "embed", str(folder / "in.fasta"), "--model", arguments.model, "-o"]
    subprocess.run([*command, folder / "whole.h5"], check=True, stderr=subprocess.DEVNULL)
    moments, output = random.Random(0), folder / "killed.h5"
    for number in range(20):
        process = subprocess.Popen([*command, output], stderr=subprocess.DEVNULL)
        if number < 17:
            time.sleep(moments.uniform(0.5, 6))
        else:  # the last few land while the output is being written
            while (
                not any(folder.glob(".killed.h5.work/*/.output.*"))
                or time.time() - _newest_draft(folder) > 0.5
            ):
                time.sleep(0.005)
            time.sleep(moments.uniform(0, 0.1))
        if process.poll() is not None or output.exists():
            sys.exit(f"the run finished before kill {number + 1}; give more --residues")
        process.kill()
        process.wait()
    subprocess.run([*command, output], check=True, stderr=subprocess.DEVNULL)
    with h5py.File(folder / "whole.h5") as whole, h5py.File(output) as killed:
        same = list(whole) == list(killed) and all(np.array_equal(whole[key], killed[key]) for key in whole)
        print(
            f"after 20 kills: {len(killed)} of {len(whole)} records, {'bit for bit the same' if same else 'DIFFERENT'}"
        )
    sys.exit(not same)


def _newest_draft(folder: Path) -> float:
    return max((each.stat().st_mtime for each in folder.glob(".killed.h5.work/*/.output.*")), default=0)


def memory(arguments: argparse.Namespace, folder: Path) -> None:
    """Peak memory against the number of records, with a tiny untrained model and distinct 30-residue peptides."""
    config = Config(layers=1, hidden_size=32, ffn_size=32, heads=2, head_width=8)
    write_checkpoint(folder / "tiny", config, random_network(config, 0).state_dict().items(), "fp32", {})
    letters = random.Random(0)
    print_header("records", "output", "peak memory, MiB", "seconds")
    for count in (100_000, 1_000_000):
        with (folder / "in.fasta").open("w") as file:
            file.writelines(
                f">p{n} peptide\nM{''.join(letters.choices(STANDARD_RESIDUES, k=29))}\n" for n in range(count)
            )
        for suffix in ("h5", "parquet"):
            flags = [
                "-o",
                folder / f"out.{suffix}",
                "--force",
                "--pooling",
                "mean",
                "--model",
                folder / "tiny",
            ]
            started, peak = time.perf_counter(), 0.0
            process = subprocess.Popen(
                [*LOZENGE, "embed", folder / "in.fasta", *flags], stderr=subprocess.DEVNULL
            )
            while process.poll() is None:
                peak = max(peak, memory_mib(process.pid, "VmHWM"))
                time.sleep(0.05)
            if process.returncode:
                sys.exit("the run failed")
            print_row(f"{count:,}", suffix, round(peak), round(time.perf_counter() - started))


def speed(arguments: argparse.Namespace, folder: Path) -> None:
    """A server's job, from upload to finished file, against the engine alone. They take turns."""
    sequences, engine = samples(arguments.fasta, [arguments.residues])[0], load(arguments.model)
    (folder / "in.fasta").write_text(as_fasta(sequences))
    engine.warm_up()
    residues = sum(map(len, sequences))
    print_header("pooling", "engine, residues per second", "job", "share")
    with serving("--model", arguments.model) as (url, _), Client(url) as client:
        for pooling in ("mean", "none"):
            bare, whole = [], []
            for _ in range(arguments.rounds):
                started = time.time()
                for _ in engine.iter_embed(sequences, pooling):
                    pass
                submitted = time.time()
                job = client.wait(client.submit(folder / "in.fasta", pooling=pooling)["id"])
                client.delete(job["id"])
                bare.append(submitted - started)
                whole.append(job["finished_at"] - submitted)
            rates = [residues / np.mean(each) for each in (bare, whole)]
            print_row(pooling, *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.1%}")


def latency(arguments: argparse.Namespace, folder: Path) -> None:
    """A short request's time on an idle server, and while a job runs."""
    short, pauses = max(samples(arguments.fasta, [20_000], longest=100)[0], key=len), random.Random(0)
    (folder / "in.fasta").write_text(as_fasta(samples(arguments.fasta, [10**6], longest=10**6)[0]))
    with (
        serving("--model", arguments.model) as (url, _),
        Client(url) as client,
        httpx.Client(base_url=url) as http,
    ):

        def milliseconds() -> float:
            time.sleep(pauses.uniform(0, 0.1))
            return (
                1000
                * http.post("/v1/embed?pooling=mean", content=short)
                .raise_for_status()
                .elapsed.total_seconds()
            )

        idle = np.median([milliseconds() for _ in range(30)])
        job = client.submit(folder / "in.fasta", pooling="mean")
        busy = np.percentile([milliseconds() for _ in range(150)], 95)
        if client.job(job["id"])["status"] != "running":
            sys.exit("the job did not last; give a larger file")
    print(
        f"{len(short)} residues: median {idle:.0f} ms when idle, 95th percentile {busy:.0f} ms during a job"
    )


def main() -> None:
    measurements = {each.__name__: each for each in (kills, memory, speed, latency)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("fasta", type=Path, nargs="?", help="a proteome; `memory` makes its own input")
    parser.add_argument("--model", default="lozenge-small")
    parser.add_argument("--residues", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.measurement != "memory" and not arguments.fasta:
        parser.error("give a FASTA file")
    with TemporaryDirectory(dir=".") as folder:
        measurements[arguments.measurement](arguments, Path(folder))


if __name__ == "__main__":
    main()
