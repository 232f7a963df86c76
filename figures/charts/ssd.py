"""The tables of Mamba-2's scan, for its page of the manual."""

import pandas as pd

from figures.measure.inputs import BOTH, FORWARD
from figures.measure.ssd import MAIN
from figures.measure.tables import geometric_mean
from figures.measure.workload import OURS
from figures.results import load, markdown, tables


def speedup(which: str = FORWARD) -> float:
    """Over mamba-ssm in GPU time: the geometric mean of the three main shapes."""
    return geometric_mean(tables().ssd(MAIN).loc[lambda rows: rows["pass"] == which, "speedup"])


def speed_table(which: str) -> str:
    rows = tables().ssd().loc[lambda rows: rows["pass"] == which]
    sizes = rows[["batch", "length", "heads"]].astype(int).itertuples(index=False)
    labels = [
        f"({', '.join(map(str, size))})" + ("" if name in MAIN else f", {name}")
        for size, name in zip(sizes, rows["name"], strict=True)
    ]
    headings = {"gpu_ms": "Ours (ms)", "gpu_ms_peer": "Peer (ms)", "speedup": "Speed-up"}
    headings |= {"wall": "By the wall clock", "memory": "Memory, over theirs"}
    shown = rows[list(headings)].rename(columns=headings)
    shown.insert(0, "(batch, L, heads)", labels)
    return markdown(shown)


def error_table() -> str:
    rows = load("ssd").loc[lambda rows: rows["quantity"] == "error"]
    # A line may break at a hyphen, but not at a minus sign.
    rows = rows.assign(error=rows["error"].map("{:.1e}".format).str.replace("e-0", "e−"))
    table = rows.pivot(index=["dtype", "implementation"], columns="result", values="error")
    table = table[list(dict.fromkeys(rows["result"]))].sort_index(ascending=[True, False])
    table.insert(0, "", table.index.map(", ".join))
    return markdown(table)


def first_call_s() -> float:
    return float(load("ssd").loc[lambda rows: rows["quantity"] == "first call", "ms"].item()) / 1e3


def cpu_table() -> str:
    rows = []
    for (name, chunk), own in load("ssd_cpu").groupby(["implementation", "chunk"], sort=False):
        row: dict[str, object] = {"": name if name == OURS else f"{name}, chunks of {chunk}"}
        for which, heading in ((FORWARD, "Forward"), (BOTH, "With backward")):
            found = own[own["pass"] == which].iloc[0]
            row[f"{heading} (ms)"] = float(found["ms"])
            row[f"{heading} (MB)"] = float(found["peak_bytes"]) / 1e6
        rows.append(row)
    return markdown(pd.DataFrame(rows))
