import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

from lozenge.model.attention.cpu import CpuAttention
from lozenge.model.attention.flex import BLOCK, FlexAttention
from lozenge.model.attention.reference import ReferenceAttention
from lozenge.model.packing import PackedBatch, Segment
from support import tiny_config

KINDS = ["dual_triangle", "bidirectional", "causal"]
MIXED = [(1, None), (33, None), (300, 40), (64, None), (290, None), (3, None)]
LAYOUTS = st.lists(st.tuples(st.integers(1, 400), st.none() | st.integers(1, 200)), min_size=1, max_size=5)


def batch_of(layout):
    return PackedBatch([Segment(np.zeros(length, np.uint8), band) for length, band in layout])


def case(kind, layout=MIXED, width=24, pairs=None, device="cpu"):
    config, batch = tiny_config(attention=kind, head_width=width), batch_of(layout)
    pairs = width // 2 if pairs is None else pairs
    frequencies = 10_000.0 ** (-torch.arange(pairs) / pairs)
    qkv = torch.randn(len(batch), 3, config.heads, width, generator=torch.Generator().manual_seed(0))
    return (batch, config, frequencies.to(device)), qkv.to(device)


def assert_matches_reference(backend, arguments, qkv, tolerance, rotate=True):
    expected = ReferenceAttention(*arguments)(qkv.double(), rotate)
    torch.testing.assert_close(backend(*arguments)(qkv, rotate).double(), expected, atol=tolerance, rtol=0)


def assert_gradient_matches_reference(backend, arguments, qkv, tolerance):
    upstream = torch.randn(qkv[:, 0].shape, generator=torch.Generator().manual_seed(1)).to(qkv)
    qkv.requires_grad_()
    ours, expected = (
        torch.autograd.grad(each(*arguments)(qkv, True), qkv, upstream)[0]
        for each in (backend, ReferenceAttention)
    )
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


def test_the_reference_is_two_softmaxes_side_by_side():
    arguments, qkv = case("dual_triangle", [(9, None)])
    query, key, value = qkv.double().permute(1, 2, 0, 3)
    attend = torch.nn.functional.scaled_dot_product_attention
    down = attend(query[:2], key[:2], value[:2], is_causal=True)
    up = attend(query[2:].flip(1), key[2:].flip(1), value[2:].flip(1), is_causal=True).flip(1)
    expected = torch.cat([down, up]).transpose(0, 1)
    torch.testing.assert_close(ReferenceAttention(*arguments)(qkv.double(), False), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("width", "pairs"), [(6, 3), (16, 8), (24, 12), (64, 8)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2), (torch.float16, 4e-3)]
)
def test_cpu_equals_reference(kind, width, pairs, dtype, tolerance):
    arguments, qkv = case(kind, width=width, pairs=pairs)
    for rotate in (True, False):
        assert_matches_reference(CpuAttention, arguments, qkv.to(dtype), tolerance, rotate)


@settings(max_examples=25)
@given(LAYOUTS, st.sampled_from(KINDS))
def test_cpu_equals_reference_on_any_layout(layout, kind):
    assert_matches_reference(CpuAttention, *case(kind, layout), 1e-5)


@pytest.mark.parametrize("band", [None, 100])
def test_cpu_equals_reference_across_spans(band):
    assert_matches_reference(CpuAttention, *case("dual_triangle", [(2200, band)], width=8), 1e-5)


def test_cpu_is_stable_for_large_scores():
    arguments, qkv = case("dual_triangle")
    qkv[:, :2] *= 20
    assert_matches_reference(CpuAttention, arguments, qkv, 2e-3)


def test_cpu_never_reads_the_masked_triangle():
    """Masking alone would still multiply these by zero, and get NaN."""
    arguments, qkv = case("causal", [(256, None)])
    qkv[128:, 1:] = torch.nan
    assert CpuAttention(*arguments)(qkv, True)[:128].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 5e-2)])
