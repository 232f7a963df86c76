"""Stops the build when the tutorial's words no longer fit its data."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

MENU = "chosen_"  # `charts.parts.choose` names a menu after the field that it filters by.


def holds(claim: str, truth: Any) -> None:
    """Raises unless `truth`, or every element of it, is true. There must be at least one."""
    values = np.asarray(truth)
    if values.dtype != bool or values.size == 0:
        raise TypeError(f"{claim}: expected one or more booleans, got {truth!r}")
    if not values.all():
        raise AssertionError(f"The text says that {claim}, and the data do not:\n{truth}")


def states(chart: Any) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each setting of the chart's menus, with the rows that it then draws."""
    menus = {
        param.name.removeprefix(MENU): param.bind.options
        for param in chart._get("params", [])
        if param.name.startswith(MENU)
    }
    for choices in itertools.product(*menus.values()):
        setting, rows = dict(zip(menus, choices, strict=True)), chart.data
        for field, choice in setting.items():
            rows = rows[rows[field] == choice]
        yield setting, rows


def shows(
    chart: Any,
    claim: str,
    test: Callable[[pd.DataFrame], Any],
    y: str,
    x: str = "length",
    lines: str = "implementation",
    where: dict[str, list[Any]] | None = None,
) -> None:
    """`holds` for every setting of the menus, or for those that `where` allows.

    `test` gets what the reader sees: `y`, with a row for each `x` and a column for each line.
    """
    allowed = [
        (setting, rows)
        for setting, rows in states(chart)
        if all(setting[field] in choices for field, choices in (where or {}).items())
    ]
    if not allowed:
        raise LookupError(f"{claim}: no setting of the chart's menus fits {where}")
    for setting, rows in allowed:
        holds(f"{claim} {setting or ''}", test(rows.pivot(index=x, columns=lines, values=y)))


def slope(line: pd.Series) -> float:
    """On logarithmic axes, by least squares: 0 is level, 1 is linear and 2 is quadratic."""
    line = line.dropna()
    return float(np.polyfit(np.log(line.index.astype(float)), np.log(line), 1)[0])
