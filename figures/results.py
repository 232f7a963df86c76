"""Named numbers from the measurements, so that prose never quotes one by hand.

They come from figures/data, or from the folder that ANNOTATED_MAMBA_DATA names: point it at the
`--out` of your own run to see the same pages with your numbers.
"""

import os
import re
from pathlib import Path

import pandas as pd

from figures.measure.first_order import SWEEP
from figures.measure.inputs import BOTH, FORWARD
from figures.measure.model import GRAPH
from figures.measure.records import DATA
from figures.measure.tables import PEER, Tables, geometric_mean
from figures.measure.workload import OURS


def tables(kernels_alone: bool = False) -> Tables:
    return Tables(Path(os.environ.get("ANNOTATED_MAMBA_DATA") or DATA), kernels_alone)


def h100() -> Tables:
    """Some of the suites again, on a second card and its own host."""
    return Tables(DATA / "h100")


def load(name: str) -> pd.DataFrame:
    """The rows of <name>.csv that were measured without a failure."""
    return tables().ok(name)


def _only(rows: pd.DataFrame, column: str, where: dict[str, object]) -> float:
    for key, value in where.items():
        rows = rows[rows[key] == value]
    values = rows[column].dropna()
    if len(values) != 1:
        raise LookupError(f"expected one measured {column} for {where}, but found {len(values)}")
    return float(values.iloc[0])


def hardware(name: str = "shapes") -> str:
    return str(tables().read(name)["hardware"].iloc[0])


def provenance(name: str, source: Tables | None = None) -> str:
    """Where, when and how <name>.csv was measured, as a sentence of Markdown."""
    row = (source or tables()).read(name).iloc[0]
    return f"{row['hardware']}; {row['versions']}; {row['date']}; `{row['command']}`."


def copy_bandwidth() -> float:
    """Bytes a second, counting those read and those written."""
    return _only(load("floors"), "per_second", {"quantity": "bytes"})


def exp2_rate() -> float:
    """Exponentials a second."""
    return _only(load("floors"), "per_second", {"quantity": "exp2"})


def floors_ms(
    batch: int, dim: int, length: int, N: int = 16, which: str = FORWARD
) -> tuple[float, float]:
    """The least time for a half-precision scan's bytes, and for its exponentials.

    Forward reads u, delta, z, B and C, and writes out. Backward reads the same and dout, writes
    five gradients, and computes every gate again. Softplus and the gate are not counted.
    """
    wide, narrow, passes = {FORWARD: (4, 2, 1), BOTH: (4 + 7, 2 + 4, 2)}[which]
    moved = 2 * batch * length * (wide * dim + narrow * N)
    exponentials = passes * batch * dim * length * N
    return moved / copy_bandwidth() * 1e3, exponentials / exp2_rate() * 1e3


def speedups(which: str = FORWARD) -> pd.Series:
    """Over mamba-ssm, for each of the six shapes."""
    return tables().six(which).set_index("shape")["speedup"]


def speedup(which: str = FORWARD) -> float:
    """Over mamba-ssm: the geometric mean of the six shapes."""
    return geometric_mean(speedups(which))


def losses() -> pd.DataFrame:
    """Every shape and pass at which mamba-ssm is faster, the worst first."""
    rows = tables().against_peer()
    rows["kernels alone"] = tables(kernels_alone=True).against_peer()["speedup"]
    rows = rows[rows["speedup"] < 1].sort_values("speedup")
    return rows[["shape", "pass", OURS, PEER, "speedup", "kernels alone"]].reset_index(drop=True)


def ms(
    implementation: str, which: str = FORWARD, length: int = 2048, kernels_alone: bool = False
) -> float:
    """At (8, 1536, length) in bf16."""
    where = {"implementation": implementation, "pass": which, "length": length}
    return _only(tables(kernels_alone).ok("lengths"), "ms", where)


def peak_bytes(implementation: str, which: str = FORWARD, length: int = 2048) -> float:
    """At (8, 1536, length) in bf16, beyond the inputs."""
    where = {"implementation": implementation, "pass": which, "length": length}
    return _only(load("lengths"), "peak_bytes", where)


def error(method: str, dtype: str = "fp32", length: int = 16384, quantity: str = "out") -> float:
    where = {"implementation": method, "dtype": dtype, "length": length, "quantity": quantity}
    return _only(tables().errors(), "error", where)


def paper_speedup(over: str, length: int = 32768, of: str = OURS) -> float:
    """In the paper's benchmark, how many times faster `of` is than `over`."""
    slow, fast = (
        _only(load("paper"), "ms", {"implementation": name, "length": length})
        for name in (over, of)
    )
    return slow / fast


def first_order_share(dtype: str = "fp32", length: int = 4096) -> float:
    """The speed of `scan` at (8, 1536, length), as a share of `a * b`'s, kernels alone."""
    where = {"group": SWEEP, "dtype": dtype, "length": length, "pass": FORWARD}
    return _only(tables(kernels_alone=True).first_order(), "share", where)


def first_call_s() -> float:
    """The slowest first call, forward and backward, with an empty cache."""
    return float(tables().overheads("first call")["value"].max())


def host_us(implementation: str = OURS) -> float:
    return _only(tables().overheads("host time", implementation), "value", {})


def planning_us() -> float:
    return _only(tables().overheads("planning time"), "value", {})


def best_tiles(split: bool = True) -> pd.DataFrame:
    """The fastest tile for each `rows` and `length`, and the best loop's time over a tree's.

    Without `split`, only tiles that walk the whole sequence in one program compete.
    """
    tiles = load("tiles")
    tiles = (tiles if split else tiles[tiles["segments"] == 1]).sort_values("ms")
    cell = ["rows", "length"]
    is_loop = tiles["lanes_along_time"] == 1
    loop, tree = (tiles[kind].groupby(cell)["ms"].min() for kind in (is_loop, ~is_loop))
    best = tiles.drop_duplicates(cell)[[*cell, "tile", "lanes_along_time", "segments", "ms"]]
    best = best.join((loop / tree).rename("loop_over_tree"), on=cell)
    return best.sort_values(cell).reset_index(drop=True)


def model_speedup(graph: bool = False) -> float:
    """A training step of the 130M model, over the same model on mamba-ssm's scan."""
    return tables().model_ratio("tokens_per_s", GRAPH if graph else "")


def kept_bytes(implementation: str = OURS) -> float:
    """What a block keeps for backward, for each token and model dimension."""
    return _only(load("model"), "kept_bytes", {"work": "block", "implementation": implementation})


def induction_accuracy() -> pd.Series:
    return load("induction_heads").set_index("length")["accuracy"]


def copying_accuracy(model: str = "selective") -> float:
    return _only(load("selective_copying"), "accuracy", {"model": model})


def markdown(frame: pd.DataFrame) -> str:
    """A table, with three significant figures and a dash for what was not measured."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return "–" if pd.isna(value) else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
        text = re.sub(r"(?<=\d,) (?=\d)", "\N{NO-BREAK SPACE}", str(value))  # Inside a shape.
        return text.replace("|", "\\|").replace("<", "&lt;")

    rows = [frame.columns, ["---"] * frame.shape[1], *frame.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in rows)
