"""The same results as mamba-ssm's CUDA kernel, across the options that it takes."""

import itertools

import pytest
import torch

from figures.measure import peers
from reference import (
    OPTIONS,
    TOLERANCE,
    assert_all_close,
    assert_matches_reference,
    draw,
    expected_results,
    ours,
    outputs_and_gradients,
    relative_error,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not peers.installed("mamba-ssm"), reason="needs mamba-ssm"),
]

UPSTREAM_OPTIONS = OPTIONS[:4]
# Upstream takes one count of groups for B and C, which is 1 when B is fixed.
FORMS = [*itertools.product(["varying", "fixed"], repeat=2), (2, 2)]


def peer(rule, **arguments):
    out, last_state = peers.mamba_ssm_scan(**arguments, return_last_state=True)
    # Its kernel folds a fixed B into C, so its state lacks that factor, unlike its own reference.
    B = arguments["B"].detach()
    return out, last_state * B if B.ndim == 2 else last_state


def results(arguments):
    """Ours, the peer's and the loop's. The peer has no gradient through its last state."""
    return (
        outputs_and_gradients(ours("auto"), arguments, through_last_state=False),
        outputs_and_gradients(peer, arguments, through_last_state=False),
        expected_results(arguments, through_last_state=False),
    )


def assert_agree(arguments):
    """Ours is within 1e-5 of the loop. The peer, built with fast maths, is allowed 1e-4 from us."""
    mine, theirs, exact = results(arguments)
    for name in exact:
        assert (mine[name].shape, mine[name].dtype) == (theirs[name].shape, theirs[name].dtype)
        errors = [relative_error(result[name], exact[name]) for result in (mine, theirs)]
        report = f"{name}: from the loop, ours is {errors[0]:.1e} and the peer's {errors[1]:.1e}"
        assert errors[0] <= 1e-5, report
        difference = relative_error(mine[name], theirs[name])
        assert difference <= 1e-4, report


@pytest.mark.parametrize(
    "options",
    [mix for count in range(5) for mix in itertools.combinations(UPSTREAM_OPTIONS, count)],
    ids="+".join,
)
def test_every_mix_of_options(options, device):
    assert_agree(draw(2, 4, 3, 37, options=options, device=device))


@pytest.mark.parametrize(("B", "C"), FORMS)
@pytest.mark.parametrize("complex_A", [False, True])
def test_every_form_of_B_and_C(B, C, complex_A, device):
    arguments = draw(
        2, 8, 16, 300, B=B, C=C, complex_A=complex_A, options=UPSTREAM_OPTIONS, device=device
    )
    if complex_A and B == 2:
        # The peer's backward counts the group stride of dB and dC in reals but steps in complex
        # numbers, and writes past their ends. So it is run forward only; the loop checks the rest.
        names = ("out", "last_state")
        mine, theirs = (dict(zip(names, f(**arguments), strict=True)) for f in (ours("auto"), peer))
        assert_all_close(mine, theirs, 1e-4)
        assert_matches_reference(arguments)
    else:
        assert_agree(arguments)


def test_past_the_peers_first_chunk(device):
    assert_agree(draw(2, 8, 16, 2100, options=UPSTREAM_OPTIONS, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("complex_A", [False, True])
def test_half_precision_error_is_at_most_twice_the_peers(dtype, complex_A, device):
    arguments = draw(
        2, 32, 16, 512, options=UPSTREAM_OPTIONS, complex_A=complex_A, dtype=dtype, device=device
    )
    mine, theirs, exact = results(arguments)
    for name in exact:
        my_error, their_error = (relative_error(x[name], exact[name]) for x in (mine, theirs))
        # The state and the parameters' gradients are fp32, and held to fp32's bound.
        bound = max(2 * their_error, TOLERANCE[torch.float32])
        assert my_error <= bound, f"{name}: ours is {my_error:.1e}, the peer's {their_error:.1e}"
