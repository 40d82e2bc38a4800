import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from lozenge.model import InputError
from lozenge.server.client import Client, ServerError
from support import EXAMPLE, UBIQUITIN, fasta, protein, read_h5, serving


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, tiny_flags):
    limits = ["--max-records", 8, "--max-request-tokens", 2000, "--max-body-bytes", "4K", "--api-key", "k"]
    with serving(tmp_path_factory.mktemp("cramped"), *tiny_flags, *limits) as server:
        yield server


@pytest.fixture
def client(cramped):
    with Client(cramped.url, "k") as connected:
        yield connected


def test_input_is_split_to_the_limits_and_comes_back_in_order(client, tiny):
    pairs = [("same", protein(10 + 97 * n % 1500, n).lower() + "*") for n in range(30)]
    for found, expected in zip(client.embed(pairs), tiny.embed(pairs), strict=True):
        assert (found.id, found.notes) == (expected.id, expected.notes)
        np.testing.assert_allclose(found.embedding, expected.embedding, atol=1e-5)
    assert np.stack([each.embedding for each in client.embed(EXAMPLE, "mean")]).shape == (6, 32)


def test_predict_and_score(client, tiny):
    found, expected = (
        client.predict([UBIQUITIN], [44])[0].predictions[0],
        tiny.predict(UBIQUITIN, [44]).predictions[0],
    )
    assert (found.position, found.top[0].residue) == (44, expected.top[0].residue)
    assert client.score(UBIQUITIN, ["I44A"]).scores == pytest.approx(
        tiny.score(UBIQUITIN, ["I44A"]).scores, abs=1e-5
    )


def test_a_job_is_submitted_followed_and_downloaded(client, tmp_path):
    job, seen = client.submit(EXAMPLE, pooling="mean"), []
    client.wait(job["id"], seen.append)
    assert seen[-1]["progress"]["fraction"] == 1
    assert [each.shape for each in read_h5(client.download(job["id"], tmp_path / "out.h5")).values()] == [
        (32,)
    ] * 6
    client.delete(job["id"])
    assert client.jobs() == []


def test_errors_name_their_cause(client, cramped):
    with pytest.raises(InputError, match="record 20"):
        client.embed(["MK"] * 19 + ["M?"])
    with pytest.raises(ServerError, match="API key"):
        Client(cramped.url).embed("MK")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match="is the server running"):
            Client(f"127.0.0.1:{closed.getsockname()[1]}").embed("MK")


def test_a_503_is_retried_and_a_broken_download_is_resumed(tmp_path):
    content, asked = bytes(range(200)), []

    class Flaky(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers["Range"])
            status, declared, body = [(503, 0, b""), (200, 200, content[:80]), (206, 120, content[80:])][
                len(asked) - 1
            ]
            self.send_response(status)
            self.send_header("Content-Length", str(declared))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Flaky) as flaky:
        threading.Thread(target=flaky.serve_forever, daemon=True).start()
        saved = Client(f"127.0.0.1:{flaky.server_port}").download("job", tmp_path / "out")
        flaky.shutdown()
    assert (saved.read_bytes(), asked) == (content, [None, None, "bytes=80-"])


def test_the_command_line_through_a_server(run, cramped, tiny, monkeypatch):
    monkeypatch.setenv("LOZENGE_API_KEY", "k")
    sequences = [protein(300, n) for n in range(20)]
    Path("in.fasta").write_text(fasta(sequences))
    assert "with tiny in fp32" in run("embed", "in.fasta", "-o", "out.h5", "--server", cramped.url).err
    np.testing.assert_allclose(
        list(read_h5("out.h5").values()), [each.embedding for each in tiny.embed(sequences)], atol=1e-5
    )
