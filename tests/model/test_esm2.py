"""ESM-2 against its two published implementations, each filled from the hub's weights without our loader."""

import json
import re
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from esm.model.esm2 import ESM2
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, EsmForMaskedLM

from lozenge.model import CheckpointError, load
from lozenge.server.formats.fasta import read_fasta
from support import EXAMPLE, UBIQUITIN, protein

MASKED = "MQIF<mask>KTLTGKTITLEV<mask><mask>SDTIENVKAKIQDKEGIPPDQQRL"
SEQUENCES = [next(read_fasta(EXAMPLE)).sequence, MASKED, "MKXBUZOA", "M", protein(1022)]
TO_FAIR_ESM = {
    r"^esm\.(encoder\.)?": "",
    r"^layer\.": "layers.",
    r"attention\.self\.(q|k|v)(uery|ey|alue)": r"self_attn.\1_proj",
    r"attention\.self\.rotary_embeddings": "self_attn.rot_emb",
    r"attention\.output\.dense": "self_attn.out_proj",
    r"attention\.LayerNorm": "self_attn_layer_norm",
    r"intermediate\.dense": "fc1",
    r"output\.dense": "fc2",
    r"LayerNorm": "final_layer_norm",
    r"embeddings\.word_embeddings": "embed_tokens",
}


