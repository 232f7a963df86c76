"""One to four processes against one: the scans against float64 loops, and the blocks and the model
against themselves in float64, which tests/nn holds to loops. On a GPU, all the ranks share it."""

import copy
import os
import socket
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mamba_kernels
import on_a_rank
import ssd_reference
from mamba_kernels import distributed
from mamba_kernels.compat.models import MixerModel
from mamba_kernels.distributed import RankError, summaries
from mamba_kernels.nn import BiMamba, Mamba, Mamba2, MambaLM
from mamba_kernels.selective.inputs import Inputs, Options
from mamba_kernels.ssd import definition as ssd
from models import stirred
from on_a_rank import DEVICE, differentiate, flat
from ranks import LOOPBACK, Pool
from reference import TOLERANCE, draw, in_float64, map_tensors, reference_scan, relative_error

pytestmark = pytest.mark.xdist_group("ranks")
SELECTIVE, SSD = "selective_scan", "mamba_chunk_scan_combined"
MAMBA_2 = {"d_state": 4, "headdim": 4, "ngroups": 2}
PER_TOKEN = "hidden_states u input_ids inputs_embeds labels attention_mask seq_idx position_ids"
slow, kernels = pytest.mark.slow, pytest.mark.triton
shares = st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(sum)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


def time_axis(function, name, x):
    if not torch.is_tensor(x):
        return None
    if function == SELECTIVE:
        return -1 if name == "seq_idx" or (x.ndim > 2 and name != "initial_state") else None
    names = "x dt B C z seq_idx" if function == SSD else PER_TOKEN
    return 1 if name in names.split() else None


