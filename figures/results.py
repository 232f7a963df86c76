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
from figures.measure.profile import OTHER_PARTS, PARTS, part_of
from figures.measure.records import DATA
from figures.measure.shapes import ONE_STATE, SIX, SMALL
from figures.measure.stacks import UNFUSED as UNFUSED
from figures.measure.tables import Tables, geometric_mean
from figures.measure.workload import OURS, PEER
from figures.measure.works import WORKS


def tables(kernels_alone: bool = False) -> Tables:
    return Tables(Path(os.environ.get("ANNOTATED_MAMBA_DATA") or DATA), kernels_alone)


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


def provenance(name: str) -> str:
    """Where, when and how <name>.csv was measured, as a sentence of Markdown."""
    rows = tables().read(name)
    row, dates = rows.iloc[-1], " and ".join(sorted(set(rows["date"])))
    versions = max(rows["versions"], key=len)  # Rows that ran beside fewer peers name fewer.
    return f"{row['hardware']}; {versions}; {dates}; `{row['command']}`."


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


def speedups(which: str = FORWARD, group: str = SIX) -> pd.Series:
    """Over mamba-ssm in GPU time, for each of the six shapes, or of another group."""
    return tables(kernels_alone=True).group(group, which).set_index("shape")["speedup"]


def speedup(which: str = FORWARD) -> float:
    """Over mamba-ssm in GPU time: the geometric mean of the six shapes."""
    return geometric_mean(speedups(which))


def one_state_speedup(which: str = FORWARD) -> float:
    """The same for the shapes with N = 1."""
    return geometric_mean(speedups(which, ONE_STATE))


def small_scan_us(
    implementation: str = OURS, which: str = FORWARD, length: int = 128, kernels_alone: bool = False
) -> float:
    """At (1, 1536, length), by the wall clock or in GPU time. L is 128, 512, 1024 or 4096."""
    where = {"group": SMALL, "batch": 1, "length": length, "pass": which}
    rows = tables(kernels_alone).ok("shapes")
    return 1e3 * _only(rows, "ms", where | {"implementation": implementation})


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
    """In the paper's benchmark, how many times faster `of` is than `over`, in GPU time."""
    rows = tables(kernels_alone=True).ok("paper")
    slow, fast = (
        _only(rows, "ms", {"implementation": name, "length": length}) for name in (over, of)
    )
    return slow / fast


def first_order_share(dtype: str = "fp32", length: int = 4096) -> float:
    """The speed of `scan` at (8, 1536, length), as a share of `a * b`'s, kernels alone."""
    where = {"group": SWEEP, "dtype": dtype, "length": length, "pass": FORWARD}
    return _only(tables(kernels_alone=True).first_order(), "share", where)


def first_call_s() -> float:
    """The slowest first call, forward and backward, with an empty cache."""
    return float(tables().overheads("first call")["value"].max())


def first_step_s(implementation: str = OURS) -> float:
    """The 130M model's first training step, with an empty cache."""
    return _only(tables().overheads("first step", implementation), "value", {})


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


def model_ms(work: str = "train", implementation: str = OURS) -> float:
    """By the wall clock: a training step, or a whole `generate`. `works.WORKS` names the works."""
    return _only(load("model"), "ms", {"work": work, "implementation": implementation})


def token_ms(work: str = "generate 1", implementation: str = OURS) -> float:
    """A whole `generate`, its prompt included, over the tokens that it adds to each row."""
    return model_ms(work, implementation) / WORKS[work].new_tokens


def model_speedup(work: str = "train", of: str = OURS) -> float:
    """Over the real stack, by the wall clock. `of` may be `UNFUSED` for a training step."""
    return model_ms(work, PEER) / model_ms(work, of)


def model_peak_bytes(work: str = "train", implementation: str = OURS) -> float:
    """In a training step, with the weights and AdamW's moments."""
    return _only(load("model"), "peak_bytes", {"work": work, "implementation": implementation})


def model_memory(work: str = "train", of: str = OURS) -> float:
    """That peak, over the real stack's."""
    return model_peak_bytes(work, of) / model_peak_bytes(work, PEER)


def _profiled(column: str, work: str, implementation: str) -> float:
    sums = load("profile").groupby(["work", "implementation"], as_index=False)[column].sum()
    return _only(sums, column, {"work": work, "implementation": implementation})


def model_gpu_ms(work: str = "train", implementation: str = OURS) -> float:
    """How long the GPU is busy in a training step, or for one decoded token."""
    return _profiled("gpu_ms", work, implementation)


def model_launches(work: str = "train", implementation: str = OURS) -> float:
    """How many kernels and copies the GPU runs in a training step, or for one decoded token."""
    return _profiled("launches", work, implementation)


def step_profile(work: str = "train") -> pd.DataFrame:
    """GPU time in ms, with a row for each part of a step and a column for each implementation."""
    rows = load("profile")
    rows = rows[rows["work"] == work].assign(part=lambda rows: rows["kernel"].map(part_of))
    parts = rows.pivot_table("gpu_ms", "part", "implementation", "sum", sort=False)
    return parts.reindex([*PARTS, OTHER_PARTS]).fillna(0).rename_axis(columns=None)


def learning_gap(model: str = "130M") -> float:
    """The mean RMS gap between a loss curve of ours and the peer's."""
    between, _ = tables().learning_gaps(model)
    return float(between.mean())


def span(gaps: pd.Series) -> str:
    return f"{gaps.min():.4f}" + f" to {gaps.max():.4f}" * (len(gaps) > 1)


def final_loss(implementation: str = OURS, model: str = "130M") -> float:
    """Over the last ten steps, and over the runs."""
    return float(tables().curves(model)[implementation].iloc[-1].mean())


def kept_bytes(implementation: str = OURS) -> float:
    """What a block keeps for backward, for each token and model dimension."""
    return float(tables().kept_bytes()[implementation])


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
