"""A small version of the dual-triangle paper's argmax probe."""

import pytest
import torch

from support import ROOT

LENGTH = 12


@pytest.fixture
def accuracy(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from paper_argmax import accuracy

    threads = torch.get_num_threads()
    yield lambda attention, condition: accuracy(attention, condition, seed=0, length=LENGTH, steps=250)
    torch.set_num_threads(threads)


def test_triangles_find_a_position_that_bidirectional_attention_needs_to_be_told(accuracy):
    assert accuracy("dual_triangle", "no positions") > 70
    assert accuracy("bidirectional", "learned positions") > 70
    # Ties go to the first position, so a blind guess does a little better than one in LENGTH.
    assert accuracy("bidirectional", "no positions") < 25
    assert accuracy("dual_triangle", "random labels") < 12
