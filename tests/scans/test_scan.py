"""`scan` gives the definition's states and gradients, by every method."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba_kernels import scan
from mamba_kernels.scans import blelloch, definition
from mamba_kernels.scans.chunked import chunked_scan
from reference import relative_error
from scan_reference import (
    METHODS,
    METHODS_AT_SCALE,
    PYTORCH_METHODS,
    TOLERANCE,
    assert_matches_loop,
    draw,
    loop,
)

every_method = pytest.mark.parametrize("method", METHODS)


def leaves(device, *values):
    return [torch.tensor(value, device=device, requires_grad=True) for value in values]


def assert_equals(actual, expected):
    torch.testing.assert_close(actual, actual.new_tensor(expected), rtol=1e-5, atol=1e-6)


@every_method
def test_initial_state_and_its_gradient(method, device):
    a, b, h0 = leaves(device, [0.5, 0.5, 0.5], [1.0, 2, 3], 4.0)
    h = scan(a, b, h0, method=method)
    h[-1].backward()
    assert_equals(h, [3, 3.5, 4.75])
    assert_equals(a.grad, [1, 1.5, 3.5])
    assert_equals(b.grad, [0.25, 0.5, 1])
    assert_equals(h0.grad, 0.125)


@every_method
def test_both_directions(method, device):
    a, b = leaves(device, [0.5, 0.25, 2, 3], [1.0, 2, 3, 4])
    assert_equals(scan(a, b, method=method), [1, 2.25, 7.5, 26.5])
    assert_equals(scan(a, b, reverse=True, method=method), [3.375, 4.75, 11, 4])


@every_method
def test_zeros_and_signs(method, device):
    a, b = leaves(device, [0.5, 0, -0.5, 0.5], [1.0, 2, 0, -1])
    h = scan(a, b, method=method)
    h.sum().backward()
    assert_equals(h, [1, 2, -1, -1.5])
    assert_equals(a.grad, [0, 0.25, 3, -1])


@every_method
def test_a_zero_gate_forgets_a_huge_state(method, device):
    a, b = leaves(device, [1.0, 1, 0, 1], [1e30, 1e30, 1, 1])
    assert_equals(scan(a, b, method=method)[2:], [1, 2])


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gates_that_underflow(method, dtype, device):
    a = torch.full((64,), -160.0, dtype=dtype, device=device).exp()
    assert_equals(scan(a, torch.full_like(a, 10), method=method), [10] * 64)


@every_method
def test_complex_gradients(method, device):
    a, b = leaves(device, [1j, 1j, 1j], [1 + 0j, 1, 1])
    h = scan(a, b, method=method)
    h.real.sum().backward()
    assert_equals(h, [1, 1 + 1j, 1j])
    assert_equals(a.grad, [0, 1 - 1j, 1 - 1j])
    assert_equals(b.grad, [-1j, 1 - 1j, 1])


@every_method
def test_lazy_conjugates_and_negations(method, device):
    a, b, h0 = draw((2, 5), torch.complex64, device)
    assert_matches_loop([a.conj(), b, h0.conj()], method)
    assert_matches_loop([a.conj().imag, b.real], method)


@every_method
def test_half_precision_accumulates_in_fp32(method, device):
    ones = torch.ones(1024, dtype=torch.bfloat16, device=device)
    h = scan(ones, ones, method=method)
    assert h.dtype == torch.bfloat16
    assert h[-1] == 1024


@every_method
@pytest.mark.parametrize("L", [0, 1, 2, 3, 31, 33, 2047, 2049])
def test_any_length(method, L, device):
    ones = torch.ones(L, device=device)
    assert_equals(scan(ones, ones, method=method), range(1, L + 1))


@pytest.mark.parametrize("method", METHODS_AT_SCALE)
@pytest.mark.parametrize("shape", [(65537,), (1, 70000, 4), (70000, 1, 4)])
def test_sizes_past_65535(method, shape, device):
    ones = torch.ones(shape, device=device)
    assert relative_error(scan(ones, ones, method=method), ones.cumsum(-1)) < 1e-5


@every_method
@pytest.mark.parametrize("shape", [(2, 0), (0, 3)])
def test_nothing_to_scan(method, shape, device):
    inputs = [torch.ones(s, device=device, requires_grad=True) for s in (shape, shape, shape[:1])]
    h = scan(*inputs, method=method)
    assert h.shape == shape
    for x, gradient in zip(inputs, torch.autograd.grad(h.sum(), inputs), strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


@every_method
@pytest.mark.parametrize(
    ("dtypes", "result"),
    [
        ((torch.bfloat16, torch.bfloat16, torch.float32), torch.bfloat16),
        ((torch.float32, torch.float16, torch.float16), torch.float32),
        ((torch.float32, torch.float32, torch.float64), torch.float64),
        ((torch.float32, torch.complex64, torch.float32), torch.complex64),
        ((torch.complex64, torch.bfloat16, torch.complex64), torch.complex64),
    ],
)
def test_mixed_dtypes(method, dtypes, result, device):
    inputs = [draw((3, 7), dtype, device)[i] for i, dtype in enumerate(dtypes)]
    assert_matches_loop(inputs, method)
    with torch.autocast(device.type, torch.float16):
        assert scan(*inputs, method=method).dtype == result


@every_method
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("poisoned", [0, 1], ids=["gate", "token"])
def test_a_nan_reaches_only_later_states_of_its_row(method, reverse, poisoned, device):
    inputs = draw((3, 21), torch.float32, device)
    clean = scan(*inputs, reverse=reverse, method=method)
    inputs[poisoned][1, 9] = torch.nan
    clean[1, slice(0, 10) if reverse else slice(9, None)] = torch.nan
    torch.testing.assert_close(scan(*inputs, reverse=reverse, method=method), clean, equal_nan=True)


@st.composite
def problems(draw_from, device):
    shape = draw_from(st.lists(st.integers(1, 3), max_size=3))
    dim = draw_from(st.integers(0, len(shape)))
    shape.insert(dim, draw_from(st.integers(1, 20)))
    torch.manual_seed(draw_from(st.integers(0, 999)))
    a, b, h0 = draw(shape, draw_from(st.sampled_from(list(TOLERANCE))), device, dim)
    if draw_from(st.booleans()):
        a, b = (x * (torch.rand(shape) > 0.3).to(device) for x in (a, b))
    for axis in draw_from(st.sets(st.integers(0, len(shape) - 1), max_size=2)):
        a = a.narrow(axis, 0, 1)

    def in_any_layout(x):
        order = draw_from(st.permutations(range(x.ndim)))
        step = draw_from(st.integers(1, 2))
        room = x.new_full([*(x.shape[axis] for axis in order), step], torch.nan)[..., -1]
        return room.permute([order.index(axis) for axis in range(x.ndim)]).copy_(x)

    inputs = [in_any_layout(x) for x in (a, b, h0)[: draw_from(st.integers(2, 3))]]
    return inputs, {"dim": dim, "reverse": draw_from(st.booleans())}


@every_method
@settings(max_examples=20)
@given(data=st.data())
def test_any_shape_layout_and_dtype(method, device, data):
    inputs, options = data.draw(problems(device))
    before = [x.clone() for x in inputs]
    assert_matches_loop(inputs, method, **options)
    assert all(map(torch.equal, inputs, before))


@every_method
def test_tokens_broadcast_too(method, device):
    a, b, h0 = draw((2, 3, 5), torch.float32, device)
    assert_matches_loop([a[:, :1], b[0], h0], method)


@pytest.mark.parametrize("method", METHODS_AT_SCALE)
def test_error_on_mamba_like_inputs(method, device):
    delta = 1e-3 * 100 ** torch.rand(4, 1, 1024, device=device)
    a = torch.exp(-delta * torch.arange(1, 17, device=device)[:, None])
    assert_matches_loop([a, delta * torch.randn_like(a)], method)


@pytest.mark.parametrize("method", PYTORCH_METHODS)
def test_a_method_runs_only_its_own_algorithm(method, monkeypatch):
    monkeypatch.setattr(definition, "ALGORITHMS", {method: definition.ALGORITHMS[method]})
    assert definition.ALGORITHMS[method].__name__ == f"{method}_scan"
    assert_matches_loop(draw((2, 9), torch.float32, "cpu"), method)


def test_options_may_come_from_numpy():
    a, b, _ = draw((3, 2), torch.float32, "cpu")
    actual = scan(a, b, dim=np.int64(0), reverse=np.True_)
    torch.testing.assert_close(actual, loop(a, b, dim=0, reverse=True))


def test_blelloch_sweeps_a_running_sum():
    levels = blelloch.up_sweep(torch.ones(4), torch.tensor([1.0, 2, 3, 4]))
    assert [b.tolist() for _, b in levels] == [[1, 2, 3, 4], [3, 7], [10]]
    entering = blelloch.down_sweep(levels, torch.tensor(0.0))
    assert [h.tolist() for h in entering] == [[0], [0, 3], [0, 1, 3, 6]]


@pytest.mark.parametrize("chunk", [1, 4, 13, 50])
def test_any_chunk_length(chunk):
    inputs = draw((2, 13), torch.float64, "cpu")
    torch.testing.assert_close(chunked_scan(*inputs, chunk), loop(*inputs))


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, mamba_kernels
a, b = torch.tensor([.5, .5, .5]), torch.tensor([1., 2, 3])
print(mamba_kernels.scan(a, b).tolist(), mamba_kernels.nn.Mamba.__name__)
mamba_kernels.scan(a, b, method="triton")
"""


