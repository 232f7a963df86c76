"""A folder of CSVs, read back as the comparisons that the scorecard, charts and prose share."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from figures.measure.distributed import RANK
from figures.measure.first_order import PEER as ACCELERATED_SCAN
from figures.measure.first_order import PRODUCT
from figures.measure.inputs import PASSES
from figures.measure.jax_scan import KERNEL
from figures.measure.shapes import SIX
from figures.measure.worker import NOT_REACHED
from figures.measure.workload import OURS, PEER

SIZE = ["batch", "dim", "length"]
WORKLOAD = [*SIZE, "N", "dtype", "layout"]
# Their rows are shown one by one, or asked for by name. A mean over part of another would mislead.
READ_BY_NAME = ("model", "profile", "learning", "ssd")
LEVEL = 0.97  # Two timings of one kernel can differ by about 3%.


def describe(row: pd.Series) -> str:
    """(batch, dim, L), and whatever else differs from contiguous bf16 with N = 16."""
    usual = {"N": 16, "dtype": "bf16", "layout": "contiguous"}
    extras = [
        f"N={row[key]}" if key == "N" else row[key]
        for key, value in usual.items()
        if row.get(key, value) != value
    ]
    return " ".join(["({}, {}, {})".format(*(int(row[key]) for key in SIZE)), *extras])


def geometric_mean(values: pd.Series) -> float:
    with np.errstate(divide="ignore"):
        return float(np.exp(np.log(values).mean()))


@dataclass(frozen=True)
class Tables:
    folder: Path
    kernels_alone: bool = False  # Read GPU time in place of the wall clock, where a file has both.

    def read(self, name: str, unreached: bool = False) -> pd.DataFrame:
        """Every row that was tried, those that failed included."""
        path = self.folder / f"{name}.csv"
        if not path.exists():
            raise FileNotFoundError(
                f"{path} is missing; figures/data/README.md says what writes it"
            )
        rows = pd.read_csv(path)
        if "status" in rows and not unreached:
            reached = rows["status"] != NOT_REACHED
            if not reached.all() and name not in READ_BY_NAME:
                raise LookupError(f"{path} is from a run that ended early: measure it again")
            rows = rows[reached].reset_index(drop=True)
        if "implementation" in rows:  # A case that timed both sides and failed counts against us.
            rows = rows.fillna({"implementation": OURS})
        if "gpu_ms" in rows and (self.kernels_alone or "ms" not in rows):
            rows = rows.assign(ms=rows["gpu_ms"])
        return rows

    def ok(self, name: str) -> pd.DataFrame:
        rows = self.read(name)
        return rows[rows["status"] == "ok"].reset_index(drop=True) if "status" in rows else rows

    def side_by_side(
        self, name: str, keys: list[str], value: str = "ms", by: str = "implementation"
    ) -> pd.DataFrame:
        """A row for each mix of `keys`, in the file's order, and a column for each of `by`."""
        rows = self.read(name)
        wide = rows.pivot(index=keys, columns=by, values=value).rename_axis(columns=None)
        wide = rows[keys].drop_duplicates().join(wide, on=keys).reset_index(drop=True)
        return wide.assign(shape=wide.apply(describe, axis=1))

    def against_peer(self) -> pd.DataFrame:
        """Each shape and pass: both times, our speed-up (0 if we failed), and our memory ratio."""
        keys = ["group", *WORKLOAD, "pass"]
        times = self.side_by_side("shapes", keys)
        peaks = self.side_by_side("shapes", keys, "peak_bytes")
        times["speedup"] = (times[PEER] / times[OURS]).fillna(0)
        times["memory"] = peaks[OURS] / peaks[PEER]
        times["difference"] = self.side_by_side("shapes", keys, "difference")[PEER]
        return times[times[PEER].notna() | times[OURS].isna()]

    def group(self, name: str, which: str) -> pd.DataFrame:
        rows = self.against_peer()
        return rows[(rows["group"] == name) & (rows["pass"] == which)]

    def six(self, which: str) -> pd.DataFrame:
        return self.group(SIX, which)

    def pairs(self, name: str, keys: list[str]) -> pd.DataFrame:
        """Of a suite that times two sides: each call's `speedup` in GPU time, and by the `wall`."""
        rows = self.ok(name)
        is_ours = rows["implementation"] == OURS
        both = rows[is_ours].merge(rows[~is_ours], on=keys, suffixes=("", "_peer"))
        return both.assign(
            speedup=both["gpu_ms_peer"] / both["gpu_ms"], wall=both["ms_peer"] / both["ms"]
        )

    def ssd(self, names: Iterable[str] = ()) -> pd.DataFrame:
        """Mamba-2's scan: `pairs` for each shape and pass, and our `memory` over the peer's.

        Given `names`, only those shapes, and a `LookupError` unless they have both passes.
        """
        rows = self.pairs("ssd", ["quantity", "name", "pass"])
        rows = rows[rows["quantity"] == "time"]
        if wanted := list(itertools.product(names, PASSES)):
            rows = rows.set_index(["name", "pass"]).loc[wanted].reset_index()
        return rows.assign(memory=rows["peak_bytes"] / rows["peak_bytes_peer"], shape=rows["name"])

    def ranks(self) -> pd.DataFrame:
        """Each work and pass, with a rank's `time` and `memory` over the plain call's."""
        rows, keys = self.ok("distributed"), ["kind", "part", *SIZE, "pass"]
        is_rank = rows["implementation"] == RANK
        both = rows[is_rank].merge(rows[~is_rank], on=keys, suffixes=("", "_plain"))
        return both.assign(
            time=both["ms"] / both["ms_plain"],
            memory=both["peak_bytes"] / both["peak_bytes_plain"],
            shape=both["kind"] + " " + both.apply(describe, axis=1),
        )

    def in_jax(self, which: str) -> pd.DataFrame:
        """A row for each method: of the variants that are level with its fastest, the smallest."""
        rows = self.ok("jax_scan").loc[lambda rows: rows["pass"] == which]
        fastest = rows.groupby("implementation")["ms"].transform("min")
        rows = rows[rows["ms"] * LEVEL <= fastest].sort_values(["peak_bytes", "ms"])
        return rows.drop_duplicates("implementation").set_index("implementation")

    def over_xla(self, column: str, which: str) -> float:
        """The kernel's time or memory in JAX, over the less of the loop's and the tree's."""
        values = self.in_jax(which)[column]
        return float(values[KERNEL] / values[["sequential", "associative"]].min())

    def modes(self) -> pd.DataFrame:
        """Each shape, pass and mode, with its time over the plain scan's as `cost`."""
        rows = self.read("modes")
        keys = [*WORKLOAD, "pass"]
        plain = rows[rows["mode"] == "plain"].set_index(keys)["ms"].rename("plain")
        rows = rows[rows["mode"] != "plain"].join(plain, on=keys)
        cost = (rows["ms"] / rows["plain"]).fillna(np.inf)
        return rows.assign(cost=cost, shape=rows.apply(describe, axis=1))

    def first_order(self) -> pd.DataFrame:
        """Our speed as a `share` of `a * b`'s, and as a `speedup` over the peer's best."""
        rows = self.side_by_side("first_order", ["group", *SIZE, "dtype", "pass"])
        rows["elements"] = rows[SIZE].prod(axis=1)
        rows["best peer"] = rows.filter(like=ACCELERATED_SCAN).min(axis=1)
        for ratio, other in (("share", PRODUCT), ("speedup", "best peer")):
            rows[ratio] = (rows[other] / rows[OURS]).fillna(0).where(rows[other].notna())
        return rows

    def errors(self) -> pd.DataFrame:
        """A result that held a NaN, or a case that failed, counts as infinitely wrong."""
        rows = self.read("error")
        return rows.fillna({"error": np.inf, "quantity": rows["status"]})

    def layer_errors(self) -> pd.DataFrame:
        """A row for each dtype and result, and a column for each implementation."""
        rows = self.ok("layer_error").fillna({"error": np.inf})
        return rows.pivot_table("error", ["dtype", "quantity"], "implementation", sort=False)

    def cpu_speedup(self) -> float:
        """Over the faster of mambapy and the loop."""
        times = self.ok("cpu").set_index("implementation")["ms"]
        return float(times[["loop", "mambapy"]].min() / times[OURS])

    def overheads(self, quantity: str, implementation: str = OURS) -> pd.DataFrame:
        rows = self.read("overheads")
        rows = rows[(rows["quantity"] == quantity) & (rows["implementation"] == implementation)]
        return rows.assign(shape=[describe(row) for _, row in rows.iterrows()])

    def model(self) -> pd.DataFrame:
        """Each work and each side of ours, with the peer's values as `peer_ms` and so on.

        The speed-up is 0 if the work failed. Its `low` and `high` set one side's slow quartile
        against the other's fast one.
        """
        rows = self.read("model")
        rows = rows[rows["work"] != "block"].set_index("work")
        is_peer = rows["implementation"] == PEER
        rows = rows[~is_peer].reset_index().join(rows[is_peer].add_prefix("peer_"), on="work")
        rows = rows[rows["peer_ms"].notna() | rows["ms"].isna()]
        return rows.assign(
            speedup=(rows["peer_ms"] / rows["ms"]).fillna(0),
            low=rows["peer_low_ms"] / rows["high_ms"],
            high=rows["peer_high_ms"] / rows["low_ms"],
            memory=rows["peak_bytes"] / rows["peer_peak_bytes"],
        ).set_index(["work", "implementation"])

    def kept_bytes(self) -> pd.Series:
        rows = self.ok("model")
        return rows[rows["work"] == "block"].set_index("implementation")["kept_bytes"]

    def curves(self, model: str) -> pd.DataFrame:
        """The loss at each step, with a column for each implementation and run."""
        rows = self.ok("learning")
        rows = rows[rows["model"] == model]
        return rows.pivot(index="step", columns=["implementation", "run"], values="loss")

    def learning_gaps(self, model: str) -> tuple[pd.Series, pd.Series]:
        """The RMS gap between two curves: for each of ours and the peer's, and each two of its."""
        curves = self.curves(model)
        ours, peer = (curves[name].to_numpy().T for name in (OURS, PEER))
        between, within = (
            pd.Series([np.sqrt(np.mean((a - b) ** 2)) for a, b in pairs], dtype=float)
            for pairs in (itertools.product(ours, peer), itertools.combinations(peer, 2))
        )
        return between, within
