"""The selective scan on known values, and on the inputs that trip other scan libraries."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mamba_kernels import selective_scan, selective_scan_fn
from mamba_kernels.selective import definition
from mamba_kernels.selective.checks import check_inputs
from mamba_kernels.selective.chunked import passes as chunked
from mamba_kernels.selective.inputs import Given, Inputs
from reference import (
    OPTIONS,
    assert_all_close,
    assert_matches_reference,
    draw,
    map_tensors,
    ours,
    outputs_and_gradients,
    reference_scan,
)
from selective_methods import (
    IN_PYTORCH,
    SLOW_TRITON,
    cases,
    every_fast_method,
    every_method,
    floor,
    recomputing_methods,
    shortest_chunks,
)


def counter(L, device, batch=1, dim=1, dtype=torch.float32):
    """A = 0 and delta = u = B = C = 1, so that out[t] = t + 1."""
    u, delta, B, C = (
        torch.ones(batch, rows, L, device=device, dtype=dtype) for rows in (dim, dim, 1, 1)
    )
    return {"u": u, "delta": delta, "A": torch.zeros(dim, 1, device=device), "B": B, "C": C}


def assert_values(actual, expected, method):
    expected = torch.as_tensor(expected, dtype=actual.dtype, device=actual.device)
    tolerance = floor(method) or 1e-6
    torch.testing.assert_close(actual, expected.expand_as(actual), rtol=tolerance, atol=tolerance)


def test_upstream_name_and_positional_order(device):
    arguments = draw(2, 4, 3, 5, options=OPTIONS[:4], device=device)
    names = ["u", "delta", "A", "B", "C", "D", "z", "delta_bias", "delta_softplus"]
    positional = [arguments[name] for name in names]
    out, last_state = selective_scan_fn(*positional, np.True_)
    expected = reference_scan(**arguments)
    assert_all_close({"out": out, "h": last_state}, {"out": expected[0], "h": expected[1]})
    assert torch.equal(selective_scan_fn(*positional), out)


def test_the_oracle_itself():
    arguments = counter(3, "cpu") | {"u": torch.tensor([[[1.0, 2, 3]]])}
    arguments["A"] = torch.tensor([[math.log(0.5)]])
    assert_values(reference_scan(**arguments)[0], [1, 2.5, 4.25], "sequential")


@every_method
def test_initial_state_and_gradients_through_the_last(method, device):
    arguments = counter(3, device)
    arguments["A"] = torch.tensor([[math.log(0.5)]], device=device, requires_grad=True)
    u = arguments["u"] = torch.tensor([[[1.0, 2, 3]]], device=device, requires_grad=True)
    h0 = torch.full((1, 1, 1), 4.0, device=device, requires_grad=True)
    out, last_state = ours(method)(**arguments, initial_state=h0)
    last_state.sum().backward()
    assert_values(out, [3, 3.5, 4.75], method)
    assert_values(u.grad, [0.25, 0.5, 1], method)
    assert_values(h0.grad, 0.125, method)
    assert_values(arguments["A"].grad, 0.5 * (1 + 1.5 + 3.5), method)  # the sum of a da


@every_fast_method
def test_gates_that_underflow(method, device):
    arguments = counter(64, device)
    arguments |= {"A": arguments["A"] - 16, "delta": 10 * arguments["delta"]}
    results = outputs_and_gradients(ours(method), arguments)
    assert_values(results["out"], 10, method)
    assert all(result.isfinite().all() for result in results.values())


@every_method
def test_zeros_signs_and_growing_gates(method, device):
    arguments = draw(1, 4, 3, 8, options=(), device=device)
    arguments["u"][..., ::3] = 0
    arguments["delta"][..., 1::4] = 0
    arguments["delta"][..., 2] *= -1
    arguments["A"][0], arguments["A"][1] = 0, 0.5
    assert_matches_reference(arguments, method, floor=floor(method))


@every_method
def test_softplus_and_gate_far_from_zero(method, device):
    arguments = draw(1, 4, 3, 5, device=device)
    arguments["delta"][0, 0] = torch.tensor([-100.0, -20, 19, 21, 100])
    arguments["z"][0, 1] = torch.tensor([-200.0, -90, 0, 20, 90])
    assert_matches_reference(arguments, method, floor=floor(method))


@every_method
def test_complex_quarter_turns(method, device):
    """Gates of i give the states 1, 1 + i, i; C = 1/2 reads out their real parts."""
    arguments = counter(3, device)
    one = torch.ones(1, 1, dtype=torch.complex64, device=device)
    arguments |= {"A": one * 1j * math.pi / 2, "B": one.clone().requires_grad_(), "C": one / 2}
    arguments["u"].requires_grad_()
    out, last_state = ours(method)(**arguments)
    out.sum().backward()
    assert_values(out, [1, 1, 0], method)
    assert_values(last_state, 1j, method)
    assert_values(arguments["u"].grad, [0, 1, 1], method)
    assert_values(arguments["B"].grad, 2 - 2j, method)


@cases(
    "rule, B, C",
    [("zoh", "fixed", "varying")],
    [("mamba", "fixed", "varying"), ("mamba", 2, "fixed"), ("zoh", "varying", 4)],
)
def test_complex_A(method, rule, B, C, device):
    arguments = draw(2, 4, 3, 5, B=B, C=C, complex_A=True, rule=rule, device=device)
    assert_matches_reference(arguments, method, floor=floor(method))


@every_fast_method
def test_complex_A_with_real_or_conjugated_companions(method, device):
    arguments = draw(2, 4, 3, 5, B="fixed", C="fixed", complex_A=True, device=device)
    arguments |= {name: arguments[name].real for name in ("B", "initial_state")}
    arguments |= {name: arguments[name].conj() for name in ("A", "C")}
    assert_matches_reference(arguments, method, floor=floor(method))


@every_fast_method
def test_half_precision_accumulates_in_fp32(method, device):
    out, last_state = ours(method)(**counter(1024, device, dtype=torch.bfloat16))
    assert out.dtype == torch.bfloat16 and out[0, 0, -1] == 1024
    assert last_state.dtype == torch.float32


def assert_counts(method, L, device, **sizes):
    arguments = counter(L, device, **sizes)
    arguments["u"].requires_grad_()
    out, last_state = ours(method)(**arguments)
    (out.sum() + 0 * last_state.sum()).backward()
    steps = torch.arange(1, L + 1)
    assert out.shape == arguments["u"].shape
    assert_values(out, steps, method)
    assert_values(last_state, L, method)
    assert_values(arguments["u"].grad, steps.flip(0), method)


@cases("L", [0, 1, 33], [2, 3, 31, 2047, 2049, 65537])
def test_any_length(method, L, device):
    assert_counts(method, L, device)


@every_fast_method
@pytest.mark.parametrize(("batch", "dim"), [(1, 70000), (70000, 1)])
def test_more_rows_than_a_grid_axis_holds(method, batch, dim, device):
    assert_counts(method, 4, device, batch=batch, dim=dim)


@cases("N", [1, 17], [16])
def test_small_state_sizes(method, N, device):
    assert_matches_reference(draw(1, 4, N, 5, device=device), method, floor=floor(method))


@every_fast_method
@pytest.mark.parametrize("N", [257, 512])
def test_large_state_sizes(method, N, device):
    assert_matches_reference(draw(2, 4, N, 5, device=device), method, floor=floor(method))


@every_method
@pytest.mark.parametrize("sizes", [(0, 4, 3, 5), (2, 0, 3, 5), (2, 4, 0, 5), (2, 4, 3, 0)], ids=str)
@pytest.mark.parametrize("complex_A", [False, True])
def test_empty_sizes(method, sizes, complex_A, device):
    arguments = draw(*sizes, B="fixed", C=2, complex_A=complex_A, device=device)
    assert_matches_reference(arguments, method)


@cases("offsets_on_cpu", [True], [False])
def test_packed_sequences(method, offsets_on_cpu, device):
    arguments = counter(8, device)
    u = arguments["u"].requires_grad_()
    offsets = torch.tensor([0, 3, 4, 8], device="cpu" if offsets_on_cpu else device)
    out, last_state = ours(method)(**arguments, cu_seqlens=offsets)
    out.sum().backward()
    assert_values(out, [1, 2, 3, 1, 1, 2, 3, 4], method)
    assert_values(last_state.flatten(), [3, 1, 4], method)
    assert_values(u.grad, [3, 2, 1, 1, 4, 3, 2, 1], method)


@cases("offsets", [[0, 0, 3, 3, 7, 7], [0, 0, 0]], [[0, 7]])
def test_empty_packed_sequences_pass_their_state_through(method, offsets, device):
    arguments = draw(1, 4, 3, offsets[-1], offsets=offsets, device=device)
    assert_matches_reference(arguments, method, floor=floor(method))


@every_method
def test_no_packed_sequences(method, device):
    out, last_state = ours(method)(**draw(1, 4, 3, 0, offsets=[0], device=device))
    assert out.shape == (1, 4, 0) and last_state.shape == (0, 4, 3)


@pytest.mark.parametrize("method", [*IN_PYTORCH, SLOW_TRITON])
@pytest.mark.parametrize(
    "options",
    [mix for count in range(5) for mix in itertools.combinations(OPTIONS[:4], count)],
    ids="+".join,
)
def test_every_mix_of_options(method, options, device):
    arguments = draw(2, 4, 3, 5, options=options, device=device)
    assert_matches_reference(arguments, method, floor=floor(method))


@cases(
    "B, C",
    [("fixed", "varying"), (2, "fixed")],
    [
        ("fixed", "fixed"),
        ("fixed", 2),
        ("varying", "fixed"),
        ("varying", 2),
        (2, "varying"),
        (2, 2),
        (4, 2),
    ],
)
def test_every_form_of_B_and_C(method, B, C, device):
    arguments = draw(2, 4, 3, 5, B=B, C=C, device=device)
    assert_matches_reference(arguments, method, floor=floor(method))


@cases("scale", [1e-2], [1, 1e-6, 0])
def test_zoh_stays_accurate_as_A_vanishes(method, scale, device):
    arguments = draw(2, 4, 3, 5, rule="zoh", device=device)
    arguments["A"] *= scale
    assert_matches_reference(arguments, method, floor=floor(method))


@cases("autocast", [True], [False])
def test_mixed_dtypes(method, autocast, device):
    arguments = draw(2, 4, 3, 5, device=device)
    arguments["u"] = arguments["u"].bfloat16()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        assert_matches_reference(arguments, method, floor=floor(method))


@pytest.mark.parametrize("name", ["u", "A", "D", "initial_state"])
def test_one_float64_input_makes_the_arithmetic_float64(name, device):
    arguments = draw(2, 4, 3, 5, device=device)
    arguments[name] = arguments[name].double()
    assert ours("auto")(**arguments)[1].dtype == torch.float64
    assert_matches_reference(arguments)


@every_method
def test_the_views_that_transformers_passes(method, device):
    arguments = draw(2, 4, 3, 12, device=device)
    projected = torch.randn(2, 12, 9, device=device)
    arguments["B"], arguments["C"] = projected[..., 3:6].mT, projected[..., 6:].mT
    arguments["u"], arguments["z"] = torch.randn(2, 12, 8, device=device).mT.chunk(2, dim=1)
    assert arguments["B"].stride() == (108, 1, 9)
    assert_matches_reference(arguments, method, floor=floor(method))


@every_method
@pytest.mark.xdist_group("large")
def test_rows_further_apart_than_32_bits_reach(method, device):
    arguments = draw(1, 3, 3, 5, dtype=torch.float16, device=device)
    storage = torch.empty(2**31 + 15, dtype=torch.float16, device=device)  # mostly never touched
    for index, name in enumerate(["u", "delta", "B"]):
        view = storage.as_strided((1, 3, 5), (0, 2**30, 1), 5 * index)
        arguments[name] = view.copy_(arguments[name])
    assert_matches_reference(arguments, method, floor=floor(method))


@every_fast_method
def test_results_share_no_memory_with_the_inputs(method, device):
    for L in (0, 5):
        arguments = draw(2, 4, 3, L, device=device)
        before = map_tensors(torch.clone, arguments)
        for result in outputs_and_gradients(ours(method), arguments).values():
            result.fill_(7)
        assert all(torch.equal(arguments[n], before[n]) for n in ("u", "delta", "initial_state"))


@pytest.mark.parametrize("method", ["sequential", "blelloch", "heinsen"])
def test_the_unfused_methods_run_the_scan_that_they_name(method, monkeypatch):
    calls, scan = [], definition.scan
    monkeypatch.setattr(
        definition, "scan", lambda *args, method: calls.append(method) or scan(*args, method=method)
    )
    selective_scan(**draw(2, 4, 3, 5), method=method)
    assert calls == [method]


def saved_bytes(arguments):
    """What autograd keeps for the backward, inputs aside."""
    own = {x.untyped_storage().data_ptr() for x in arguments.values() if torch.is_tensor(x)}
    kept = {}

    def count(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    arguments["u"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        selective_scan(**arguments)
    return sum(size for pointer, size in kept.items() if pointer not in own)


@pytest.mark.parametrize("complex_A", [False, True])
def test_auto_keeps_few_states_for_the_backward(complex_A, device):
    arguments = draw(1, 256, 16, 4096, complex_A=complex_A, device=device)
    assert 0 < saved_bytes(arguments) < 2**26 / 8


def test_what_chunked_keeps_does_not_grow_with_N():
    with shortest_chunks():
        small, large = (saved_bytes(draw(1, 4, N, 2047)) for N in (16, 128))
    assert large <= small


class Allocations(TorchDispatchMode):
    """The dtypes and the largest size of the tensors that PyTorch's operators return."""

    largest, dtypes = 0, frozenset()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.largest = max(self.largest, tensor.numel())
            self.dtypes |= {tensor.dtype}
        return result


