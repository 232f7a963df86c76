"""The selective scan under PyTorch's compilers and transforms."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from mamba_kernels import selective_scan
from mamba_kernels.selective import ops
from mamba_kernels.selective.inputs import Gradients
from reference import (
    assert_all_close,
    draw,
    is_differentiable,
    map_tensors,
    ours,
    outputs_and_gradients,
)
from selective_methods import (
    COMPILED_TRITON,
    TRITON,
    UNFUSED,
    as_inputs,
    cases,
    every_method,
    floor,
    recomputing_methods,
    shortest_chunks,
)

PROBLEMS = {
    "plain": {},
    "packed": {"offsets": [0, 2, 2, 5], "options": (), "B": "fixed"},
    "complex": {"complex_A": True, "rule": "zoh"},
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("method", "problem"),
    [
        *(("chunked", problem) for problem in PROBLEMS),
        pytest.param("triton", "plain", marks=TRITON.marks),
        pytest.param("triton", "packed", marks=COMPILED_TRITON.marks),
        pytest.param("triton", "complex", marks=COMPILED_TRITON.marks),
    ],
)
def test_opcheck(method, problem, device):
    arguments = draw(1, 4, 3, 5, device=device, **PROBLEMS[problem])
    arguments["u"] = arguments["u"].mT.contiguous().mT
    inputs, options = as_inputs(arguments), ("z" in arguments, arguments["rule"], method)
    leaves = [x.detach().requires_grad_() if is_differentiable(x) else x for x in inputs]
    torch.library.opcheck(ops.FORWARD, (*leaves, *options, False))

    out, last_state, saved = ops.forward(inputs, *options, True)
    torch.library.opcheck(ops.FORWARD, (*inputs, *options, True), test_utils="test_faketensor")
    torch.library.opcheck(ops.BACKWARD, (*inputs, *options, saved, out, last_state, True))


@recomputing_methods
def test_the_backward_can_return_the_output_again(method, device):
    inputs, options = as_inputs(draw(1, 4, 3, 5, device=device)), (True, "mamba", method)
    out, _, saved = ops.forward(inputs, *options, True)
    gradients, again = ops.backward(inputs, *options, saved, out, None, True)
    same, nothing = ops.backward(inputs, *options, saved, out, None, False)
    assert nothing is None
    assert_all_close({"out": again, **gradients._asdict()}, {"out": out, **same._asdict()})
    with pytest.raises(ValueError, match="saved and dout must have shapes"):
        ops.backward(inputs, *options, saved.new_empty(0), out, None, False)


def assert_same_as_eager(function, method, arguments):
    actual = outputs_and_gradients(function, arguments)
    assert_all_close(actual, outputs_and_gradients(ours(method), arguments), floor=floor(method))


@every_method
def test_compile_once_for_every_length(method, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours(method), fullgraph=True, dynamic=True, backend=counter)
    with shortest_chunks():
        for L in (5, 9) if method == "triton" and device.type == "cpu" else (17, 130):
            assert_same_as_eager(compiled, method, draw(1, 4, 3, L, device=device))
    assert counter.frame_count == 1


@pytest.mark.parametrize("method", ["chunked", COMPILED_TRITON])
def test_inductor_on_views_and_packed_sequences(method, device):
    compiled = torch.compile(ours(method), fullgraph=True, dynamic=True)
    for offsets in ([0, 2, 2, 7], [0, 1, 4, 5, 9, 11]):
        arguments = draw(1, 5, 3, offsets[-1], offsets=offsets, device=device)
        arguments["u"] = arguments["u"].mT.contiguous().mT
        assert_same_as_eager(compiled, method, arguments)


def test_compiled_code_still_checks_offsets():
    compiled = torch.compile(ours("auto"), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="cu_seqlens must never decrease"):
        compiled(**draw(1, 4, 3, 5, offsets=[0, 3, 2, 5]))


class Scan(torch.nn.Module):
    def __init__(self, method):
        super().__init__()
        self.method = method

    def forward(self, u, delta, A, B, C):
        return selective_scan(u, delta, A, B, C, return_last_state=True, method=self.method)


@cases("strict", [False], [True])
def test_export_with_a_dynamic_length_then_train(method, strict, device):
    def tensors(L):
        arguments = draw(2, 4, 3, L, options=(), device=device)
        return {name: value for name, value in arguments.items() if name != "rule"}

    along_time = {2: torch.export.Dim("L", min=2)}
    shapes = {name: None if name == "A" else along_time for name in tensors(5)}
    program = torch.export.export(
        Scan(method), (), tensors(5), dynamic_shapes=shapes, strict=strict
    )
    assert_same_as_eager(program.module(), method, tensors(7))


@cases("reentrant", [], [False, True])
def test_activation_checkpointing(method, reentrant, device):
    arguments = draw(2, 4, 3, 5, device=device)
    gradients = []

    def function(A):
        return selective_scan(**arguments | {"A": A}, method=method)

    for run in (function, lambda A: checkpoint(function, A, use_reentrant=reentrant)):
        A = arguments["A"].clone().requires_grad_()
        run(A).square().sum().backward()
        gradients.append({"dA": A.grad})
    assert_all_close(*gradients)


@cases("mapped", [], [["u"], ["A", "D", "C"], Gradients._fields])
def test_vmap_with_gradients(method, mapped, device):
    examples = [draw(2, 4, 3, 17, B=2, C="fixed", device=device, seed=seed) for seed in range(3)]
    stacked = {name: torch.stack([example[name] for example in examples], 1) for name in mapped}

    def run(vmap):
        def function(**arguments):
            varying = {name: arguments[name] for name in mapped}
            return vmap(lambda varying: ours(method)(**arguments | varying))(varying)

        return outputs_and_gradients(function, examples[0] | stacked)

    def loop(function):
        def looped(varying):
            results = [function(map_tensors(lambda x, i=i: x[:, i], varying)) for i in range(3)]
            return [torch.stack(each) for each in zip(*results, strict=True)]

        return looped

    assert_all_close(run(lambda f: torch.vmap(f, in_dims=1)), run(loop), floor=floor(method))


@cases("offsets", [None], [[0, 2, 5]])
def test_per_example_gradients(method, offsets, device):
    arguments = draw(1, 4, 3, 5, offsets=offsets, device=device)
    us = torch.randn(3, 1, 4, 5, device=device)

    def loss(A, u):
        return selective_scan(**arguments | {"A": A, "u": u}, method=method).square().sum()

    actual = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(arguments["A"], us)
    A = arguments["A"].clone().requires_grad_()
    expected = torch.stack([torch.autograd.grad(loss(A, u), A)[0] for u in us])
    assert_all_close({"dA": actual}, {"dA": expected}, floor=floor(method))


def test_jacrev_and_compiled_grad():
    arguments = draw(1, 2, 2, 3)
    A = arguments.pop("A")

    def out(A, method="chunked"):
        return selective_scan(**arguments, A=A, method=method)

    expected = torch.autograd.functional.jacobian(lambda A: out(A, "sequential"), A)
    torch.testing.assert_close(torch.func.jacrev(out)(A), expected)
    gradient = torch.func.grad(lambda A: out(A).sum())
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(A), expected.sum((0, 1, 2)))


def test_vmap_refuses_mapped_offsets():
    arguments = draw(1, 4, 3, 5, options=())
    with pytest.raises(ValueError, match="cu_seqlens must be the same for every example"):
        torch.vmap(lambda x: selective_scan(**arguments, cu_seqlens=x))(torch.tensor([[0, 5]] * 2))


@pytest.mark.parametrize("method", UNFUSED)
@pytest.mark.parametrize("rule", ["mamba", "zoh"])
def test_unfused_methods_have_second_and_forward_derivatives(method, rule):
    arguments = draw(1, 2, 2, 4, rule=rule, dtype=torch.float64)

    def function(A, delta):
        return ours(method)(**arguments | {"A": A, "delta": delta})

    leaves = [arguments[name].requires_grad_() for name in ("A", "delta")]
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)


def dual(function, A):
    with torch.no_grad(), forward_ad.dual_level():
        return function(forward_ad.make_dual(A, A))


HIGHER_DERIVATIVES = {
    "hessian": torch.autograd.functional.hessian,
    "grad of grad": lambda f, A: torch.func.grad(lambda A: torch.func.grad(f)(A).sum())(A),
    "backward of grad": lambda f, A: torch.func.grad(f)(A.requires_grad_()).sum().backward(),
    "forward over reverse": lambda f, A: torch.func.hessian(f)(A),
    "jvp": lambda f, A: torch.func.jvp(f, (A,), (A,)),
    "dual": dual,
}


@pytest.mark.parametrize("method", ["chunked", COMPILED_TRITON])
@pytest.mark.parametrize("derivative", HIGHER_DERIVATIVES)
def test_recomputing_methods_refuse_other_derivatives(method, derivative, device):
    arguments = draw(2, 4, 3, 5, device=device)
    A = arguments.pop("A")
    with pytest.raises(NotImplementedError, match='no .* derivative.*method="sequential"'):
        HIGHER_DERIVATIVES[derivative](lambda A: ours(method)(**arguments, A=A)[1].sum(), A)


@every_method
def test_meta_tensors_give_shapes(method):
    out, last_state = ours(method)(**draw(2, 4, 3, 5, dtype=torch.float16, device="meta"))
    assert (out.shape, out.dtype) == ((2, 4, 5), torch.float16)
    assert (last_state.shape, last_state.dtype) == ((2, 4, 3), torch.float32)


@pytest.mark.parametrize("method", ["chunked", COMPILED_TRITON])
def test_inference_mode_and_editing_the_output_in_place(method, device):
    arguments = draw(2, 4, 3, 5, device=device)
    with torch.inference_mode():
        expected = selective_scan(**arguments, method=method)

    def doubled(**arguments):
        out, last_state = ours(method)(**arguments)
        return out.mul_(2), last_state.mul_(2)

    plain = outputs_and_gradients(ours(method), arguments)
    assert_all_close({"out": plain["out"]}, {"out": expected})
    assert_all_close(outputs_and_gradients(doubled, arguments), map_tensors(lambda x: 2 * x, plain))
