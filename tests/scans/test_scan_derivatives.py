"""What `scan` promises of its derivatives, beyond every operator's contract."""

from functools import partial

import pytest
import torch

from mamba_kernels import scan
from scan_reference import METHODS, PYTORCH_METHODS, draw


@pytest.mark.parametrize("method", PYTORCH_METHODS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("reverse", [False, True])
def test_gradcheck_at_zeros(method, dtype, reverse):
    inputs = [x.requires_grad_() for x in draw((2, 5), dtype, "cpu", smallest=0.5)]
    inputs[0].data[0, 2] = inputs[1].data[1, 0] = 0
    function = partial(scan, reverse=reverse, method=method)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("method", METHODS)
def test_a_known_hessian(method, device):
    a, b = torch.tensor([[0.5, 0.5, 0.5], [1, 2, 3]], device=device)
    actual = torch.func.hessian(lambda a: scan(a, b, method=method)[-1])(a)
    torch.testing.assert_close(actual, a.new_tensor([[0, 0, 0], [0, 0, 1], [0, 1, 0]]))


@pytest.mark.parametrize("method", METHODS)
def test_saves_only_its_inputs_and_output(method, device):
    inputs, saved = [x.requires_grad_() for x in draw((2, 9), torch.float32, device)], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        h = scan(*inputs, method=method)
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in (inputs[0], inputs[2], h)}
