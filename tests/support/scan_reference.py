"""The first-order scan's oracle, a float64 loop under autograd, and comparisons against it."""

import pytest
import torch

from mamba_kernels import scan

PYTORCH_METHODS = ["sequential", "blelloch", "heinsen", "chunked"]
TRITON = pytest.param("triton", marks=pytest.mark.triton)
METHODS = [*PYTORCH_METHODS, TRITON, "auto"]
# For sizes that would take the interpreter minutes.
METHODS_AT_SCALE = [*PYTORCH_METHODS, pytest.param("triton", marks=pytest.mark.gpu), "auto"]

# Relative L2 error. In half precision, a gradient of the gates rounds three times.
TOLERANCE = {
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
}


def loop(a, b, h0=None, *, dim=-1, reverse=False):
    a, b = torch.broadcast_tensors(a, b)
    steps = list(zip(a.unbind(dim), b.unbind(dim), strict=True))
    h, states = 0 if h0 is None else h0, []
    for a_t, b_t in reversed(steps) if reverse else steps:
        h = a_t * h + b_t
        states.append(h)
    return torch.stack(states[::-1] if reverse else states, dim)


def draw(shape, dtype, device, dim=-1, *, smallest=0.0):
    """Gates of any sign or phase with sizes in [smallest, 1], tokens and an initial state."""
    wide = torch.promote_types(dtype, torch.float32)
    a = torch.randn(shape, dtype=wide).sgn() * torch.empty(shape).uniform_(smallest, 1)
    b = torch.randn(shape, dtype=wide)
    h0 = torch.randn_like(b.select(dim, 0))
    return [x.to(device, dtype) for x in (a, b, h0)]


def widest(x):
    return x.detach().cpu().to(torch.promote_types(x.dtype, torch.float64))


def assert_matches_loop(inputs, method, **options):
    """The states and every gradient, for a random gradient of the states."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    exact_inputs = [widest(x) for x in (*torch.broadcast_tensors(*inputs[:2]), *inputs[2:])]
    exact_inputs = [x.requires_grad_() for x in exact_inputs]
    h, exact_h = scan(*inputs, method=method, **options), loop(*exact_inputs, **options)
    dh = torch.randn(h.shape, dtype=h.dtype).to(h.device)
    actual = h, *torch.autograd.grad(h, inputs, dh)
    expected = exact_h, *torch.autograd.grad(exact_h, exact_inputs, widest(dh))
    assert h.shape == exact_h.shape
    for name, x, terms in zip(["h", "da", "db", "dh0"], actual, expected, strict=False):
        # A broadcast input's gradient is a sum, which may cancel: its error scales with its terms.
        error = (widest(x) - terms.sum_to_size(x.shape)).norm()
        scale = terms.abs().sum_to_size(x.shape).norm()
        assert error <= max(TOLERANCE[x.dtype], TOLERANCE[h.dtype]) * scale, name
