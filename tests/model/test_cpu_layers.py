import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lozenge.model.cpu_layers import WholeProjection
from lozenge.model.kernels.vectors import HAS_WHOLE_DOT
from lozenge.model.network import Norm, Projection

DTYPES = [torch.int16, torch.int8] if HAS_WHOLE_DOT else [torch.int16]
# Relative, of a result that is added to the fp32 stream.
ERRORS = {torch.int16: 4e-4, torch.int8: 2e-2}


def filled(module):
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_()
    return module


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=20)
@given(st.integers(1, 700), st.sampled_from([32, 96, 320, 1280]), st.integers(1, 3), st.booleans())
def test_a_whole_number_product_equals_the_plain_one(dtype, rows, features, panels, normalised):
    plain, norm = filled(Projection(features, 32 * panels)), filled(Norm(features)) if normalised else None
    x = torch.randn(rows, features) * torch.logspace(-3, 3, rows)[:, None] + 0.5
    stream = torch.randn(rows + 1, 32 * panels)
    expected, beyond = plain(norm(x) if norm else x, stream[:-1]), stream[-1].clone()
    found = WholeProjection(plain, dtype, norm)(x, stream[:-1])
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2 * ERRORS[dtype]
    assert torch.equal(stream[-1], beyond)


def test_the_largest_possible_sums_do_not_overflow():
    """Rows that equal the weights' own meet the bound on norms, and spikes that on single values."""
    plain = filled(Projection(5120, 32))
    plain.weight[0], plain.weight[1], plain.weight[2:4] = 1, -1, 0
    plain.weight[2, [0, 32]], plain.weight[3, [0, 32]] = 1.0, -1.0
    found = WholeProjection(plain, torch.int16, None)(plain.weight, torch.zeros(32, 32))
    torch.testing.assert_close(found, plain(plain.weight), rtol=2e-3, atol=0.5)


def test_the_fused_gelu_equals_torchs():
    plain = Projection(32, 32, gelu=True).requires_grad_(False)
    plain.weight.copy_(torch.eye(32))
    plain.bias.zero_()
    x = torch.cat([torch.linspace(-8, 8, 401), torch.tensor([-1e4, 1e4])])[:, None].repeat(1, 32)
    found = WholeProjection(plain, torch.int16, None)(x, torch.zeros_like(x))
    torch.testing.assert_close(found, plain(x), rtol=2e-4, atol=5e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_row_stays_so_and_spoils_no_other(dtype, value):
    whole, x = WholeProjection(filled(Projection(96, 32, gelu=True)), dtype, None), torch.randn(5, 96)
    x[1] = 0
    before = whole(x)
    x[2, 7] = value
    after = whole(x)
    assert not after[2].isfinite().all()
    assert torch.equal(after[[0, 1, 3, 4]], before[[0, 1, 3, 4]])


def test_loading_leaves_torchs_threads_as_they_were_set():
    code = """
import torch, lozenge.model
torch.set_num_threads(1)
lozenge.model.load().embed("MK")
print(torch.get_num_threads())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"


SKYLAKE = {
    "NUMBA_CPU_NAME": "skylake-avx512",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512dq",
}


# numba's generic processor takes the path of AVX2 and Arm. Skylake has AVX-512 without its dot products.
@pytest.mark.parametrize("processor", [{"NUMBA_CPU_NAME": "generic"}, *[SKYLAKE] * HAS_WHOLE_DOT])
def test_the_product_without_its_own_instructions_and_on_three_threads(processor):
    test = f"{__file__}::test_a_whole_number_product_equals_the_plain_one"
    threads = {"NUMBA_NUM_THREADS": "3", "OMP_NUM_THREADS": "3", "MKL_DYNAMIC": "false"}
    env = os.environ | processor | threads
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
