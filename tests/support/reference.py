"""The oracle for the selective scan: a float64 loop, Mamba-like inputs, and the comparison.

The loop shares no code with the package. Arguments travel as a dict of `selective_scan`'s keywords.
"""

import math
from itertools import pairwise

import torch

from mamba_kernels import selective_scan

# Relative L2 error. Half precision is computed in fp32 and rounded once, so one unit in the last
# place bounds it, even in Triton's interpreter, which rounds bf16 towards zero.
TOLERANCE = {
    torch.float64: 1e-10,
    torch.complex128: 1e-10,
    torch.float32: 1e-5,
    torch.complex64: 1e-5,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}
OPTIONS = ("D", "z", "delta_bias", "delta_softplus", "initial_state")


def draw(
    batch,
    dim,
    N,
    L,
    *,
    B="varying",
    C="varying",
    options=OPTIONS,
    offsets=None,
    complex_A=False,
    rule="mamba",
    dtype=torch.float32,
    device="cpu",
    seed=0,
):
    """Signed inputs on Mamba's scales. B and C are "fixed", "varying" or a number of groups.

    `dtype` is that of the activations. Parameters and states are fp32, or float64 when it is.
    """
    generator = torch.Generator().manual_seed(seed)
    weight = torch.promote_types(dtype, torch.float32)
    state = weight.to_complex() if complex_A else weight

    def normal(*shape, dtype):
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, generator=generator, dtype=wide).to(dtype)

    def matrix(form):
        if form == "fixed":
            return normal(dim, N, dtype=state)
        groups = () if form == "varying" else (form,)
        return normal(batch, *groups, N, 2 * L if complex_A else L, dtype=dtype)

    # Steps are log-uniform in [0.001, 1], so that gates run from nearly 0 to nearly 1.
    step = torch.exp(math.log(1e-3) * torch.rand(batch, dim, L, generator=generator))
    delta = step.expm1().log() if "delta_softplus" in options else step
    A = -torch.arange(1, N + 1) * torch.exp(0.3 * normal(dim, N, dtype=weight))
    if complex_A:
        A = torch.complex(A, 3 * normal(dim, N, dtype=weight))
    bias = normal(dim, dtype=weight)
    sequences = batch if offsets is None else len(offsets) - 1
    optional = {
        "D": normal(dim, dtype=weight),
        "z": normal(batch, dim, L, dtype=dtype),
        "delta_bias": bias if "delta_softplus" in options else 0.01 * bias.abs(),
        "delta_softplus": True,
        "initial_state": normal(sequences, dim, N, dtype=state),
    }
    arguments = {
        "u": normal(batch, dim, L, dtype=dtype),
        "delta": delta.to(dtype),
        "A": A,
        "B": matrix(B),
        "C": matrix(C),
        **{name: optional[name] for name in options},
        "rule": rule,
    }
    if offsets is not None:
        arguments["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32)
    return map_tensors(lambda tensor: tensor.to(device), arguments)


def map_tensors(function, arguments):
    return {
        name: function(value) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }


def is_differentiable(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def in_float64(tensor):
    """On the CPU, where a loop of small operations is quickest."""
    if is_differentiable(tensor):
        return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float64))
    return tensor.cpu()


def reference_scan(**arguments):
    """(out, last_state) in float64 on the CPU, one step at a time. Differentiable."""
    return _loop(**map_tensors(in_float64, arguments))


def _loop(
    u,
    delta,
    A,
    B,
    C,
    D=None,
    z=None,
    delta_bias=None,
    delta_softplus=False,
    initial_state=None,
    cu_seqlens=None,
    rule="mamba",
):
    batch, dim, L = u.shape
    if delta_bias is not None:
        delta = delta + delta_bias[:, None]
    if delta_softplus:
        delta = torch.logaddexp(delta, torch.zeros_like(delta))
    Bs, Cs = (_each_step(matrix, dim, L, A.is_complex()) for matrix in (B, C))
    us, deltas = u[:, :, None].unbind(-1), delta[:, :, None].unbind(-1)

    offsets = [0, L] if cu_seqlens is None else cu_seqlens.tolist()
    ys, last_states = [u[:, :, :0]], []
    for sequence, (start, end) in enumerate(pairwise(offsets)):
        h = A.new_zeros(batch, *A.shape)
        if initial_state is not None:
            h = h + initial_state[sequence * batch : (sequence + 1) * batch]
        for t in range(start, end):
            weight = deltas[t] if rule == "mamba" else _held(deltas[t], A)
            h = torch.exp(deltas[t] * A) * h + weight * Bs[t] * us[t]
            y = (Cs[t] * h).sum(-1, keepdim=True)
            ys.append(2 * y.real if A.is_complex() else y)
        last_states.append(h)

    out = torch.cat(ys, dim=-1)
    if D is not None:
        out = out + D[:, None] * u
    if z is not None:
        out = out * z * torch.sigmoid(z)
    return out, torch.cat(last_states)


