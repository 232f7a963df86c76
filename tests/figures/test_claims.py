"""A claim fails if it is false at any setting of a chart's menus, or if it tests nothing."""

import altair as alt
import pandas as pd
import pytest

from figures.charts.parts import choose
from figures.claims import holds, shows, slope


def chart():
    rows = pd.DataFrame(
        {"dtype": dtype, "pass": which, "implementation": "x", "length": n, "ms": float(n)}
        for dtype in "ab"
        for which in "cd"
        for n in (1, 2)
    )
    rows.loc[rows.index[-1], "ms"] = 4.0  # Quadratic at the last setting only.
    return choose(choose(alt.Chart(rows).mark_line(), "dtype", "ab"), "pass", "cd")


def linear(ms):
    return abs(slope(ms["x"]) - 1) < 0.01


def test_every_setting_is_tried():
    with pytest.raises(AssertionError, match="it is linear .*'b'.*'d'"):
        shows(chart(), "it is linear", linear, "ms")
    shows(chart(), "it is linear", linear, "ms", where={"dtype": ["a"]})


def test_a_claim_about_no_setting_is_an_error():
    with pytest.raises(LookupError):
        shows(chart(), "it is linear", linear, "ms", where={"dtype": ["z"]})


@pytest.mark.parametrize("truth", [pd.Series([], dtype=bool), 0.5, None, "yes"])
def test_only_booleans_are_evidence(truth):
    with pytest.raises(TypeError):
        holds("it is so", truth)
