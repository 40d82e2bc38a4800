import bz2
import gzip
import io
import lzma
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lozenge.model import InputError
from lozenge.model.proteins import Intake
from lozenge.server.formats.fasta import fasta_records, read_fasta
from lozenge.server.formats.text import TextInput
from support import UBIQUITIN

CLEAN = f">sp|P0CG48|UBC Ubiquitin, human\n{UBIQUITIN[:60]}\n{UBIQUITIN[60:]}\n>b\nMKTAYIAKQR\n"
DNA = "ATGGCGAAACGTCTGACCGAAGCGTAA"


def read(data):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    return list(Intake().proteins(fasta_records(TextInput(file))))


def test_a_clean_file():
    assert [(each.id, each.description, each.sequence, each.notes) for each in read(CLEAN)] == [
        ("sp|P0CG48|UBC", "Ubiquitin, human", UBIQUITIN, ()),
        ("b", "", "MKTAYIAKQR", ()),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace(">b", "\ufeff>b"),
        "\n\n; exported today\n" + CLEAN.replace(">b\n", "# second\n>b\n;note\n"),
        "My proteins\nPROTEINS\n" + CLEAN,
        CLEAN.replace("MKTAY", "mktay").replace(">b", "  > b"),
        gzip.compress(CLEAN[:50].encode()) + gzip.compress(CLEAN[50:].encode()),
        bz2.compress(CLEAN.encode()),
        lzma.compress(CLEAN.encode()),
    ],
)
def test_ordinary_ways_of_saving_give_the_clean_result(saved):
    assert read(saved) == read(CLEAN)


def test_a_file_named_gz_that_was_already_unpacked(tmp_path):
    (tmp_path / "a.fasta.gz").write_text(CLEAN)
    assert list(read_fasta(tmp_path / "a.fasta.gz")) == read(CLEAN)


@pytest.mark.parametrize(
    ("written", "sequence", "notes"),
    [
        ("MKT*", "MKT", ["removed trailing *"]),
        ("M-K.T*--", "MKT", ["removed gaps", "removed trailing *"]),
        ("1 MKT AY\u00a0W", "MKTAYW", ["removed spaces", "removed digits"]),
        ("M*KJ", "MXKX", ["replaced inner * with X", "replaced J with X"]),
        ("MBZUOX", "MBZUOX", []),
        ("m<MASK>k\n<mask>", "M<mask>K<mask>", []),
    ],
)
def test_each_change_is_noted(written, sequence, notes):
    (protein,) = read(f">a\n{written}\n")
    assert (protein.sequence, list(protein.notes)) == (sequence, notes)


def test_every_record_gets_a_distinct_id():
    proteins = read(">a\nMK\n>a\nML\n>\nMW\n>a#2\nMY\n>sequence_3\nMF\n")
    assert [each.original_id for each in proteins] == ["a", "a", "", "a#2", "sequence_3"]
    assert [each.id for each in proteins] == ["a", "a#2", "sequence_3", "a#2#2", "sequence_3#2"]


@pytest.mark.parametrize("text", [UBIQUITIN, textwrap.fill(UBIQUITIN, 30) + "*\n"])
def test_a_bare_sequence_is_one_record(text):
    assert [each.sequence for each in read(text)] == [UBIQUITIN]


@pytest.mark.parametrize(
    "sequence", ["GAGAGSGAAGGAGAGSGAAG" * 5, "M" + "ACGT" * 30, "GATTACA", "A" * 80, "CATGACTGAL" * 9]
)
def test_a_protein_rich_in_a_c_g_and_t_is_read(sequence):
    assert read(f">a\n{sequence}")[0].sequence == sequence


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (">a\nMK\n>b\n>c\nMK", r"record 2 \('b'\) is empty"),
        (">a\nMK\nT:MK", r"record 1 \('a'\) .* ':' at position 4"),
        (">a\nM<mask>K?", r"'\?' at position 4"),
        (">a\nMKß", "'ß' at position 3"),
        (">a\nMKT>b\nMK", "'>' at position 4"),
        (f">a\n{DNA}\n", "nucleotides"),
        (f">a\n{DNA.lower().replace('t', 'u')}\n", "nucleotides"),
        (f"{CLEAN}>gene\n{DNA * 3}", "record 3 .* nucleotides"),
        (f"@read\n{DNA}\n+\n{'I' * 27}\n", "FASTQ"),
        (" \n\n", "empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (">é\nMK".encode("latin-1"), "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-10], "truncated"),
        (lzma.compress(CLEAN.encode())[:-30], "truncated"),
        (f"{UBIQUITIN}\n{CLEAN}", "line 1 looks like a sequence"),
        ("SIINFEKL\nGILGFVFT\n", "no '>' header"),
        (">P1;UBC\nUbiquitin\nMQIFV*", "PIR"),
    ],
)
def test_bad_input_is_refused_with_its_cause(data, words):
    with pytest.raises(InputError, match=words):
        read(data)


def test_an_endless_record_is_refused_without_being_read():
    file = io.BytesIO(b">a\n" + b"MKTW" * 10_000_000)
    with pytest.raises(InputError, match="over the limit"):
        list(fasta_records(TextInput(file)))
    assert file.tell() < 9_000_000


WORDS = st.text("abcXYZ019_|/.%é", min_size=1, max_size=8)


@given(
    st.lists(
        st.tuples(WORDS, st.text("ACDEFGHIKLMNPQRSTVWY", max_size=90).map("M".__add__)),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 80),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n;note\n"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_what_is_written_is_read_back(records, width, line_end, pack):
    text = "".join(f">{name} about\n{textwrap.fill(sequence, width)}\n" for name, sequence in records)
    proteins = read(pack(text.replace("\n", line_end).encode()))
    assert [(each.original_id, each.sequence) for each in proteins] == records
    assert len({each.id for each in proteins}) == len(records)


@given(
    st.binary(max_size=60)
    | st.text(">\n\r MKTjx*-1:;#<é\ufeff", max_size=40)
    | st.binary(max_size=30).map(b"\x1f\x8b".__add__)
)
def test_any_bytes_give_clean_proteins_or_an_input_error(data):
    try:
        proteins = read(data)
    except InputError:
        return
    assert proteins
    assert all(
        each.sequence.isalpha() and each.sequence.isupper() and "J" not in each.sequence for each in proteins
    )