def cut(x, axis, lengths):
    """A varying B or C beside a complex A has two numbers for each step."""
    if axis is None:
        return [x] * len(lengths)
    return [y.clone() for y in x.split([n * x.shape[axis] // sum(lengths) for n in lengths], axis)]


def deal(function, arguments, lengths):
    parts = {name: cut(x, time_axis(function, name, x), lengths) for name, x in arguments.items()}
    return [{name: own[rank] for name, own in parts.items()} for rank in range(len(lengths))]


def sixteenths(like):
    """Every dtype holds these, and their sums over the ranks, exactly."""
    real = torch.randint(-16, 17, (2, *like.shape)).double() / 16
    return torch.complex(*real) if like.is_complex() else real[0]


def compare(pool, function, reference, arguments, lengths, tolerance, out=0, uses=None, **how):
    """Result number `out` is cut up among the ranks, and all of them get the others.

    `uses(rank, number of a result)` says whether it is in that rank's objective.
    """
    exact, found = map_tensors(in_float64, arguments), {}

    def weigh(**arguments):  # The weights take their shapes from the results.
        results = flat(reference(**arguments))
        for k, x in enumerate(results):
            used = [uses is None or uses(rank, k) for rank in range(len(lengths))]
            own = cut(sixteenths(x), axis, lengths) if k == out else [sixteenths(x) for _ in used]
            found[k] = [w if is_used else None for w, is_used in zip(own, used, strict=True)]
            own = [w * is_used for w, is_used in zip(own, used, strict=True)]
            weights.append(torch.cat(own, axis) if k == out else sum(own))
        return results

    axis, weights = -1 if function == SELECTIVE else 1, []
    if isinstance(reference, torch.nn.Module):
        module, reference = reference, reference.forward
        module.forward = weigh
        wanted, gradients = differentiate(module, exact, weights)
    else:
        wanted, gradients = differentiate(weigh, exact, weights)
    if autocast := how.get("autocast"):  # Twice the error that it gives one process.
        alone = differentiate(copy.deepcopy(function), arguments, weights, DEVICE, autocast)
        tolerance = 2 * max(map(relative_error, flat(alone), flat((wanted, gradients))))

    each = [
        (function, own, [x[rank] for x in found.values()], autocast, how.get("kernels"))
        for rank, own in enumerate(deal(function, arguments, lengths))
    ]
    results, own_gradients = zip(*pool.run(on_a_rank.both_passes, each), strict=True)
    for k, (expected, *actual) in enumerate(zip(wanted, *results, strict=True)):
        if k != out:
            assert all(torch.equal(x, actual[0]) for x in actual), f"ranks differ in result {k}"
        whole = torch.cat(actual, axis) if k == out else actual[0]
        assert whole.shape == expected.shape
        assert relative_error(whole, expected) <= tolerance, f"result {k}"
    for name, expected in gradients.items():
        actual = [in_float64(own[name]) for own in own_gradients]
        along = time_axis(function, name, arguments.get(name))
        whole = sum(actual) if along is None else torch.cat(actual, along)
        assert relative_error(whole, expected) <= tolerance, f"the gradient of {name}"
    return results


def selective_loop(return_last_state=False, seq_idx=None, method=None, **arguments):
    if seq_idx is None:
        return reference_scan(**arguments)[: 1 + return_last_state]
    outs, lasts = [], []
    for row, ids in enumerate(seq_idx):
        own = {
            name: x[row, None] if torch.is_tensor(x) and x.ndim > 2 else x
            for name, x in arguments.items()
        }
        offsets = torch.nn.functional.pad(ids.unique_consecutive(return_counts=True)[1], (1, 0))
        if (h0 := own.get("initial_state")) is not None:
            own["initial_state"] = torch.cat([h0, *[torch.zeros_like(h0)] * (len(offsets) - 2)])
        out, last = reference_scan(**own, cu_seqlens=offsets.cumsum(0))
        outs.append(out)
        lasts.append(last[-1:])
    return (torch.cat(outs), torch.cat(lasts))[: 1 + return_last_state]


def ssd_loop(method=None, **arguments):
    return ssd_reference.loop(**arguments)


def ids(batch, L, rate=0.25):
    """An id may come again, and is then another sequence."""
    return (torch.rand(batch, L) < rate).cumsum(1) % 3


def scan_case(function, L, dtype=torch.float64, bare=False, packed=False, last=True, **options):
    if function == SELECTIVE:
        options |= {"options": ()} if bare else {}
        arguments = draw(2, 4, options.pop("N", 3), L, dtype=dtype, **options)
        arguments["return_last_state"] = last
    else:
        arguments = ssd_reference.draw(2, L, 2, options.get("P", 3), 1, 4, dtype, bare)
        arguments["return_final_states"] = last
        if dtype == torch.float64:
            arguments = map_tensors(in_float64, arguments)
    arguments["A"] = arguments["A"] / 8  # So that a state outlasts several shares.
    return arguments | ({"seq_idx": ids(2, L, min(0.25, 2 / L))} if packed else {})


def compare_scan(pool, function, arguments, lengths, tolerance=1e-10, **how):
    loop = selective_loop if function == SELECTIVE else ssd_loop
    return compare(pool, function, loop, arguments, lengths, tolerance, **how)


both_scans = pytest.mark.parametrize("function", [SELECTIVE, SSD])


@both_scans
@settings(max_examples=14)
@given(lengths=shares, flags=st.tuples(*[st.booleans()] * 3), seed=st.integers(0, 99))
def test_a_scan_matches_the_loop(pool, function, lengths, flags, seed):
    torch.manual_seed(seed)
    arguments = scan_case(function, sum(lengths), torch.float64, *flags)
    compare_scan(pool, function, arguments, lengths)


@both_scans
def test_sequences_that_end_at_a_boundary_cross_several_ranks_or_fill_one(pool, function):
    rows = [[0, 0, 0, 1, 1, 1, 1, 1, 1, 1], [5, 5, 6, 6, 6, 5, 5, 4, 4, 4]]
    arguments = scan_case(function, 10) | {"seq_idx": torch.tensor(rows, dtype=torch.int32)}
    for lengths in [3, 2, 2, 3], [3, 0, 4, 3], [0, 3, 7, 0]:
        compare_scan(pool, function, arguments, lengths)


@pytest.mark.parametrize(
    "options",
    [{"complex_A": True}, {"rule": "zoh", "B": "fixed", "C": 2}, {"B": 2, "C": "fixed"}],
    ids=["complex", "zoh", "groups"],
)
def test_every_form_of_the_selective_scan(pool, options):
    compare_scan(pool, SELECTIVE, scan_case(SELECTIVE, 9, **options), [2, 3, 1, 3])
    compare_scan(pool, SELECTIVE, scan_case(SELECTIVE, 9, packed=True, **options), [4, 2, 3])


@both_scans
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_states_cross_in_single_precision(pool, function, dtype):
    """A parameter's gradient is rounded on each rank, and on a GPU so are Mamba-2's products."""
    arguments = scan_case(function, 12, dtype)
    results = compare_scan(pool, function, arguments, [5, 3, 4], 2 * TOLERANCE[dtype])
    assert [x.dtype for x in results[1]] == [dtype, torch.float32]


@pytest.mark.gpu
@both_scans
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shares_that_the_kernels_cut_into_pieces(pool, function, dtype):
    """Against one process's PyTorch path in float64, which other tests hold to the loop."""
    if function == SELECTIVE:
        arguments = draw(1, 128, 16, 4096, dtype=dtype) | {"return_last_state": True}
    else:
        arguments = ssd_reference.draw(1, 4096, 2, 64, 1, 64, dtype) | {"return_final_states": True}
    arguments["A"] = arguments["A"] / 30
    whole, lengths = getattr(mamba_kernels, function), [2001, 0, 37, 2058]
    compare(pool, function, whole, arguments, lengths, 2 * TOLERANCE[dtype])


@both_scans
def test_hard_decays(pool, function):
    arguments = scan_case(function, 9)
    arguments["A"] = arguments["A"] * 1e6
    compare_scan(pool, function, arguments, [3, 0, 3, 3], 1e-9)
    arguments["A"] = arguments["A"] * torch.inf  # An empty share must not make that inf x 0.
    wanted = flat((selective_loop if function == SELECTIVE else ssd_loop)(**arguments))
    each = [(function, own) for own in deal(function, arguments, [9, 0, 0])]
    torch.testing.assert_close(pool.run(on_a_rank.forward, each)[2][1], wanted[1])


def test_no_nan_crosses_into_another_sequence(pool):
    arguments = scan_case(SELECTIVE, 8) | {"seq_idx": torch.tensor([[0] * 4 + [1] * 4] * 2)}
    wanted = selective_loop(**arguments)
    arguments["delta"][..., :4] = torch.nan
    for lengths in [2, 2, 2, 2], [1, 2, 3, 2]:
        each = [(SELECTIVE, own) for own in deal(SELECTIVE, arguments, lengths)]
        out, last = pool.run(on_a_rank.forward, each)[3]
        torch.testing.assert_close((out, last), (wanted[0][..., 6:], wanted[1]))


@both_scans
def test_ranks_may_use_different_results(pool, function):
    arguments = scan_case(function, 6)
    compare_scan(pool, function, arguments, [2, 2, 2], uses=lambda rank, k: (rank + k) % 2)


@both_scans
def test_each_pass_is_one_collective_whatever_the_length(pool, function):
    sizes = []
    for lengths in [1, 2], [70, 0]:
        each = deal(function, scan_case(function, sum(lengths), last=False), lengths)
        outs = [own["u" if function == SELECTIVE else "x"] for own in each]
        calls = [(function, own, [out]) for own, out in zip(each, outs, strict=True)]
        sizes += pool.run(on_a_rank.message_sizes, calls)
    assert len(sizes[0]) == 2 and sizes == [sizes[0]] * 4


@slow
@kernels
@pytest.mark.parametrize(
    ("function", "offsets", "options"),
    [
        (SELECTIVE, None, {"B": 2}),
        (SELECTIVE, [0, 3, 3, 70], {"rule": "zoh", "C": "fixed"}),
        (SELECTIVE, None, {"N": 1, "options": ()}),
        (SSD, None, {"P": 70, "ids": True}),
        (SSD, [0, 3, 3, 140], {"P": 3}),
    ],
)
def test_the_kernels_summaries_in_several_pieces(device, monkeypatch, function, offsets, options):
    """Against the loop: its last state, and how that and the output depend on the first."""
    from mamba_kernels.distributed import fused
    from mamba_kernels.ssd.fused import plan

    whole = fused.plan_summary
    monkeypatch.setattr(fused, "plan_summary", lambda *x: whole(*x)._replace(segment=32))
    monkeypatch.setattr(plan, "summary_span_for", lambda *_: 64)
    if function == SELECTIVE:
        name, scan, loop = "initial_state", summaries.SELECTIVE, reference_scan
        options = {"dim": 2, "N": 3, "L": 70, "offsets": offsets} | options
        arguments = draw(1, **options)
        arguments[name] = torch.randn(len(offsets) - 1 if offsets else 1, *arguments["A"].shape)
        settings = Options("delta_softplus" in arguments, arguments["rule"], "triton")
    else:
        name, scan, loop = "initial_states", summaries.SSD, ssd_loop
        arguments = ssd_reference.draw(1, 140, 2, groups=1, N=4, offsets=offsets, **options)
        arguments["return_final_states"] = offsets is None
        if "seq_idx" in arguments:
            arguments["seq_idx"][:, :100] = 0
        settings = ssd.Options(True, *arguments["dt_limit"], "triton")
    arguments["A"] = arguments["A"] / 30
    exact = map_tensors(in_float64, arguments)
    out, last = loop(**exact | {name: exact[name].requires_grad_()})
    dout = sixteenths(out)
    (sent_back,) = torch.autograd.grad(out, exact[name], dout, retain_graph=True)
    (decay,) = torch.autograd.grad(last.sum(), exact[name])

    moved = map_tensors(lambda x: x.to(device), arguments)
    kind = Inputs if function == SELECTIVE else ssd.Inputs
    inputs = kind(*map(moved.get, kind._fields))
    for given_, state in (None, last), (dout.float().to(device), sent_back):
        found = scan.fused(inputs, settings, given_)
        assert relative_error(found[0].expand(decay.shape), decay) < 1e-5
        assert relative_error(found[1], state) < 1e-5


@pytest.mark.parametrize("backward", [False, True])
@settings(max_examples=12)
@given(
    ranks=st.integers(1, 9), flags=st.tuples(st.booleans(), st.booleans()), dim=st.integers(0, 70)
)
def test_summaries_combine_as_in_a_loop(backward, ranks, flags, dim):
    """Whatever must go unread is NaN. Each rank's summary lies inside a longer message."""
    torch.manual_seed(ranks + dim)
    packed, is_scalar = flags
    decays, states = torch.rand(ranks, 3, dim, 1 if is_scalar else 5), torch.randn(ranks, 3, dim, 5)
    left_out = torch.randint(ranks + 1 if packed else 1, (3,))
    wanted = torch.zeros(3, dim, 5, dtype=torch.float64)
    for row, first in enumerate(left_out):
        for a, state in zip(decays[first:, row], states[first:, row], strict=True):
            wanted[row] = a * wanted[row] + state
        decays[: first + 1, row] = states[:first, row] = torch.nan
    linked = (torch.arange(ranks) >= left_out[:, None]).T

    def received(x):
        x = (x.flip(0) if backward else x).to(DEVICE)
        return torch.stack([x, x], 1)[:, 1]

    links = received(linked) if packed else None
    found = summaries.combine(received(decays), received(states), links, backward)
    torch.testing.assert_close(found.cpu(), wanted.float())


def layer(kind, dtype=torch.float64, **options):
    if kind in (Mamba, Mamba2):
        return stirred(kind(8, **(MAMBA_2 if kind is Mamba2 else {}) | options, dtype=dtype))
    options |= MAMBA_2 if kind == "Mamba2" else {"d_state": 4}
    return stirred(MambaLM(11, 4, 2, layer=kind, dtype=dtype, **options))


def module_case(module, L, packing=None, padded=False, states=False, labels=True):
    dtype = next(module.parameters()).dtype
    if isinstance(module, MambaLM):
        blocks, tokens = [x.mixer for x in module.backbone.layers], torch.randint(11, (2, L))
        arguments = {"input_ids": tokens}
        if labels:
            arguments["labels"] = tokens.masked_fill(torch.rand(2, L) < 0.3, -100)
            arguments["labels"][0, -1] = 1
    else:
        name = "u" if isinstance(module, Mamba2) else "hidden_states"
        blocks, arguments = [module], {name: torch.randn(2, L, 8, dtype=dtype)}
    if packing == "seq_idx":
        arguments["seq_idx"] = ids(2, L)
    elif packing:
        steps = torch.arange(L).expand(2, L)
        starts = torch.where(torch.rand(2, L) < 0.25, steps, torch.tensor([[0], [-3]]))
        arguments["position_ids"] = steps - starts.cummax(1).values
    if padded:
        arguments["attention_mask"] = torch.rand(2, L) < 0.6
    if states:
        parts = [x for block in blocks for x in block.allocate_inference_cache(2)]
        arguments |= {f"state_{k}": torch.randn_like(x) for k, x in enumerate(parts)}
        arguments["return_state"] = True
    return arguments


def compare_module(pool, module, arguments, lengths, tolerance=1e-9, **how):
    reference, out = copy.deepcopy(module).double(), int("labels" in arguments)
    return compare(pool, module, reference, arguments, lengths, tolerance, out, **how)


@pytest.mark.parametrize("kind", [Mamba, Mamba2])
@settings(max_examples=12)
@given(lengths=shares, flags=st.tuples(*[st.booleans()] * 3), seed=st.integers(0, 99))
def test_a_block_matches_one_process(pool, kind, lengths, flags, seed):
    torch.manual_seed(seed)
    block, (packed, padded, states) = layer(kind), flags
    arguments = module_case(block, sum(lengths), "seq_idx" * packed, padded, states)
    compare_module(pool, block, arguments, lengths)


def pass_through(module, arguments, result):
    return result


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Mamba, {"d_conv": 1}),
        (Mamba, {"d_conv": 7, "use_fast_path": False, "bias": True}),
        (Mamba2, {"d_conv": 7, "d_ssm": 8, "rmsnorm": False, "dt_limit": (0.05, 0.5)}),
    ],
)
def test_other_blocks_with_shares_shorter_than_the_convolution(pool, kind, options):
    block = layer(kind, **options)
    compare_module(pool, block, module_case(block, 9, states=True), [1, 2, 1, 5])
    block.conv1d.register_forward_hook(pass_through)  # It is then called, unless L is 0.
    compare_module(pool, block, module_case(block, 9, "seq_idx", True), [4, 0, 1, 4])


