"""The norms, beyond what every operator's contract asks."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba_kernels import layer_norm_fn, rms_norm_fn
from mamba_kernels.nn import RMSNorm
from norm_reference import formula, sample
from reference import map_tensors, relative_error
from subjects import assert_trains_like, several, train

pytestmark = pytest.mark.usefixtures("route")


def draw(device, *shape, dtype=torch.float32, names=("residual", "bias")):
    arguments = {"x": torch.randn(shape).to(dtype), "weight": torch.randn(shape[-1]), "bias": None}
    shapes = {"residual": shape, "x1": shape, "rowscale": shape[:-1]}
    arguments |= {name: torch.randn(shapes.get(name, shape[-1:])) for name in names}
    return map_tensors(lambda x: x.to(device), arguments)


@pytest.mark.sanitizer
@settings(max_examples=15)
@given(
    rows=st.lists(st.integers(1, 4), max_size=2),
    N=st.sampled_from([5, 64, 770, 3000]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    names=st.sets(st.sampled_from(["bias", "residual"])),
    flags=st.sets(st.sampled_from(["prenorm", "residual_in_fp32", "is_rms_norm"])),
)
def test_any_shape(device, rows, N, dtype, names, flags):
    arguments = draw(device, *rows, N, dtype=dtype, names=sorted(names))
    assert_trains_like(layer_norm_fn, formula, arguments | dict.fromkeys(flags, True))


@pytest.mark.parametrize("N", [20000, 40000])
def test_very_wide_rows(device, N):
    assert_trains_like(layer_norm_fn, formula, draw(device, 2, N))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70001, 48), (4099, 768), (2000, 2560)])
def test_many_rows(device, shape):
    arguments = draw(device, *shape, dtype=torch.bfloat16) | {"prenorm": True}
    first = assert_trains_like(layer_norm_fn, formula, arguments)
    assert all(map(torch.equal, train(layer_norm_fn, arguments), first))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[..., 3:9], lambda x: x[:, -1], lambda x: x[:, 1:], lambda x: x[:1].expand_as(x)],
    ids=["columns", "last step", "uneven rows", "expanded"],
)
def test_views(device, view):
    x = view(torch.randn(2, 3, 12, device=device))
    assert_trains_like(layer_norm_fn, formula, draw(device, *x.shape) | {"x": x, "residual": x})


def test_they_are_pytorchs_norms(device):
    x, weight, bias = draw(device, 3, 40, names=["bias"]).values()
    x = x + 100  # A mean of squares less a squared mean would lose this variance.
    wide = x.double(), (40,), weight.double()
    layer, rms = F.layer_norm(*wide, bias.double(), 0.1), F.rms_norm(*wide, 0.1)
    assert relative_error(layer_norm_fn(x, weight, bias, eps=0.1), layer) < 2e-5
    assert relative_error(rms_norm_fn(x, weight, None, eps=0.1), rms) < 1e-6


@pytest.mark.parametrize("composed", [False, True])
@pytest.mark.parametrize(
    ("residual", "in_fp32", "total"),
    [
        (None, False, torch.float16),
        (None, True, torch.float32),
        (torch.float32, False, torch.float32),
        (torch.float16, True, torch.float16),
    ],
)
def test_dtypes_are_mamba_ssms(device, residual, in_fp32, total, composed):
    arguments = draw(device, 2, 8, dtype=torch.float16, names=["rowscale"] if composed else [])
    if residual:
        arguments["residual"] = arguments["x"].to(residual)
    results = rms_norm_fn(**arguments, prenorm=True, residual_in_fp32=in_fp32)
    assert [x.dtype for x in results] == [torch.float16, total]


def test_a_residual_past_the_range_of_float16(device):
    arguments = draw(device, 2, 8, dtype=torch.float16)
    arguments["residual"] *= 1e6
    assert relative_error(layer_norm_fn(**arguments), formula(**arguments)[0]) < 1e-3


def test_no_eps(device):
    assert_trains_like(layer_norm_fn, formula, draw(device, 3, 8) | {"eps": 0})


def test_only_the_total_is_used(device):
    def total_of(function):
        return lambda **arguments: function(**arguments, prenorm=True)[1]

    arguments = draw(device, 2, 8, dtype=torch.bfloat16)
    assert_trains_like(total_of(layer_norm_fn), total_of(formula), arguments)


def test_backward_keeps_the_total_and_not_its_terms(device):
    arguments = map_tensors(torch.Tensor.requires_grad_, draw(device, 2, 8))
    y, total = rms_norm_fn(**arguments, prenorm=True)
    assert [x.data_ptr() for x in y.grad_fn.saved_tensors if x.ndim == 2] == [total.data_ptr()]


@pytest.mark.parametrize(
    "names", [["x1", "residual"], ["rowscale"], ["weight1"], ["x1", "weight1", "bias1", "bias"]]
)
def test_parallel_branches_and_rowscale(device, names):
    arguments = draw(device, 2, 3, 8, names=names) | {"prenorm": True}
    assert_trains_like(layer_norm_fn, formula, arguments)


def test_dropout(device):
    arguments = draw(device, 4, 500, names=["x1", "residual"]) | {"prenorm": True}
    masks = []

    def dropping(**arguments):
        *results, mask, mask1 = layer_norm_fn(**arguments, dropout_p=0.25, return_dropout_mask=True)
        masks.extend([mask, mask1])
        return results

    def with_those_masks(x, x1, **rest):
        return formula(x * masks[0].to(x) / 0.75, x1=x1 * masks[1].to(x) / 0.75, **rest)

    assert_trains_like(dropping, with_those_masks, arguments)
    assert all(0.7 < mask.float().mean() < 0.8 for mask in masks) and not torch.equal(*masks)
    assert layer_norm_fn(**arguments, return_dropout_mask=True)[2:] == (None, None)


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_modules_each_keep_their_eps(device, dynamic):
    torch.compiler.reset()
    x = torch.randn(2, 8, device=device)
    for eps in (0.1, 0.5, 2.0):
        norm = RMSNorm(8, eps, device=device)
        compiled = torch.compile(norm, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        torch.testing.assert_close(compiled(x), F.rms_norm(x, (8,), eps=eps))


def test_the_module(device):
    norm, x = RMSNorm(64, dropout_p=0.5, device=device), torch.randn(2, 64, device=device)
    assert list(norm.state_dict()) == ["weight"] and norm.bias is None
    assert (norm(x) == 0).any()
    expected = formula(x, torch.ones_like(x), None, x, eps=1e-5, prenorm=True, is_rms_norm=True)
    torch.testing.assert_close(several(norm.eval()(x, x, prenorm=True)), expected)
    del norm.drop  # As mamba-ssm 1.x pickled it.
    torch.testing.assert_close(pickle.loads(pickle.dumps(norm)).train()(x, x), expected[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"eps": -1.0}, ValueError, "eps must be at least 0"),
        ({"eps": float("nan")}, ValueError, "eps must be at least 0"),
        ({"eps": "1e-5"}, TypeError, "eps must be a number"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p must be at least 0 and less than 1"),
        ({"x1": 1e-5}, TypeError, "x1 must be a tensor"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"weight1": torch.ones(2)}, ValueError, "weight1 must have shape"),
        ({"bias1": torch.ones(3)}, ValueError, "bias1 must be None"),
        ({"rowscale": torch.ones(3)}, ValueError, "rowscale must have a value for each row"),
        ({"x": torch.ones(())}, ValueError, "x must have shape"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        layer_norm_fn(**sample(2, 1, 2, torch.float32) | changes)
