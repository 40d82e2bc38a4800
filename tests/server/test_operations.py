"""The server under load, under rude clients, behind a key, and as it stops."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from lozenge.server.client import Client
from support import UBIQUITIN, fasta, protein, serving, wait_until

KEY = "correct-horse"
# About a second's work for the bundled model.
SLOW = fasta(protein(500, n) for n in range(10))


def raw_request(server, body, declared=None, path="/v1/embed", extra=""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.port))
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{extra}Content-Length: {declared or len(body)}\r\n\r\n"
    )
    connection.sendall((head + body).encode())
    return connection


def idle(server):
    return server.metric("lozenge_queued_tokens") == server.metric("lozenge_held_bytes") == 0


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    limits = ["--max-queued-tokens", 6000, "--transfer-timeout-seconds", 0.3, "--max-batch-tokens", 512]
    with serving(tmp_path_factory.mktemp("tight"), *limits) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, tiny_flags):
    env = {"LOZENGE_API_KEY": KEY, "LOZENGE_LOG_FORMAT": "json"}
    with serving(tmp_path_factory.mktemp("keyed"), *tiny_flags, env=env) as server:
        yield server


def test_a_full_queue_gives_429_and_the_client_waits_it_out(tight):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(tight.http.post, "/v1/embed?pooling=mean", content=SLOW)
        wait_until(lambda: tight.metric("lozenge_queued_tokens"))
        refused = tight.http.post("/v1/embed", content=protein(1000))
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "busy")
        assert int(refused.headers["Retry-After"]) >= 1
        assert tight.http.get("/health").status_code == 200
        assert not first.done()
        assert Client(tight.url).embed(protein(1000))[0].embedding.shape == (1000, 480)
        assert len(first.result().json()["results"]) == 10
    wait_until(lambda: idle(tight))


def test_work_for_a_client_that_has_gone_is_dropped(tight):
    before = tight.metric("lozenge_residues_total")
    with raw_request(tight, SLOW):
        wait_until(lambda: tight.metric("lozenge_queued_tokens"))
    wait_until(lambda: idle(tight))
    tight.http.post("/v1/embed", content="MK")
    assert tight.metric("lozenge_residues_total") - before < 3000


@pytest.mark.parametrize("path", ["/v1/embed", "/v1/jobs"])
def test_a_stalled_or_cut_upload_frees_what_it_held(tight, path):
    with raw_request(tight, ">a\nMK", 1000, path) as stalled:
        assert b" 408 " in stalled.recv(100)
    raw_request(tight, ">a\nMK", 1000, path).close()
    wait_until(lambda: idle(tight))
    assert tight.http.get("/v1/jobs").json() == {"jobs": []}


@pytest.mark.parametrize("cut", [True, False])
def test_a_reply_that_is_cut_or_never_read_is_let_go(tight, cut):
    with raw_request(tight, SLOW) as connection:
        assert b" 200 " in connection.recv(100)
        assert tight.metric("lozenge_held_bytes") > 9_000_000
        if cut:
            connection.close()
        wait_until(lambda: idle(tight))
    assert "Traceback" not in tight.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1234"}, 403),
        ({"Host": "rebound.example.org", "Origin": "http://rebound.example.org"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
    ],
)
def test_a_page_on_another_origin_cannot_drive_a_keyless_server(tight, headers, status):
    assert tight.http.post("/v1/embed", content="MK", headers=headers).status_code == status


def test_the_key_guards_all_but_health_and_the_page(keyed):
    for path in (
        "/info",
        "/metrics",
        "/docs",
        "/openapi.json",
        "/v1/jobs",
        "/nothing",
        "/static/%2e%2e/app.py",
    ):
        for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": b"Basic \xe9"}):
            assert keyed.http.get(path, headers=headers).status_code == 401
    for path in ("/health", "/", "/static/app.js"):
        assert keyed.http.get(path).status_code == 200
    for given in (
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        {"headers": {"X-API-Key": KEY}},
        {"auth": ("", KEY)},
    ):
        assert keyed.http.get("/info", **given).status_code == 200


def test_the_key_and_the_size_are_checked_before_the_body_is_read(keyed):
    for extra, status in (("", b" 401 "), (f"Authorization: Bearer {KEY}\r\n", b" 413 ")):
        with raw_request(keyed, "", 10**10, extra=extra) as connection:
            assert status in connection.recv(100)


def test_the_log_is_json_and_holds_no_sequence_or_key(keyed):
    headers = {"Authorization": f"Bearer {KEY}", "X-Request-ID": "traced"}
    for path in ("/v1/embed", f"/v1/embed?{UBIQUITIN}={KEY}", f"/{UBIQUITIN}"):
        keyed.http.post(path, content=UBIQUITIN, headers=headers)
    wait_until(lambda: keyed.log.count("traced") == 3)
    assert [line["status"] for line in map(json.loads, keyed.log.splitlines()[-3:])] == [200, 422, 404]
    assert KEY not in keyed.log
    assert UBIQUITIN[:10] not in keyed.log


def test_headers_that_never_end_are_cut_off(tight):
    with socket.create_connection(("127.0.0.1", tight.port), timeout=10) as connection:
        connection.sendall(b"POST /v1/embed HTTP/1.1\r\nHost: loc")
        assert connection.recv(100) == b""


def test_a_request_that_outlasts_the_drain_gets_503(tmp_path):
    with serving(tmp_path, "--drain-seconds", 1) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.http.post, "/v1/score", content=protein(1000))
        wait_until(lambda: server.metric("lozenge_queued_tokens"))
        server.process.send_signal(signal.SIGTERM)
        assert reply.result().json()["error"]["code"] == "unavailable"


def test_sigterm_drains_requests(tmp_path):
    with serving(tmp_path) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.http.post, "/v1/embed?pooling=mean", content=SLOW)
        wait_until(lambda: server.metric("lozenge_queued_tokens"))
        server.process.send_signal(signal.SIGTERM)
        assert len(reply.result().json()["results"]) == 10
        assert server.process.wait(30) == 0
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")


def test_health_fails_after_a_fatal_device_error(tmp_path, tiny_flags):
    broken = f"""
import pathlib, sys
from lozenge.model.network import Embedder
from lozenge.server.cli import main
forward = Embedder.forward
def failing(self, batch):
    if pathlib.Path({str(tmp_path / "break")!r}).exists():
        raise RuntimeError("device lost")
    return forward(self, batch)
Embedder.forward = failing
sys.exit(main())
"""
    with serving(tmp_path, *tiny_flags, command=[sys.executable, "-c", broken]) as server:
        assert server.http.get("/health").status_code == 200
        (tmp_path / "break").touch()
        assert server.http.post("/v1/embed", content="MKT").status_code == 503
        assert server.http.get("/health").status_code == 503
