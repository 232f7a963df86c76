"""The published measurements are whole, and every chart draws them."""

import json
import sys
from types import ModuleType

import pandas as pd
import pytest

from figures import charts, notebook, results, style
from figures.charts import summaries
from figures.measure.case import SUITES
from figures.measure.scorecard import scorecard

vl_convert = pytest.importorskip("vl_convert")


@pytest.mark.parametrize("suite", SUITES)
def test_data_comes_from_a_real_run(suite):
    rows = results.load(suite)
    assert set(rows["command"]) == {f"python -m figures.measure {suite}"}
    assert rows[["hardware", "versions", "date"]].notna().all(axis=None)


def test_every_target_is_measured():
    card = scorecard(results.tables().folder)
    assert card[card["verdict"] == "not measured"]["work"].tolist() == []


def test_the_readme_has_the_published_figures():
    assert summaries.readme() in (notebook.ROOT / "README.md").read_text(encoding="utf-8")


def test_a_number_that_was_not_measured_is_an_error():
    with pytest.raises(LookupError, match="found 0"):
        results.ms("ours", length=3)


def marks(node):
    """How many marks of data a Vega scene graph holds."""
    own = len(node["items"]) if node.get("role") == "mark" else 0
    return own + sum(marks(item) for item in node.get("items", []))


@pytest.mark.parametrize("name", charts.__all__)
def test_a_chart_draws_its_data_and_its_controls_change_it(name):
    spec = getattr(charts, name)().to_dict()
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


def rows_of(chart):
    (rows,) = chart.to_dict()["datasets"].values()
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    "name",
    ["headline", "speed_by_length", "memory_by_length", "error_by_length", "paper_benchmark"],
)
def test_a_chart_uses_the_shared_names(name):
    shown = set(rows_of(getattr(charts, name)())["implementation"])
    assert "our kernel" in shown
    assert shown <= {*style.NAMES.values(), "mamba-ssm", "attention"}


@pytest.mark.parametrize(
    ("name", "controls"), [("error_by_length", ["dtype", "quantity"]), ("memory_by_length", "pass")]
)
def test_each_choice_has_one_remark_of_its_own(name, controls):
    choices = rows_of(getattr(charts, name)()).groupby(controls)["remark"]
    assert {(remarks != "").sum() for _, remarks in choices} == {1}


def test_a_series_that_crashed_is_named_and_leaves_no_stray_dot():
    rows = rows_of(charts.first_order_benchmark())
    assert rows.groupby(["implementation", "dtype", "pass"]).size().min() > 1
    everyone = set(rows["implementation"]) - {"a * b"}
    for _, choice in rows.groupby(["dtype", "pass"]):
        absent = everyone - set(choice["implementation"])
        assert {name for name in everyone if name in choice["remark"].str.cat()} == absent


@pytest.mark.parametrize("in_colab", [False, True])
def test_a_chart_needs_the_network_only_in_colab(in_colab, monkeypatch):
    shown = []
    monkeypatch.setattr(notebook, "display", shown.append)
    if in_colab:
        monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    notebook.figure(charts.headline(), "A caption.", "A chart.")
    assert ("<script" in shown[0].get("text/html", "")) == in_colab
    assert (notebook.VEGA_LITE in shown[0]) != in_colab