@pytest.mark.parametrize("kind", ["Mamba1", "Mamba2"])
@settings(max_examples=8)
@given(
    lengths=shares.filter(lambda x: sum(x) > 1),
    packing=st.sampled_from([None, "seq_idx", "position_ids"]),
    flags=st.tuples(*[st.booleans()] * 3),
    seed=st.integers(0, 99),
)
def test_the_model_matches_one_process(pool, kind, lengths, packing, flags, seed):
    torch.manual_seed(seed)
    model = layer(kind)
    compare_module(pool, model, module_case(model, sum(lengths), packing, *flags), lengths)


def test_the_loss_is_over_all_the_labels(pool):
    """The first rank scores only the third's first label. Long shares take the fused loss."""
    model = layer("Mamba1")
    arguments = module_case(model, 14)
    arguments["labels"][:, :6], arguments["labels"][:, 6] = -100, 3
    for extra in {}, {"num_items_in_batch": 40}:
        uses = lambda rank, k: k == 0  # noqa: E731
        compare_module(pool, model, arguments | extra, [6, 0, 7, 1], uses=uses)
    arguments["labels"][:] = -100
    each = [(model, own, [torch.ones(()), None]) for own in deal(model, arguments, [6, 0, 8])]
    for (loss, _), gradients in pool.run(on_a_rank.both_passes, each):
        assert loss.isnan() and not any(x.any() for x in gradients.values())


