"""Many clients offer a server on loopback twice what it can do. Every answer must be right, or a 429."""

import argparse
import asyncio
import io
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from harness import memory_mib, samples, serving

from lozenge.model import load
from lozenge.model.oracles import agreement

KINDS = ("pooling=mean", "pooling=mean", "format=npz", "format=json")
RUDE_SHARE = 0.04
MEMORY_READINGS = 10


class Soak:
    def __init__(self, url: str, expected: dict[str, Any], pause: float, deadline: float) -> None:
        self.url, self.expected, self.pause, self.deadline = httpx.URL(url), expected, pause, deadline
        self.outcomes: Counter[str] = Counter()
        self.offered = self.served = 0

    async def client(self, seed: int) -> None:
        """Keeps to its own timetable, so that the load offered does not fall when the server slows."""
        choices, due = random.Random(seed), time.monotonic()
        async with httpx.AsyncClient(base_url=self.url, timeout=120, verify=False) as http:
            while (due := due + choices.expovariate(1 / self.pause)) < self.deadline:
                await asyncio.sleep(due - time.monotonic())
                sequence = choices.choice(list(self.expected))
                if choices.random() < RUDE_SHARE:
                    self.outcomes[await self.hang_up(sequence, mid_upload=choices.random() < 0.5)] += 1
                    continue
                self.offered += len(sequence)
                try:
                    self.outcomes[await self.ask(http, sequence, choices.choice(KINDS))] += 1
                except httpx.TransportError as error:
                    self.outcomes[f"WRONG: {type(error).__name__}"] += 1

    async def ask(self, http: httpx.AsyncClient, sequence: str, kind: str) -> str:
        response = await http.post(f"/v1/embed?{kind}", content=f">p\n{sequence}")
        if response.status_code == 429 and "Retry-After" in response.headers:
            return "429"
        if response.status_code != 200:
            return f"WRONG: status {response.status_code}"
        binary = kind == "format=npz"
        found = (
            np.load(io.BytesIO(response.content))["p"]
            if binary
            else np.array(response.json()["results"][0]["embedding"])
        )
        expected = self.expected[sequence].mean(0) if kind == "pooling=mean" else self.expected[sequence]
        self.served += len(sequence)
        return (
            "right"
            if found.shape == expected.shape and agreement(found, expected)[1] > 0.9995
            else "WRONG: values"
        )

    async def hang_up(self, sequence: str, mid_upload: bool) -> str:
        reader, writer = await asyncio.open_connection(self.url.host, self.url.port)
        length = len(sequence) + mid_upload
        writer.write(
            f"POST /v1/embed HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{sequence}".encode()
        )
        await (asyncio.sleep(0.2) if mid_upload else reader.read(100))
        writer.transport.abort()
        return "hung up mid-upload" if mid_upload else "hung up mid-reply"

    async def run(self, clients: int, pid: int) -> list[int]:
        step = (self.deadline - time.monotonic()) / MEMORY_READINGS
        running = asyncio.gather(*map(self.client, range(clients)))
        readings = []
        for _ in range(MEMORY_READINGS):
            await asyncio.sleep(step)
            readings.append(round(memory_mib(pid)))
        await running
        return readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path)
    parser.add_argument("--model", default="lozenge-small")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    sequences, engine = samples(arguments.fasta, [60_000])[0], load(arguments.model)
    engine.warm_up()
    started = time.monotonic()
    expected = {
        sequence: each.embedding for sequence, each in zip(sequences, engine.embed(sequences), strict=True)
    }
    seconds_each = (time.monotonic() - started) / len(sequences)
    capacity = sum(map(len, sequences)) / len(sequences) / seconds_each
    # Two seconds of work: the default queue is longer than these clients could ever fill.
    with serving("--model", arguments.model, "--max-queued-tokens", round(2 * capacity)) as (url, server):
        pause = arguments.clients * seconds_each / 2 * (1 - RUDE_SHARE)
        soak = Soak(url, expected, pause, time.monotonic() + arguments.seconds)
        readings = asyncio.run(soak.run(arguments.clients, server.pid))
        time.sleep(1)
        held = [
            line
            for line in httpx.get(f"{url}/metrics").text.splitlines()
            if line.startswith(("lozenge_held", "lozenge_queued"))
        ]
    offered, served = soak.offered / arguments.seconds, soak.served / arguments.seconds
    print(f"residues per second: capacity {capacity:,.0f}, offered {offered:,.0f}, served {served:,.0f}")
    print(f"outcomes: {dict(soak.outcomes)}\nserver memory, MiB: {readings}\nafterwards: {held}")
    sys.exit(any(outcome.startswith("WRONG") for outcome in soak.outcomes))


if __name__ == "__main__":
    main()
