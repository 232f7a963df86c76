"""`scan` under PyTorch's transforms: derivatives of any kind, vmap, compile and export."""

from functools import partial

import pytest
import torch
from torch.func import jacfwd, jacrev
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mamba_kernels import scan
from mamba_kernels.scans.ops import backward_operator, scan_operator
from scan_reference import METHODS, PYTORCH_METHODS, TRITON, draw, loop

every_method = pytest.mark.parametrize("method", METHODS)
each_route = pytest.mark.parametrize("method", ["blelloch", TRITON])


def leaves(shape, device, dtype=torch.float32):
    return [x.requires_grad_() for x in draw(shape, dtype, device, smallest=0.5)]


def with_gradients(function, inputs):
    h = function(*inputs)
    return h, torch.autograd.grad(h.square().sum(), inputs)


@pytest.mark.parametrize("method", PYTORCH_METHODS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("reverse", [False, True])
def test_gradcheck(method, dtype, reverse):
    inputs = leaves((2, 5), "cpu", dtype)
    inputs[0].data[0, 2] = inputs[1].data[1, 0] = 0
    function = partial(scan, reverse=reverse, method=method)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@every_method
@pytest.mark.parametrize(
    "hessian",
    [
        lambda f: partial(torch.autograd.functional.hessian, f),
        lambda f: jacfwd(jacrev(f)),
        lambda f: jacrev(jacfwd(f)),
        lambda f: jacrev(jacrev(f)),
    ],
    ids=["autograd", "forward-reverse", "reverse-forward", "reverse-reverse"],
)
def test_second_derivatives(method, hessian, device):
    a, b = torch.tensor([[0.5, 0.5, 0.5], [1, 2, 3]], device=device)
    actual = hessian(lambda a: scan(a, b, method=method)[-1])(a)
    assert_close(actual, a.new_tensor([[0, 0, 0], [0, 0, 1], [0, 1, 0]]))


def test_forward_mode_twice_raises():
    with pytest.raises(NotImplementedError, match="forward mode inside forward mode"):
        jacfwd(jacfwd(scan))(torch.ones(3), torch.ones(3))


@each_route
def test_batched_gradients(method, device):
    inputs = tuple(leaves((3,), device))
    jacobian = partial(torch.autograd.functional.jacobian, inputs=inputs)
    assert_close(jacobian(partial(scan, method=method), vectorize=True), jacobian(loop))


@every_method
def test_opcheck(method, device):
    a, b, h0 = leaves((2, 5), device)
    arguments = a, b.detach().T.contiguous().T, h0.detach()[:, None], 1, False, method
    assert set(torch.library.opcheck(scan_operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.triton
def test_opcheck_of_the_backward(device):
    a, h, h0 = draw((2, 5), torch.float32, device)
    results = torch.library.opcheck(backward_operator, (a, h0[:, None], h, h * 2, 1, False))
    assert set(results.values()) == {"SUCCESS"}


@every_method
def test_compiles_once_for_all_lengths(method, device):
    torch.compiler.reset()
    function = partial(scan, method=method)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for L, stance in [(17, "default"), (130, "fail_on_recompile")]:
        inputs = leaves((2, L), device)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))


def test_compiled_forward_mode_keeps_its_tangent():
    a, b, _ = draw((5,), torch.float32, "cpu")

    def tangent(function):
        return torch.func.jvp(function, (a, b), (b, a))[1]

    assert_close(torch.compile(tangent, backend="aot_eager")(scan), tangent(loop))


@every_method
def test_export_with_a_free_length(method, device):
    class Scan(torch.nn.Module):
        def forward(self, a, b, h0):
            return scan(a, b, h0, method=method)

    time = {1: torch.export.Dim("L")}
    example, longer = (tuple(draw((2, L), torch.float32, device)) for L in (17, 130))
    exported = torch.export.export(Scan(), example, dynamic_shapes=(time, time, None))
    assert_close(exported.module()(*longer), Scan()(*longer))


@every_method
def test_vmap(method, device):
    a, b, h0 = inputs = leaves((3, 2, 4, 17), device)
    function = partial(scan, method=method)
    assert_close(with_gradients(torch.vmap(function), inputs), with_gradients(function, inputs))
    mapped = torch.vmap(function, in_dims=(None, 1, 1))(a[:, 0], b, h0)
    assert_close(mapped, function(a[:, :1], b, h0).transpose(0, 1))


@each_route
def test_activation_checkpointing(method, device):
    inputs, function = leaves((2, 9), device), partial(scan, method=method)
    recomputed = partial(checkpoint, function, use_reentrant=False)
    assert_close(with_gradients(recomputed, inputs), with_gradients(function, inputs))


@every_method
def test_saves_only_its_inputs_and_output(method, device):
    inputs, saved = leaves((2, 9), device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        h = scan(*inputs, method=method)
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in (inputs[0], inputs[2], h)}


@pytest.mark.gpu
@every_method
def test_cuda_graph(method, device):
    inputs, function = leaves((2, 300), device), partial(scan, method=method)
    with_gradients(function, [x.detach().requires_grad_() for x in inputs])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(function, inputs)
    inputs[0].data[:, ::7] = 0
    graph.replay()
    fresh = [x.detach().requires_grad_() for x in inputs]
    assert_close(captured, with_gradients(function, fresh))
