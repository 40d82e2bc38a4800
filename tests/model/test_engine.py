import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from Bio import SeqIO

from lozenge.model import InputError, load
from lozenge.model.alphabet import STANDARD_RESIDUES
from lozenge.model.errors import NonFiniteError, OutOfMemoryError
from lozenge.model.oracles import agreement, reference_rows
from lozenge.server.formats.fasta import read_fasta
from support import EXAMPLE, UBIQUITIN, protein

SEQUENCES = [each.sequence for each in read_fasta(EXAMPLE)]


def rows(engine, sequences):
    return np.concatenate([each.embedding for each in engine.embed(sequences)])


def test_the_bundled_model_is_dual_triangle_and_knows_proteins(small):
    assert small.config.attention == "dual_triangle"
    real, shuffled = small.pseudo_log_likelihood(
        [UBIQUITIN, "".join(np.random.default_rng(0).permutation([*UBIQUITIN]))]
    )
    assert real > shuffled + 20


def test_the_bundled_model_equals_the_reference(small):
    np.testing.assert_allclose(
        rows(small, SEQUENCES[:2]), reference_rows(small.checkpoint, SEQUENCES[:2]), atol=1e-4
    )


@pytest.mark.parametrize("precision", ["fp32", "auto", "int8"])
def test_alone_equals_packed_equals_shuffled(precision):
    engine = load(precision=precision, device="cpu")
    alone = np.concatenate([engine.embed(each).embedding for each in SEQUENCES])
    backwards = np.concatenate([each.embedding for each in engine.embed(SEQUENCES[::-1])][::-1])
    for together in (rows(engine, SEQUENCES), backwards):
        assert agreement(together, alone)[1] > (0.999999 if precision == "fp32" else 0.999)


@pytest.mark.parametrize(
    ("device", "precision", "mean", "worst"),
    [
        ("cpu", "auto", 0.9999, 0.998),
        ("cpu", "bf16", 0.9999, 0.998),
        ("cpu", "fp16", 0.9999, 0.998),
        ("cpu", "int16", 0.9999, 0.998),
        ("cpu", "int8", 0.997, 0.97),
        pytest.param("cuda", "auto", 0.9999, 0.998, marks=pytest.mark.gpu),
        pytest.param("cuda", "fp32", 0.999999, 0.99999, marks=pytest.mark.gpu),
    ],
)
def test_each_precision_is_close_to_fp32(small, device, precision, mean, worst):
    found = agreement(
        rows(load(device=device, precision=precision), SEQUENCES[1:3]), rows(small, SEQUENCES[1:3])
    )
    assert found[0] >= mean
    assert found[1] >= worst


@pytest.mark.gpu
def test_a_warm_gpu_engine_never_recompiles(small):
    engine = load(device="cuda")
    engine.warm_up()
    with torch.compiler.set_stance("fail_on_recompile"):
        # A size that comes again is replayed from a graph, here with other proteins and other cuts.
        small_batches = [["M"], [protein(200)], [protein(9, n) for n in range(20)], [protein(300)], ["MK"]]
        for sequences in (*small_batches, [protein(310)], SEQUENCES, [protein(3000)]):
            assert agreement(rows(engine, sequences), rows(small, sequences))[0] > 0.9999


@pytest.mark.gpu
def test_batches_in_flight_on_a_gpu_keep_their_own_rows(small):
    engine = load(device="cuda", max_batch_tokens=512)
    sequences = [protein(40 + 7 * n, n) for n in range(30)]
    for pooling in ("none", "mean", "max", "cls"):
        found, expected = (
            np.vstack([e.embedding for e in each.embed(sequences, pooling)]) for each in (engine, small)
        )
        assert agreement(found, expected)[1] > 0.998
    np.testing.assert_allclose(engine.score(UBIQUITIN).scores, small.score(UBIQUITIN).scores, atol=0.05)


def test_pooling_is_over_residues_only(tiny):
    each = tiny.embed(UBIQUITIN).embedding
    assert each.shape == (76, 32)
    np.testing.assert_allclose(tiny.embed(UBIQUITIN, "mean").embedding, each.mean(0), atol=1e-6)
    np.testing.assert_allclose(tiny.embed(UBIQUITIN, "max").embedding, each.max(0), atol=1e-6)


