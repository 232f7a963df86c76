"""`mamba_inner_fn`, its two variants from Vim, and `selective_scan_ref`, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inner_reference import draw_inner, reference_inner, with_gradients
from mamba_kernels import mamba_inner_fn, selective_scan_ref
from mamba_kernels.nn.inner import bimamba_inner_fn, mamba_inner_fn_no_out_proj
from reference import (
    assert_all_close,
    draw,
    expected_results,
    in_float64,
    is_differentiable,
    map_tensors,
    outputs_and_gradients,
)

LAYOUTS = {
    "contiguous": lambda xz: xz,
    "channels first": lambda xz: xz.transpose(0, 1).contiguous().transpose(0, 1),  # mamba-ssm's
    "channels last": lambda xz: xz.mT.contiguous().mT,  # transformers'
}


def results(function, arguments):
    leaves = {k: x.detach().requires_grad_() for k, x in arguments.items() if is_differentiable(x)}
    return with_gradients(function(**arguments | leaves), leaves)


def assert_right(arguments, device, function=mamba_inner_fn, tolerance=2e-5):
    expected = results(reference_inner, map_tensors(in_float64, arguments))
    arguments = map_tensors(lambda x: x.to(device), arguments)
    actual = results(function, arguments)
    assert actual["out"].dtype == arguments["xz"].dtype
    assert_all_close(actual, expected, tolerance)
    with torch.no_grad():
        assert_all_close({"out": function(**arguments)}, {"out": expected["out"]}, tolerance)


@settings(max_examples=12)
@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (3, 9, 5, 40))),
    width=st.integers(1, 5),
    layout=st.sampled_from(list(LAYOUTS)),
    absent=st.sets(st.sampled_from(["conv1d_bias", "out_proj_bias", "D", "delta_bias"])),
    level=st.sampled_from([0, 1, 1]),
)
def test_any_size_layout_and_optional_argument(sizes, width, layout, absent, level):
    torch.manual_seed(0)
    arguments = draw_inner(*sizes, width=width, dtype=torch.float64) | dict.fromkeys(absent)
    arguments |= {"xz": LAYOUTS[layout](arguments["xz"]), "checkpoint_lvl": level}
    assert_right(arguments, "cpu", tolerance=1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-2)])
def test_as_a_block_calls_it(dtype, tolerance, layout, device):
    """In bf16 the result of each of its six stages is rounded."""
    arguments = draw_inner(2, 16, 4, 50, dtype=dtype)
    xz = LAYOUTS[layout](arguments["xz"]).to(device)
    assert_right(arguments | {"xz": xz}, device, tolerance=tolerance)
    assert (
        results(mamba_inner_fn, map_tensors(lambda x: x.to(device), arguments) | {"xz": xz})[
            "xz"
        ].stride()
        == xz.stride()
    ), "the projection before it would have to copy its gradient"


OPTIONS = {
    "fixed B": lambda: {"B": torch.randn(6, 3), "x_proj_weight": torch.randn(5, 6) / 3},
    "fixed C": lambda: {"C": torch.randn(6, 3), "x_proj_weight": torch.randn(5, 6) / 3},
    "given, in groups": lambda: {"B": torch.randn(2, 2, 3, 11), "C": torch.randn(2, 3, 11)},
    "biases": lambda: {"B_proj_bias": torch.randn(3), "C_proj_bias": torch.randn(3)},
    "complex": lambda: {
        "A": torch.complex(-torch.rand(6, 3), torch.randn(6, 3)),
        "x_proj_weight": torch.randn(14, 6) / 3,
        "B_proj_bias": torch.randn(6),
    },
    "no softplus": lambda: {"delta_softplus": False, "delta_bias": 1 + torch.rand(6)},
    "norms": lambda: {
        **{f"{name}_rms_weight": torch.randn(n) for name, n in (("b", 3), ("c", 3), ("dt", 6))},
        "b_c_dt_rms_eps": 0.1,
    },
}


@pytest.mark.parametrize("option", OPTIONS)
def test_the_options_that_no_block_uses(option, device):
    assert_right(draw_inner() | OPTIONS[option](), device)


def test_vims_variants(device):
    assert_right(draw_inner() | {"A_b": -torch.rand(6, 3)}, device, bimamba_inner_fn)
    arguments = {name: x for name, x in draw_inner().items() if "out_proj" not in name}
    assert_right(arguments, device, lambda **a: mamba_inner_fn_no_out_proj(**a).mT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(dtype, device):
    arguments = draw_inner(2, 16, 4, 50, dtype=dtype)

    def autocast(**arguments):
        with torch.autocast(device.type, torch.bfloat16):
            return mamba_inner_fn(**arguments)

    actual = results(autocast, map_tensors(lambda x: x.to(device), arguments))
    assert actual["out"].dtype == torch.bfloat16
    assert_all_close(actual, results(reference_inner, map_tensors(in_float64, arguments)), 4e-2)


def test_checkpoint_level_one_keeps_nothing_as_wide_as_xz_but_xz():
    def bytes_kept(level):
        arguments = map_tensors(torch.Tensor.requires_grad_, draw_inner(2, 64, 2, 256))
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out = mamba_inner_fn(**arguments, checkpoint_lvl=level)  # noqa: F841  Holds the graph.
        return sum(kept.values()) / arguments["xz"].nbytes

    assert bytes_kept(1) < 1.25 < 2 < bytes_kept(0)


def test_transforms_and_the_compiler():
    arguments = draw_inner()
    xz = arguments.pop("xz").requires_grad_()

    def loss(xz):
        return mamba_inner_fn(xz, **arguments).square().sum()

    (expected,) = torch.autograd.grad(loss(xz), xz)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(xz[:, None])[:, 0], expected)
    tangent = torch.randn_like(xz)
    torch.testing.assert_close(
        torch.func.jvp(loss, (xz,), (tangent,))[1], (expected * tangent).sum(), rtol=1e-4, atol=1e-4
    )
    on_meta = map_tensors(lambda x: x.to("meta"), arguments | {"xz": xz})
    assert mamba_inner_fn(**on_meta).shape == (2, 11, 5)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(xz), xz)[0], expected)


@pytest.mark.parametrize("shape", [(0, 12, 11), (2, 12, 0)])
def test_nothing_to_scan(shape):
    found = results(mamba_inner_fn, draw_inner() | {"xz": torch.empty(shape)})
    assert found["out"].shape == (shape[0], shape[2], 5) and not found["A"].any()


@pytest.mark.parametrize("name", [*draw_inner(), "B_proj_bias", "c_rms_weight", "dt_rms_weight"])
def test_a_wrong_shape_or_type_is_named(name):
    arguments = draw_inner()
    longer = torch.randn([size + 1 for size in arguments.get(name, torch.empty(20)).shape])
    with pytest.raises(ValueError, match=rf"^{name} must"):
        mamba_inner_fn(**arguments | {name: longer})
    with pytest.raises(TypeError, match=rf"^{name} must"):
        mamba_inner_fn(**arguments | {name: [1.0]})


@pytest.mark.parametrize("form", [{}, {"B": "fixed", "C": 2}, {"complex_A": True}])
def test_selective_scan_ref(form, device):
    arguments = draw(2, 4, 3, 9, options=("D", "z", "delta_bias", "delta_softplus"), **form)
    arguments.pop("rule", None)
    actual = outputs_and_gradients(
        lambda **a: selective_scan_ref(**a, return_last_state=True),
        map_tensors(lambda x: x.to(device), arguments),
    )
    assert_all_close(actual, expected_results(arguments))


def test_selective_scan_ref_has_second_derivatives():
    a = draw(1, 2, 2, 3, options=(), dtype=torch.float64)
    tensors = [a[name].requires_grad_() for name in ("u", "delta", "A", "B", "C")]
    assert torch.autograd.gradgradcheck(selective_scan_ref, tensors, fast_mode=True)
