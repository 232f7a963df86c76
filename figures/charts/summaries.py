"""Markdown tables of the measurements, for the manual's page of benchmarks."""

import pandas as pd

from figures import results, style
from figures.measure.case import SUITES
from figures.measure.first_order import SWEEP
from figures.measure.inputs import BOTH, FORWARD
from figures.measure.model import GRAPH
from figures.measure.shapes import SIX
from figures.measure.tables import PEER, SIZE, Tables, geometric_mean
from figures.measure.workload import OURS
from figures.results import markdown, tables


def _table(rows: pd.DataFrame, headings: dict[str, str]) -> str:
    return markdown(rows[list(headings)].rename(columns=headings))


def _leads(source: Tables) -> list[tuple[str, str, float]]:
    """What was measured, on which card, and our lead."""
    shapes = source.against_peer()
    ours_us, peer_us = (source.overheads("host time", x)["value"].iloc[0] for x in (OURS, PEER))
    leads = {
        "shapes": {
            "Forward, geometric mean of the six": geometric_mean(source.six(FORWARD)["speedup"]),
            "The same, with backward": geometric_mean(source.six(BOTH)["speedup"]),
            "The worst of the other shapes": shapes[shapes["group"] != SIX]["speedup"].min(),
        },
        "model": {
            "A training step of our 130M model": source.model_ratio("tokens_per_s"),
            "The same, as a CUDA graph": source.model_ratio("tokens_per_s", GRAPH),
        },
        "overheads": {"The Python of a small call": peer_us / ours_us},
    }
    return [
        (work, source.read(suite)["hardware"].iloc[0].removeprefix("NVIDIA "), lead)
        for suite, works in leads.items()
        for work, lead in works.items()
    ]


def overview() -> str:
    """The main results, with a column for each card."""
    work = f"Speed on our scan, over that on {PEER}'s"
    rows = pd.DataFrame(_leads(tables()) + _leads(results.h100()), columns=[work, "card", "lead"])
    leads = rows.pivot_table("lead", work, "card", aggfunc="first", sort=False)
    return markdown(leads.map("{:.2f}×".format, na_action="ignore").reset_index())


def six_shapes(which: str) -> str:
    rows = tables().six(which)
    sizes = rows[SIZE].to_dict("records")
    floors = [max(results.floors_ms(**size, which=which)) for size in sizes]
    headings = {"shape": "(batch, dim, L)", OURS: "Ours (ms)", PEER: f"{PEER} (ms)"}
    headings |= {"floor": "Floor (ms)", "memory": "Memory, over theirs"}
    return _table(rows.assign(floor=floors), headings)


def losses() -> str:
    rows = results.losses()
    if rows.empty:
        return f"{PEER} is faster at none of these shapes."
    headings = {"shape": "Shape", "pass": "Pass", OURS: "Ours (ms)", PEER: f"{PEER} (ms)"}
    headings |= {"speedup": "Speed-up", "kernels alone": "In GPU time"}
    return f"{PEER} is faster here:\n\n{_table(rows, headings)}"


def modes() -> str:
    """Time over the plain scan's, with a row for each shape and pass."""
    rows = tables().modes()
    costs = rows.pivot_table("cost", ["shape", "pass"], "mode", sort=False).reset_index()
    headings = {"shape": "(batch, dim, L)", "pass": "Pass"}
    return _table(costs, headings | {"packed": "Packed", "deterministic": "Deterministic"})


def awkward_scans() -> str:
    rows = tables().first_order()
    rows = rows[(rows["group"] != SWEEP) & (rows["pass"] == FORWARD)]
    rows = rows.assign(shape=rows["shape"].str.removesuffix(" fp32"))
    shares = rows.pivot(index=["group", "shape"], columns="dtype", values="share")
    shares = shares.map("{:.0%}".format).reset_index()
    headings = {"group": "Case", "shape": "(batch, dim, L)", "fp32": "fp32", "bf16": "bf16"}
    return _table(shares, headings)


def cpu() -> str:
    headings = {"implementation": "Implementation", "ms": f"{BOTH.capitalize()} (ms)"}
    names = style.NAMES | {OURS: style.name("chunked") + " (what you get)"}
    return _table(results.load("cpu").replace({"implementation": names}), headings)


def first_calls() -> str:
    return _table(tables().overheads("first call"), {"shape": "Shape", "value": "First call (s)"})


def new_kernels() -> str:
    later = tables().overheads("new kernels")["value"].dropna().iloc[1:]
    return f"Of {len(later)} further lengths in one process, {(later > 0).sum()} compiled more."


def block_memory() -> str:
    headings = {"implementation": "Block", "kept_bytes": "Bytes a token for each model dimension"}
    return _table(tables().model("block").rename(index=style.model_name).reset_index(), headings)


def decoding() -> str:
    headings = {"implementation": "Decoding", "batch": "Batch", "tokens_per_s": "Tokens a second"}
    return _table(tables().model("decode").rename(index=style.model_name).reset_index(), headings)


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
    missing["implementation"] = missing["implementation"].map(style.name)
    missing["status"] = missing["status"].str.replace(r"[`*_$\[]", "", regex=True)
    counts = missing.groupby(list(missing.columns), sort=False).size().reset_index(name="count")
    headings = {"suite": "Suite", "implementation": "Of", "status": "Reason", "count": "Points"}
    return _table(counts, headings)
