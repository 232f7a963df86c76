"""Shapes that fill no tile, for every Triton kernel. With the other tests marked `sanitizer`:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m pytest -m sanitizer

Without that variable, a stray access lands in PyTorch's own pool and goes unseen.
"""

import pytest
import torch

from mamba_kernels import scan
from reference import assert_all_close, assert_matches_reference, draw, map_tensors

pytestmark = [pytest.mark.sanitizer, pytest.mark.triton]


@pytest.mark.parametrize(
    ("sizes", "keywords"),
    [
        ((1, 5, 3, 37), {}),
        ((1, 6, 17, 7), {"B": 2, "C": "fixed", "rule": "zoh", "dtype": torch.bfloat16}),
        pytest.param((1, 4, 3, 71), {"offsets": [0, 0, 1, 34, 34, 71, 71]}, marks=pytest.mark.gpu),
        pytest.param((1, 3, 3, 7), {"complex_A": True}, marks=pytest.mark.gpu),
        pytest.param((3, 67, 3, 131), {}, marks=pytest.mark.gpu),
        pytest.param((1, 3, 3, 2051), {}, marks=pytest.mark.gpu),
    ],
    ids=["plain", "grouped", "packed", "complex", "many channels", "long"],
)
def test_selective_scan(sizes, keywords, device):
    assert_matches_reference(draw(*sizes, **keywords, device=device), "triton")


@pytest.mark.parametrize(
    ("shape", "dim", "reverse"),
    [
        ((3, 37), 1, False),
        ((2, 19, 5), 1, True),
        pytest.param((3, 70001), 1, True, marks=pytest.mark.gpu),
        pytest.param((1, 9001, 3), 1, False, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_first_order_scan(shape, dim, reverse, device):
    tensors = {
        "gates": torch.rand(shape, device=device),
        "tokens": torch.randn(shape, device=device),
    }
    tensors["initial_state"] = torch.randn_like(tensors["tokens"].select(dim, 0))
    dstates = torch.randn(shape, device=device)

    def run(method, tensors):
        leaves = map_tensors(lambda x: x.detach().requires_grad_(), tensors)
        states = scan(**leaves, dim=dim, reverse=reverse, method=method)
        gradients = torch.autograd.grad(states, list(leaves.values()), dstates.to(states))
        return dict(enumerate((states, *gradients)))

    expected = run("blelloch", map_tensors(lambda x: x.double().cpu(), tensors))
    assert_all_close(run("triton", tensors), expected)
