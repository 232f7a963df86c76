"""Mamba-2's scan against a loop in float64, beyond what the contract's small samples reach."""

import math
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from mamba_kernels import mamba_chunk_scan_combined
from mamba_kernels._runtime import devices
from mamba_kernels.ssd import chunked, ops
from reference import assert_all_close, in_float64, map_tensors, relative_error
from ssd_reference import draw, loop
from subjects import assert_trains_like, several, tensors_of, train

gpu = pytest.mark.gpu
KERNELS = pytest.param("triton", marks=pytest.mark.triton)
SLOW_IF_INTERPRETED = [] if torch.cuda.is_available() else [pytest.mark.slow]
SLOW_KERNELS = pytest.param("triton", marks=[pytest.mark.triton, *SLOW_IF_INTERPRETED])


@pytest.fixture
def small_tiles(monkeypatch, device):
    """On a CPU, small tiles and room for many programs, so that short samples have every seam."""
    monkeypatch.setattr(chunked, "CHUNK", 16)
    if device.type == "cpu" and devices.HAS_TRITON:
        from mamba_kernels.ssd.fused import plan

        monkeypatch.setattr(devices, "card", lambda _: devices.Card(multiprocessors=64))
        monkeypatch.setattr(plan, "tiles_for", lambda *_: plan.Tiles(16, 16, 4, 3, 16, 16, 16))
        monkeypatch.setattr(plan, "FORWARD_CHUNK", 16)
        monkeypatch.setattr(plan, "BACKWARD_CHUNK", 32)


def on(device, arguments):
    return map_tensors(lambda x: x.to(device), arguments)


def assert_matches(arguments, method, device):
    scan = partial(mamba_chunk_scan_combined, method=method)
    return assert_trains_like(scan, loop, on(device, arguments))


def results(function, arguments, **options):
    """By name: the results, and then every gradient."""
    found = train(lambda **x: several(function(**x, **options)), arguments)
    gradients = [f"d{name}" for name in tensors_of(arguments)]
    return dict(zip([*range(len(found) - len(gradients)), *gradients], found, strict=True))


@pytest.mark.parametrize("method", ["sequential", "chunked", KERNELS])
def test_matches_the_loop(method, device, small_tiles):
    assert_matches(draw(1, 37, 2, 5, 1, 7, ids=True), method, device)


@pytest.mark.parametrize("method", ["chunked", SLOW_KERNELS])
@pytest.mark.parametrize(
    "sample",
    [
        partial(draw, 1, 260, 1, 3, 1, 4, offsets=[0, 0, 3, 250, 250, 260], ids=True),
        partial(draw, 1, 370, 1, 3, 1, 4, bare=True),
        partial(draw, 2, 20, 2, 17, 2, 17),
        partial(draw, 1, 9, 8, 2, 1, 2, bare=True),
    ],
    ids=["packed", "split", "wide", "many heads"],
)
def test_seams(sample, method, device, small_tiles):
    assert_matches(sample(), method, device)


@settings(max_examples=15)
@given(data=st.data())
def test_any_sizes_and_options(data, device):
    batch, L, groups, each, P, N = (data.draw(st.integers(1, n)) for n in (2, 40, 2, 3, 4, 4))
    offsets = None
    if batch == 1 and data.draw(st.booleans()):
        offsets = [0, *sorted(data.draw(st.lists(st.integers(0, L), max_size=3))), L]
    ids = data.draw(st.booleans())
    sample = draw(batch, L, groups * each, P, groups, N, torch.float64, offsets=offsets, ids=ids)
    optional = ["D", "z", "dt_bias", "initial_states", "dt_softplus", "dt_limit"]
    for name in data.draw(st.sets(st.sampled_from(optional))):
        del sample[name]
    with mock.patch.object(chunked, "CHUNK", data.draw(st.integers(1, 8))):
        assert_matches(sample, "chunked", device)


@pytest.mark.parametrize("method", ["chunked", SLOW_KERNELS])
@pytest.mark.parametrize("hard", ["a few steps", "every step", "a huge rate"])
def test_hard_decay_loses_no_digits(hard, method, device):
    """A difference of running sums in fp32 would lose three digits or more here."""
    sample = draw(1, 50, 3, 4, 1, 4, bare=True)
    if hard == "a few steps":
        sample["A"].fill_(-1)
        sample["dt"][:, [3, 9, 20, 21]] = torch.tensor([1e4, 150, 1e30, 90])[:, None]
        sample["x"][:, [3, 9, 20, 21]] /= sample["dt"][:, [3, 9, 20, 21], :, None]
        sample["B"][:, 20] = 0  # Or its dx would drown all the others.
    elif hard == "every step":
        sample |= {"A": torch.full((3,), -12.0), "dt": sample["dt"] + 1}
    else:
        sample["A"].fill_(-1e4)
        sample["dt"][:, 1::3] /= 1e4
    actual = results(mamba_chunk_scan_combined, on(device, sample), method=method)
    expected = results(loop, map_tensors(in_float64, on(device, sample)))
    assert_all_close(actual, expected, 3e-6)


