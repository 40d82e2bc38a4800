import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lozenge.model import load, windows
from lozenge.model.operations import Predict
from lozenge.model.proteins import as_proteins
from lozenge.model.windows import Plan
from support import protein, save_tiny_model, tiny_config


def engine_with(folder, **changes):
    settings = {"window": 64, "full_pass_limit": 64, "band": 10} | changes
    return load(save_tiny_model(folder, **settings), device="cpu", precision="fp32")


@given(st.integers(1, 200_000), st.sampled_from(["band", "windows"]))
def test_every_residue_gets_weight_one_in_linear_work(length, method):
    weight, work = np.zeros(length), 0
    for window in Plan(length, tiny_config(long_method=method)).windows(np.arange(length)):
        assert 0 <= window.start <= window.wanted.start < window.wanted.stop <= window.stop <= length
        weight[window.wanted] += 1 if window.weights is None else window.weights
        work += window.stop - window.start
    np.testing.assert_allclose(weight, 1, atol=1e-6)
    assert work <= 1.34 * length + 1022


def test_windows_blend_linearly(tmp_path):
    engine, sequence = engine_with(tmp_path), protein(100)
    first, second, whole = engine.embed([sequence[:64], sequence[36:], sequence])
    share = np.arange(1, 29)[:, None] / 29
    middle = (1 - share) * first.embedding[36:] + share * second.embedding[:28]
    expected = np.concatenate([first.embedding[:36], middle, second.embedding[28:]])
    np.testing.assert_allclose(whole.embedding, expected, atol=1e-5)
    assert (first.notes, whole.notes) == ((), ("long protein: read in blended windows of 64 residues",))


def test_cutting_a_banded_protein_changes_no_row(tmp_path, monkeypatch):
    engine, sequence = engine_with(tmp_path, long_method="band"), protein(500)
    whole = engine.embed(sequence)
    monkeypatch.setattr(windows, "BANDED_PASS", 120)
    np.testing.assert_allclose(engine.embed(sequence).embedding, whole.embedding, atol=1e-5)
    assert whole.notes == ("long protein: read with a band of 10 residues",)


@pytest.mark.parametrize("method", ["band", "windows"])
def test_a_prediction_needs_only_the_windows_around_it(tmp_path, method):
    engine, sequence = engine_with(tmp_path, long_method=method), protein(500)
    masked = f"{sequence[:249]}<mask>{sequence[250:]}"
    task = Predict().task(next(as_proteins([masked])), engine.config)
    assert sum(map(len, task.passes())) < 140
    far = engine.predict(f"<mask>{masked[1:]}").predictions[1]
    near = engine.predict(sequence, [250]).predictions[0]
    assert [each.probability for each in near.top] == pytest.approx(
        [each.probability for each in far.top], abs=1e-6
    )


@pytest.mark.parametrize("pooling", ["mean", "max", "cls"])
def test_pooling_a_long_protein_depends_on_its_far_end(tmp_path, pooling):
    engine, sequence = engine_with(tmp_path, long_method="band"), protein(500)
    plain, changed = engine.embed([sequence, sequence[:-40] + "W" * 40], pooling)
    assert np.abs(plain.embedding - changed.embedding).max() > 1e-3


def test_a_protein_of_100_000_residues_gets_every_row(tiny):
    assert tiny.embed(protein(100_000)).embedding.shape == (100_000, 32)
