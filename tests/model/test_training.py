import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from lozenge.model import load
from lozenge.model.alphabet import MASK
from lozenge.model.checkpoint import open_checkpoint
from lozenge.model.errors import InputError
from lozenge.model.oracles import agreement
from lozenge.model.proteins import as_proteins
from lozenge.model.training import downstream
from lozenge.model.training.data import BatchStream, Corpus
from lozenge.model.training.masked_loss import masked_scores, summarise
from lozenge.model.training.recipe import read_recipe
from lozenge.server.formats.fasta import read_fasta
from support import EXAMPLE, LOZENGE, ROOT, fasta, protein, save_tiny_model, wait_until

SHRUNK = [
    "steps=12",
    "batch_tokens=256",
    "batches_per_step=2",
    "warmup_steps=2",
    "precision=fp32",
    "muon_rate=0.01",
    "adamw_rate=0.01",
]
TINY = [
    f"network.{each}" for each in ("layers=2", "hidden_size=32", "ffn_size=64", "heads=4", "head_width=16")
]
# Each residue follows from its neighbours.
REPEATS = [("MKWDEFHIPQ" * 9)[start:][:60] for start in range(10)]


def train_arguments(tmp_path, folder, *changes):
    (tmp_path / "train.fasta").write_text(fasta(REPEATS))
    settings = [word for change in (*SHRUNK, *TINY, *changes) for word in ("--set", change)]
    return [
        "train",
        str(tmp_path / "train.fasta"),
        "-o",
        str(tmp_path / folder),
        "--device",
        "cpu",
        *settings,
    ]


def log_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def weights_of(folder):
    return open_checkpoint(folder).network().state_dict()


def test_masking_is_15_percent_and_80_10_10():
    batch = next(BatchStream(Corpus(as_proteins(protein(500, n) for n in range(20))), 200_000, 254, seed=0))
    inputs, originals = batch.inputs.tokens[batch.scored], batch.originals[batch.scored]
    assert batch.inputs.lengths.max() == 256
    assert len(batch.scored) / len(batch.inputs) == pytest.approx(0.15, abs=0.005)
    assert (inputs == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs == originals).mean() == pytest.approx(0.105, abs=0.01)
    assert set(np.flatnonzero(batch.inputs.tokens[: len(batch.originals)] != batch.originals)) <= set(
        batch.scored
    )


def test_training_from_scratch_learns_and_is_served(run, tmp_path):
    assert run(*train_arguments(tmp_path, "run", "steps=150")).status == 0
    assert [line["step"] for line in log_of(tmp_path / "run")] == list(range(1, 151))
    assert load(tmp_path / "run").predict("DEFHIPQMK<mask>DEFHIPQMKW").predictions[0].top[0].residue == "W"


@pytest.mark.parametrize(
    "changes",
    [
        ["network.attention=causal", "network.positions=learned"],
        ["network.attention=bidirectional", "network.positions=none", "precision=bf16"],
        ["network.rotary_width=8", "network.rotary_layers=[1]"],
    ],
)
def test_every_kind_of_network_trains(run, tmp_path, changes):
    assert run(*train_arguments(tmp_path, "run", *changes)).status == 0
    log = log_of(tmp_path / "run")
    assert log[-1]["loss"] < log[0]["loss"] - 0.1


