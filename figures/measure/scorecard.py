"""The project's targets, each judged against the measurements in a folder.

"Six" means the six shapes of the `shapes` suite, and their mean is geometric. The difference from
mamba-ssm is the largest relative L2 difference in the output or a gradient, at the timed shapes.
"""

import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from figures.measure.first_order import SWEEP
from figures.measure.inputs import BOTH, FORWARD
from figures.measure.model import GRAPH
from figures.measure.shapes import SIX
from figures.measure.tables import PEER, SHORTEST_COMPARED_MS, Tables, geometric_mean
from figures.measure.workload import METHODS, OURS

Result = tuple[float, str]  # A value, and where it was found if it is the worst of several.
BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
LEVEL = 0.97  # Two timings of one kernel can differ by about 3%.
LARGE = 16_000_000  # Elements.
FP32_ERROR = 1e-5
TIMES, PERCENT = "{:.2f}x", "{:.0%}"


class Target(NamedTuple):
    work: str
    bound: str
    goal: float
    form: str
    result: Callable[[Tables], Result]


def _least(rows: pd.DataFrame, column: str) -> Result:
    return _first(rows.dropna(subset=column).sort_values(column), column)


def _most(rows: pd.DataFrame, column: str) -> Result:
    """A missing value is a failed measurement of ours, and so the worst."""
    return _first(rows.fillna({column: math.inf}).sort_values(column, ascending=False), column)


def _first(rows: pd.DataFrame, column: str) -> Result:
    row = rows.iloc[0]
    return float(row[column]), ", ".join(row[key] for key in ("shape", "pass") if key in row)


def _six_mean(which: str) -> Callable[[Tables], Result]:
    return lambda tables: (geometric_mean(tables.six(which)["speedup"]), "")


def _six_least(which: str) -> Callable[[Tables], Result]:
    return lambda tables: _least(tables.six(which).drop(columns="pass"), "speedup")


def _memory(tables: Tables) -> Result:
    return _most(tables.six(BOTH).drop(columns="pass"), "memory")


def _other_shapes(tables: Tables) -> Result:
    rows = tables.against_peer()
    return _least(rows[(rows["group"] != SIX) & (rows[PEER] >= SHORTEST_COMPARED_MS)], "speedup")


def _difference(tables: Tables) -> Result:
    return _most(tables.against_peer(), "difference")


def _mode(mode: str) -> Callable[[Tables], Result]:
    return lambda tables: _most(tables.modes().loc[lambda rows: rows["mode"] == mode], "cost")


def _scan(column: str, which: str, awkward: bool = False) -> Callable[[Tables], Result]:
    def result(tables: Tables) -> Result:
        rows = tables.first_order()
        chosen = (rows["pass"] == which) & (rows["elements"] >= LARGE)
        rows = rows[chosen & ((rows["group"] != SWEEP) == awkward)]
        return _least(rows.drop(columns="pass"), column)

    return result


def _overhead(quantity: str) -> Callable[[Tables], Result]:
    return lambda tables: _most(tables.overheads(quantity), "value")


def _recompiles(tables: Tables) -> Result:
    later = tables.overheads("new kernels")["value"].iloc[1:]
    return (float((later > 0).sum()) if len(later) else math.nan), f"of {len(later)} new lengths"


def _named_errors(tables: Tables) -> pd.DataFrame:
    rows = tables.errors()
    length = rows["length"].astype(str)
    where = rows["implementation"] + ", " + rows["dtype"] + ", " + rows["quantity"]
    return rows.assign(shape=where + ", L=" + length)


def _fp32_error(tables: Tables) -> Result:
    rows = _named_errors(tables)
    ours = rows["implementation"].isin(set(METHODS) - {"heinsen"})
    return _most(rows[ours & (rows["dtype"] == "fp32")], "error")


def _half_error(tables: Tables) -> Result:
    """Quantity by quantity. Some are summed and stored in fp32, where a ratio is only noise."""
    rows = _named_errors(tables).set_index(["implementation", "dtype", "length", "quantity"])
    ours, peer = (rows.sort_index().loc[name].drop("fp32") for name in ("triton", PEER))
    ours = ours.assign(ratio=ours["error"] / peer["error"])
    return _most(ours[ours["error"] > FP32_ERROR], "ratio")


def _model(column: str, variant: str = "") -> Callable[[Tables], Result]:
    return lambda tables: (tables.model_ratio(column, variant), "")


def _kept(tables: Tables) -> Result:
    return float(tables.model("block")["kept_bytes"][OURS]), ""


