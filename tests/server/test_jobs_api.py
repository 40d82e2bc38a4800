import gzip
import io
import json
import shutil
import signal
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from lozenge.model import LozengeError
from lozenge.server.jobs.store import JobStore
from support import UBIQUITIN, fasta, protein, read_h5, serving, wait_until

SEQUENCES = [protein(50 + n, n) for n in range(20)]
# Minutes of work for the tiny model.
ENDLESS = {"params": {"task": "score"}, "content": fasta(protein(1000, n) for n in range(40))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def jobs(folder, tiny_flags):
    with serving(folder, *tiny_flags, "--jobs-quota-bytes", "100M") as server:
        yield server


def submit(server, **request):
    response = server.http.post("/v1/jobs", **request)
    assert response.status_code == 202, response.text
    return response.json()


def result_of(server, job):
    assert server.finished(job)["status"] == "succeeded"
    return server.http.get(f"/v1/jobs/{job['id']}/result")


@pytest.mark.parametrize(
    "body",
    [
        {"content": gzip.compress(fasta(SEQUENCES).encode())},
        {"files": {"file": ("in.fa", fasta(SEQUENCES))}},
        {"json": {"sequences": SEQUENCES}},
    ],
)
def test_an_embedding_job_from_upload_to_deletion(jobs, folder, tiny, body):
    job = submit(jobs, **body)
    path, result = f"/v1/jobs/{job['id']}", result_of(jobs, job)
    for found, expected in zip(
        read_h5(io.BytesIO(result.content)).values(), tiny.embed(SEQUENCES), strict=True
    ):
        np.testing.assert_allclose(found, expected.embedding, atol=1e-5)
    part = jobs.http.get(f"{path}/result", headers={"Range": "bytes=100-199"})
    assert (part.status_code, part.content) == (206, result.content[100:200])
    beyond = jobs.http.get(f"{path}/result", headers={"Range": f"bytes={len(result.content)}-"})
    assert (beyond.status_code, beyond.json().keys()) == (416, {"error"})
    assert jobs.http.get("/v1/jobs").json()["jobs"][-1]["progress"]["fraction"] == 1
    assert len(job["id"]) == 32
    assert jobs.http.delete(path).status_code == 200
    assert jobs.http.get(path).status_code == 404
    assert not (folder / "jobs" / job["id"]).exists()


def test_prediction_and_score_jobs(jobs, tiny):
    job = submit(jobs, content=fasta([UBIQUITIN, "MK"]), params={"positions": "44", "skip_invalid": True})
    (line,) = result_of(jobs, job).text.splitlines()
    assert (
        json.loads(line)["predictions"][0]["top"][0]["residue"]
        == tiny.predict(UBIQUITIN, [44]).predictions[0].top[0].residue
    )
    assert "2\tp1\thas no position 44" in jobs.http.get(f"/v1/jobs/{job['id']}/skipped").text
    rows = result_of(jobs, submit(jobs, content=UBIQUITIN, params={"task": "score"})).text.splitlines()[1:]
    assert [float(row.split(",")[2]) for row in rows] == pytest.approx(tiny.score(UBIQUITIN).scores, abs=1e-5)


@pytest.mark.parametrize(
    ("query", "body", "status", "words"),
    [
        ("", ">a\nMK\n>b\nM?K", 422, "record 2 ('b')"),
        ("?task=predict&pooling=mean", "MK", 422, "pooling is not an option"),
        ("", fasta(protein(100_000, n) for n in range(5)), 413, "100.0 MiB"),
    ],
    ids=["record", "option", "quota"],
)
def test_a_job_is_refused_at_once_and_leaves_nothing(jobs, folder, query, body, status, words):
    response = jobs.http.post(f"/v1/jobs{query}", content=body)
    assert (response.status_code, words in response.json()["error"]["message"]) == (status, True)
    assert not list((folder / "jobs" / "incoming").iterdir())


def test_a_running_job_shows_progress_yields_to_requests_and_can_be_cancelled(jobs, folder):
    job = submit(jobs, **ENDLESS)
    path = f"/v1/jobs/{job['id']}"
    assert wait_until(lambda: jobs.http.get(path).json()["progress"]["seconds_left"]) > 0
    assert jobs.http.post("/v1/embed", content=UBIQUITIN).status_code == 200
    assert (jobs.http.get(path).json()["status"], jobs.metric('lozenge_jobs{status="running"}')) == (
        "running",
        1,
    )
    assert jobs.http.get(f"{path}/result").status_code == 409
    jobs.http.delete(path)
    assert jobs.http.get(path).json()["status"] == "cancelled"
    assert not (folder / "jobs" / job["id"]).exists()


def test_files_removed_behind_the_servers_back_block_nothing(jobs, folder):
    running, lost, last = submit(jobs, **ENDLESS), submit(jobs, content="MK"), submit(jobs, content="MK")
    shutil.rmtree(folder / "jobs" / lost["id"])
    jobs.http.delete(f"/v1/jobs/{running['id']}")
    assert "removed" in jobs.finished(lost)["error"]
    assert result_of(jobs, last).status_code == 200
    (folder / "jobs" / last["id"] / "result").unlink()
    assert result_of(jobs, last).status_code == 404


def test_a_second_server_cannot_share_the_folder(jobs, folder, tiny_flags):
    with pytest.raises(AssertionError, match="another server keeps its jobs"):
        serving(folder / "second", *tiny_flags, "--jobs-dir", folder / "jobs").__enter__()


def test_a_job_survives_sigterm_and_a_kill_and_gives_the_same_bytes(tmp_path, tiny_flags):
    request = {"params": {"task": "score"}, "content": fasta(protein(400, n) for n in range(12))}

    def shards():
        return len(list(tmp_path.glob("jobs/*/work/*.shard")))

    with serving(tmp_path, *tiny_flags) as server:
        job = submit(server, **request)
        wait_until(lambda: server.metric("lozenge_residues_total") > 50_000)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
    saved = shards()
    assert saved
    with serving(tmp_path, *tiny_flags):
        wait_until(lambda: shards() > saved)
    with serving(tmp_path, *tiny_flags) as server:
        resumed = result_of(server, job).content
        assert server.metric("lozenge_residues_total") < 12 * 400 * 400
        assert resumed == result_of(server, submit(server, **request)).content


def test_another_model_never_resumes_a_job_and_results_stay_unless_a_retention_is_set(tmp_path, tiny_flags):
    with serving(tmp_path, *tiny_flags) as server:
        done = submit(server, content=UBIQUITIN)
        result, unfinished = result_of(server, done).content, submit(server, **ENDLESS)
    with serving(tmp_path, *tiny_flags, "--long-method", "windows") as server:
        assert "another model or other settings" in server.finished(unfinished)["error"]
        assert result_of(server, done).content == result
    with serving(tmp_path, *tiny_flags, "--job-retention-hours", 0.0001) as server:
        wait_until(lambda: not server.http.get("/v1/jobs").json()["jobs"])
    assert not (tmp_path / "jobs" / done["id"]).exists()


def test_a_store_of_a_newer_schema_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(LozengeError, match="schema version 2"):
        JobStore(tmp_path / "jobs.sqlite")
