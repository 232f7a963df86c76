"""`causal_conv1d_fn` and the block's way in, beyond what every operator's contract asks."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from convolution_reference import block_entry, block_loop, block_sample, loop, sample
from mamba_kernels import causal_conv1d_fn
from reference import map_tensors, relative_error
from subjects import assert_trains_like, several, train

pytestmark = pytest.mark.usefixtures("route")


def laid_out(x, layout):
    """The same values, with NaN all round them."""
    batch, dim, L = x.shape
    if layout == "time last":
        room = x.new_full((dim + 1, batch, L + 16), torch.nan)[1:, :, 8:-8].transpose(0, 1)
    elif layout == "channels last":
        room = x.new_full((batch, L + 2, dim + 8), torch.nan)[:, 1:-1, 8:].mT
    else:
        room = x.new_full((batch, dim, L, 2), torch.nan)[..., 1]
    return room.copy_(x)


def draw(device, shape, layout, dtype=torch.float32, **options):
    arguments = map_tensors(lambda x: x.to(device), sample(*shape, dtype, **options))
    return arguments | {"x": laid_out(arguments["x"], layout)}


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "options"),
    [
        ((1, 3, 600), "time last", torch.bfloat16, {}),
        ((1, 2, 132), "time last", torch.float16, {"ids": True}),
        ((1, 5, 301), "time last", torch.float32, {"ids": True}),
        ((2, 8, 70), "channels last", torch.float16, {"ids": True}),
        ((1, 136, 9), "channels last", torch.float32, {"W": 2}),
        ((2, 3, 1), "time last", torch.float32, {}),
        ((1, 3, 20), "time last", torch.float32, {"W": 7}),
        ((1, 3, 5), "neither", torch.float32, {"W": 1}),
        ((1, 2, 20), "time last", torch.float32, {"W": 17}),
    ],
)
def test_layouts_and_widths(device, shape, layout, dtype, options):
    assert_trains_like(causal_conv1d_fn, loop, draw(device, shape, layout, dtype, **options))


@settings(max_examples=6)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 40)),
    layout=st.sampled_from(["time last", "channels last", "neither"]),
    W=st.integers(1, 5),
    ids=st.booleans(),
    absent=st.sets(st.sampled_from(["bias", "initial_states", "activation"])),
)
def test_any_arguments(device, shape, layout, W, ids, absent):
    arguments = draw(device, shape, layout, W=W, ids=ids) | {"activation": "swish"}
    arguments = {name: x for name, x in arguments.items() if name not in absent}
    assert_trains_like(causal_conv1d_fn, loop, arguments | {"return_final_states": not ids})


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["time last", "channels last"])
@pytest.mark.parametrize("shape", [(3, 200, 4100), (64, 1536, 197), (1, 24, 70000), (70000, 8, 4)])
def test_many_programs(device, shape, layout):
    arguments = draw(device, shape, layout, torch.bfloat16)

    def by_conv1d(x, weight, bias, initial_states, activation):
        padded = torch.cat([initial_states, x], -1)
        return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight)))

    first = assert_trains_like(causal_conv1d_fn, by_conv1d, arguments)
    assert all(
        map(torch.equal, train(lambda **x: several(causal_conv1d_fn(**x)), arguments), first)
    )


@pytest.mark.parametrize("layout", ["time last", "channels last"])
def test_a_gradient_in_the_other_layout(device, layout):
    arguments = draw(device, (2, 3, 9), layout)
    x = arguments["x"].requires_grad_()
    out, du = causal_conv1d_fn(**arguments), torch.randn(2, 3, 9, device=device)
    (expected,) = torch.autograd.grad(loop(**arguments), x, du)
    for each in (du, du.mT.contiguous().mT):
        assert relative_error(torch.autograd.grad(out, x, each, True)[0], expected) < 1e-6


def test_pieces_through_one_buffer_equal_the_whole(device):
    arguments = draw(device, (1, 3, 7), "channels last")

    def in_pieces(x, initial_states, **rest):
        states, outputs = initial_states.clone(), []
        for piece in x.split([2, 0, 4, 1], -1):
            options = {"initial_states": states, "final_states_out": states}
            out, final = causal_conv1d_fn(piece, return_final_states=True, **options, **rest)
            assert final is states
            outputs.append(out)
        return torch.cat(outputs, -1), states

    assert_trains_like(in_pieces, lambda **x: loop(**x, return_final_states=True), arguments)


@pytest.mark.slow
def test_final_states_in_onnx_at_a_length_under_the_width():
    onnxruntime = pytest.importorskip("onnxruntime")

    class Stream(torch.nn.Module):
        def forward(self, x, weight, states):
            return causal_conv1d_fn(x, weight, None, None, states, return_final_states=True)

    x, *rest = torch.randn(2, 5, 9), torch.randn(5, 4), torch.randn(2, 5, 3)
    free = {2: torch.export.Dim.DYNAMIC}, None, None
    program = torch.onnx.export(Stream().eval(), (x, *rest), dynamic_shapes=free, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    inputs = x[..., :1].contiguous(), *rest
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    expected = loop(inputs[0], rest[0], None, None, rest[1], return_final_states=True)
    torch.testing.assert_close(list(map(torch.from_numpy, session.run(None, feed))), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("layout", ["time last", "channels last"])
def test_packed_sequences_with_histories(device, layout):
    arguments = block_sample(1, 3, 40, torch.float32)
    arguments["cu_seqlens"] = torch.tensor([0, 0, 1, 3, 8, 8, 31, 33, 40, 40])
    arguments["history"] = torch.randn(9, 3, 4)
    arguments = map_tensors(lambda x: x.to(device), arguments)
    arguments["x"] = laid_out(arguments["x"], layout)
    assert_trains_like(block_entry, block_loop, arguments)


@pytest.mark.sanitizer
@pytest.mark.parametrize("offsets", [[-9, 2, 5, 99], [50, 40, 30, 0], [0, -(2**40), 2**40, 3]])
def test_malformed_offsets_read_nothing_outside(device, offsets):
    arguments = block_sample(1, 3, 20, torch.float32)
    arguments = map_tensors(
        lambda x: x.to(device), arguments | {"cu_seqlens": torch.tensor(offsets)}
    )
    arguments |= {name: laid_out(arguments[name], "time last") for name in ("x", "history")}
    results = train(lambda **x: several(block_entry(**x)), arguments)
    assert all(x.isfinite().all() for x in results)


@pytest.mark.parametrize("marked_by", ["cu_seqlens", "seq_idx", "padding"])
def test_a_nan_crosses_no_boundary(device, marked_by):
    poison = torch.zeros(1, 2, 16, device=device)
    poison[..., 5:9] = torch.nan
    x = (torch.randn_like(poison) + poison).requires_grad_()
    weight = torch.randn(2, 4, device=device, requires_grad=True)
    if marked_by == "cu_seqlens":
        offsets, history = torch.tensor([0, 5, 9, 16], device=device), x.new_ones(3, 2, 4)
        u = block_entry(x, weight, None, history, offsets)
    else:
        ids = [0] * 5 + [1 if marked_by == "seq_idx" else -1] * 4 + [2] * 7
        u = causal_conv1d_fn(x, weight, None, torch.tensor([ids], device=device), activation="silu")
    dx, dweight = torch.autograd.grad(u, (x, weight), poison + 1)
    if marked_by == "padding":
        assert all(result.isfinite().all() for result in (u, dx, dweight))
    else:
        assert torch.equal(u.isnan(), poison.isnan()) and torch.equal(dx.isnan(), poison.isnan())


def test_the_backward_that_exported_programs_name(device):
    arguments = map_tensors(lambda x: x.to(device), block_sample(1, 3, 9, torch.float32))
    x, weight, bias, history, offsets = arguments.values()
    du = torch.randn_like(x)
    dx, dpre, sums = torch.ops.mamba_kernels.causal_convolution_backward(du, *arguments.values())

    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    u = block_loop(*leaves, history.double(), offsets)
    expected = torch.autograd.grad(u, leaves, du.double())
    assert relative_error(torch.ops.mamba_kernels.causal_convolution(*arguments.values()), u) < 1e-6
    assert relative_error(dx, expected[0]) < 1e-6
    assert relative_error(sums, torch.column_stack(expected[1:])) < 1e-6
    assert dpre.shape == x.shape and relative_error(dpre.sum((0, 2)), expected[2]) < 1e-6


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"activation": "relu"}, ValueError, "activation must be None, 'silu' or 'swish'"),
        ({"weight": torch.ones(3, 1, 4)}, ValueError, r"weight must .* weight.squeeze\(1\)"),
        ({"weight": torch.ones(3, 0)}, ValueError, "W at least 1"),
        ({"seq_idx": "silu"}, TypeError, "seq_idx must be a tensor"),
        ({"seq_idx": torch.zeros(2, 5)}, TypeError, "seq_idx must have dtype int32 or int64"),
        ({"seq_idx": torch.zeros(5).int()}, ValueError, r"seq_idx must have shape \(batch, L\)"),
        ({"initial_states": torch.ones(2, 3, 4)}, ValueError, "initial_states must have shape"),
        (
            {"return_final_states": True, "seq_idx": torch.zeros(2, 5).int()},
            ValueError,
            "return_final_states must be False beside seq_idx",
        ),
        (
            {"return_final_states": True, "final_states_out": torch.ones(1, 3, 3)},
            ValueError,
            "final_states_out must have shape",
        ),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d_fn(**sample(2, 3, 5, torch.float32) | changes)
