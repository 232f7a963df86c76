"""What must hold for any shapes, strides, dtypes and options, on seeded random draws of them."""

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from reference import (
    OPTIONS,
    assert_all_close,
    assert_matches_reference,
    draw,
    is_differentiable,
    map_tensors,
    ours,
    outputs_and_gradients,
)
from selective_methods import IN_PYTORCH, cases, floor, shortest_chunks

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ALONG_TIME = ("u", "delta", "z", "B", "C")


def laid_out(x, layout):
    """The same values with other strides, and NaN in the gaps; or one row, expanded."""
    if layout == "transposed":
        return x.mT.contiguous().mT if x.ndim > 1 else x
    if layout == "expanded":
        return x[:1].expand_as(x)
    if layout == "sliced":
        fill = torch.nan if is_differentiable(x) else -1
        room = x.new_full([2 * size + 1 for size in x.shape], fill)
        return room[(slice(1, None, 2),) * x.ndim].copy_(x)
    return x


@st.composite
def problems(choose, device, longest, most_states, interpreted=False):
    """The interpreter runs a program for each group of each sequence in turn, so it gets few."""
    # Three channels or more: the relative error of a lone sum, such as dD, can be anything.
    dim = choose(st.sampled_from([3, 4, 6]))
    N, L = choose(st.integers(1, most_states)), choose(st.integers(2, longest))
    offsets = choose(st.none() | st.lists(st.integers(0, L), max_size=1 if interpreted else 4))
    groups = [1] if interpreted else [G for G in (1, 2, 3, 6) if dim % G == 0]
    forms = st.sampled_from(["varying", "fixed", *groups])
    arguments = draw(
        choose(st.integers(1, 2)) if offsets is None else 1,
        dim,
        N,
        L,
        B=choose(forms),
        C=choose(forms),
        options=[option for option in OPTIONS if not choose(st.booleans())],
        offsets=None if offsets is None else [0, *sorted(offsets), L],
        complex_A=not interpreted and choose(st.sampled_from([False, False, False, True])),
        rule=choose(st.sampled_from(["mamba", "zoh"])),
        device=device,
        seed=choose(st.integers(0, 2**16)),
    )
    mixed = choose(st.booleans())

    def vary(x):
        layouts = ["dense", "transposed", "sliced"]
        if is_differentiable(x):
            layouts.append("expanded")
        if mixed and x.is_floating_point():
            x = x.to(choose(st.sampled_from(DTYPES)))
        return laid_out(x, choose(st.sampled_from(layouts)))

    return map_tensors(vary, arguments)


def assert_right_and_harmless(arguments, method):
    before = map_tensors(torch.clone, arguments)
    assert_matches_reference(arguments, method, floor=floor(method))
    for name, value in arguments.items():
        assert not torch.is_tensor(value) or torch.equal(value, before[name]), f"{name} changed"


@pytest.mark.parametrize("method", IN_PYTORCH)
@settings(max_examples=40)
@given(data=st.data())
def test_pytorch_methods_match_the_loop(method, data, device):
    assert_right_and_harmless(data.draw(problems(device, 70, 9)), method)


@settings(max_examples=40)
@given(data=st.data())
def test_chunked_matches_the_loop_across_spans(data, device):
    with shortest_chunks():
        assert_right_and_harmless(data.draw(problems(device, 200, 40)), "chunked")


@pytest.mark.triton
@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(n, marks=pytest.mark.gpu) for n in range(1, 12))]
)
def test_triton_matches_the_loop(shard, device):
    """Each example compiles on a GPU, so they are spread over shards, and never shrunk."""
    limits = (300, 20, False) if device.type == "cuda" else (8, 3, True)
    examples = []

    @seed(shard)
    @settings(max_examples=4, phases=[Phase.generate])
    @given(problems(device, *limits))
    def collect(arguments):
        examples.append(arguments)

    collect()
    assert len(examples) > 1
    for arguments in examples[1:]:  # The first is the simplest, and the same in every shard.
        assert_right_and_harmless(arguments, "triton")


