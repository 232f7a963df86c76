"""The project's targets, each judged against the measurements in a folder.

"Six" means the six shapes of the `shapes` suite, and a mean is geometric. The difference from
mamba-ssm is the largest relative L2 difference in the output or a gradient, at the timed shapes.
"""

import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from figures.measure import ssd
from figures.measure.distributed import SCAN
from figures.measure.first_order import SWEEP
from figures.measure.inputs import BOTH, FORWARD
from figures.measure.shapes import ONE_STATE, SIX
from figures.measure.tables import LEVEL, Tables, geometric_mean
from figures.measure.workload import METHODS, OURS, PEER
from figures.measure.works import MAMBA_2, WORKS

Result = tuple[float, str]  # A value, and where it was found if it is the worst of several.
BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
LARGE = 16_000_000  # Elements.
FP32_ERROR = 1e-5
TIMES, PERCENT = "{:.2f}x", "{:.0%}"
VARIANTS = [name for name in WORKS if name.endswith(("1.4B", "fp16")) or name.startswith("sample")]
OTHER_ADAPTED = ("blocks train small", "transformers train small", "transformers generate 1")
OTHER_SSD_SHAPES = [name for name, scan in ssd.OTHERS.items() if scan.dtype == "bf16"]
LONG_SHARE = 65536  # Steps.
MAMBA_2_DECODING = ("mamba2 generate 1", "mamba2 generate 64")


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


def _mean(group: str, which: str) -> Callable[[Tables], Result]:
    return lambda tables: (geometric_mean(tables.group(group, which)["speedup"]), "")


def _six_least(which: str) -> Callable[[Tables], Result]:
    return lambda tables: _least(tables.six(which).drop(columns="pass"), "speedup")


def _memory(tables: Tables) -> Result:
    return _most(tables.six(BOTH).drop(columns="pass"), "memory")


def _memory_of_many_states(tables: Tables) -> Result:
    return _most(tables.against_peer().loc[lambda rows: rows["N"] == 64], "memory")


def _other_shapes(tables: Tables) -> Result:
    rows = tables.against_peer()
    return _least(rows[rows["group"] != SIX], "speedup")


def _difference(tables: Tables) -> Result:
    return _most(tables.against_peer(), "difference")


def _ssd_main(tables: Tables, which: str) -> pd.DataFrame:
    return tables.ssd(ssd.MAIN).loc[lambda rows: rows["pass"] == which].drop(columns="pass")


def _ssd_mean(which: str) -> Callable[[Tables], Result]:
    return lambda tables: (geometric_mean(_ssd_main(tables, which)["speedup"]), "")


def _ssd_least(which: str) -> Callable[[Tables], Result]:
    return lambda tables: _least(_ssd_main(tables, which), "speedup")


def _ssd_others(tables: Tables) -> Result:
    return _least(tables.ssd(OTHER_SSD_SHAPES), "speedup")


def _ssd_memory(tables: Tables) -> Result:
    return _most(tables.ssd([*ssd.MAIN, *OTHER_SSD_SHAPES]), "memory")


def _rank(column: str, long: bool | None = None) -> Callable[[Tables], Result]:
    def result(tables: Tables) -> Result:
        rows = tables.ranks().loc[lambda rows: (rows["part"] == SCAN) & (rows["pass"] == BOTH)]
        if long is not None:
            rows = rows[(rows["length"] >= LONG_SHARE) == long]
        return _most(rows.drop(columns="pass"), column)

    return result


def _jax_speedup(tables: Tables) -> Result:
    return min((1 / tables.over_xla("ms", which), which) for which in (FORWARD, BOTH))


def _jax_memory(tables: Tables) -> Result:
    return max((tables.over_xla("peak_bytes", which), which) for which in (FORWARD, BOTH))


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


def _layer_error(tables: Tables) -> Result:
    errors = tables.layer_errors().loc[lambda rows: rows[OURS] > FP32_ERROR]
    ratios = errors[OURS] / errors[PEER]
    return float(ratios.max()), ", ".join(ratios.idxmax())


def _model(*works: str) -> Callable[[Tables], Result]:
    def result(tables: Tables) -> Result:
        speedups = tables.model().xs(OURS, level="implementation")["speedup"][list(works)]
        return float(speedups.min()), str(speedups.idxmin()) if len(works) > 1 else ""

    return result


