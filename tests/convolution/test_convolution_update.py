"""`causal_conv1d_update`, beyond what every operator's contract asks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from convolution_reference import draw_filter, update_loop
from mamba_kernels import causal_conv1d_fn, causal_conv1d_update
from reference import in_float64, map_tensors, relative_error
from subjects import assert_trains_like

pytestmark = pytest.mark.usefixtures("route")


def draw(device, batch=3, dim=5, L=1, W=4, slots=4, pool=None, **more):
    arguments = {
        "x": torch.randn(batch, L, dim).mT,
        "conv_state": torch.randn(pool or batch, dim, slots),
        **draw_filter(dim, W, torch.float32),
    }
    return map_tensors(lambda x: x.to(device), arguments | more)


@pytest.mark.sanitizer
@given(
    dim=st.sampled_from([1, 5, 130]),
    L=st.sampled_from([1, 2, 7]),
    W=st.integers(1, 4),
    spare=st.sampled_from([0, 1, 2, 20]),
    ring=st.booleans(),
    pooled=st.booleans(),
    slots_last=st.booleans(),
    activation=st.sampled_from([None, "silu"]),
)
def test_any_arguments(device, dim, L, W, spare, ring, pooled, slots_last, activation):
    more = {"cache_seqlens": torch.randint(-3, 50, (2,), dtype=torch.int32)} if ring else {}
    if pooled:
        more |= {"conv_state_indices": torch.tensor([2, -1]), "pool": 3}
    arguments = draw(device, 2, dim, L, W, max(W - 1 + spare, 1), activation=activation, **more)
    if not slots_last:
        arguments["conv_state"] = arguments["conv_state"].mT.contiguous().mT
    out, after = update_loop(**map_tensors(in_float64, arguments))
    assert relative_error(causal_conv1d_update(**arguments), out) < 1e-6
    assert torch.equal(arguments["conv_state"].cpu(), after.float().cpu())


def test_decoding_continues_a_prompt_with_a_state_of_another_dtype(device):
    x, _, weight, bias = draw(device, L=6).values()
    x = x.bfloat16()
    whole = causal_conv1d_fn(x, weight, bias, activation="silu")
    state = causal_conv1d_fn(x[..., :4], weight, bias, return_final_states=True)[1].float()
    steps = [causal_conv1d_update(x[..., t], state, weight, bias, "silu") for t in (4, 5)]
    torch.testing.assert_close(torch.stack(steps, -1), whole[..., 4:])


def test_gradients_through_a_pool_of_rings(device):
    def function(conv_state, **arguments):
        state = conv_state.clone()
        return causal_conv1d_update(conv_state=state, **arguments), state

    rows = {
        "conv_state_indices": torch.tensor([3, -1, 0]),
        "cache_seqlens": torch.tensor([5, 0, 2]),
    }
    assert_trains_like(function, update_loop, draw(device, L=2, pool=4, **rows))


@pytest.mark.sanitizer
@pytest.mark.parametrize(("rows", "error"), [([1, 4, 2**40], IndexError), ([1, 0, 0], ValueError)])
def test_rows_past_the_pool_or_repeated(device, route, rows, error):
    arguments = draw(device, pool=4, conv_state_indices=torch.tensor(rows))
    before = arguments["conv_state"].clone()
    if route == "kernel":
        out = causal_conv1d_update(**arguments)
        assert out[0].isfinite().all() and out[1:].isnan().all()
        before[1] = torch.cat([before[1, :, 1:], arguments["x"][0]], -1)
    else:
        with pytest.raises(error, match="conv_state_indices must"):
            causal_conv1d_update(**arguments)
    assert torch.equal(arguments["conv_state"], before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conv_state": torch.ones(3, 5, 2)}, r"conv_state must have shape .* at least 3\)"),
        ({"conv_state": torch.ones(1, 5, 4).expand(3, 5, 4)}, "conv_state must own every element"),
        ({"cache_seqlens": torch.tensor([1])}, r"cache_seqlens must have shape \(batch,\)"),
        ({"x": torch.ones(5)}, r"x must have shape \(batch, dim\) or"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        causal_conv1d_update(**draw("cpu") | changes)