@pytest.mark.parametrize("method", ["chunked", SLOW_KERNELS])
def test_an_infinite_rate_forgets_at_once(method, device):
    sample = on(device, draw(1, 20, 1, 2, 1, 2) | {"A": torch.tensor([-math.inf])})
    actual = results(mamba_chunk_scan_combined, sample, method=method)
    nearly = sample | {"A": torch.tensor([-1e30], device=device)}  # Autograd would make 0 x inf.
    assert_all_close(actual, results(loop, map_tensors(in_float64, nearly)))


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "dtype"), [("fp16", torch.float16), pytest.param("bf16", torch.bfloat16, marks=gpu)]
)
def test_backward_writes_to_its_states_with_twice_the_digits(name, dtype, device, monkeypatch):
    """dA needs them. The initial state's gradient is such a state, and is not rounded after."""
    if device.type == "cpu":  # The interpreter would otherwise multiply in fp32.
        monkeypatch.setattr("mamba_kernels.ssd.fused.plan.precision_for", lambda *_: name)
    sample = draw(1, 70, 2, 16, 1, 16, dtype, bare=True) | {"return_final_states": False}
    sample, dout = on(device, sample), torch.randn(1, 70, 2, 16).to(dtype)

    def gradient(scan, arguments):
        initial = arguments["A"].new_zeros(1, 2, 16, 16, requires_grad=True)
        out = scan(**arguments, initial_states=initial)
        return torch.autograd.grad(out, initial, dout.to(out))[0]

    found = gradient(partial(mamba_chunk_scan_combined, method="triton"), sample)
    exact = gradient(loop, map_tensors(in_float64, sample))
    assert relative_error(found, exact) < torch.finfo(dtype).eps / 50


@pytest.mark.parametrize("method", ["chunked", SLOW_KERNELS])
def test_fp16_holds_a_state_beyond_its_range(method, device):
    sample = draw(1, 70, 1, 4, 1, 4, torch.float16, bare=True)
    sample |= {"x": sample["x"] * 1e4, "dt": sample["dt"] + 30, "C": sample["C"] / 1e3}
    sample = on(device, sample | {"A": torch.tensor([-1e-3])})
    out, state = mamba_chunk_scan_combined(**sample, method=method)
    assert state.abs().max() > 65504
    assert relative_error(out, loop(**map_tensors(in_float64, sample))[0]) < 1e-3


@pytest.mark.parametrize("method", ["chunked", SLOW_KERNELS])
def test_a_nan_stays_in_its_own_sequence_of_cu_seqlens(method, device):
    sample = on(device, draw(1, 12, 1, 2, 1, 2, bare=True, offsets=[0, 4, 8, 12]))
    sample["x"][:, 5] = torch.nan
    found = results(mamba_chunk_scan_combined, sample, method=method)
    for name in (0, "dx", "ddt", "dB", "dC"):
        assert found[name][:, :4].isfinite().all() and found[name][:, 8:].isfinite().all()
    assert found[2].flatten(1).isnan().any(1).tolist() == [False, True, False]


def test_one_initial_state_belongs_to_the_first_packed_sequence(device):
    sample = draw(1, 9, 2, 2, 1, 2, torch.float64, offsets=[0, 4, 9])
    assert_matches(sample | {"initial_states": sample["initial_states"][:1]}, "auto", device)


def test_steps_after_the_last_offset_are_padding(device):
    sample = on(device, draw(1, 9, 2, 2, 1, 2, bare=True, offsets=[0, 4, 6, 9]))
    out, final, states = loop(**sample)
    padded = mamba_chunk_scan_combined(**sample | {"cu_seqlens": sample["cu_seqlens"][:-1]})
    torch.testing.assert_close(padded, (out, final, states[:2]))


def test_empty_sequences_at_the_ends_take_neither_the_initial_nor_the_final_state(device):
    sample = on(device, draw(1, 6, 2, 2, 1, 2) | {"seq_idx": torch.tensor([[0, 0, 0, 1, 1, 1]])})
    offsets = torch.tensor([0, 0, 3, 6, 6], device=device)
    assert_trains_like(partial(mamba_chunk_scan_combined, cu_seqlens=offsets), loop, sample)


def test_an_offset_past_the_end_is_named():
    with pytest.raises(ValueError, match="from 0 to L = 4, got offsets from 0 to 5"):
        mamba_chunk_scan_combined(**draw(1, 4, 2, 3, 1, 2, bare=True, offsets=[0, 5]))


def test_pieces_of_a_sequence_pass_on_states_and_their_gradients(device):
    def in_two(initial_states, **sample):
        timed = {name: sample[name].split(7, 1) for name in ("x", "dt", "B", "C", "z", "seq_idx")}
        outs, state = [], initial_states
        for index in range(2):
            piece = sample | {name: parts[index] for name, parts in timed.items()}
            out, state = mamba_chunk_scan_combined(**piece, initial_states=state)
            outs.append(out)
        return torch.cat(outs, 1), state

    sample = draw(1, 12, 2, 2, 1, 2) | {"seq_idx": torch.tensor([[3] * 2 + [4] * 10])}
    assert_trains_like(in_two, loop, on(device, sample))


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        found = operator(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in several(found) if torch.is_tensor(x)]
        self.largest = max([self.largest, *sizes])
        return found


