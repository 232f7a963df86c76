"""The compiled modules, called as VMamba and the copies of mamba-ssm's interface call them."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from inner_reference import reference_convolution
from reference import assert_all_close, draw, expected_results, outputs_and_gradients

SCAN = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")


class OwnScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        out, x, *gated = importlib.import_module("selective_scan_cuda").fwd(*tensors, True)
        ctx.save_for_backward(*tensors, x, out)
        return (gated[0] if gated else out), x[:, :, -1, 1::2]

    @staticmethod
    def backward(ctx, dout, _):
        *tensors, x, out = ctx.saved_tensors
        extension = importlib.import_module("selective_scan_cuda")
        found = extension.bwd(*tensors, dout, x, out, None, True, False)
        return *found[:6], (found[7] if len(found) == 8 else None), found[6]


@pytest.mark.parametrize(
    "form",
    [
        {"B": 2, "C": 2, "options": ("D", "delta_bias", "delta_softplus")},
        {"B": 1, "C": 1, "options": ("z", "delta_softplus")},
        {"B": "fixed", "C": 1, "complex_A": True, "options": ("delta_softplus",)},
    ],
)
@pytest.mark.parametrize(("N", "L"), [(1, 5), (3, 150)])
def test_the_scan_under_a_function_of_the_callers(form, N, L, device):
    arguments = draw(2, 4, N, L, device=device, **form)
    with torch.autograd.graph.save_on_cpu():  # Nothing but x's values may carry the states.
        actual = outputs_and_gradients(
            lambda **a: OwnScan.apply(*map(a.get, SCAN)), arguments, through_last_state=False
        )
    assert_all_close(actual, expected_results(arguments, through_last_state=False))


def test_the_scans_other_results(device):
    import selective_scan_cuda

    a = draw(2, 4, 3, 40, B=1, C=1, options=("z", "delta_softplus"), device=device)
    tensors, dout = [a.get(name) for name in SCAN], torch.randn_like(a["u"])
    out, x, out_z = selective_scan_cuda.fwd(*tensors, True)
    assert_close(out * F.silu(a["z"]), out_z)
    dxz = torch.zeros(2, 8, 40, device=device)
    *plain, dz = selective_scan_cuda.bwd(*tensors, dout, None, out, None, True, False)
    *same, _, again = selective_scan_cuda.bwd(*tensors, dout, x, out, dxz[:, 4:], True, True)
    assert_close((same, dxz[:, 4:], again), (plain, dz, out_z))
    with pytest.raises(ValueError, match="x must be what fwd returned"):
        selective_scan_cuda.bwd(*tensors, dout, x[:, :, -1:], out, None, True, False)


@pytest.mark.parametrize(("build", "extra"), [("core", (1,)), ("oflex", (1, True))])
def test_vmambas_builds(build, extra, device):
    extension = importlib.import_module(f"selective_scan_cuda_{build}")
    options = ("D", "delta_bias", "delta_softplus")
    a = draw(2, 8, 1, 30, B=4, C=4, options=options, dtype=torch.bfloat16, device=device)
    names = [name for name in SCAN if name != "z"]
    out, x = extension.fwd(*map(a.get, names), True, *extra)
    assert out.dtype == (torch.float32 if build == "oflex" else torch.bfloat16)

    expected = expected_results(a, through_last_state=False)
    generator = torch.Generator().manual_seed(1)  # as the oracle draws it
    dout = torch.randint(-32, 33, (2, *out.shape), generator=generator, dtype=torch.int8)[0] / 16
    gradients = extension.bwd(*map(a.get, names), dout.to(out), x, True, 1)
    assert [g.dtype for g in gradients] == [a[name].dtype for name in names]
    actual = {"out": out, **{f"d{name}": g for name, g in zip(names, gradients, strict=True)}}
    assert_all_close(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
def test_the_convolution_of_each_version(version, device):
    import causal_conv1d_cuda

    xz, weight, bias = torch.randn(2, 8, 9), torch.randn(4, 3), torch.randn(4)
    leaves = [tensor.double().requires_grad_() for tensor in (xz[:, :4], weight, bias)]
    expected = reference_convolution(leaves[0], leaves[1][:, None], leaves[2])
    dout = torch.randn(2, 4, 9)
    wanted = [expected, *torch.autograd.grad(expected, leaves, dout.double())]

    xz, weight, bias, dout = (tensor.to(device) for tensor in (xz, weight, bias, dout))
    dxz, unused = torch.zeros_like(xz), [None] * {"1.0": 0, "1.1": 1, "1.2": 3}[version]
    out = causal_conv1d_cuda.causal_conv1d_fwd(xz[:, :4], weight, bias, *unused, True)
    flags = (False, True) if version == "1.2" else (True,)
    _, dweight, dbias, *more = causal_conv1d_cuda.causal_conv1d_bwd(
        xz[:, :4], weight, bias, dout, *unused, dxz[:, :4], *flags
    )
    assert more == ([None] if version == "1.2" else [])
    assert_close([out, dxz[:, :4], dweight, dbias], [x.to(out) for x in wanted])


def test_the_convolutions_states(device):
    from causal_conv1d import cpp_functions

    shapes = (2, 4, 9), (4, 3), (2, 4, 2)
    x, weight, before = (torch.randn(s, device=device, requires_grad=True) for s in shapes)
    joined = torch.cat([before, x], 2)
    expected = (joined.unfold(2, 3, 1) * weight[:, None]).sum(3), joined[..., -2:]
    douts = [torch.randn_like(result) for result in expected]

    after = torch.empty_like(before)
    out = cpp_functions.causal_conv1d_fwd_function(x, weight, None, None, before, after, False)
    assert_close((out, after), expected)
    dx, dweight, _, dbefore = cpp_functions.causal_conv1d_bwd_function(
        x, weight, None, douts[0], None, before, douts[1], None, True, False
    )
    assert_close((dx, dweight, dbefore), torch.autograd.grad(expected, [x, weight, before], douts))
    state = before.detach().clone()
    stepped = cpp_functions.causal_conv1d_update_function(x, state, weight, None, False, None, None)
    assert_close((stepped, state), expected)


def test_the_orders_of_arguments_in_earlier_releases():
    from causal_conv1d import causal_conv1d_fn
    from mamba_ssm.ops.triton import layer_norm, layernorm

    x, residual, weight = torch.randn(2, 4, 5), torch.randn(2, 4, 5), torch.randn(4, 3)
    expected = reference_convolution(x, weight[:, None], None)
    assert_close(causal_conv1d_fn(x, weight, None, "silu"), expected)
    assert_close(causal_conv1d_fn(x, weight, None, None, "swish"), expected)

    total, scale = x + residual, torch.randn(5)
    centred, plain = F.layer_norm(total, [5], scale, eps=0.5), F.rms_norm(total, [5], scale, 0.5)
    assert_close(layernorm.layer_norm_fn(x, scale, None, residual, 0.5, True), (centred, total))
    assert_close(layernorm.rms_norm_fn(x, scale, None, residual, True, False, 0.5), (plain, total))
    assert_close(layernorm.layer_norm_ref(x, scale, None, residual, eps=0.5), centred)
    assert_close(layer_norm.rms_norm_ref(total, scale, None, eps=0.5, upcast=True), plain)
    assert_close(layer_norm._layer_norm_fwd(total, scale, None, 0.5, is_rms_norm=True)[0], plain)
