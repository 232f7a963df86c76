"""Markdown tables of the measurements, for the manual's page of benchmarks."""

import pandas as pd

from figures import results
from figures.measure.case import SUITES
from figures.measure.first_order import PRODUCT, SWEEP
from figures.measure.inputs import BOTH, FORWARD
from figures.measure.tables import PEER, SIZE
from figures.measure.workload import OURS
from figures.results import markdown, tables


def _table(rows: pd.DataFrame, headings: dict[str, str]) -> str:
    return markdown(rows[list(headings)].rename(columns=headings))


def six_shapes(which: str) -> str:
    rows = tables().six(which)
    sizes = rows[SIZE].to_dict("records")
    floors = [max(results.floors_ms(**size, which=which)) for size in sizes]
    headings = {"shape": "(batch, dim, L)", OURS: "Ours (ms)", PEER: f"{PEER} (ms)"}
    headings |= {"floor": "Floor (ms)", "memory": "Our memory over theirs"}
    return _table(rows.assign(floor=floors), headings)


def losses() -> str:
    rows = results.losses()
    if rows.empty:
        return f"{PEER} is faster at none of these shapes."
    headings = {"shape": "Shape", "pass": "Pass", OURS: "Ours (ms)", PEER: f"{PEER} (ms)"}
    headings |= {"speedup": "Speed-up", "kernels alone": "Kernels alone"}
    return f"{PEER} is faster here:\n\n{_table(rows, headings)}"


def modes() -> str:
    headings = {"mode": "Mode", "shape": "Shape", "pass": "Pass", "ms": "ms", "cost": "Over plain"}
    rows, alone = tables().modes(), tables(kernels_alone=True).modes()
    rows["alone"] = alone["cost"]
    return _table(rows.sort_values("mode", kind="stable"), headings | {"alone": "Kernels alone"})


def awkward_scans() -> str:
    rows = tables().first_order()
    rows = rows[(rows["group"] != SWEEP) & (rows["pass"] == FORWARD)]
    rows = rows.assign(shape=rows["shape"].str.removesuffix(" fp32"))
    shares = rows.pivot(index=["group", "shape"], columns="dtype", values="share")
    shares = shares.map("{:.0%}".format).reset_index()
    share = f"share of `{PRODUCT}`'s speed"
    headings = {"group": "Case", "shape": "(batch, dim, L)", "fp32": f"fp32, {share}"}
    return _table(shares, headings | {"bf16": "bf16"})


def paper_speedups() -> str:
    times = results.load("paper").pivot(index="length", columns="implementation", values="ms")
    ratios = times.drop(columns=OURS).div(times[OURS], axis=0)
    return markdown(ratios.reset_index().rename(columns={"length": "L"}))


def cpu() -> str:
    headings = {"implementation": "Implementation", "ms": f"{BOTH.capitalize()} (ms)"}
    return _table(results.load("cpu"), headings)


def first_calls() -> str:
    return _table(tables().overheads("first call"), {"shape": "Shape", "value": "First call (s)"})


def new_kernels() -> str:
    rows = tables().overheads("new kernels").dropna(subset="value")
    return ", ".join(f"{row.length} ({row.value:.0f})" for row in rows.itertuples())


def block_memory() -> str:
    headings = {"implementation": "Block", "kept_bytes": "Bytes a token for each model dimension"}
    return _table(tables().model("block").reset_index(), headings)


def decoding() -> str:
    headings = {"implementation": "Decoding", "batch": "Batch", "tokens_per_s": "Tokens a second"}
    return _table(tables().model("decode").reset_index(), headings)


def gaps() -> str:
    """Every measurement that was tried or planned and has no value, counted by its reason."""
    frames = []
    for name in SUITES:
        rows = tables().read(name).assign(suite=name)
        frames.append(
            rows[rows["status"] != "ok"].reindex(columns=["suite", "implementation", "status"])
        )
    missing = pd.concat(frames).fillna(OURS)
    if missing.empty:
        return "Every planned measurement has a value."
    missing["status"] = "`" + missing["status"].str.replace("`", "'") + "`"
    counts = missing.groupby(list(missing.columns), sort=False).size().reset_index(name="count")
    headings = {"suite": "Suite", "implementation": "Of", "status": "Reason", "count": "Points"}
    return _table(counts, headings)
