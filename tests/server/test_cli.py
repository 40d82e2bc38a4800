import gzip
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from pyarrow import parquet

from lozenge.server.formats.fasta import read_fasta
from support import EXAMPLE, LOZENGE, UBIQUITIN, fasta, protein, read_h5

AWKWARD = ">a/b 50% pure\nMKT*\n>a/b\nMKW\n>..\nMKY\n>\nMKT\n>sp|P1|X_Y é\nMKF\n>a%2Fb\nMKL\n>A/B\nMKV\n"
AWKWARD_KEYS = ["a%2Fb", "a%2Fb#2", "%2E%2E", "sequence_4", "sp|P1|X_Y", "a%252Fb", "A%2FB"]


@pytest.fixture
def embed(run, tiny_flags):
    def invoke(text, *flags):
        Path("in.fasta").write_text(text)
        return run("embed", "in.fasta", *flags, *tiny_flags)

    return invoke


@pytest.fixture
def awkward_rows(tiny):
    return [each.embedding for each in tiny.embed(["MKT", "MKW", "MKY", "MKT", "MKF", "MKL", "MKV"])]


def test_the_example_with_every_default(run, small):
    outcome = run("embed", EXAMPLE, "-o", "out.h5")
    assert (outcome.status, outcome.out) == (0, "")
    found = read_h5("out.h5")
    for expected in small.embed(read_fasta(EXAMPLE)):
        np.testing.assert_allclose(found.pop(expected.id), expected.embedding, atol=0.15)
    assert not found
    assert [path.name for path in Path().iterdir()] == ["out.h5"]


def test_hdf5_keeps_every_record_under_a_safe_key(embed, tiny, awkward_rows):
    outcome = embed(AWKWARD, "-o", "out.h5")
    assert "removed trailing * (1 record)" in outcome.err
    with h5py.File("out.h5") as file:
        assert list(file) == AWKWARD_KEYS
        assert [each.attrs["original_id"] for each in file.values()] == [
            "a/b",
            "a/b",
            "..",
            "",
            "sp|P1|X_Y",
            "a%2Fb",
            "A/B",
        ]
        assert [file[key].attrs["description"] for key in ("a%2Fb", "sp|P1|X_Y")] == ["50% pure", "é"]
        assert file["a%2Fb"].dtype == np.float32
        np.testing.assert_allclose([each[()] for each in file.values()], awkward_rows, atol=1e-5)
        expected = {
            "model_name": "tiny",
            "fingerprint": tiny.identity.fingerprint,
            "precision": "fp32",
            "layer": 2,
        }
        assert (expected | {"pooling": "none", "long_method": "band"}).items() <= dict(file.attrs).items()


def test_npz(embed, awkward_rows):
    embed(AWKWARD, "-o", "out.npz", "--dtype", "float16")
    with np.load("out.npz") as file:
        assert file.files == AWKWARD_KEYS
        assert file["a%2Fb"].dtype == np.float16
        np.testing.assert_allclose(list(file.values()), awkward_rows, atol=3e-3)


@pytest.mark.parametrize(
    "flags", [["-o", "out.parquet"], ["-o", "out.parquet", "--format", "parquet-dataset"]]
)
@pytest.mark.parametrize(("pooling", "dtype"), [("none", "float32"), ("mean", "float16")])
def test_parquet(embed, awkward_rows, monkeypatch, flags, pooling, dtype):
    monkeypatch.setattr("lozenge.server.formats.parquet.ROW_GROUP_BYTES", 1)
    monkeypatch.setattr("lozenge.server.formats.parquet.ROW_GROUPS_IN_PART", 3)
    embed(AWKWARD, *flags, "--pooling", pooling, "--dtype", dtype)
    table = parquet.read_table("out.parquet")
    assert table["id"].to_pylist()[:3] == ["a/b", "a/b#2", ".."]
    assert table.schema.metadata[b"model_name"] == b"tiny"
    expected = np.mean(awkward_rows, 1) if pooling == "mean" else awkward_rows
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=3e-3)
    assert len(list(Path("out.parquet").glob("*"))) == (3 if "--format" in flags else 0)


def test_a_folder_like_esm_extracts(embed, awkward_rows):
    embed(
        AWKWARD + f">{'é' * 200}1\nMK\n>{'é' * 200}2\nMK\n",
        "-o",
        "out",
        "--format",
        "pt",
        "--pooling",
        "mean",
    )
    assert len(list(Path("out").glob("*.pt"))) == 9
    record = torch.load("out/sp|P1|X_Y é.pt")
    assert record["label"] == "sp|P1|X_Y é"
    np.testing.assert_allclose(record["mean_representations"][2], awkward_rows[4].mean(0), atol=1e-5)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("accession", "P1"),
        ("md5", hashlib.md5(b"MKF").hexdigest()),
        ("sha256", hashlib.sha256(b"MKF_3").hexdigest()),
    ],
)
def test_other_keys_still_keep_every_record(embed, key, name):
    embed(AWKWARD, "-o", "out.h5", "--key", key)
    with h5py.File("out.h5") as file:
        assert (len(file), file[name].attrs["original_id"]) == (7, "sp|P1|X_Y")


def test_a_long_protein_gets_every_row_and_a_note(embed):
    assert (
        "read with a band of 256 residues (1 record)"
        in embed(fasta([protein(5000), "MK"]), "-o", "out.h5").err
    )
    assert [each.shape for each in read_h5("out.h5").values()] == [(5000, 32), (2, 32)]