def _held(delta, A):
    """The integral of exp(s A) from 0 to delta."""
    x = delta * A
    tiny = x.abs() < 1e-4
    series = delta * (1 + x / 2 + x**2 / 6 + x**3 / 24)
    return torch.where(tiny, series, torch.expm1(x) / torch.where(tiny, 1, A))


def _each_step(matrix, dim, L, is_complex):
    """B or C at each step, broadcasting against (batch, dim, N)."""
    if matrix.ndim == 2:
        return [matrix] * L
    if is_complex:
        matrix = matrix[..., 0::2] + 1j * matrix[..., 1::2]
    if matrix.ndim == 3:
        return matrix[:, None].unbind(-1)
    return matrix.repeat_interleave(dim // matrix.shape[1], dim=1).unbind(-1)


def ours(method):
    """`selective_scan` by one method, called as `reference_scan` is."""
    return lambda **arguments: selective_scan(**arguments, return_last_state=True, method=method)


def outputs_and_gradients(function, arguments, *, through_last_state=True):
    """{"out", "last_state", "du", "ddelta", ...} for seeded random output gradients."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in arguments.items()
        if is_differentiable(value)
    }
    out, last_state = function(**{**arguments, **leaves})
    outputs = [out, last_state] if through_last_state else [out]
    generator = torch.Generator().manual_seed(1)
    weights = [_random_gradient(output, generator) for output in outputs]
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    gradients = torch.autograd.grad(
        [outputs[index] for index in live],
        list(leaves.values()),
        [weights[index] for index in live],
        materialize_grads=True,
    )
    named = {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {"out": out.detach(), "last_state": last_state.detach(), **named}


def _random_gradient(output, generator):
    """Multiples of 1/16, which every dtype holds exactly: both sides get the same numbers."""
    parts = torch.randint(-32, 33, (2, *output.shape), generator=generator, dtype=torch.int8) / 16
    gradient = torch.complex(*parts) if output.is_complex() else parts[0]
    return gradient.to(output.device, output.dtype)


def relative_error(actual, expected):
    """Relative L2 error; absolute where the expected value is all zero."""
    actual, expected = in_float64(actual.detach()), in_float64(expected.detach())
    scale = torch.linalg.vector_norm(expected).item() or 1.0
    return torch.linalg.vector_norm(actual - expected).item() / scale


def assert_all_close(actual, expected, tolerance=None, *, floor=0.0):
    """Compare two dicts of tensors, each within `tolerance`, or else that of its own dtype.

    No bound is tighter than `floor`.
    """
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert value.shape == expected[name].shape, f"{name} has shape {tuple(value.shape)}"
        error = relative_error(value, expected[name])
        bound = max(tolerance or TOLERANCE[value.dtype], floor)
        assert error <= bound, f"{name}: relative error {error:.2e} is over {bound:.0e}"


def expected_results(arguments, **keywords):
    return outputs_and_gradients(reference_scan, map_tensors(in_float64, arguments), **keywords)


def assert_matches_reference(arguments, method="auto", tolerance=None, *, floor=0.0):
    """The outputs and every gradient agree with the float64 loop."""
    actual = outputs_and_gradients(ours(method), arguments)
    assert actual["out"].dtype == arguments["u"].dtype
    assert actual["last_state"].dtype not in (torch.float16, torch.bfloat16)
    assert_all_close(actual, expected_results(arguments), tolerance, floor=floor)