@pytest.mark.parametrize("kind", [Mamba, Mamba2])
def test_autocast(pool, kind):
    block = layer(kind, torch.float32)
    arguments = module_case(block, 12, "seq_idx", states=True)
    results = compare_module(pool, block, arguments, [5, 2, 5], None, autocast=torch.bfloat16)
    assert [x.dtype for x in results[0]] == [torch.bfloat16, torch.bfloat16, torch.float32]


@slow
@pytest.mark.parametrize("kind", ["Mamba1", "Mamba2"])
def test_gradient_checkpointing(pool, kind):
    model = layer(kind)
    model.gradient_checkpointing_enable()
    for padded in False, True:
        compare_module(pool, model, module_case(model, 9, "seq_idx", padded), [4, 0, 2, 3])


@slow
@kernels
def test_the_kernels_in_a_packed_block(pool):
    for kind, options in (Mamba, {}), (Mamba2, {"ngroups": 1, "headdim": 8}):
        block = layer(kind, torch.float32, expand=1, d_state=2, **options)
        arguments = module_case(block, 7, states=True)
        arguments["seq_idx"] = torch.tensor([[0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0, 0]])
        compare_module(pool, block, arguments, [3, 4], 2e-5, kernels=True)


def test_a_compatible_model_hands_the_group_to_its_blocks(pool):
    model = stirred(MixerModel(8, 2, 0, 11, dtype=torch.float64))
    arguments = {"input_ids": torch.randint(11, (2, 9)), "seq_idx": ids(2, 9)}
    arguments["seq_idx"][:, 4:] += 3
    compare_module(pool, model, arguments, [4, 2, 3], 1e-6)  # Its norms may work in float32.


