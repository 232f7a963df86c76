"""What the selective scan's operators promise, beyond every operator's contract."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mamba_kernels import selective_scan
from mamba_kernels.selective.inputs import Given, Options, Wanted
from mamba_kernels.selective.ops import SELECTIVE_SCAN, SELECTIVE_SCAN_BACKWARD
from reference import (
    assert_all_close,
    draw,
    map_tensors,
    ours,
    outputs_and_gradients,
    relative_error,
)
from selective_methods import COMPILED_TRITON, IN_PYTORCH, as_inputs, recomputing_methods


@recomputing_methods
def test_the_backward_can_return_the_output_again(method, device):
    inputs, options = as_inputs(draw(1, 4, 3, 5, device=device)), Options(True, "mamba", method)
    out, _, saved = SELECTIVE_SCAN(inputs, options, Wanted(save=True))
    *gradients, again = SELECTIVE_SCAN_BACKWARD(inputs, options, Given(saved, out, None, True))
    *same, nothing = SELECTIVE_SCAN_BACKWARD(inputs, options, Given(None, out, None, False))
    assert nothing is None
    assert_all_close(dict(enumerate([again, *gradients])), dict(enumerate([out, *same])))
    with pytest.raises(ValueError, match="saved and dout must have shapes"):
        SELECTIVE_SCAN_BACKWARD(inputs, options, Given(saved.new_empty(0), out, None, False))


@recomputing_methods
def test_a_weight_freed_before_the_backward_is_an_error(method, device):
    arguments = draw(1, 2, 2, 3, device=device)
    D = arguments["D"].requires_grad_()
    out = selective_scan(**arguments, method=method)
    D.data = D.new_empty(0)  # As sharding does, without autograd's knowledge.
    with pytest.raises(ValueError, match="D must have shape"):
        out.sum().backward()


@pytest.mark.triton
def test_the_kernel_refuses_forward_mode_by_name(device):
    arguments = draw(1, 2, 2, 3, device=device)
    A = arguments.pop("A")
    with pytest.raises(NotImplementedError, match='"triton" has no forward-mode derivative'):
        torch.func.jvp(lambda A: selective_scan(**arguments, A=A, method="triton"), (A,), (A,))


@pytest.mark.parametrize("method", ["sequential", "blelloch", "heinsen"])
def test_zero_order_hold_has_second_and_forward_derivatives(method):
    arguments = draw(1, 2, 2, 4, rule="zoh", dtype=torch.float64)

    def function(A, delta):
        return ours(method)(**arguments | {"A": A, "delta": delta})

    leaves = [arguments[name].requires_grad_() for name in ("A", "delta")]
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)


def test_compiled_code_still_checks_offsets():
    torch.compiler.reset()
    compiled = torch.compile(ours("auto"), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="cu_seqlens must never decrease"):
        compiled(**draw(1, 4, 3, 5, offsets=[0, 3, 2, 5]))


def test_vmap_refuses_mapped_offsets():
    arguments = draw(1, 4, 3, 5, options=())
    with pytest.raises(ValueError, match="cu_seqlens must be the same for every example"):
        torch.vmap(lambda x: selective_scan(**arguments, cu_seqlens=x))(torch.tensor([[0, 5]] * 2))


@pytest.mark.parametrize("method", ["chunked", COMPILED_TRITON])
def test_the_results_can_be_edited_in_place(method, device):
    def doubled(**arguments):
        return [x.mul_(2) for x in ours(method)(**arguments)]

    arguments = draw(2, 4, 3, 5, device=device)
    plain = outputs_and_gradients(ours(method), arguments)
    assert_all_close(outputs_and_gradients(doubled, arguments), map_tensors(lambda x: 2 * x, plain))


class Written(TorchDispatchMode):
    """Counts the elements that operations write."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.count += result.numel() if torch.is_tensor(result) and not operator.is_view else 0
        return result


@pytest.mark.parametrize("method", IN_PYTORCH[:2])
def test_work_grows_in_step_with_the_packed_sequences(method):
    def work(sequences):
        arguments = draw(1, 2, 2, 3 * sequences, offsets=list(range(0, 3 * sequences + 1, 3)))
        with Written() as written:
            outputs_and_gradients(ours(method), arguments)
        return written.count

    assert 7 < work(40) / work(5) <= 8


@pytest.mark.parametrize("method", ["sequential", "blelloch", "chunked", COMPILED_TRITON])
@pytest.mark.parametrize("delta", [1e-2, 1e-3, 1e-4])
def test_the_error_grows_with_the_length_of_the_memory(method, delta, device):
    """A gate is rounded by up to 2^-24, and a state that lasts T steps meets it T times."""
    L, memory = 16384, 1 / delta
    ones = torch.ones(1, 1, L, device=device)
    out = selective_scan(ones, delta * ones, -ones[0, :, :1], ones, ones, method=method)
    step = torch.tensor(delta).double()
    exact = step * torch.expm1(-step * torch.arange(1, L + 1)) / torch.expm1(-step)
    assert relative_error(out[0, 0], exact) < max(1e-5, 2**-23 * memory)