def test_inputs_may_be_strings_pairs_mappings_or_proteins(tiny):
    assert [each.id for each in tiny.embed(["MK", ("b", "mkt*"), ("b", "MA")])] == ["sequence_1", "b", "b#2"]
    assert tiny.embed(SeqIO.parse(EXAMPLE, "fasta"))[1].id == "Q8N111"
    assert tiny.embed({"a": "mkt*"})[0].notes == ("removed trailing *",)
    assert [each.length for each in tiny.iter_embed(read_fasta(EXAMPLE))] == list(map(len, SEQUENCES))


def test_one_biopython_sequence_is_one_protein(tiny):
    record = next(SeqIO.parse(EXAMPLE, "fasta"))
    found = [tiny.embed(record), tiny.embed(record.seq), *tiny.embed({"a": record, "b": record.seq})]
    assert [each.length for each in found] == [len(record)] * 4
    assert tiny.score(iter([record])).id == record.id
    assert [tiny.pseudo_log_likelihood(record.seq)] == tiny.pseudo_log_likelihood([record])


def test_a_named_position_is_masked_alone(small):
    masked = UBIQUITIN[:43] + "<mask>" + UBIQUITIN[44:]
    written, named = small.predict(masked, top_k=20), small.predict(UBIQUITIN, [44, 5], top_k=20)
    assert (written.length, [site.position for site in named.predictions]) == (76, [5, 44])
    top = written.predictions[0].top
    assert sorted(each.residue for each in top) == list(STANDARD_RESIDUES)
    assert [each.probability for each in top] == pytest.approx(
        [e.probability for e in named.predictions[1].top], abs=1e-5
    )
    assert 0.9 < sum(each.probability for each in top) < 1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda engine: engine.embed("MK", layer=3), "no layer 3"),
        (lambda engine: engine.embed("MK", "sum"), "pooling"),
        (lambda engine: engine.embed(["MK", "MK:L"]), "record 2 .* ':' at position 3"),
        (lambda engine: engine.embed("proteins.fasta"), "a file's name"),
        (lambda engine: engine.embed(EXAMPLE), "read_fasta"),
        (lambda engine: engine.embed(["ATGGCG", "TTAGCA"]), "nucleotides"),
        (lambda engine: engine.embed(">a b " + UBIQUITIN), "a line of its own"),
        (lambda engine: engine.predict("MK", "1,2"), "list of whole numbers"),
        (lambda engine: engine.embed([3]), "give strings"),
        (lambda engine: engine.predict("MK"), "nothing to predict"),
        (lambda engine: engine.predict("MK", [0]), "no position 0"),
        (lambda engine: engine.predict("MK", [3]), "no position 3"),
        (lambda engine: engine.predict("MK", [1], 21), "top_k"),
    ],
)
def test_mistakes_are_named(tiny, call, words):
    with pytest.raises(InputError, match=words):
        call(tiny)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_non_finite_value_is_never_returned(tiny_folder, device):
    engine = load(tiny_folder, device=device)
    engine.network.embedder.tokens[4] = torch.inf  # leucine
    assert np.isfinite(engine.embed("MKT").embedding).all()
    with pytest.raises(NonFiniteError, match="bad"):
        engine.embed({"good": "MKT", "bad": "MLT"}, "max")


def test_a_batch_that_runs_out_of_memory_is_split(tiny_folder, tiny):
    engine, sequences = load(tiny_folder, device="cpu", precision="fp32"), [protein(100, n) for n in range(9)]
    # A real failure of torch's allocator, for any batch over 250 tokens.
    engine.network.blocks[1].register_forward_hook(
        lambda _, __, x: x + torch.zeros(2**60) if len(x) > 250 else x
    )
    np.testing.assert_allclose(rows(engine, sequences), rows(tiny, sequences), atol=1e-5)
    with pytest.raises(OutOfMemoryError, match="'big' alone"):
        engine.embed({"big": protein(300)})


def test_threads_may_share_an_engine(tiny):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(tiny.embed, SEQUENCES * 3))
    np.testing.assert_allclose(
        np.concatenate([each.embedding for each in results]), rows(tiny, SEQUENCES * 3), atol=1e-5
    )


def test_the_model_imports_none_of_the_web_stack(tiny_folder):
    code = f"""
import sys
from lozenge.model import load
load({str(tiny_folder)!r}).embed("MKT")
assert not {{"fastapi", "starlette", "uvicorn", "pydantic", "lozenge.server"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
