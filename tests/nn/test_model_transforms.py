"""Whole blocks and models under PyTorch's transforms, tracers and exporters, on either route."""

import copy
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap

from mamba_kernels import hf
from mamba_kernels.nn import Mamba, MambaLM
from models import stirred, transformers_model
from reference import assert_all_close, relative_error
from subjects import needs_torchscript, taking_kernels


@pytest.fixture(params=["pytorch", pytest.param("kernel", marks=pytest.mark.triton)])
def route(request):
    with taking_kernels(request.param == "kernel"):
        yield


@pytest.mark.parametrize("dual", [False, True])
@pytest.mark.parametrize("name", ["conv1d.weight", "A_log", "in_proj.weight"])
def test_forward_mode_gives_the_finite_difference(name, dual, route, device):
    block, x = stirred(Mamba(2, 2, device=device)), torch.randn(1, 5, 2, device=device)
    exact, weight = copy.deepcopy(block).double(), block.get_parameter(name).detach()
    direction = torch.randn_like(weight)

    def function(weight):
        return functional_call(block, {name: weight}, x)

    if dual:
        with forward_ad.dual_level():
            actual = forward_ad.unpack_dual(function(forward_ad.make_dual(weight, direction)))[1]
    else:
        actual = jvp(function, (weight,), (direction,))[1]
    moved = [weight.double() + step * direction.double() for step in (1e-6, -1e-6)]
    after, before = (functional_call(exact, {name: w}, x.double()) for w in moved)
    assert relative_error(actual, (after - before) / 2e-6) < 1e-5


def test_gradients_for_each_example_of_a_whole_model(route, device):
    model = stirred(MambaLM(7, 2, 1, d_state=2, device=device))
    tokens, exact = torch.randint(7, (2, 1, 3), device=device), copy.deepcopy(model).double()

    def loss(parameters, tokens):
        return functional_call(model, parameters, tokens).logsumexp(-1).sum()

    actual = vmap(grad(loss), in_dims=(None, 0))(dict(model.named_parameters()), tokens)
    exact(tokens[1]).logsumexp(-1).sum().backward()
    expected = {name: x.grad for name, x in exact.named_parameters()}
    assert_all_close({name: x[1] for name, x in actual.items()}, expected)


@needs_torchscript
def test_a_trace_reloads_and_takes_other_lengths(device):
    block, file = Mamba(8, 4, device=device), io.BytesIO()
    torch.jit.save(torch.jit.trace(block, torch.randn(2, 5, 8, device=device)), file)
    x = torch.randn(3, 9, 8, device=device)
    torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), block(x))


class Calling(torch.nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def assert_onnx_agrees(module, function, example, other, free_axes, dynamo=True):
    onnxruntime = pytest.importorskip("onnxruntime")
    wrapped, file = Calling(module, function).eval(), io.BytesIO()
    if dynamo:
        shapes = (({axis: torch.export.Dim.DYNAMIC for axis in free_axes},) * len(example),)
        program = torch.onnx.export(wrapped, example, dynamic_shapes=shapes, verbose=False)
        file.write(program.model_proto.SerializeToString())
    else:
        names = [f"input{i}" for i in range(len(example))]
        axes = dict.fromkeys(names, {axis: f"size{axis}" for axis in free_axes})
        torch.onnx.export(
            wrapped, example, file, dynamo=False, input_names=names, dynamic_axes=axes
        )
    session = onnxruntime.InferenceSession(file.getvalue())
    feed = {
        slot.name: x.numpy().copy() for slot, x in zip(session.get_inputs(), other, strict=True)
    }
    expected = wrapped(*other)
    actual = [torch.from_numpy(x) for x in session.run(None, feed)[: len(expected)]]
    assert_all_close(dict(enumerate(actual)), dict(enumerate(expected)))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, pytest.param(False, marks=needs_torchscript)])
def test_onnx_of_the_block(dynamo):
    def function(block, x):
        out, state = block(x, return_state=True)
        return out, *state

    example, other = torch.randn(2, 5, 8), torch.randn(3, 70, 8)
    assert_onnx_agrees(stirred(Mamba(8, 4)), function, (example,), (other,), (0, 1), dynamo)


@pytest.mark.slow
def test_onnx_of_the_step():
    example, other = (tuple(map(torch.randn, [(n, 1, 8), (n, 16, 4), (n, 16, 4)])) for n in (2, 3))
    assert_onnx_agrees(stirred(Mamba(8, 4)), Mamba.step, example, other, (0,))


@pytest.mark.slow
@pytest.mark.parametrize("patched", [False, True], ids=["MambaLM", "transformers"])
def test_onnx_of_a_model(patched):
    def function(model, tokens):
        return (model(tokens, use_cache=False).logits if patched else model(tokens),)

    model = transformers_model() if patched else stirred(MambaLM(64, 16, 1))
    example, other = torch.randint(64, (2, 5)), torch.randint(64, (3, 70))
    if patched:
        hf.patch()
    try:
        assert_onnx_agrees(model, function, (example,), (other,), (0, 1))
    finally:
        hf.unpatch()


@pytest.mark.slow
def test_onnx_of_a_patched_model_with_padding():
    def function(model, tokens, mask):
        return (model(tokens, attention_mask=mask, use_cache=False).logits,)

    example, other = ((torch.randint(64, x), torch.randint(2, x)) for x in [(2, 5), (3, 70)])
    hf.patch()
    try:
        assert_onnx_agrees(
            transformers_model(num_hidden_layers=1), function, example, other, (0, 1)
        )
    finally:
        hf.unpatch()


@pytest.mark.slow
def test_onnx_refuses_packed_sequences():
    pytest.importorskip("onnxscript")
    module = Calling(Mamba(8, 4), lambda block, x, offsets: block(x, cu_seqlens=offsets)).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match="cu_seqlens must be None"):
        torch.onnx.export(module, (torch.randn(1, 5, 8), torch.tensor([0, 2, 5])), verbose=False)
