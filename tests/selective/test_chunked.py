"""The chunked selective scan's ways of dividing its work, which small problems do not reach."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from mamba_kernels.selective.chunked import blocks, passes, recurrence
from mamba_kernels.selective.inputs import Given
from reference import assert_all_close, assert_matches_reference, draw
from selective_methods import as_inputs, shortest_chunks


@contextmanager
def as_if_large(threads):
    """Cut small problems as large ones are cut for this many threads, without starting any."""
    with (
        shortest_chunks(),
        mock.patch.multiple(blocks, THREAD_SHARE=128, NARROWEST_BLOCK=8),
        mock.patch.multiple(recurrence, CPU_SMALL_STEP=0, ACCELERATOR_SMALL_STEP=0),
        mock.patch("torch.get_num_threads", return_value=threads),
    ):
        yield


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("small_step", [0, 2**30], ids=["loop", "tree"])
def test_recurrence_at_every_length(small_step, reverse):
    generator = torch.Generator().manual_seed(0)
    for steps in range(1, 70):
        a, h = torch.rand(2, 2, 1, steps, 2, 3, dtype=torch.float64, generator=generator)
        gates, expected = a.clone(), h.clone()
        for t in range(steps - 1, 0, -1) if reverse else range(1, steps):
            source, target = (t, t - 1) if reverse else (t - 1, t)
            expected[:, :, target] += a[:, :, t] * expected[:, :, source]
        with mock.patch.object(recurrence, "CPU_SMALL_STEP", small_step):
            recurrence.recur(recurrence.Steps(a), recurrence.Steps(h), "chunked", reverse)
        assert_all_close({"h": h}, {"h": expected})
        assert torch.equal(a, gates)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"B": 2, "C": 3},
        {"B": "fixed", "rule": "zoh"},
        {"C": "fixed", "complex_A": True},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float64, "options": ()},
    ],
    ids=str,
)
@pytest.mark.parametrize("channels_last", [(), ("z",), ("u", "delta")], ids=str)
def test_uneven_turns_of_rows_in_blocks_of_channels(options, channels_last):
    arguments = draw(5, 48, 3, passes.SHORTEST_SPAN + 27, **options)
    for name in arguments.keys() & channels_last:
        arguments[name] = arguments[name].mT.contiguous().mT
    with as_if_large(threads=2):
        cut = blocks.Blocks(as_inputs(arguments))
        assert cut.rows == 3 and cut.count > 1
        assert_matches_reference(arguments, "chunked")


def test_packed_sequences_in_blocks_of_channels():
    arguments = draw(1, 32, 20, 200, offsets=[0, 1, 1, 30, 181, 200])
    with as_if_large(threads=4):
        assert blocks.Blocks(as_inputs(arguments)).count == 4
        assert_matches_reference(arguments, "chunked")


@pytest.mark.parametrize("options", [("D",), ("D", "z")])
def test_the_backward_may_have_other_threads_than_the_forward(options):
    inputs = as_inputs(draw(3, 32, 4, 70, options=options))
    with as_if_large(threads=1):
        out, last_state, saved = passes.forward(inputs, False, "mamba", True)

    def backward(threads):
        with as_if_large(threads):
            gradients, again = passes.backward(
                inputs, False, "mamba", Given(saved, out, last_state, True)
            )
        assert_all_close({"out": again}, {"out": out})
        return {name: x for name, x in gradients._asdict().items() if x is not None}

    assert_all_close(backward(threads=4), backward(threads=1))
