import gzip
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import UBIQUITIN, fasta, protein, read_h5, serving

SEQUENCES = {"a": UBIQUITIN, "b": protein(30)}
FASTA = fasta(SEQUENCES)
JSON = {"sequences": [{"id": name, "sequence": sequence} for name, sequence in SEQUENCES.items()]}


@pytest.fixture(scope="module")
def expected(small):
    return [each.embedding for each in small.embed(SEQUENCES)]


@pytest.mark.parametrize(
    "body",
    [
        {"content": FASTA},
        {"content": FASTA, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"content": FASTA, "headers": {"Content-Type": "application/json"}},
        {"content": gzip.compress(FASTA.encode())},
        {"content": gzip.compress(json.dumps(JSON).encode()), "headers": {"Content-Encoding": "gzip"}},
        {"content": "\ufeff" + json.dumps(JSON)},
        {"files": {"file": ("x.fa.gz", gzip.compress(FASTA.encode()))}},
        {"json": JSON},
    ],
)
def test_every_kind_of_body(server, expected, body):
    reply = server.http.post("/v1/embed", **body).json()
    assert reply["model"] == "lozenge-small"
    assert [(each["id"], each["length"], each["notes"]) for each in reply["results"]] == [
        ("a", 76, []),
        ("b", 30, []),
    ]
    for result, rows in zip(reply["results"], expected, strict=True):
        np.testing.assert_allclose(result["embedding"], rows, atol=1e-4)


@pytest.mark.parametrize(
    "request_",
    [
        {"content": FASTA, "params": {"pooling": "mean", "layer": 3}},
        {"json": JSON | {"pooling": "mean", "layer": 3}, "params": {"layer": 3}},
        {"files": {"file": ("x.fa", FASTA)}, "data": {"pooling": "mean", "layer": "3"}},
    ],
)
def test_options_in_the_query_the_json_or_the_form(server, small, request_):
    found = server.http.post("/v1/embed", **request_).json()["results"][0]["embedding"]
    np.testing.assert_allclose(found, small.embed(UBIQUITIN, "mean", 3).embedding, atol=1e-3)


@pytest.mark.parametrize(("name", "read"), [("npz", np.load), ("h5", read_h5)])
def test_binary_replies(server, expected, name, read):
    arrays = read(io.BytesIO(server.http.post(f"/v1/embed?format={name}", content=FASTA).content))
    assert list(arrays) == ["a", "b"]
    np.testing.assert_allclose(arrays["a"], expected[0], atol=1e-4)


def test_a_long_protein_and_repeated_ids(server, small):
    results = server.http.post("/v1/embed", content=f">x\n{protein(1300)}*\n>x\nMK\n").json()["results"]
    assert [(each["id"], each["original_id"]) for each in results] == [("x", "x"), ("x#2", "x")]
    assert results[0]["notes"][0] == "removed trailing *"
    assert results[0]["notes"][1].startswith("long protein")
    np.testing.assert_allclose(results[0]["embedding"], small.embed(protein(1300)).embedding, atol=1e-4)


def test_predict(server, small):
    (result,) = server.http.post("/v1/predict?positions=5,17&positions=3&top_k=2", content=UBIQUITIN).json()[
        "results"
    ]
    for site, expected in zip(
        result["predictions"], small.predict(UBIQUITIN, [3, 5, 17], 2).predictions, strict=True
    ):
        top = [
            {"residue": each.residue, "probability": pytest.approx(each.probability, abs=1e-5)}
            for each in expected.top
        ]
        assert site == {"position": expected.position, "top": top}