def test_works_without_triton():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", WITHOUT_TRITON]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "[1.0, 2.5, 4.25] Mamba\n"
    assert "needs Triton, which is not installed" in result.stderr


@pytest.mark.triton
def test_triton_on_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        scan(torch.ones(3), torch.ones(3), method="triton")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"method": "fast"}, ValueError, "method must be one of 'auto', .* got 'fast'"),
        ({"gates": 0.5}, TypeError, "gates must be a tensor, got float"),
        ({"tokens": torch.ones(2, 3).long()}, TypeError, "tokens must have dtype .* torch.int64"),
        ({"gates": torch.ones(2)}, ValueError, r"gates must broadcast .* \(2, 3\), got \(2,\)"),
        ({"gates": torch.ones(3, device="meta")}, ValueError, "gates must be on device cpu .*meta"),
        ({"initial_state": torch.ones(3)}, ValueError, r"initial_state .* \(2,\), got \(3,\)"),
        ({"dim": 2}, ValueError, "dim must be from -2 to 1 .* got 2"),
        ({"dim": 1.0}, TypeError, "dim must be an integer, got 1.0"),
        ({"reverse": "no"}, TypeError, "reverse must be True or False, got 'no'"),
        ({"gates": torch.ones(()), "tokens": torch.ones(())}, ValueError, "an axis of time"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        scan(**{"gates": torch.ones(2, 3), "tokens": torch.ones(2, 3), **change})
