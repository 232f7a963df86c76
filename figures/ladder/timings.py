"""The running table's published numbers, all from one run on one card."""

from collections.abc import Mapping

import pandas as pd

from figures import results
from figures.ladder.rows import FLOOR
from figures.measure.inputs import BOTH, FORWARD
from figures.measure.ladder import LAYER, ONE_LONG_SEQUENCE
from figures.measure.workload import Workload


def _value(column: str, name: str, which: str | None = None, work: Workload = LAYER) -> float:
    rows = results.load("ladder")
    rows = rows[rows["name"] == name]
    if which is not None:
        rows = rows[(rows["pass"] == which) & (rows["length"] == work.length)]
    if len(rows) != 1 or pd.isna(rows[column].iloc[0]):
        raise LookupError(f"ladder.csv has no {column} for {name}, {which}")
    return float(rows[column].iloc[0])


def card() -> str:
    return results.hardware("ladder")


def bytes_a_second() -> float:
    return _value("per_second", "bytes")


def exponentials_a_second() -> float:
    return _value("per_second", "exp2")


def limits_ms(which: str, rates: Mapping[str, float] | None = None) -> tuple[float, float]:
    """The least time for our layer's bytes, and for its exponentials, on this card or another."""
    rates = rates or {"bytes": bytes_a_second(), "exp2": exponentials_a_second()}
    wide, narrow, passes = {FORWARD: (4, 2, 1), BOTH: (4 + 7, 2 + 4, 2)}[which]
    steps = LAYER.batch * LAYER.length
    moved = 2 * steps * (wide * LAYER.dim + narrow * LAYER.N)
    return 1e3 * moved / rates["bytes"], 1e3 * passes * steps * LAYER.dim * LAYER.N / rates["exp2"]


def ms(name: str, which: str = FORWARD) -> float:
    return max(limits_ms(which)) if name == FLOOR else _value("ms", name, which)


def megabytes(name: str, which: str = FORWARD) -> float:
    """The peak, beyond the inputs. The floor's is that of the results alone."""
    if name != FLOOR:
        return _value("peak_bytes", name, which) / 1e6
    wide, narrow = {FORWARD: (1, 0), BOTH: (1 + 3, 2)}[which]
    return 2 * LAYER.batch * LAYER.length * (wide * LAYER.dim + narrow * LAYER.N) / 1e6


def gain(name: str, over: str, which: str = FORWARD) -> float:
    """How many times as fast one row is as another."""
    return ms(over, which) / ms(name, which)


def long_sequence_ms(name: str) -> float:
    """Forward, with our layer's eight sequences laid end to end as one."""
    return _value("ms", name, FORWARD, ONE_LONG_SEQUENCE)