def test_a_killed_run_resumes_to_the_same_weights_even_past_dropping_positions(run, tmp_path):
    changes = ["steps=120", "drop_positions_at=0.1", "save_every_seconds=0.3"]
    process = subprocess.Popen([*LOZENGE, *train_arguments(tmp_path, "killed", *changes)])
    state = tmp_path / "killed" / "training-state.pt"
    wait_until(lambda: state.exists() and torch.load(state)["progress"][0])
    wait_until(lambda: (tmp_path / "killed" / "metrics.jsonl").read_text().count("\n") > 40)
    process.kill()
    process.wait()
    assert not (tmp_path / "killed" / "config.json").exists()
    assert "differs in seed" in run(*train_arguments(tmp_path, "killed", *changes, "seed=1")).err
    for folder in ("killed", "whole"):
        assert run(*train_arguments(tmp_path, folder, *changes)).status == 0
    torch.testing.assert_close(
        weights_of(tmp_path / "killed"), weights_of(tmp_path / "whole"), atol=0, rtol=0
    )
    assert [line["loss"] for line in log_of(tmp_path / "killed")] == [
        line["loss"] for line in log_of(tmp_path / "whole")
    ]
    assert load(tmp_path / "killed").config.positions == "none"


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "metrics.jsonl", "config.json"])
def test_a_folder_with_other_work_is_refused(run, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert f"already holds {name}" in run(*train_arguments(tmp_path, ".")).err
    assert (tmp_path / name).read_text() == "mine"


def test_a_run_goes_further_and_leaves_what_was_put_beside_it(run, tmp_path):
    folder = tmp_path / "run"
    assert "not finite" in run(*train_arguments(tmp_path, "run", "adamw_rate=1e30")).err
    assert run(*train_arguments(tmp_path, "run")).status == 0
    best = shutil.copy(folder / "model.safetensors", folder / "model_best.safetensors")
    before, kept = weights_of(folder), best.read_bytes()
    (folder / "metrics.jsonl").unlink()
    assert "has taken 12 steps" in run(*train_arguments(tmp_path, "run", "steps=3")).err
    assert run(*train_arguments(tmp_path, "run", "steps=14")).status == 0
    assert [line["step"] for line in log_of(folder)] == [13, 14]
    assert best.read_bytes() == kept
    assert not weights_of(folder)["blocks.0.qkv.weight"].equal(before["blocks.0.qkv.weight"])


def test_two_processes_train_what_one_does(run, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*torchrun, f"--master-port={port}", *LOZENGE[1:], *train_arguments(tmp_path, "two")]
    subprocess.run(command, check=True, timeout=120, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    run(*train_arguments(tmp_path, "one"))
    one, two = ([line["loss"] for line in log_of(tmp_path / folder)] for folder in ("one", "two"))
    assert two == pytest.approx(one, abs=5e-3)


@pytest.mark.gpu
def test_training_on_a_gpu_follows_the_cpu(run, tmp_path):
    run(*train_arguments(tmp_path, "cpu"))
    assert run(*train_arguments(tmp_path, "cuda"), "--device", "cuda").status == 0
    cpu, cuda = ([line["loss"] for line in log_of(tmp_path / folder)] for folder in ("cpu", "cuda"))
    assert cuda == pytest.approx(cpu, abs=2e-2)


def test_distillation_converts_its_teacher_and_then_approaches_it(run, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher", attention="bidirectional")
    changes = [
        f"teacher={teacher}",
        "conversion_tokens=4096",
        "batch_tokens=512",
        "steps=60",
        "muon_rate=0.002",
        "heads=6",
        "matching.steps=60",
        "rematching.steps=60",
    ]
    settings = [word for change in changes for word in ("--set", change)]
    assert (
        run("train", EXAMPLE, "-o", "run", "--recipe", "lozenge-small", "--device", "cpu", *settings).status
        == 0
    )
    stages = ("run/matched", "run/rematched", "run")
    for stage in stages:
        losses = [line["loss"] for line in log_of(tmp_path / stage)]
        assert np.mean(losses[-10:]) < 0.95 * np.mean(losses[:10])
    assert [load(tmp_path / stage).config.heads for stage in stages] == [8, 6, 6]
    trained, refitted = (weights_of(tmp_path / "run" / each) for each in ("rematched", "rematched-refitted"))
    torch.testing.assert_close(
        refitted["blocks.0.qkv.weight"], trained["blocks.0.qkv.weight"], atol=1e-3, rtol=1e-3
    )
    assert str(tmp_path) not in (tmp_path / "run" / "config.json").read_text()


def test_stages_are_used_again_only_if_they_would_be_the_same(run, tmp_path):
    teacher, other = (
        save_tiny_model(tmp_path / name, seed, attention="bidirectional") for seed, name in enumerate("ab")
    )

    def train(*changes):
        shrunk = [f"teacher={teacher}", "conversion_tokens=4096", "batch_tokens=256", "heads=6", "steps=0"]
        stages = ["matching.steps=2", "rematching.steps=2", "drop_positions_at=0.5"]
        settings = [word for change in (*shrunk, *stages, *changes) for word in ("--set", change)]
        return run("train", EXAMPLE, "-o", "run", "--recipe", "lozenge-small", "--device", "cpu", *settings)

    assert train().status == 0
    assert load(tmp_path / "run" / "matched").config.positions == "rotary"
    # As if it had been killed before distillation.
    for name in ("training-state.pt", "metrics.jsonl", "config.json", "model.safetensors"):
        (tmp_path / "run" / name).unlink()
    for name, value in {"teacher": other, "heads": 4, "matching.steps": 9, "rematching.seed": 9}.items():
        assert f"differs in {name.partition('.')[0]}" in train(f"{name}={value}").err
    shutil.rmtree(tmp_path / "run" / "matched")
    assert train().status == train("steps=2").status == 0
    assert len(log_of(tmp_path / "run")) == 2
    assert not (tmp_path / "run" / "matched").exists()


def test_a_stage_that_devices_cannot_share_is_named():
    with pytest.raises(InputError, match=r"^matching\.batches_per_step is 1"):
        read_recipe("lozenge-small").check_divides(2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("steps=0", "nothing would be learned"),
        ("heads=2", "lozenge convert"),
        ("matching.steps=2", "follows a teacher's conversion"),
        ("stpes=1", "no setting 'stpes'"),
        ("steps=many", "type int"),
        ("network.heads=3", "even"),
        ("network.depth=3", "depth"),
    ],
)
def test_a_wrong_recipe_is_named(run, tmp_path, change, words):
    outcome = run(*train_arguments(tmp_path, "run", change))
    assert outcome.status == 1
    assert words in outcome.err


def test_the_papers_recipe_has_the_papers_size():
    recipe = read_recipe("paper")
    assert (recipe.network["layers"], recipe.network["hidden_size"], recipe.network["window"] + 2) == (
        12,
        768,
        256,
    )
    assert recipe.steps * recipe.batches_per_step * recipe.batch_tokens == pytest.approx(1e9, rel=1e-3)


@pytest.mark.parametrize("heads", [40, 24])
def test_conversion_keeps_what_esm2_computes(run, esm2_8m, tmp_path, heads):
    real = list(read_fasta(ROOT / "server" / "http" / "page" / "example.fasta"))
    (tmp_path / "text.fasta").write_text(EXAMPLE.read_text() + fasta([protein(200, n) for n in range(40)]))
    assert (
        run("convert", "esm2-8m", "text.fasta", "-o", "dual", "--tokens", 12_000, "--heads", heads).status
        == 0
    )
    student, teacher = load(tmp_path / "dual"), load("esm2-8m")
    assert (student.config.attention, student.config.heads) == ("dual_triangle", heads)
    assert sorted(path.name for path in (tmp_path / "dual").iterdir()) == ["config.json", "model.safetensors"]
    rows = [np.concatenate([each.embedding for each in engine.embed(real)]) for engine in (student, teacher)]
    assert agreement(*(each - rows[1].mean(0) for each in rows))[0] > 0.6
    assert summarise(masked_scores(student, real))["loss"] < np.log(20)


def test_evaluate_reports_every_set(run, tiny_flags, tiny, tmp_path):
    def table(name, header, rows):
        (tmp_path / name).write_text("\n".join([header, *map(",".join, rows)]))
        return name

    # Labels that follow from the letters, so that a probe on any sound embedding finds them.
    chains = [
        (s, "".join("H" if r in "AEL" else "C" for r in s), "0" + "1" * 59)
        for s in (protein(60, n) for n in range(30))
    ]
    classed = [(letter * 30 + protein(10, n), f"a.1.{letter}.{n}") for n in range(6) for letter in "WKDE"]
    places = table("places.csv", "sequence,label", [(sequence, label[4]) for sequence, label in classed])
    scan = tiny.score("MKTAY")
    table(
        "one.csv",
        "mutant,DMS_score",
        zip(scan.mutants, (str(round(-s, 4)) for s in scan.scores), strict=True),
    )
    (tmp_path / "wild.fasta").write_text(">one\nMKTAY")
    structure = [
        table(name, "sequence,ss3,resolved", rows)
        for name, rows in (("a.csv", chains[5:]), ("b.csv", chains[:5]))
    ]
    outcome = run(
        *(
            "evaluate",
            EXAMPLE,
            "--secondary-structure",
            *structure,
            "--localization",
            places,
            places,
            "--full",
        ),
        *("--scop", table("scop.csv", "sequence,label", classed), "--assays", ".", "wild.fasta", *tiny_flags),
    )
    lines = [json.loads(line) for line in outcome.out.splitlines()]
    found = {line["task"]: line for line in reversed(lines)}
    assert [line["lengths"] for line in lines if line["task"] == "masked"] == [
        "all",
        "1-128",
        "129-256",
        "257-512",
    ]
    assert found["masked"]["loss"] == pytest.approx(np.log(33), abs=0.5)
    assert found["secondary_structure"]["q3"] > 0.9
    assert found["localization"]["accuracy"] == found["scop"]["accuracy"] == 1
    assert found["assay"]["spearman"] == pytest.approx(-1, abs=1e-3)


def test_spearman_equals_scipys_with_ties():
    a, b = np.random.default_rng(0).integers(0, 9, (2, 200))
    assert downstream.spearman(a, a + b) == pytest.approx(spearmanr(a, a + b).statistic)
