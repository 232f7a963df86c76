"""The running example: a thermometer dipped in one cup after another."""

from typing import Any

import altair as alt
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from figures.style import DASHES, DECAY, INK, INPUT, SERIES, STATE, SUBSCRIPTED, WIDTH
from mamba_kernels import discretize, scan

RULES = {
    "zoh": "zero-order hold",
    "bilinear": "bilinear",
    "euler": "Euler",
    "mamba": "Mamba's rule",
}


def readings(u: Tensor, delta: Tensor, rule: str = "zoh", A: float = -1.0) -> Tensor:
    """The reading after each dip, for a thermometer that obeys h' = A (h - u)."""
    rate = torch.tensor(A, dtype=u.dtype)
    a, B_bar = discretize(delta.to(u.dtype), rate, -rate, rule)
    return scan(a, B_bar * u, method="sequential")


def dips(u: Tensor, delta: Tensor) -> Figure:
    """The reading in continuous time, with the value after each dip marked."""
    slices = 40
    fine = readings(u.repeat_interleave(slices), (delta / slices).repeat_interleave(slices))
    clock = (delta / slices).repeat_interleave(slices).cumsum(0)
    ends, h = delta.cumsum(0), readings(u, delta)

    figure = Figure(figsize=(WIDTH, 3.0))
    axes = figure.subplots()
    axes.plot([0, *clock], [0, *fine], color=STATE, linewidth=2, label="the reading $h$")
    axes.plot(ends, h, "o", color=STATE)
    axes.hlines(u, ends - delta, ends, color=INPUT, linewidth=3, label="the cup's temperature $u$")
    for t, (end, step, cup) in enumerate(
        zip(ends.tolist(), delta.tolist(), u.tolist(), strict=True)
    ):
        name = f"cup {t}" if step else f"cup {t}: skipped"
        axes.text(
            end - step / 2, cup + (-12 if 0 < cup < h[t] else 4), name, ha="center", color=INPUT
        )
        if step:
            span = {"arrowstyle": "<->", "color": DECAY, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", (end - step, -8), (end, -8), arrowprops=span)
            axes.text(
                end - step / 2, -24, rf"$\Delta_{t}$", ha="center", color=DECAY, size=SUBSCRIPTED
            )
        else:
            axes.plot(end, cup, "x", color=INPUT)
    axes.set(
        xlabel="time (s)", ylabel="temperature (°C)", ylim=(-31, 110), yticks=range(0, 101, 20)
    )
    figure.legend(loc="outside upper left", ncols=2, columnspacing=1)
    return figure


def rules(cup: float = 40.0, seconds: float = 10.0) -> Any:
    """One long dip, cut into steps of a chosen size and followed by each rule."""
    rows = []
    for step in (tenths / 10 for tenths in range(2, 26)):
        count = int(seconds / step) + 1
        for rule, name in RULES.items():
            h = readings(torch.full((count,), cup), torch.full((count,), step), rule)
            rows += [
                {"delta": step, "rule": name, "time": round(i * step, 1), "h": round(value, 1)}
                for i, value in enumerate([0.0, *h.tolist()])
            ]
    slider = alt.binding_range(min=0.2, max=2.5, step=0.1, name="step Δ (s) ")
    delta = alt.param(name="delta", value=0.7, bind=slider)
    x = alt.X("time:Q", title="time (s)", scale=alt.Scale(domain=[0, seconds])).axis(tickCount=5)
    y = alt.Y("h:Q", title="reading h (°C)", scale=alt.Scale(domain=[-20, 120]))
    exact = (
        alt.Chart(alt.sequence(0, seconds + 0.05, 0.05, as_="time"))
        .transform_calculate(h=f"{cup} * (1 - exp(-datum.time))")
        .mark_line(color=INK, strokeWidth=7, opacity=0.3, clip=True)
        .encode(x, y)
    )
    names = list(RULES.values())
    legend = alt.Legend(title=None, columns=2, symbolType="stroke", symbolSize=500)
    colour = alt.Scale(domain=names, range=[STATE, SERIES[6], SERIES[1], SERIES[2]])
    steps = (
        alt.Chart(pd.DataFrame(rows))
        .transform_filter("abs(datum.delta - delta) < 0.01")
        .encode(x, y, alt.Color("rule:N", scale=colour, legend=legend))
    )
    dashes = alt.StrokeDash(
        "rule:N", scale=alt.Scale(domain=names, range=DASHES[:4]), legend=legend
    )
    lines = steps.mark_line(clip=True).encode(dashes)
    dots = steps.mark_circle(clip=True, opacity=1).encode(tooltip=["rule:N", "time:Q", "h:Q"])
    return alt.layer(exact, lines, dots).add_params(delta).properties(width="container", height=280)


def many_speeds(step: float = 0.01, N: int = 16) -> Figure:
    """What each of a channel's N states still holds of one input, as the steps go by."""
    length = 300
    pulse = torch.zeros(length, dtype=torch.float64)
    pulse[0] = 1
    figure = Figure(figsize=(WIDTH, 2.5))
    axes = figure.subplots()
    for n in range(N):
        h = readings(pulse, torch.full((length,), step), A=-(n + 1.0))
        axes.plot(100 * h / h[0], color=STATE, alpha=1 - 0.75 * n / N, linewidth=1.4)
        if n == 0:
            axes.text(105, float(100 * h[90] / h[0]), "$A = -1$, the slowest", color=STATE)
    axes.text(1, -11, f"$A = -{N}$, the fastest", color=STATE)
    axes.set(
        xlabel="steps since the input", ylabel="share left (%)", xlim=(0, length), ylim=(-16, 100)
    )
    return figure
