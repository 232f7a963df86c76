"""Markdown tables of the measurements, for the manual's page of benchmarks."""

from collections.abc import Callable

import pandas as pd

from figures import results, style
from figures.charts import inner, layers, ssd, whole_models
from figures.measure.case import SUITES
from figures.measure.first_order import SWEEP
from figures.measure.inputs import BOTH, FORWARD
from figures.measure.scorecard import scorecard
from figures.measure.tables import LEVEL, SIZE, WORKLOAD, describe
from figures.measure.worker import NOT_REACHED
from figures.measure.workload import OURS, PEER
from figures.results import markdown, tables

_PROFILED = {
    "train": "Training step (8, 2048)",
    "train small": "Training step (2, 512)",
    "generate 1": "A token, batch 1",
    "generate 64": "A token, batch 64",
    "mamba2 train": "Mamba-2's training step (8, 2048)",
}


def _table(rows: pd.DataFrame, headings: dict[str, str]) -> str:
    return markdown(rows[list(headings)].rename(columns=headings))


def _times(values: pd.Series) -> pd.Series:
    return values.map("{:.2f}×".format, na_action="ignore")


def _models() -> pd.DataFrame:
    rows = whole_models.compared()
    return rows.assign(title=rows["title"].str.replace("\nbatch", ", batch").str.replace("\n", " "))


def models(setting: str) -> str:
    rows = _models()
    rows = rows[rows["setting"] == setting]
    if rows.empty:
        return f"{setting}: [not measured](#missing-points)."
    memory = [
        f"{ours / 1e9:.1f}/{peer / 1e9:.1f}" if ours > 0 else ""
        for ours, peer in zip(rows["peak_bytes"], rows["peer_peak_bytes"], strict=True)
    ]
    spread = ((rows["high"] - rows["low"]) / 2).map("±{:.2f}".format, na_action="ignore")
    rows = rows.assign(speedup=_times(rows["speedup"]), spread=spread, memory=memory)
    headings = {"title": setting, "ms": "Ours (ms)", "peer_ms": "Peer (ms)", "speedup": "Speed-up"}
    return _table(rows, headings | {"spread": "Spread", "memory": "GB, ours/peer"})


def launches() -> str:
    rows = results.load("profile").groupby(["work", "implementation"], sort=False)
    sums = rows[["launches", "gpu_ms"]].sum().unstack(sort=False)
    columns = {"Work": [_PROFILED[work] for work in sums.index]}
    for column, heading in {"launches": "Launches", "gpu_ms": "GPU busy (ms)"}.items():
        form = "{:,.0f}" if column == "launches" else "{:.3g}"
        ours, peer = (sums[column, name].map(form.format) for name in (OURS, PEER))
        columns[f"{heading}, ours / peer"] = list(ours + " / " + peer)
    return markdown(pd.DataFrame(columns))


def learning() -> str:
    rows = []
    runs = results.load("learning")
    for model in runs[runs["implementation"] == PEER]["model"].unique():
        ours, peer = (results.final_loss(name, model) for name in (OURS, PEER))
        between, within = map(results.span, tables().learning_gaps(model))
        rows.append([model, f"{ours:.3f} / {peer:.3f}", between, within])
    headings = ["Model", "Last loss, ours / peer", "Gap, ours to peer", "Gap, peer to peer"]
    return markdown(pd.DataFrame(rows, columns=headings))


def six_shapes(which: str) -> str:
    rows = tables(kernels_alone=True).six(which)
    sizes = rows[SIZE].to_dict("records")
    floors = [max(results.floors_ms(**size, which=which)) for size in sizes]
    headings = {"shape": "(batch, dim, L)", OURS: "Ours (ms)", PEER: f"{PEER} (ms)"}
    headings |= {"floor": "Floor (ms)", "memory": "Memory, over theirs"}
    return _table(rows.assign(floor=floors), headings)


def memory_by_state_size() -> str:
    rows = tables().against_peer()
    usual = (rows[SIZE] == [8, 1536, 2048]).all(axis=1) & (rows["dtype"] == "bf16")
    rows = rows[usual & (rows["layout"] == "contiguous")]
    ratios = rows.pivot(index="pass", columns="N", values="memory").add_prefix("N = ")
    return markdown(ratios.reset_index(names="Pass"))


