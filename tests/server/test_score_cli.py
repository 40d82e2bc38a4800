import csv
import io
from pathlib import Path

import pytest
from matplotlib.image import imread

from support import UBIQUITIN, fasta

CLEAN = "name,mutant,DMS_score\n#1,I44A,-1.5\nsecond,K6R:K48R,0.25\n"


@pytest.fixture
def score(run, tiny_flags):
    Path("wild.fasta").write_text(fasta({"ub": UBIQUITIN}))

    def invoke(table, *flags):
        if table is not None:
            Path("assay.csv").write_bytes(table.encode())
        return run("score", "wild.fasta", *(["--mutants", "assay.csv"] if table else []), *flags, *tiny_flags)

    return invoke


def rows_of(text):
    return list(csv.reader(io.StringIO(text)))


def test_the_tables_columns_and_order_are_kept(score, tiny):
    assert score(CLEAN, "-o", "out.csv").status == 0
    header, *rows = rows_of(Path("out.csv").read_text())
    assert [header[:-1], *(row[:-1] for row in rows)] == rows_of(CLEAN)
    assert header[-1] == "score"
    assert [float(row[-1]) for row in rows] == pytest.approx(
        tiny.score(UBIQUITIN, ["I44A", "K6R:K48R"]).scores, abs=1e-5
    )


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        "\ufeffAssay of ubiquitin,,\n,,\n" + CLEAN.replace("\nsecond", "\n\n,,\nsecond"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("\n", ";;\n"),
        CLEAN.replace(",", ", "),
        CLEAN.upper(),
        CLEAN.lower(),
    ],
)
def test_tables_as_people_save_them(score, saved):
    assert score(saved).out.lower() == score(CLEAN).out.lower()


def test_no_cell_runs_as_a_formula_and_no_column_is_overwritten(score):
    header, row = rows_of(score('mutant,score,=head,b,c,d\nI44A,-1.5,=1+1,@SUM(A1),-2+3,"-0,5"\n').out)
    assert header == ["mutant", "score", "'=head", "b", "c", "d", "lozenge_score"]
    assert row[:-1] == ["I44A", "-1.5", "'=1+1", "'@SUM(A1)", "'-2+3", "-0,5"]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("mutant\nA44G\n", "'A44G' has A at position 44, but the sequence has I"),
        ("change,value\nI44A,1\n", "no column named 'mutant'"),
        ("mutant,value\nI44A,1,5\n", "line 2"),
        ('mutant,note\nI44A,"open\nK6R,x\n', "unclosed quote"),
        ("mutant\n", "no rows"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(score, table, words):
    assert words in score(table, "-o", "out.csv").err
    assert not Path("out.csv").exists()


def test_a_stop_codon_is_named_by_its_row_or_left_without_a_score(score, tiny):
    table = "mutant\nI44A\nK6*\nK6R\n"
    assert "1 of 3 rows cannot be scored: in row 2" in score(table).err
    outcome = score(table, "--skip-invalid")
    assert "1 of 3 rows got no score" in outcome.err
    first, stop, last = (row[1] for row in rows_of(outcome.out)[1:])
    assert stop == ""
    assert [float(first), float(last)] == pytest.approx(
        tiny.score(UBIQUITIN, ["I44A", "K6R"]).scores, abs=1e-5
    )
    assert score(table, "--skip-invalid", "--offset", "3").status


def test_offset_and_column(score):
    assert (
        rows_of(score("change\nI144A\n", "--offset", 101, "--column", "change").out)[1][1]
        == rows_of(score(CLEAN).out)[1][3]
    )


def test_a_scan_is_the_same_as_a_job_on_stdout_and_with_a_plot(score, tiny):
    score(None, "-o", "job.csv")
    expected = tiny.score(UBIQUITIN)
    for text in (Path("job.csv").read_text(), score(None).out, score(None, "--plot", "map.png").out):
        header, *rows = rows_of(text)
        assert (header, [row[1] for row in rows]) == (["id", "mutant", "score"], expected.mutants)
        assert [float(row[2]) for row in rows] == pytest.approx(expected.scores, abs=1e-5)
    picture = imread("map.png")
    assert (picture[..., 0] - picture[..., 2] > 0.2).mean() > 0.01  # red cells


def test_pll_scores_a_tables_whole_sequences(score, tiny):
    sequences = [UBIQUITIN[:30], UBIQUITIN[:10] + UBIQUITIN[12:30]]
    rows = rows_of(score("\n".join(["mutated_sequence", *sequences]), "--method", "pll").out)[1:]
    assert [float(row[1]) for row in rows] == pytest.approx(tiny.pseudo_log_likelihood(sequences), abs=1e-4)
