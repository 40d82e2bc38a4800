import pytest
from hypothesis import given
from hypothesis import strategies as st

from lozenge.model import InputError
from lozenge.model.alphabet import STANDARD_RESIDUES
from lozenge.model.mutants import Substitution, apply_mutant, parse_mutant
from lozenge.model.operations import Score
from lozenge.model.proteins import as_proteins
from support import UBIQUITIN

CHANGES = st.dictionaries(st.integers(0, 75), st.sampled_from(STANDARD_RESIDUES), min_size=1, max_size=4)


@given(
    CHANGES,
    st.integers(-50, 500),
    st.sampled_from([":", ";", ", ", "+", "/", " "]),
    st.sampled_from([str.lower, str.upper]),
)
def test_any_spelling_of_a_mutant_is_read_back(changes, offset, separator, case):
    text = case(separator.join(f"{UBIQUITIN[at]}{at + offset}{new}" for at, new in changes.items()))
    assert parse_mutant(text, UBIQUITIN, offset) == [
        Substitution(at, UBIQUITIN[at], new) for at, new in changes.items()
    ]


@given(st.text(max_size=12) | st.text("MQIF0123:-p.*=", max_size=8))
def test_any_text_is_a_mutant_or_a_clear_error(text):
    try:
        mutated = apply_mutant(text, UBIQUITIN)
    except InputError as error:
        mutated, message = None, str(error)
    assert len(mutated) == 76 if mutated else repr(text) in message


def test_three_letter_names_and_the_wild_type():
    assert parse_mutant("p.Ile44Ala", UBIQUITIN) == parse_mutant("I44A", UBIQUITIN)
    assert apply_mutant("WT", UBIQUITIN) == apply_mutant("p.Ile44=", UBIQUITIN) == UBIQUITIN


@pytest.mark.parametrize(
    ("mutant", "words"),
    [
        ("A44G", "'A44G' has A at position 44, but the sequence has I"),
        ("G77A", "outside"),
        ("I44*", "stop"),
        ("I44A:I44G", "twice"),
    ],
)
def test_a_wrong_mutant_is_named(tiny, mutant, words):
    with pytest.raises(InputError, match=words):
        tiny.score(UBIQUITIN, ["M1A", mutant])


def test_a_scan_has_twenty_scores_for_each_position_and_agrees_with_named_mutants(tiny):
    scan = tiny.score(UBIQUITIN, offset=101)
    scores = dict(zip(scan.mutants, scan.scores, strict=True))
    assert len(scores) == 76 * 20
    assert scores["I144I"] == 0
    assert tiny.score(UBIQUITIN, ["I44A", "WT"]).scores == pytest.approx([scores["I144A"], 0], abs=1e-5)


def test_only_the_sites_needed_are_masked(tiny):
    wild_type = next(as_proteins([UBIQUITIN]))
    (task,) = Score().mutant_tasks(wild_type, tiny.config, ["I44A", "I44G", "K6R:I44W"])
    assert len(list(task.passes())) == 2
    assert len(list(Score("wildtype").task(wild_type, tiny.config).passes())) == 1


def test_pll_scores_each_mutated_sequence(tiny):
    expected = tiny.pseudo_log_likelihood(["MKTAW", "MKTAY"])
    assert tiny.score("MKTAY", ["Y5W", "WT"], "pll").scores == pytest.approx(expected, abs=1e-4)


def test_a_scan_leaves_out_unknown_residues_and_says_so(tiny):
    scan = tiny.score("MXK")
    assert {mutant[:2] for mutant in scan.mutants} == {"M1", "K3"}
    assert scan.notes == ("left out positions with no standard residue",)
