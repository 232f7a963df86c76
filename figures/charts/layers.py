"""Tables of the convolution and the norms beside their peers, for the page of benchmarks."""

import pandas as pd

from figures.measure.layers import Work
from figures.measure.workload import OURS
from figures.results import markdown, tables

KEYS = [*Work._fields, "pass"]


def compared() -> pd.DataFrame:
    """A row for each call and pass: both GPU times in microseconds, and our two speed-ups."""
    rows = tables().ok("layers")
    is_ours = rows["implementation"] == OURS
    both = rows[is_ours].merge(rows[~is_ours], on=KEYS, suffixes=("", " peer"))
    return both[KEYS].assign(
        ours=both["gpu_ms"] * 1e3,
        peer=both["gpu_ms peer"] * 1e3,
        gpu=both["gpu_ms peer"] / both["gpu_ms"],
        wall=both["ms peer"] / both["ms"],
    )


def table(operator: str) -> str:
    rows = compared()
    rows = rows[rows["operator"] == operator]
    headings = {"name": "(batch, dim, L)", "pass": "Pass", "ours": "Ours (µs)", "peer": "Peer (µs)"}
    headings |= {"gpu": "Speed-up", "wall": "By the wall clock"}
    return markdown(
        rows.assign(name=rows.apply(_name, axis=1))[list(headings)].rename(columns=headings)
    )


def _name(row: pd.Series) -> str:
    dtype = "" if row["dtype"] == "bf16" else f", {row['dtype']}"
    return f"({row['batch']}, {row['dim']}, {row['length']}) {row['variant']}{dtype}"