def losses() -> str:
    """Every timing beside mamba-ssm's stack that is over 3% slower by either clock."""
    whole, calls = _models(), layers.compared()
    scans = tables().pairs("shapes", ["group", *WORKLOAD, "pass"])
    inners, mamba2 = inner.compared(), tables().ssd()
    frames = [
        pd.DataFrame({"name": whole["setting"] + ": " + whole["title"], "wall": whole["speedup"]}),
        scans.assign(name="Scan " + scans.apply(describe, axis=1) + ", " + scans["pass"]),
        calls.assign(
            name=calls["operator"].str.capitalize() + " " + calls["name"] + ", " + calls["pass"]
        ),
        inners.assign(name="Inner function: " + inners["name"]),
        mamba2.assign(name="Mamba-2's scan, " + mamba2["name"] + ", " + mamba2["pass"]),
    ]
    rows = pd.concat(frames)[["name", "wall", "speedup"]]
    lost = rows[rows[["wall", "speedup"]].min(axis=1) < LEVEL]
    count = f"Of the {len(rows)} timings beside {PEER} and causal-conv1d,"
    if lost.empty:
        return f"{count} none is over 3% slower than the peer's, by either clock."
    lost = lost.assign(wall=_times(lost["wall"]), speedup=_times(lost["speedup"]))
    clocks = {"wall": "Speed-up, wall clock", "speedup": "Speed-up, GPU time"}
    table = _table(lost, {"name": "Work", **clocks})
    return f"{count} these are over 3% slower than the peer's by either clock:\n\n{table}"


def missed_targets() -> str:
    card = scorecard(tables().folder)
    others = card[card["verdict"] != "met"].sort_values("verdict", kind="stable")
    count = f"The project meets {len(card) - len(others)} of its {len(card)} targets"
    if others.empty:
        return f"{count}."
    others = others.assign(result=others["result"].replace("", "not measured in full"))
    headings = {"work": "Work", "target": "Target", "result": "Result", "where": "Where"}
    return f"{count}. These are the others:\n\n{_table(others, headings)}"


def layer_errors() -> str:
    errors = tables().layer_errors().loc["bf16"].map("{:.1e}".format).reset_index()
    return _table(errors, {"quantity": "Result", OURS: "Ours", PEER: PEER})


def readme() -> str:
    """The README's table, which a test holds to the data."""
    speedup, wall, gpu = results.model_speedup, "wall clock", "GPU time"
    works = {
        "Training step, 130M, (8, 2048)": ["train"],
        "The same at (2, 512)": ["train small"],
        "Reading a prompt of 2,048": ["prompt"],
        "`generate`, 256 tokens, at batch 1 and 64": ["generate 1", "generate 64"],
        "1.4B: a training step, and `generate` at batch 1": ["train 1.4B", "generate 1 1.4B"],
        "Mamba-2, 130M: a training step, and `generate` at batch 1": [
            "mamba2 train",
            "mamba2 generate 1",
        ],
        "Training a project's own `Block`s, under `compat.install()`": ["blocks train"],
        "Training transformers' model, under `hf.patch()`": ["transformers train"],
    }
    rows = [(title, wall, [*map(speedup, names)]) for title, names in works.items()]
    rows.insert(1, ("The same without our fused loss", wall, [speedup(of=results.UNFUSED)]))
    rows += [
        ("The scan at six large shapes: forward, and with backward", gpu, _both(results.speedup)),
        ("The same with N = 1, as in vision models", gpu, _both(results.one_state_speedup)),
        ("The same for Mamba-2's scan, at three large shapes", gpu, _both(ssd.speedup)),
    ]
    cells = [(title, clock, ", ".join(f"{x:.2f}×" for x in xs)) for title, clock, xs in rows]
    return markdown(pd.DataFrame(cells, columns=["Work", "By", "Our speed"]))


def _both(speedup: Callable[[str], float]) -> list[float]:
    return [speedup(FORWARD), speedup(BOTH)]


def modes() -> str:
    """Time over the plain scan's, with a row for each shape and pass."""
    rows = tables(kernels_alone=True).modes()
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
    scans = tables().overheads("first call")
    names = [f"Our scan at {shape}, with backward" for shape in scans["shape"]]
    names += [f"A training step of {whose} 130M model" for whose in ("our", f"{PEER}'s")]
    seconds = [*scans["value"], *map(results.first_step_s, (OURS, PEER))]
    return markdown(pd.DataFrame({"Work": names, "First call (s)": seconds}))


def new_kernels() -> str:
    later = tables().overheads("new kernels")["value"].dropna().iloc[1:]
    return f"Of {len(later)} further lengths in one process, {(later > 0).sum()} compiled more."


def gaps() -> str:
    """Every measurement that was tried or planned and has no value, counted by its reason."""
    frames = []
    for name in SUITES:
        rows = tables().read(name, unreached=True).assign(suite=name)
        frames.append(
            rows[rows["status"] != "ok"].reindex(columns=["suite", "implementation", "status"])
        )
    missing = pd.concat(frames).fillna(OURS)
    if missing.empty:
        return "Every planned measurement has a value."
    missing["implementation"] = missing["implementation"].map(style.name)
    missing.loc[missing["status"] == NOT_REACHED, "implementation"] = "all"
    missing["status"] = missing["status"].str.replace(r"[`*_$\[]", "", regex=True)
    counts = missing.groupby(list(missing.columns), sort=False).size().reset_index(name="count")
    headings = {"suite": "Suite", "implementation": "Of", "status": "Reason", "count": "Points"}
    return _table(counts, headings)
