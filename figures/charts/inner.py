"""The table of `mamba_inner_fn` beside mamba-ssm's, for the manual's page of benchmarks."""

from figures.measure.tables import PEER
from figures.measure.workload import OURS
from figures.results import markdown, tables


def table() -> str:
    rows = tables().ok("inner").set_index(["model", "layout", "pass"])
    ours, peer = (rows[rows["implementation"] == name] for name in (OURS, PEER))
    columns = {
        "Speed-up": peer["ms"] / ours["ms"],
        "In GPU time": peer["gpu_ms"] / ours["gpu_ms"],
        "Over all rounds": peer["median_ms"] / ours["median_ms"],
        "Ours (ms)": ours["ms"],
        f"{PEER} (ms)": peer["ms"],
        "Memory, over theirs": ours["peak_bytes"] / peer["peak_bytes"],
    }
    shown = ours.assign(**columns)[list(columns)]
    shown.insert(0, "Model, xz from, pass", shown.index.map(", ".join))
    return markdown(shown)