def _model_memory(tables: Tables) -> Result:
    return float(tables.model()["memory"]["train", OURS]), ""


def _learning(model: str) -> Callable[[Tables], Result]:
    """Our mean gap from the peer's runs, over the widest between two of them."""

    def result(tables: Tables) -> Result:
        between, within = tables.learning_gaps(model)
        return float(between.mean() / within.max()), f"gap {between.mean():.4f}"

    return result


def _kept(tables: Tables) -> Result:
    return float(tables.kept_bytes()[OURS]), ""


def _induction(tables: Tables) -> Result:
    rows = tables.ok("induction_heads")
    return _least(rows.assign(shape="L=" + rows["length"].astype(str)), "accuracy")


AT_LEAST, AT_MOST, UNDER = BOUNDS
# Judged by the wall clock, or by no clock.
TARGETS = (
    Target("Training step, 130M", AT_LEAST, 1.7, TIMES, _model("train")),
    Target("Training step, peak memory", AT_MOST, 0.6, TIMES, _model_memory),
    Target("Training step at (2, 512)", AT_LEAST, 1.5, TIMES, _model("train small")),
    Target("`generate`, batch 1", AT_LEAST, 1.7, TIMES, _model("generate 1")),
    Target("`generate`, batch 64", AT_LEAST, 1.3, TIMES, _model("generate 64")),
    Target("A prompt of 2,048", AT_LEAST, 2, TIMES, _model("prompt")),
    Target("1.4B, fp16 and sampling, worst", AT_LEAST, 1, TIMES, _model(*VARIANTS)),
    Target("A project's `Block`s, training", AT_LEAST, 1.4, TIMES, _model("blocks train")),
    Target("transformers, training", AT_LEAST, 1.4, TIMES, _model("transformers train")),
    Target("`Block`s and transformers, the rest", AT_LEAST, 1.4, TIMES, _model(*OTHER_ADAPTED)),
    Target("Mamba-2, training step", AT_LEAST, 1.4, TIMES, _model("mamba2 train")),
    Target("Mamba-2, `generate`, worst", AT_LEAST, 1.4, TIMES, _model(*MAMBA_2_DECODING)),
    Target("Loss curve's gap, over the peer's own", AT_MOST, 1, TIMES, _learning("130M")),
    Target("Mamba-2's gap, over the peer's own", AT_MOST, 1, TIMES, _learning(MAMBA_2)),
    Target("Bytes a block keeps, a token and dim", AT_MOST, 16, "{:.1f}", _kept),
    Target("Other shapes by the wall clock, worst", AT_LEAST, 1, TIMES, _other_shapes),
    Target("Peak memory over mamba-ssm's, six", AT_MOST, 1.25, TIMES, _memory),
    Target("Peak memory over mamba-ssm's, N = 64", AT_MOST, 1.25, TIMES, _memory_of_many_states),
    Target("Difference from mamba-ssm, any shape", AT_MOST, 1e-2, "{:.1e}", _difference),
    Target("CPU, over mambapy and a loop", AT_LEAST, 3, TIMES, lambda t: (t.cpu_speedup(), "")),
    Target("First call, empty cache", AT_MOST, 28, "{:.1f} s", _overhead("first call")),
    Target("Lengths that compile again", AT_MOST, 4, "{:.0f}", _recompiles),
    Target("Host time, small forward", UNDER, 100, "{:.0f} µs", _overhead("host time")),
    Target("fp32 error, all but Heinsen", AT_MOST, FP32_ERROR, "{:.1e}", _fp32_error),
    Target("Half-precision error over mamba-ssm's", AT_MOST, 2, TIMES, _half_error),
    Target("Half-precision error ratio, a layer", AT_MOST, 2, TIMES, _layer_error),
    Target("A rank's time over plain, long shares", AT_MOST, 1.4, TIMES, _rank("time", True)),
    Target("A rank's time over plain, short shares", AT_MOST, 1.4, TIMES, _rank("time", False)),
    Target("A rank's memory over plain", AT_MOST, 1.1, TIMES, _rank("memory")),
    Target("JAX, over its own scans", AT_LEAST, 4, TIMES, _jax_speedup),
    Target("JAX, memory over its own scans'", AT_MOST, 0.25, TIMES, _jax_memory),
    Target("Induction heads, worst accuracy", AT_LEAST, 0.99, "{:.1%}", _induction),
)
# Judged by GPU time.
KERNEL_TARGETS = (
    Target("Forward over mamba-ssm, mean of six", AT_LEAST, 2.5, TIMES, _mean(SIX, FORWARD)),
    Target("Forward, worst of six", AT_LEAST, 1.5, TIMES, _six_least(FORWARD)),
    Target("Forward + backward, mean of six", AT_LEAST, 2.8, TIMES, _mean(SIX, BOTH)),
    Target("Forward + backward, worst of six", AT_LEAST, 1.2, TIMES, _six_least(BOTH)),
    Target("N = 1, forward, mean", AT_LEAST, 1.8, TIMES, _mean(ONE_STATE, FORWARD)),
    Target("N = 1, forward + backward, mean", AT_LEAST, 1.8, TIMES, _mean(ONE_STATE, BOTH)),
    Target("Other shapes, worst", AT_LEAST, 1, TIMES, _other_shapes),
    Target("Packed, time over plain", AT_MOST, 1.3, TIMES, _mode("packed")),
    Target("Deterministic, time over plain", AT_MOST, 1.3, TIMES, _mode("deterministic")),
    Target("`scan`, share of `a * b`'s speed", AT_LEAST, 0.9, PERCENT, _scan("share", FORWARD)),
    Target("`scan` over accelerated-scan", AT_LEAST, LEVEL, TIMES, _scan("speedup", FORWARD)),
    Target("`scan` over it, with backward", AT_LEAST, LEVEL, TIMES, _scan("speedup", BOTH)),
    Target("`scan`, awkward shapes", AT_LEAST, 0.5, PERCENT, _scan("share", FORWARD, True)),
    Target("Mamba-2's scan, forward, mean of three", AT_LEAST, 1.6, TIMES, _ssd_mean(FORWARD)),
    Target("Mamba-2's scan, forward, worst", AT_LEAST, 1.1, TIMES, _ssd_least(FORWARD)),
    Target("Mamba-2's scan with backward, mean", AT_LEAST, 1.4, TIMES, _ssd_mean(BOTH)),
    Target("Mamba-2's scan with backward, worst", AT_LEAST, 1, TIMES, _ssd_least(BOTH)),
    Target("Mamba-2's scan, other bf16 shapes", AT_LEAST, 1, TIMES, _ssd_others),
    Target("Mamba-2's scan, memory over theirs", AT_MOST, 1, TIMES, _ssd_memory),
)