@pytest.mark.parametrize("rule", ["mamba", "zoh"])
def test_chunked_makes_nothing_much_larger_than_u_and_nothing_in_float64(rule):
    arguments = draw(1, 32, 16, 512, rule=rule)
    inputs = check_inputs(*(arguments.get(name) for name in Inputs._fields))
    with shortest_chunks(), Allocations() as seen:
        out, last_state, saved = chunked.forward(inputs, True, rule, True)
        chunked.backward(inputs, True, rule, Given(saved, out, last_state, True))
    assert seen.largest == saved.numel() < 1.1 * arguments["u"].numel()
    assert seen.dtypes <= {torch.float32, torch.bool}  # Apple's MPS has no float64.


@pytest.mark.parametrize("method", ["sequential", "blelloch", "chunked", "auto"])
def test_accuracy_on_a_long_sequence(method, device):
    assert_matches_reference(draw(2, 16, 16, 1100, device=device), method)


@pytest.mark.parametrize("N", [16, 40])
def test_chunked_keeps_fp32_when_matrix_products_may_round(N, device):
    torch.set_float32_matmul_precision("medium")
    try:
        with shortest_chunks():
            assert_matches_reference(draw(2, 64, N, 110, device=device), "chunked")
    finally:
        torch.set_float32_matmul_precision("highest")


@recomputing_methods
def test_a_loss_on_either_result_alone(method, device):
    arguments = draw(1, 4, 3, 5, device=device)
    for index in (0, 1):
        gradients = []
        for function in (ours(method), reference_scan):
            A = arguments["A"].clone().requires_grad_()
            function(**arguments | {"A": A})[index].sum().backward()
            gradients.append({"dA": A.grad})
        assert_all_close(*gradients)
