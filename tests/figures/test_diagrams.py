"""The diagrams say what the algorithms do, and the tutorial's helpers cannot pass in silence."""

import math
from functools import partial

import pytest
import torch

from figures import notebook, style
from figures.diagrams import scans, thermometer
from figures.diagrams.tally import tally, tally_method
from figures.diagrams.trace import Merge, trace
from mamba_kernels import scan
from mamba_kernels.scans.blelloch import blelloch_scan
from mamba_kernels.scans.sequential import sequential_scan

LOOP, TREE = (partial(f, h0=torch.zeros(())) for f in (sequential_scan, blelloch_scan))


def test_the_loop_is_traced_as_one_merge_a_round():
    assert trace(LOOP, 4) == [Merge(1, 0, 1, 1), Merge(2, 0, 2, 2), Merge(3, 0, 3, 3)]


@pytest.mark.parametrize("length", [2, 8, 32])
def test_the_tree_has_the_depth_and_work_that_the_tutorial_claims(length):
    merges = trace(TREE, length)
    assert merges[-1].round == 2 * math.log2(length)
    assert len(merges) < 3 * length
    known = {(t, t) for t in range(length)}
    for _, first, middle, last in merges:
        assert {(first, middle - 1), (middle, last)} <= known
        known.add((first, last))
    assert {(0, t) for t in range(length)} <= known


def test_a_scan_that_cannot_be_watched_is_refused():
    with pytest.raises(ValueError, match="saw none"):
        trace(lambda a, b: b.cumsum(0), 8)
    with pytest.raises(ValueError, match="length"):
        trace(LOOP, 53)


def test_the_tally_counts_broadcasts_once_and_views_never():
    x, column = torch.ones(4, 8), torch.ones(4, 1)
    assert tally(lambda: (x.T.T * column.expand(4, 8)).exp()) == (2, 4 * (32 + 4 + 32 + 32 + 32))


def test_the_tally_sees_inside_the_scan():
    short, long = (tally_method("sequential", 1, 2, L, 4)[0] for L in (8, 16))
    assert long - short == 2 * 8  # a multiplication and an addition for each step


def test_the_thermometer_follows_newtons_law():
    cups, dips = torch.full((5,), 40.0), torch.tensor([0.1, 0.0, 2.0, 0.3, 1.0])
    want = 40 * (1 - torch.exp(-dips.cumsum(0)))
    torch.testing.assert_close(thermometer.readings(cups, dips), want)


@pytest.mark.parametrize("draw", [scans.sweeps, partial(scans.chunks, chunk=2)])
def test_a_diagram_prints_the_real_states(draw):
    a, b = torch.tensor([0.5, 0.25, 2, 3]), torch.tensor([1.0, 2, 3, 4])
    printed = {text.get_text() for text in draw(a, b).axes[0].texts}
    assert {f"{h:g}" for h in scan(a, b).tolist()} <= printed


def test_a_method_keeps_its_colour_and_no_two_series_share_one():
    colours = style.colours(["other", "mamba-ssm", "triton", "another"]).to_dict()["range"]
    assert colours[1:3] == [style.PEER, style.OURS]
    assert len(set(colours)) == 4


@pytest.mark.parametrize("got", [[1.0, 2.1], [1.0, math.nan], [1.0, math.inf]])
def test_a_check_fails_on_a_wrong_answer(got, capsys):
    with pytest.raises(AssertionError, match="claim"):
        notebook.check("claim", got, [1.0, 2.0])
    assert "✓" not in capsys.readouterr().out


def test_a_check_does_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        notebook.check("claim", [1.0], [1.0, 1.0])


def test_a_listing_is_cut_from_the_file(tmp_path):
    path = tmp_path / "module.py"
    path.write_text("class A:\n    @jit\n    def f():\n        one\n        two\n        three\n")
    assert notebook.excerpt(path, "A.f", None, "two") == (2, "@jit\ndef f():\n    one")
    assert notebook.excerpt(path, "A.f", "two", None) == (5, "two\nthree")
    for name, start in [("A.g", None), ("A.f", "four")]:
        with pytest.raises(LookupError):
            notebook.excerpt(path, name, start, None)


def test_a_long_listing_is_refused():
    with pytest.raises(ValueError, match="at most"):
        notebook.source("nn/block.py", "Mamba")