def test_a_bad_record_stops_the_run_or_is_listed(embed):
    text = ">a\nMK\n>=b\nM:K\n>c\nMW\n"
    outcome = embed(text, "-o", "out.h5")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert "record 2 ('=b') has the invalid character ':' at position 2" in outcome.err
    assert [path.name for path in Path().iterdir()] == ["in.fasta"]
    assert embed(text, "-o", "out.h5", "--skip-invalid").status == 0
    assert list(read_h5("out.h5")) == ["a", "c"]
    assert Path("out.h5.skipped.tsv").read_text().splitlines()[1].startswith("2\t'=b\thas the invalid")


def test_only_force_replaces_an_output_and_never_a_folder_of_other_things(embed):
    embed(">a\nMK", "-o", "out.h5")
    assert "--force" in embed(">b\nMK", "-o", "out.h5").err
    assert embed(">b\nM?", "-o", "out.h5", "--force").status == 1
    assert list(read_h5("out.h5")) == ["a"]
    embed(">b\nMK", "-o", "out.h5", "--force")
    assert list(read_h5("out.h5")) == ["b"]
    Path("thesis").mkdir()
    torch.save({"weights": torch.ones(1)}, "thesis/model.pt")
    assert embed(">b\nMK", "-o", "thesis", "--format", "pt", "--force").status == 1
    assert Path("thesis/model.pt").exists()
    for name in "ab":
        embed(f">{name}\nMK", "-o", "records", "--format", "pt", "--force")
    assert [path.name for path in Path("records").iterdir()] == ["b.pt"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["embed", "missing.fasta", "-o", "out.h5"], "missing.fasta: No such file"),
        (["embed", EXAMPLE, "-o", "nowhere/out.h5"], "does not exist"),
        (["embed", EXAMPLE, "-o", "out.txt"], "--format"),
        (["embed", EXAMPLE, "-o", "out.h5", "--model", "esm3"], "no model or path 'esm3'"),
        (["embed", EXAMPLE, "-o", "out.h5", "--device", "tpu"], "no device 'tpu'"),
        (["embed", EXAMPLE, "-o", "out.h5", "--layer", "13"], "no layer 13"),
        (["embed", EXAMPLE, "-o", "out.h5", "--precision", "fp8"], "choose one of"),
        (["embed", EXAMPLE, "-o", "out.h5", "--shard", "5/4"], "not a part"),
        (["predict", EXAMPLE, "--positions", "5;6"], "like 5,17"),
        (["predict", EXAMPLE, "--positions", "130"], "'P87191' has no position 130"),
        (["predict", EXAMPLE, "-o", "out.csv"], "in .jsonl"),
        (["score", EXAMPLE, "-o", "out.xlsx"], "in .csv"),
        (["score", EXAMPLE, "--id", "87191"], "such as 'P87191'"),
        (["embed", EXAMPLE, "-o", "out.h5", "--pool-by", "mean"], "`lozenge embed --help`"),
        (["merge", "out.h5"], "no part"),
        (["serve", "--host", "0.0.0.0"], "--no-auth"),
    ],
)
def test_a_mistake_gives_one_message_and_no_output(run, arguments, words):
    outcome = run(*arguments)
    assert outcome.status != 0
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)
    assert words in outcome.err
    assert not list(Path().iterdir())


def test_predict_writes_json_lines_to_stdout_or_a_file(run, tiny_flags, tiny):
    sequences = {"a": "MK<mask>A" + UBIQUITIN, "b": UBIQUITIN}
    Path("in.fasta").write_text(fasta(sequences))
    command = ["predict", "in.fasta", "--positions", "5,17-60", "--top-k", "2", *tiny_flags]
    printed = run(*command).out
    run(*command, "-o", "out.jsonl")
    for text in (printed, Path("out.jsonl").read_text()):
        for line, expected in zip(
            text.splitlines(), tiny.predict(sequences, [5, *range(17, 61)], 2), strict=True
        ):
            result = json.loads(line)
            assert (result["id"], result["length"]) == (expected.id, expected.length)
            found = {site["position"]: site["top"][1]["probability"] for site in result["predictions"]}
            assert found == pytest.approx(
                {site.position: site.top[1].probability for site in expected.predictions}, abs=1e-6
            )


def test_compressed_standard_input(tmp_path, tiny_flags):
    command = [*LOZENGE, "embed", "-", "-o", tmp_path / "out.h5", *tiny_flags]
    subprocess.run(command, input=gzip.compress(EXAMPLE.read_bytes()), check=True)
    assert len(read_h5(tmp_path / "out.h5")) == 6


def test_a_dry_run_reports_and_writes_nothing(embed):
    text = fasta([protein(300, n % 40) for n in range(50)])
    report = embed(text + ">bad\nM?\n", "-o", "out.h5", "--dry-run").out
    assert "records: 50 (40 distinct sequences, 15,000 residues)\nproblems: 1\n  record 51 ('bad')" in report
    assert "time: about" in report
    assert [path.name for path in Path().iterdir()] == ["in.fasta"]
    embed(text, "-o", "out.h5")
    estimate = int(report.partition("output: about ")[2].split()[0].replace(",", ""))
    assert estimate == pytest.approx(Path("out.h5").stat().st_size, rel=0.05)


def test_help_and_the_client_import_no_torch():
    code = """
import contextlib, sys
import lozenge.server.client
from lozenge.server.cli import main
with contextlib.suppress(SystemExit):
    main(["serve", "--help"])
assert not {"torch", "numba", "fastapi"} & set(sys.modules)
"""
    assert (
        "--api-key"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_verify_passes_a_sound_engine_and_fails_a_broken_kernel(run, tiny_flags, monkeypatch):
    assert run("verify", *tiny_flags).out.endswith("ok\n")
    monkeypatch.setattr("lozenge.model.attention.cpu.CpuAttention.__call__", lambda _, qkv, rotate: qkv[:, 2])
    assert "should reach a mean cosine" in run("verify", *tiny_flags).err