def _judged(target: Target, tables: Tables) -> dict[str, object]:
    try:
        value, where = target.result(tables)
    except (FileNotFoundError, LookupError):  # The suite was not run, or lacked its peer.
        value = math.nan
    row = {"work": target.work, "target": f"{target.bound} {target.form.format(target.goal)}"}
    if math.isnan(value):
        row |= {"result": "", "verdict": "not measured", "where": ""}
    else:
        verdict = "met" if BOUNDS[target.bound](value, target.goal) else "missed"
        row |= {"result": target.form.format(value), "verdict": verdict, "where": where}
    return {**row, "kernels alone": tables.kernels_alone}


def scorecard(folder: Path) -> pd.DataFrame:
    """A row for each target: work, target, result, verdict, where, and if it is by GPU time."""
    rows = [_judged(target, Tables(folder)) for target in TARGETS]
    rows += [_judged(target, Tables(folder, kernels_alone=True)) for target in KERNEL_TARGETS]
    return pd.DataFrame(rows)


def scorecard_text(folder: Path) -> str:
    card = scorecard(folder)
    measured = card[card["verdict"] != "not measured"]
    lines = [
        f"{row.verdict.replace('missed', 'MISSED'):<7}{row.work.replace('`', ''):<38}"
        f"{row.result:>8}  ({row.target}{', GPU time' * alone})  {row.where}".rstrip()
        for row, alone in zip(measured.itertuples(), measured["kernels alone"], strict=True)
    ]
    if len(measured) < len(card):
        lines.append(f"{len(card) - len(measured)} of {len(card)} targets are not measured here.")
    return "\n".join(lines)