@pytest.fixture(scope="module")
def engine(esm2_8m):
    return load("esm2-8m", device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def fair_esm(esm2_8m):
    weights = {}
    for name, tensor in load_file(esm2_8m / "model.safetensors").items():
        for pattern, replacement in TO_FAIR_ESM.items():
            name = re.sub(pattern, replacement, name)
        if "position_" not in name:
            weights[name] = tensor
    model = ESM2(6, 320, 20).eval().requires_grad_(False)
    model.load_state_dict(weights | {"lm_head.weight": weights["embed_tokens.weight"]})
    return model


def tokens_of(fair_esm, sequence):
    return fair_esm.alphabet.get_batch_converter()([("", sequence)])[2]


@pytest.mark.parametrize("layer", [0, 3, 6])
def test_embeddings_match_fair_esm(engine, fair_esm, layer):
    for sequence, ours, cls in zip(
        SEQUENCES, engine.embed(SEQUENCES, layer=layer), engine.embed(SEQUENCES, "cls", layer), strict=True
    ):
        theirs = fair_esm(tokens_of(fair_esm, sequence), repr_layers=[layer])["representations"][layer][0]
        np.testing.assert_allclose(ours.embedding, theirs[1:-1], atol=1e-3, rtol=0)
        np.testing.assert_allclose(cls.embedding, theirs[0], atol=1e-3, rtol=0)


@torch.no_grad()
def test_embeddings_and_predictions_match_transformers(engine):
    name = "facebook/esm2_t6_8M_UR50D"
    model, tokeniser = EsmForMaskedLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for sequence, ours in zip(SEQUENCES, engine.embed(SEQUENCES), strict=True):
        theirs = model.esm(**tokeniser(sequence, return_tensors="pt")).last_hidden_state[0, 1:-1]
        np.testing.assert_allclose(ours.embedding, theirs, atol=1e-3, rtol=0)
    probabilities = model(**tokeniser(MASKED, return_tensors="pt")).logits[0].softmax(-1)
    sites = engine.predict(MASKED, top_k=20).predictions
    assert [site.position for site in sites] == [5, 18, 19]
    for site in sites:
        expected = probabilities[
            site.position, [tokeniser.convert_tokens_to_ids(each.residue) for each in site.top]
        ]
        assert [each.probability for each in site.top] == pytest.approx(expected.tolist(), abs=1e-5)


def log_probabilities(fair_esm, sequence, masked=None, window=slice(None)):
    tokens = tokens_of(fair_esm, sequence)
    if masked:
        tokens[0, masked] = fair_esm.mask_idx
    return fair_esm(tokens[:, window])["logits"][0].log_softmax(-1)


def gain(fair_esm, row, mutant):
    return (row[fair_esm.alphabet.get_idx(mutant[-1])] - row[fair_esm.alphabet.get_idx(mutant[0])]).item()


def test_scores_follow_their_definitions(engine, fair_esm):
    masked = {
        m: gain(fair_esm, log_probabilities(fair_esm, UBIQUITIN, n)[n], m)
        for m, n in (("I44A", 44), ("G76W", 76))
    }
    expected = [masked["I44A"], masked["I44A"] + masked["G76W"]]
    assert engine.score(UBIQUITIN, ["I44A", "I44A:G76W"]).scores == pytest.approx(expected, abs=1e-3)
    plain = gain(fair_esm, log_probabilities(fair_esm, UBIQUITIN)[44], "I44A")
    assert engine.score(UBIQUITIN, ["I44A"], "wildtype").scores == pytest.approx([plain], abs=1e-3)
    peptide = UBIQUITIN[:12]
    own = (
        log_probabilities(fair_esm, peptide, n)[n, fair_esm.alphabet.get_idx(r)]
        for n, r in enumerate(peptide, 1)
    )
    assert engine.pseudo_log_likelihood([peptide]) == pytest.approx([sum(own).item()], abs=1e-3)


@pytest.mark.parametrize(("position", "start"), [(5, 0), (700, 188), (1490, 478)])
def test_a_long_protein_is_scored_in_a_window_around_each_site(engine, fair_esm, position, start):
    sequence = protein(1500)
    mutant = f"{sequence[position - 1]}{position}W"
    row = log_probabilities(fair_esm, sequence, position, slice(start, start + 1024))[position - start]
    assert engine.score(sequence, [mutant]).scores == pytest.approx([gain(fair_esm, row, mutant)], abs=1e-3)


def test_a_model_that_transformers_saved_loads(engine, esm2_8m, tmp_path):
    EsmForMaskedLM.from_pretrained(esm2_8m).save_pretrained(tmp_path)
    saved = load(tmp_path, device="cpu", precision="fp32")
    np.testing.assert_array_equal(saved.embed(UBIQUITIN).embedding, engine.embed(UBIQUITIN).embedding)


def test_a_folder_shards_and_a_fair_esm_file_are_the_same_model(engine, esm2_8m, fair_esm, tmp_path):
    settings = Namespace(
        encoder_layers=6, encoder_embed_dim=320, encoder_attention_heads=20, token_dropout=True
    )
    prefixed = {
        ("encoder." if name.startswith("lm_head") else "encoder.sentence_encoder.") + name: tensor
        for name, tensor in fair_esm.state_dict().items()
    }
    torch.save({"cfg": {"model": settings}, "model": prefixed}, tmp_path / "esm2_t6_8M_UR50D.pt")
    # As the hub stores ESM-2 3B.
    shutil.copy(esm2_8m / "config.json", tmp_path)
    weights = list(load_file(esm2_8m / "model.safetensors").items())
    for shard in (0, 1):
        torch.save(dict(weights[shard::2]), tmp_path / f"pytorch_model-0000{shard + 1}-of-00002.bin")
    for source in (esm2_8m, tmp_path, tmp_path / "esm2_t6_8M_UR50D.pt", "facebook/esm2_t6_8M_UR50D"):
        ours = load(source, device="cpu", precision="fp32").embed(MASKED).embedding
        np.testing.assert_array_equal(ours, engine.embed(MASKED).embedding)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda config, weights: weights.pop("lm_head.dense.bias"), "lacks weights .head.dense.bias"),
        (lambda config, weights: weights.update(classifier=torch.ones(1)), "unexpected weights .classifier"),
        (lambda config, weights: config.update(num_hidden_layers=5), "unexpected weights"),
        (lambda config, weights: config.update(intermediate_size=64), "has shape"),
        (lambda config, weights: config.update(model_type="bert"), "'bert'"),
        (lambda config, weights: config.update(position_embedding_type="absolute"), "not ESM-2"),
    ],
)
def test_loading_is_strict(esm2_8m, tmp_path, damage, words):
    config, weights = (
        json.loads((esm2_8m / "config.json").read_text()),
        load_file(esm2_8m / "model.safetensors"),
    )
    damage(config, weights)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=words):
        load(tmp_path)


def test_verify_compares_with_fair_esm(esm2_8m, run):
    outcome = run("verify", "--model", "esm2_t6_8M_UR50D", "--precision", "fp32")
    assert outcome.status == 0
    assert "against fair-esm: mean cosine 1.000000" in outcome.out