@pytest.mark.parametrize(
    "asked",
    [
        {"mutants": ["M1A", "Q2P:F4W"]},
        {},
        {"method": "wildtype", "offset": 5},
        {"method": "pll", "mutants": ["M1A"]},
    ],
)
def test_score(server, small, asked):
    reply = server.http.post("/v1/score", json={"sequence": UBIQUITIN[:20], **asked}).json()
    expected = small.score(UBIQUITIN[:20], **asked)
    assert (reply["model"], reply["mutants"]) == ("lozenge-small", expected.mutants)
    assert reply["scores"] == pytest.approx(expected.scores, abs=1e-3)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/embed?poling=mean", FASTA, 422, "'poling' is not an option"),
        ("/v1/embed", '{"sequences": ["MK"], "model": "/etc"}', 422, "'model' is not an option"),
        ("/v1/embed?pooling=max", '{"sequences": ["MK"], "pooling": "mean"}', 422, "twice"),
        ("/v1/embed?layer=99", FASTA, 422, "no layer 99"),
        (
            "/v1/embed",
            '{"sequences": ["MK", "M:K"]}',
            422,
            "record 2 has the invalid character ':' at position 2",
        ),
        ("/v1/embed", '{"sequences": []}', 422, "at least 1"),
        ("/v1/embed", '{"sequences": ["MK"', 422, "not valid JSON"),
        ("/v1/embed", '["MK"]', 422, "wrap it"),
        ("/v1/embed", '{"sequences":' + "[" * 100_000, 422, "nested at most"),
        ("/v1/embed", "", 422, "empty"),
        ("/v1/embed", ">a\nACGTACGTTTGACCA", 422, "nucleotides"),
        ("/v1/predict", FASTA, 422, "nothing to predict"),
        ("/v1/predict?positions=1-999999999", FASTA, 422, "positions"),
        ("/v1/score", '{"sequence": "MK", "mutants": ["A2G"]}', 422, "the sequence has K"),
        ("/v1/score", protein(5000), 413, "masked copies included"),
        ("/v1/embed", fasta(["MK"] * 10_001), 413, "/v1/jobs"),
        ("/v1/embed", f">a {'x' * 70_000}\nMK", 413, "header"),
        ("/v1/embed", gzip.compress(fasta([protein(900_000)]).encode() * 20, 1), 413, "decompressed"),
        ("/v1/embed", fasta([protein(600_000)] * 2), 413, "its reply would take"),
        ("/v1/embed", b"M" * 17_000_000, 413, "/v1/jobs"),
        ("/v1/nothing", FASTA, 404, "/docs"),
        ("/health", FASTA, 405, "/docs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_error_has_one_shape_and_names_its_cause(server, path, body, status, words):
    response = server.http.post(path, content=body)
    assert (response.status_code, response.json().keys()) == (status, {"error"})
    assert response.json()["error"].keys() == {"code", "message"}
    assert words in response.json()["error"]["message"]


def test_concurrent_requests_share_batches_and_get_their_own_answers(server, small):
    sequences, batches = [protein(40, n) for n in range(32)], server.metric("lozenge_batch_tokens_count")
    with ThreadPoolExecutor(32) as pool:
        replies = list(
            pool.map(lambda each: server.http.post("/v1/embed?pooling=max", content=each).json(), sequences)
        )
    found = [reply["results"][0]["embedding"] for reply in replies]
    np.testing.assert_allclose(found, [each.embedding for each in small.embed(sequences, "max")], atol=1e-4)
    assert 0 < server.metric("lozenge_batch_tokens_count") - batches < 16


def test_info_ids_timings_and_metrics(server):
    info, residues = server.http.get("/info").json(), server.metric("lozenge_residues_total")
    assert (info["device"], info["precision"], info["attention_backend"]) == ("cpu", "fp32", "cpu-tiles")
    assert info["limits"]["max_records"] == 10_000
    headers = server.http.post("/v1/embed", content=UBIQUITIN, headers={"X-Request-ID": "mine-1"}).headers
    assert headers["X-Request-ID"] == "mine-1"
    assert [each.split(";")[0] for each in headers["Server-Timing"].split(", ")] == [
        "read",
        "parse",
        "queue",
        "compute",
    ]
    assert server.metric("lozenge_residues_total") == residues + 76
    assert server.metric('lozenge_stage_seconds_count{stage="compute"}') > 0


def test_every_example_in_the_docs_works(server):
    assert "swagger" in server.http.get("/docs").text
    statuses = [
        server.http.post(
            path, content=json.dumps(each["example"]) if "json" in kind else each["example"]
        ).status_code
        for path, methods in server.http.get("/openapi.json").json()["paths"].items()
        for kind, each in methods.get("post", {}).get("requestBody", {}).get("content", {}).items()
        if "example" in each
    ]
    assert sorted(statuses) == [200] * 9 + [202] * 2


def test_the_openai_sdk(server, expected):
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    for encoding in ({}, {"encoding_format": "float"}):
        reply = sdk.embeddings.create(model="lozenge-small", input=list(SEQUENCES.values()), **encoding)
        np.testing.assert_allclose(
            [each.embedding for each in reply.data], [rows.mean(0) for rows in expected], atol=1e-4
        )
        assert (reply.usage.total_tokens, [each.index for each in reply.data]) == (106, [0, 1])
    for change, words in (
        ({"input": [[1, 2]]}, "token arrays"),
        ({"dimensions": 8}, "dimensions"),
        ({"model": "ada"}, "lozenge-small"),
    ):
        with pytest.raises(openai.APIStatusError, match=words):
            sdk.embeddings.create(**{"model": "lozenge-small", "input": "MKT"} | change)


def test_generated_requests_never_get_a_server_error(tmp_path, tiny_flags):
    with serving(tmp_path, *tiny_flags) as server:
        schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        operations = [each.ok() for each in schema.get_all_operations()]
        modes = list(schemathesis.GenerationMode)

        @settings(max_examples=200, suppress_health_check=list(HealthCheck))
        @given(st.one_of(each.as_strategy(generation_mode=mode) for each in operations for mode in modes))
        def call(case):
            assert case.call().status_code < 500

        call()
        assert "status=422" in server.log