def assert_all_raise(pool, function, calls, culprit, error, words):
    """The culprit raises its own error, and the others say so. Then all of them can go on."""
    for rank, result in enumerate(pool.attempt(function, calls)):
        assert type(result) is (error if rank == culprit else RankError), (rank, result)
        assert words in str(result)
        assert culprit in (None, rank) or f"rank {culprit} of the group failed" in str(result)
    lengths = [2] * len(calls)
    compare_scan(pool, SELECTIVE, scan_case(SELECTIVE, sum(lengths), bare=True), lengths)


@pytest.mark.parametrize("warm", [False, True])
def test_ranks_that_disagree_all_raise(pool, warm):
    """Whether or not the message would fit the room that the ranks have agreed on."""
    usual = draw(2, 4, 3, 2)
    leaf = usual["A"].clone().requires_grad_()
    for function, other, words in [
        (SELECTIVE, draw(30, 4, 3, 2), "(30, 4, 3)"),
        (SELECTIVE, draw(2, 3, 4, 2), "(2, 3, 4)"),
        (SELECTIVE, draw(2, 4, 3, 2, dtype=torch.float64), "float64"),
        (SELECTIVE, usual | {"initial_state": None}, "initial_state"),
        (SELECTIVE, usual | {"seq_idx": ids(2, 2)}, "with seq_idx"),
        (SELECTIVE, usual | {"return_last_state": True}, "giving the last state"),
        (SELECTIVE, usual | {"A": leaf}, "with gradients"),
        (SSD, scan_case(SSD, 2), SSD),
    ]:
        calls = [(SELECTIVE, usual)] * 3
        for _ in range(2 * warm):
            pool.run(on_a_rank.forward, calls)
        calls[1] = function, other
        assert_all_raise(pool, on_a_rank.forward, calls, None, None, words)