def test_cpu_gradient_equals_reference(kind, dtype, tolerance):
    arguments, qkv = case(kind, pairs=8)
    assert_gradient_matches_reference(CpuAttention, arguments, qkv.to(dtype), tolerance)


def test_cpu_kernel_without_wide_vectors_or_a_c_compiler():
    """numba's generic processor has the lanes and the fp32 products that AVX2 and Arm get."""
    tests = f"{__file__}::test_cpu_equals_reference_on_any_layout"
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "PATH": "", "CC": "none", "CXX": "none"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tests], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def block_sets(counts, indices):
    rows = zip(counts.flatten(), indices.flatten(0, -2), strict=True)
    return [set(row[:count].tolist()) for count, row in rows]


@settings(max_examples=25)
@given(LAYOUTS, st.sampled_from(KINDS))
def test_block_tables_equal_those_of_create_block_mask(layout, kind):
    config, batch = tiny_config(attention=kind), batch_of(layout)
    ours = FlexAttention(batch, config, torch.ones(8)).mask()
    total = ours.seq_lengths[0]
    pieces = [*layout, *[(1, None)] * (total - len(batch))]
    document = torch.cat([torch.full((length,), n) for n, (length, _) in enumerate(pieces)])
    band = torch.cat([torch.full((length,), reach or total) for length, reach in pieces])

    def definition(_, head, query, key):
        dual = torch.where(head < config.heads // 2, key <= query, key >= query)
        side = {"dual_triangle": dual, "causal": key <= query, "bidirectional": key >= 0}[kind]
        return side & (document[query] == document[key]) & ((query - key).abs() <= band[query])

    theirs = create_block_mask(definition, None, config.heads, total, total, "cpu", BLOCK)
    for table in ("kv", "full_kv", "q", "full_q"):
        tables = [
            (getattr(mask, f"{table}_num_blocks"), getattr(mask, f"{table}_indices"))
            for mask in (ours, theirs)
        ]
        assert block_sets(*tables[0]) == block_sets(*tables[1]), table
        assert all(each.is_contiguous() and each.dtype == torch.int32 for each in tables[0])


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_compiled_flex_equals_reference_and_never_recompiles(device, need):
    need(shutil.which("c++"), "a C++ compiler")
    for kind in KINDS[:2]:
        assert_matches_reference(FlexAttention, *case(kind, device=device), 1e-4)
    layouts = [
        [(3, None)],
        [(128, None)],
        [(256, None), (256, None)],
        [(1500, 256), (40, None)],
        [(5, None)] * 70,
    ]
    with torch.compiler.set_stance("fail_on_recompile"):
        for kind in KINDS:
            for layout in layouts:
                assert_matches_reference(FlexAttention, *case(kind, layout, device=device), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "dtype"), [(8, torch.float16), (64, torch.bfloat16)])
@torch.no_grad()
def test_flex_in_half_precision(width, dtype):
    arguments, qkv = case("dual_triangle", width=width, device="cuda")
    assert_matches_reference(FlexAttention, arguments, qkv.to(dtype), 4e-2)


@pytest.mark.gpu
def test_flex_gradient_equals_reference():
    assert_gradient_matches_reference(FlexAttention, *case("dual_triangle", device="cuda"), 1e-3)


@pytest.mark.parametrize("backend", [ReferenceAttention, CpuAttention])
def test_a_down_half_ignores_later_residues_and_an_up_half_earlier_ones(backend):
    arguments, qkv = case("dual_triangle", [(100, None)])
    changed = qkv.clone()
    changed[50] += 1
    moved = (backend(*arguments)(qkv, True) != backend(*arguments)(changed, True)).any(-1)
    position = torch.arange(100)[:, None].expand(100, 2)
    assert torch.equal(moved[:, :2], position >= 50)
    assert torch.equal(moved[:, 2:], position <= 50)
