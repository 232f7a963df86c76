"""Bad input gets an error that names the argument, what was expected and what came."""

import pytest
import torch

from mamba_kernels import selective_scan
from reference import assert_all_close, draw, expected_results, ours, outputs_and_gradients
from selective_methods import every_method

MALFORMED_OFFSETS = [[1, 3, 8], [0, 3, 7], [0, 3, 9], [0, 5, 3, 8], [0, -2, 8], [0, 2**30, 8]]


def zeros(*shape, **keywords):
    return torch.zeros(shape, **keywords)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("u", zeros(4, 5), ValueError, r"u must .*\(batch, dim, L\).*got \(4, 5\)"),
        ("u", zeros(2, 5, 4), ValueError, r"u must .*got \(2, 5, 4\).*u.transpose\(1, 2\)"),
        ("u", zeros(2, 4, 5, dtype=torch.int64), TypeError, "u must .*float32.*got torch.int64"),
        ("u", zeros(2, 4, 5, dtype=torch.cfloat), TypeError, "u must .*got torch.complex64"),
        ("u", [1.0], TypeError, "u must be a tensor, got list"),
        ("delta", zeros(2, 4, 1), ValueError, r"delta must .*\(2, 4, 5\), got \(2, 4, 1\)"),
        ("delta", None, TypeError, "delta must be a tensor, got NoneType"),
        ("A", zeros(4), ValueError, r"A must .*\(dim, N\).*got \(4,\)"),
        ("A", zeros(3, 4), ValueError, r"A must .*dim = 4.*got \(3, 4\)"),
        ("B", zeros(2, 5, 3), ValueError, r"B must .*\(2, 3, 5\).*got \(2, 5, 3\).*B.transpose"),
        ("B", zeros(2, 3, 3, 5), ValueError, "B must .*divides dim = 4, got 3"),
        ("B", zeros(4, 3, dtype=torch.cfloat), TypeError, "B must .*got torch.complex64"),
        ("C", zeros(2, 0, 3, 5), ValueError, "C must .*divides dim = 4, got 0"),
        ("C", zeros(1, 3, 5), ValueError, r"C must .*got \(1, 3, 5\)"),
        ("C", zeros(3, 4), ValueError, r"C must .*\(4, 3\).*got \(3, 4\)"),
        ("D", zeros(4, 1), ValueError, r"D must .*\(4,\), got \(4, 1\)"),
        ("z", zeros(2, 5, 4), ValueError, r"z must .*\(2, 4, 5\), got \(2, 5, 4\)"),
        ("delta_bias", zeros(1), ValueError, r"delta_bias must .*\(4,\), got \(1,\)"),
        ("delta_softplus", zeros(4), TypeError, "delta_softplus must be True or False, got Tensor"),
        ("return_last_state", "no", TypeError, "return_last_state must be True or False, got str"),
        ("initial_state", zeros(4, 3), ValueError, r"initial_state must .*\(2, 4, 3\), got"),
        ("initial_state", zeros(2, 4, 3, dtype=torch.cfloat), TypeError, "initial_state must"),
        ("cu_seqlens", torch.tensor([0, 5]), ValueError, "u must have batch 1 when cu_seqlens"),
        ("rule", "euler", ValueError, "rule must be one of 'mamba', 'zoh', got 'euler'"),
        ("method", "cuda", ValueError, "method must be one of .*'triton', got 'cuda'"),
    ],
)
def test_a_bad_argument(name, value, error, message):
    with pytest.raises(error, match=message):
        selective_scan(**draw(2, 4, 3, 5) | {name: value})


@pytest.mark.parametrize(
    "name", ["delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state", "cu_seqlens"]
)
def test_mixed_devices(name, device):
    arguments = draw(1, 4, 3, 5, offsets=[0, 5], device=device)
    with pytest.raises(ValueError, match=f"{name} must be on device {device}.*got meta"):
        selective_scan(**arguments | {name: arguments[name].to("meta")})


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (zeros(2, 3, 5), ValueError, r"B must .*2L\) = \(2, 3, 10\).*got \(2, 3, 5\)"),
        (zeros(2, 3, 5, dtype=torch.cfloat), TypeError, r"varying B must be real.*view_as_real"),
    ],
)
def test_a_varying_B_beside_a_complex_A(value, error, message):
    with pytest.raises(error, match=message):
        selective_scan(**draw(2, 4, 3, 5, complex_A=True) | {"B": value})


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ([0, 8], TypeError, "cu_seqlens must be a tensor, got list"),
        (torch.tensor([0.0, 8]), TypeError, "cu_seqlens must .*int32 or int64, got torch.float32"),
        (torch.tensor([[0, 8]]), ValueError, r"cu_seqlens must have one axis, got shape \(1, 2\)"),
        (torch.tensor([8]), ValueError, "cu_seqlens must .*0 to L = 8, got 1 of them"),
        (torch.tensor([0, 3, 8]), ValueError, r"initial_state must .*\(sequences, dim, N\)"),
    ],
)
def test_offsets_of_the_wrong_kind(value, error, message):
    with pytest.raises(error, match=message):
        selective_scan(**draw(1, 4, 3, 8), cu_seqlens=value)


@every_method
@pytest.mark.parametrize("offsets", MALFORMED_OFFSETS, ids=str)
def test_malformed_offsets_on_the_cpu_raise(method, offsets, device):
    arguments = draw(1, 4, 3, 8, options=(), device=device)
    with pytest.raises(ValueError, match="cu_seqlens must (run from 0 to L = 8|never decrease)"):
        selective_scan(**arguments, cu_seqlens=torch.tensor(offsets), method=method)


@pytest.mark.triton
@pytest.mark.sanitizer
def test_malformed_offsets_that_the_host_does_not_read_give_nan(device, monkeypatch):
    if device.type == "cpu":  # Hand them over unread, as if they were on a GPU.
        monkeypatch.setattr("mamba_kernels.selective.ops.offsets_for_kernel", lambda x: x)
    for offsets in MALFORMED_OFFSETS if device.type == "cuda" else MALFORMED_OFFSETS[1:4:2]:
        arguments = draw(1, 4, 3, 8, offsets=offsets, device=device)
        results = outputs_and_gradients(ours("triton"), arguments)
        dD = results.pop("dD")  # The skip connection goes round the states, so this may be right.
        if not dD.isnan().all():
            whole = expected_results(draw(1, 4, 3, 8, offsets=[0] * (len(offsets) - 1) + [8]))
            assert_all_close({"dD": dD}, {"dD": whole["dD"]})
        for name, result in results.items():
            assert result.isnan().all(), f"{name} for {offsets}"


@pytest.mark.triton
def test_triton_refuses_to_round_float64(device):
    arguments = draw(2, 4, 3, 5, device=device)
    with pytest.raises(TypeError, match="A must have at most single precision.*got torch.float64"):
        selective_scan(**arguments | {"A": arguments["A"].double()}, method="triton")


@pytest.mark.triton
def test_triton_on_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="GPU.*TRITON_INTERPRET=1"):
        selective_scan(**draw(2, 4, 3, 5), method="triton")