@pytest.mark.parametrize(
    ("function", "change", "error"),
    [
        (SELECTIVE, {"u": None}, TypeError),
        (SELECTIVE, {"B": torch.ones(2, 3, 9)}, ValueError),
        (SELECTIVE, {"seq_idx": torch.ones(2, 2)}, TypeError),
        (SELECTIVE, {"method": "é" * 999}, ValueError),
        (SELECTIVE, {"cu_seqlens": torch.tensor([0, 2])}, ValueError),
        (SSD, {"cu_seqlens": torch.tensor([0, 2])}, ValueError),
        (SSD, {"dt_limit": (2, 1)}, ValueError),
        ("Mamba1", {"num_items_in_batch": "4"}, TypeError),
        (Mamba, {"hidden_states": torch.ones(2, 2, 7)}, ValueError),
        (Mamba, {"cu_seqlens": torch.tensor([0, 2])}, ValueError),
        (Mamba, {"inference_params": "a cache"}, ValueError),
        (Mamba2, {"attention_mask": torch.ones(2, 6)}, ValueError),  # That of the whole rows.
        ("Mamba1", {"input_ids": torch.full((2, 2), 11)}, ValueError),
        ("Mamba1", {"labels": torch.full((2, 2), 11)}, ValueError),
        ("Mamba2", {"cu_seq_lens_q": torch.tensor([0, 4])}, ValueError),
    ],
)
def test_bad_input_on_one_rank_makes_all_raise(pool, function, change, error):
    if function in (SELECTIVE, SSD):
        usual = scan_case(function, 2)
    else:
        function = layer(function)
        usual = module_case(function, 2)
    calls = [(function, usual), (function, usual), (function, usual | change)]
    assert_all_raise(pool, on_a_rank.forward, calls, 2, error, next(iter(change)))