def test_the_pytorch_path_holds_few_states_and_nothing_larger_than_x(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK", 2)
    x, dt, A, B, C = tensors_of(draw(1, 128, 2, 8, 1, 8, bare=True)).values()
    inputs, options = ops.Inputs(x, dt, A, B, C, *[None] * 6), ops.Options(False, 0, 1, "chunked")
    states, held, advance = weakref.WeakValueDictionary(), [], chunked.Chunk.advance

    def counted(chunk, h):
        h = advance(chunk, h)
        states[id(h)] = h
        held.append(len(states))
        return h

    monkeypatch.setattr(chunked.Chunk, "advance", counted)
    with LargestTensor() as mode:
        ops.SSD.compute(inputs, options, ops.Wanted(True))
        ops.SSD_BACKWARD.compute(inputs, options, ops.Given(x, None))
    assert mode.largest == x.nbytes
    assert 8 < max(held) <= 16  # Of 64.


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"dt_limit": (1.0, 0.5)}, ValueError, "dt_limit"),
        ({"dt_limit": 1.0}, TypeError, "dt_limit"),
        ({"method": "fast"}, ValueError, "method"),
        ({"return_varlen_states": True}, ValueError, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([1, 4])}, ValueError, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 5, 2, 4])}, ValueError, "cu_seqlens"),
        ({"seq_idx": torch.zeros(1, 4)}, TypeError, "seq_idx"),
        ({"seq_idx": torch.zeros(4, dtype=torch.int32)}, ValueError, "seq_idx"),
        ({"B": torch.zeros(1, 4, 3, 2)}, ValueError, "B"),
        ({"D": torch.zeros(2, 2)}, ValueError, "D"),
        ({"A": torch.zeros(2).double(), "method": "triton"}, TypeError, "A"),
    ],
)
def test_a_bad_argument_is_named(change, error, name):
    with pytest.raises(error, match=f"^{name} must"):
        mamba_chunk_scan_combined(**draw(1, 4, 2, 3, 1, 2, bare=True) | change)


@gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "sample",
    [
        partial(draw, 1, 1500, 4, 64, 2, 128, torch.bfloat16, offsets=[0, 5, 5, 1200, 1500]),
        partial(draw, 3, 700, 4, 64, 1, 128, torch.bfloat16, bare=True, ids=True),
        partial(draw, 2, 300, 6, 70, 3, 20, torch.bfloat16),
        partial(draw, 1, 700, 4, 128, 1, 256, torch.bfloat16),
        partial(draw, 2, 300, 4, 8, 4, 1, torch.bfloat16),
        partial(draw, 1, 700, 4, 64, 2, 128, torch.float16, ids=True),
        partial(draw, 1, 700, 4, 64, 2, 128),
        partial(draw, 1, 300, 4, 33, 1, 200, bare=True),
    ],
    ids=["packed", "bare", "odd", "large", "small", "fp16", "fp32", "large fp32"],
)
def test_the_compiled_kernels(sample, device):
    first = assert_matches(arguments := sample(), "triton", device)
    again = results(mamba_chunk_scan_combined, on(device, arguments))
    assert all(map(torch.equal, first, again.values()))


@gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("batch", "L", "heads", "N"), [(2, 3, 4, 3), (1, 9, 8, 4)])
def test_tiny_heads_cut_from_one_row(batch, L, heads, N, dtype, device):
    def from_slices(x, B, C, **rest):
        row = torch.cat([x.flatten(2), B.flatten(2), C.flatten(2)], 2)
        x, B, C = row.split([heads * 4, N, N], 2)
        x, B, C = x.unflatten(2, (heads, 4)), B[:, :, None], C[:, :, None]
        return mamba_chunk_scan_combined(x=x, B=B, C=C, **rest)

    sample = draw(batch, L, heads, 4, 1, N, dtype) | {"D": torch.randn(heads)}
    del sample["z"], sample["initial_states"]
    assert_trains_like(from_slices, loop, on(device, sample))


@gpu
def test_malformed_offsets_on_a_gpu_give_nan(device):
    sample = on(device, draw(1, 9, 1, 2, 1, 2, bare=True, offsets=[0, 7, 3, 9]))
    assert all(x.isnan().all() for x in mamba_chunk_scan_combined(**sample))


@gpu
def test_offsets_past_32_bits(device):
    """Two rows that lie 2^31 elements apart."""
    sample = on(device, draw(2, 70, 1, 2, 1, 2, torch.bfloat16, bare=True))
    room = sample["x"].new_empty(2**31 + 140)
    far = room.as_strided((2, 70, 1, 2), (2**31, 2, 2, 1)).copy_(sample["x"])
    assert_matches(sample | {"x": far}, "triton", device)