def _induction(tables: Tables) -> Result:
    rows = tables.ok("induction_heads")
    return _least(rows.assign(shape="L=" + rows["length"].astype(str)), "accuracy")


TARGETS = (
    Target("Forward over mamba-ssm, mean of six", "at least", 2.2, TIMES, _six_mean(FORWARD)),
    Target("Forward, worst of six", "at least", 1.5, TIMES, _six_least(FORWARD)),
    Target("Forward + backward, mean of six", "at least", 1.7, TIMES, _six_mean(BOTH)),
    Target("Forward + backward, worst of six", "at least", 1.2, TIMES, _six_least(BOTH)),
    Target("Peak memory over mamba-ssm's", "at most", 1.25, TIMES, _memory),
    Target("Other shapes, worst", "at least", 1, TIMES, _other_shapes),
    Target("Difference from mamba-ssm, any shape", "at most", 1e-2, "{:.1e}", _difference),
    Target("Packed, time over plain", "at most", 1.3, TIMES, _mode("packed")),
    Target("Deterministic, time over plain", "at most", 1.3, TIMES, _mode("deterministic")),
    Target("`scan`, share of `a * b`'s speed", "at least", 0.9, PERCENT, _scan("share", FORWARD)),
    Target("`scan` over accelerated-scan", "at least", LEVEL, TIMES, _scan("speedup", FORWARD)),
    Target("The same, forward + backward", "at least", LEVEL, TIMES, _scan("speedup", BOTH)),
    Target("`scan`, awkward shapes", "at least", 0.5, PERCENT, _scan("share", FORWARD, True)),
    Target("CPU, over mambapy and a loop", "at least", 3, TIMES, lambda t: (t.cpu_speedup(), "")),
    Target("First call, empty cache", "under", 30, "{:.1f} s", _overhead("first call")),
    Target("Lengths that compile again", "at most", 4, "{:.0f}", _recompiles),
    Target("Host time, small forward", "under", 100, "{:.0f} µs", _overhead("host time")),
    Target("fp32 error, all but Heinsen", "at most", FP32_ERROR, "{:.1e}", _fp32_error),
    Target("Half-precision error over mamba-ssm's", "at most", 2, TIMES, _half_error),
    Target("130M training, speed over mamba-ssm", "at least", 1.2, TIMES, _model("tokens_per_s")),
    Target("The same, as CUDA graphs", "at least", 1.2, TIMES, _model("tokens_per_s", GRAPH)),
    Target("130M training, memory", "at most", 1, "{:.3f}x", _model("peak_mib")),
    Target("Bytes a block keeps, a token and dim", "at most", 16, "{:.1f}", _kept),
    Target("Induction heads, worst accuracy", "at least", 0.99, "{:.1%}", _induction),
)


def scorecard(folder: Path) -> pd.DataFrame:
    """A row for each target: work, target, result, verdict and where.

    Verdicts go by whole calls. Where the host's time changes a result, `kernels alone` gives it
    without.
    """
    rows = []
    for target in TARGETS:
        try:
            value, where = target.result(Tables(folder))
            alone, _ = target.result(Tables(folder, kernels_alone=True))
        except (FileNotFoundError, LookupError):  # The suite was not run, or lacked its peer.
            value = alone = math.nan
        row = {"work": target.work, "target": f"{target.bound} {target.form.format(target.goal)}"}
        if math.isnan(value):
            row |= {"result": "", "verdict": "not measured", "where": ""}
        else:
            verdict = "met" if BOUNDS[target.bound](value, target.goal) else "missed"
            row |= {"result": target.form.format(value), "verdict": verdict, "where": where}
        differs = not math.isnan(alone) and alone != value
        rows.append(row | {"kernels alone": target.form.format(alone) if differs else ""})
    return pd.DataFrame(rows)


def scorecard_text(folder: Path) -> str:
    card = scorecard(folder)
    measured = card[card["verdict"] != "not measured"]
    lines = [
        f"{row.verdict.replace('missed', 'MISSED'):<7}{row.work.replace('`', ''):<38}"
        f"{row.result:>8}  ({row.target})  {row.where}".rstrip()
        + (f"; kernels alone {alone}" if alone else "")
        for row, alone in zip(measured.itertuples(), measured["kernels alone"], strict=True)
    ]
    if len(measured) < len(card):
        lines.append(f"{len(card) - len(measured)} of {len(card)} targets are not measured here.")
    return "\n".join(lines)