def test_a_bad_state_in_a_later_layer_and_models_that_differ(pool):
    model = layer("Mamba1")
    usual = module_case(model, 2)
    good = [x.mixer.allocate_inference_cache(2) for x in model.backbone.layers]
    calls = [(model, usual | {"state": x}) for x in ([good[0], good[1][:1]], good)]
    assert_all_raise(pool, on_a_rank.forward, calls, 0, TypeError, "state must be a pair")
    calls = [(model, usual), (layer("Mamba1", d_conv=2), usual)]
    assert_all_raise(pool, on_a_rank.forward, calls, None, None, "'d_conv': 2")
    calls = [(model, usual), (model, usual | {"labels": None})]
    assert_all_raise(pool, on_a_rank.forward, calls, None, None, "without labels")
    for other in None, torch.tensor(3):
        calls = [(model, usual | {"num_items_in_batch": x}) for x in (4, other)]
        assert_all_raise(pool, on_a_rank.forward, calls, None, None, "num_items_in_batch=4")
    blocks = [layer(Mamba2, dt_limit=(0, most)) for most in (1, 2)]
    calls = [(block, module_case(block, 2)) for block in blocks]
    assert_all_raise(pool, on_a_rank.forward, calls, None, None, "dt_limit")


@pytest.mark.parametrize("kind", ["Mamba1", "Mamba2"])
def test_a_kept_loss_keeps_no_states_unless_its_graph_is_retained(pool, kind):
    model = layer(kind)
    each = [(model, own) for own in deal(model, module_case(model, 6), [3, 3])]
    assert pool.run(on_a_rank.states_kept_by_two_backward_passes, each) == [[0, 0], [2, 0]]


def test_backward_passes_that_are_skipped_or_out_of_order_are_found(pool):
    usual = draw(2, 4, 3, 2)
    pool.run(on_a_rank.two_scans, [(usual, [1, 0])] * 2)
    for order in [0, 1], []:
        calls = [(usual, [1, 0]), (usual, order)]
        assert_all_raise(pool, on_a_rank.two_scans, calls, None, None, "backward of exchange")
    calls = [(usual, [0]), (usual, [0], True)]
    assert_all_raise(pool, on_a_rank.two_scans, calls, 1, NotImplementedError, "second derivative")
    for result in pool.attempt(on_a_rank.mapped, [(usual,)] * 2):
        assert isinstance(result, NotImplementedError) and "torch.func" in str(result)


@slow
def test_the_example_learns_what_only_the_first_rank_sees():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example = Path(__file__).parents[2] / "examples" / "long_sequence.py"
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, example],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert float(done.stdout.split()[-1]) < 0.1  # Guessing on one rank of two would give 0.69.


def test_calls_that_cannot_be_across_ranks_say_so():
    with pytest.raises(RuntimeError, match="call init_process_group first"):
        distributed.selective_scan(**draw(1, 2, 2, 2))
    with pytest.raises(ValueError, match="cannot take sequence_group"):
        BiMamba(8)(torch.ones(1, 2, 8), sequence_group=object())
    with pytest.raises(NotImplementedError, match="give each call a sequence_group"):
        Mamba2(8, headdim=4, process_group=object())


@slow
@pytest.mark.parametrize(
    ("way", "kind", "lengths"),
    [
        ("ddp", "Mamba1", [4, 0, 1, 4]),
        ("ddp", "Mamba2", [6, 3]),
        ("fsdp", "Mamba1", [6, 3]),
        ("fsdp", "Mamba2", [4, 0, 1, 4]),
        ("hybrid", "Mamba1", [2, 7]),
    ],
)
def test_training_on_a_mesh(pool, way, kind, lengths):
    """Each row of the mesh has its own rows of the batch. Only one rank's tokens are padded."""
    model, rows = layer(kind), 4 // len(lengths)
    steps = [{"input_ids": torch.randint(11, (2, 9))} for _ in range(3)]
    steps[1]["attention_mask"] = (torch.arange(9) != 7).expand(2, 9)
    steps = [step | {"labels": step["input_ids"]} for step in steps]
    plain = copy.deepcopy(model)
    losses = on_a_rank.train(plain, steps)
    if way == "fsdp":
        model.gradient_checkpointing_enable()
    each = []
    for start, stop in pairwise(range(0, 3, 2 // rows)):
        dealt = [deal(model, {n: x[start:stop] for n, x in s.items()}, lengths) for s in steps]
        each += [(model, way, (rows, len(lengths)), own) for own in zip(*dealt, strict=True)]
    results = pool.run(on_a_rank.train_wrapped, each)
    torch.testing.assert_close(sum(x[0] for x in results) / 4, losses)
    for _, weights, tokens in results:
        torch.testing.assert_close(weights, dict(plain.state_dict()))
        assert torch.equal(tokens, plain.generate(torch.tensor([[1, 2, 3]]), 3))
