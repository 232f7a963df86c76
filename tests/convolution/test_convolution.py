"""The convolution's Triton kernels against its PyTorch form, which its contract checks."""

import pytest
import torch

from mamba_kernels.convolution.api import convolve
from mamba_kernels.convolution.definition import Convolution, definition
from reference import relative_error
from subjects import taking_kernels

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def _kernels():
    with taking_kernels(True):
        yield


def draw(device, batch, dim, L, W=4, bias=True, history=False, offsets=None, time_last=True):
    sequences = batch if offsets is None else len(offsets) - 1
    x = torch.randn(dim, batch, L).transpose(0, 1) if time_last else torch.randn(batch, L, dim).mT
    tensors = (
        x,
        torch.randn(dim, W),
        torch.randn(dim) if bias else None,
        torch.randn(sequences, dim, W) if history else None,
    )
    leaves = [None if x is None else x.to(device).requires_grad_() for x in tensors]
    return Convolution(*leaves, None if offsets is None else torch.tensor(offsets, device=device))


def with_gradients(u, c, du):
    return u, *torch.autograd.grad(u, [x for x in c[:4] if x is not None], du.to(u.dtype))


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [
        ((2, 11, 300), {}, torch.float32),
        ((2, 11, 300), {}, torch.bfloat16),
        ((2, 70, 37), {"time_last": False, "history": True, "bias": False}, torch.float16),
        ((3, 130, 1), {"history": True}, torch.float32),
        ((2, 3, 2), {"history": True, "W": 7}, torch.float32),
        ((1, 3, 5), {"history": True, "W": 1}, torch.float32),
        ((1, 9, 300), {"offsets": [0, 0, 1, 3, 255, 257, 300, 300]}, torch.float32),
        ((1, 9, 70), {"offsets": [0, 2, 2, 69, 70], "history": True}, torch.float32),
    ],
)
def test_kernels_match_pytorch(device, shape, options, dtype):
    c = draw(device, *shape, **options)
    c = c._replace(x=c.x.to(dtype))
    exact = Convolution(*[None if x is None else x.double() for x in c[:4]], c.cu_seqlens)
    du = torch.randn(shape, device=device).to(dtype)
    actual = with_gradients(convolve(c), c, du)
    expected = with_gradients(definition(exact)[0], exact, du)
    for value, wanted in zip(actual, expected, strict=True):
        assert relative_error(value, wanted) <= max(1e-6, 2 * torch.finfo(dtype).eps)
    again = with_gradients(convolve(c), c, du)
    assert all(map(torch.equal, actual, again))


@pytest.mark.sanitizer
@pytest.mark.parametrize("offsets", [[-9, 2, 99], [50, 40, 30], [0, -(2**40), 2**40]])
def test_malformed_offsets_read_nothing_outside(device, offsets):
    c = draw(device, 1, 3, 20, history=True, offsets=offsets)
    surrounded = torch.nn.functional.pad(c.x, (8, 8), value=torch.nan)
    c = c._replace(x=surrounded[..., 8:-8])
    u = convolve(c)
    assert all(x.isfinite().all() for x in with_gradients(u, c, torch.ones_like(u)))


def test_a_nan_crosses_no_boundary(device):
    c = draw(device, 1, 9, 70, offsets=[0, 5, 9, 70], history=True)
    poison = torch.zeros_like(c.x)
    poison[..., 5:9] = torch.nan
    c = c._replace(x=c.x + poison)
    u, dx, *_ = with_gradients(convolve(c), c, poison + 1)
    assert torch.equal(u.isnan(), poison.isnan()) and torch.equal(dx.isnan(), poison.isnan())