@pytest.mark.parametrize("method", IN_PYTORCH)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"rule": "zoh", "B": "fixed", "C": 2, "offsets": [0, 0, 1, 19]},
        {"complex_A": True, "C": "fixed"},
        {"complex_A": True, "rule": "zoh", "B": "fixed", "offsets": [0, 17, 19]},
    ],
    ids=["plain", "packed zoh", "complex", "complex packed zoh"],
)
def test_gradcheck(method, keywords):
    arguments = draw(1, 2, 2, 19, dtype=torch.float64, **keywords)
    names = [name for name, value in arguments.items() if is_differentiable(value)]

    def function(*tensors):
        return ours(method)(**arguments | dict(zip(names, tensors, strict=True)))

    leaves = [arguments[name].requires_grad_() for name in names]
    with shortest_chunks():
        assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_batched_grad=True)


def cut_at(cut, method):
    """The scan in two calls, with the state carried from one to the other."""

    def function(**arguments):
        first = {name: arguments[name][..., :cut] for name in ALONG_TIME}
        second = {name: arguments[name][..., cut:] for name in ALONG_TIME}
        head, carry = ours(method)(**arguments | first)
        tail, last_state = ours(method)(**arguments | second | {"initial_state": carry})
        return torch.cat([head, tail], dim=-1), last_state

    return function


@cases("cut", [5], [0, 1, 2, 10, 11])
def test_a_sequence_cut_anywhere_gives_the_whole(method, cut, device):
    arguments = draw(1, 4, 3, 11, device=device)
    whole = outputs_and_gradients(ours(method), arguments)
    pieces = outputs_and_gradients(cut_at(cut, method), arguments)
    assert_all_close(pieces, whole, floor=floor(method))


@cases("name", ["delta"], ["u"])
def test_a_nan_reaches_only_its_own_later_outputs(method, name, device):
    arguments = draw(2, 4, 3, 12, device=device)
    clean, _ = ours(method)(**arguments)
    arguments[name][1, 2, 5] = torch.nan
    out, last_state = ours(method)(**arguments)
    reached = torch.zeros_like(out, dtype=torch.bool)
    reached[1, 2, 5:] = True
    assert torch.equal(out.isnan(), reached)
    assert torch.equal(last_state.isnan().any(-1), reached[..., -1])
    assert_all_close({"out": out[~reached]}, {"out": clean[~reached]}, floor=floor(method))


@cases(
    "poison, complex_A",
    [(torch.nan, False)],
    [(torch.nan, True), (torch.inf, False), (torch.inf, True)],
)
def test_nothing_crosses_a_boundary_in_either_pass(method, poison, complex_A, device):
    """Everything about the middle sequence is poisoned: inputs, state and incoming gradients."""
    arguments = draw(1, 4, 3, 11, offsets=[0, 3, 7, 11], complex_A=complex_A, device=device)

    def middle(name, x):
        if name.endswith("state"):
            return x[1]
        reals = x.shape[-1] // 11
        return x[..., 3 * reals : 7 * reals]

    def poisoned(name, x):
        x = x.clone()
        middle(name, x).fill_(poison)
        return x

    def with_poisoned_gradients(**arguments):
        out, last_state = ours(method)(**arguments)
        out.register_hook(lambda gradient: poisoned("out", gradient))
        last_state.register_hook(lambda gradient: poisoned("state", gradient))
        return out, last_state

    spoilt = {name: poisoned(name, arguments[name]) for name in (*ALONG_TIME, "initial_state")}
    clean = outputs_and_gradients(ours(method), arguments)
    dirty = outputs_and_gradients(with_poisoned_gradients, arguments | spoilt)
    assert not middle("out", dirty["out"]).isfinite().any()
    for results in (clean, dirty):
        for shared in ("dA", "dD", "ddelta_bias"):
            del results[shared]
        for name, result in results.items():
            middle(name, result).zero_()
    assert_all_close(dirty, clean, floor=floor(method))
