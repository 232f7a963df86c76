"""The published measurements are whole, and every chart draws them."""

import json

import pytest

from figures import results
from figures.measure.case import SUITES
from figures.measure.scorecard import scorecard

vl_convert = pytest.importorskip("vl_convert")
charts = pytest.importorskip("figures.charts")


@pytest.mark.parametrize("suite", SUITES)
def test_data_comes_from_a_full_run(suite):
    rows = results.load(suite)
    assert set(rows["command"]) == {f"python -m figures.measure {suite}"}
    assert rows[["hardware", "versions", "date"]].notna().all(axis=None)


def test_every_target_is_measured():
    card = scorecard(results.tables().folder)
    assert card[card["verdict"] == "not measured"]["work"].tolist() == []


def test_a_number_that_was_not_measured_is_an_error():
    with pytest.raises(LookupError, match="found 0"):
        results.ms("ours", length=3)


def marks(node):
    """How many marks of data a Vega scene graph holds."""
    own = len(node["items"]) if node.get("role") == "mark" else 0
    return own + sum(marks(item) for item in node.get("items", []))


@pytest.mark.parametrize("name", charts.__all__)
def test_a_chart_draws_its_data_and_its_controls_change_it(name):
    yours = [results.load("lengths").query("implementation == 'ours'")]
    spec = getattr(charts, name)(*yours * (name == "yours_beside_ours")).to_dict()
    assert spec["description"] and len(json.dumps(spec)) < 200_000

    def draw():
        return vl_convert.vegalite_to_scenegraph(spec | {"width": 320})["scenegraph"]

    before = draw()
    assert marks(before) >= 5
    for control in spec.get("params", []):
        control["value"] = control["bind"]["options"][1]
        after = draw()
        assert marks(after) >= 5 and after != before
        before = after
