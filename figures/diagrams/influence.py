"""Which input reaches which output: the scan written as a matrix."""

from typing import Any

import altair as alt
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from figures.diagrams.canvas import box, label, sheet
from figures.diagrams.thermometer import readings
from figures.style import DECAY, INK, INPUT, STATE
from mamba_kernels import scan


def fixed_and_selective(delta: Tensor, cup: int) -> Any:
    """Each cup's share of each reading, when a slider sets every dip or only this cup's."""
    length = len(delta)
    panels = ["Fixed:\nΔ sets every dip", f"Selective:\nΔ sets dip {cup} only"]
    rows = []
    for step in (fifths / 5 for fifths in range(16)):
        chosen = delta.clone()
        chosen[cup] = step
        for panel, steps in enumerate([torch.full_like(delta, step), chosen]):
            shares = readings(torch.eye(length), steps)  # row s: the response to cup s alone
            rows += [
                {"delta": step, "s": s + panel * (length + 1), "t": t, "share": round(100 * share)}
                for s, response in enumerate(shares.tolist())
                for t, share in enumerate(response)
                if s <= t
            ]
    slider = alt.binding_range(min=0, max=3, step=0.2, name="Δ (s) ")
    # Both panels are one view, with an empty column between them, so that they fit any width.
    cups = f"datum.value == {length} ? '' : datum.value % {length + 1}"
    x = alt.X("s:O", title="input: cup s", scale=alt.Scale(domain=list(range(2 * length + 1))))
    x = x.axis(labelAngle=0, labelExpr=cups, ticks=False, domain=False)
    cells = (
        alt.Chart(pd.DataFrame(rows))
        .transform_filter("abs(datum.delta - delta) < 0.01")
        .encode(x, alt.Y("t:O", title="output: reading t").axis(ticks=False, domain=False))
    )
    tint = alt.Opacity("share:Q", scale=alt.Scale(domain=[0, 100], range=[0.03, 1]), legend=None)
    ink = alt.condition("datum.share > 65", alt.value("white"), alt.value(INK))
    titles = (
        alt.Chart(pd.DataFrame({"s": [0, length + 1], "name": panels}))
        .mark_text(align="left", lineBreak="\n", dx=-8, y=-24, fontWeight="bold")
        .encode(x, text="name:N")
    )
    return (
        alt.layer(
            cells.mark_rect(color=STATE).encode(tint),
            cells.mark_text(fontSize=11).encode(text="share:Q", color=ink),
            titles,
        )
        .properties(width="container", height=216)
        .add_params(alt.param(name="delta", value=1.4, bind=slider))
    )


def blocks(chunk: int = 4, chunks: int = 3) -> Figure:
    """The same matrix cut into blocks, with one block below the diagonal shown as its factors."""
    length = chunk * chunks
    gates = 0.7 + 0.3 * torch.rand(length, generator=torch.Generator().manual_seed(0))
    weights = scan(gates, torch.eye(length), method="sequential").T  # [t, s]
    figure, axes = sheet((-1.8, 19.2), (length + chunk + 5, -0.8))

    def cell(x: float, y: float, weight: Tensor, colour: str) -> None:
        box(axes, x, y, colour=colour, size=(0.86, 0.86), fill=0.9 * float(weight))

    for t in range(length):
        for s in range(t + 1):
            cell(s, t, weights[t, s], STATE if s // chunk == t // chunk else INK)
    for row in range(chunks):
        for column in range(row + 1):
            centre = (chunk * column + (chunk - 1) / 2, chunk * row + (chunk - 1) / 2)
            box(axes, *centre, size=(chunk, chunk), fill=0)
    label(axes, (length - 1) / 2, length + 0.3, "input $s$")
    label(axes, -1.2, (length - 1) / 2, "output $t$", rotation=90)
    words = "On the diagonal: a chunk's own inputs.\nOne small matrix product each."
    label(axes, chunk + 0.2, 1.2, words, ha="left", color=STATE)

    top = length - chunk  # the corner block: from the first chunk to the last
    words = "Below it, each block is a column × a number × a row:"
    label(axes, -0.5, length + 2, words, ha="left")
    middle = length + 3.4 + (chunk - 1) / 2
    for i in range(chunk):
        cell(2, length + 3.4 + i, weights[top + i, top - 1], STATE)
        cell(11.5 + i, middle, weights[chunk - 1, i], INPUT)
    cell(7, middle, weights[top - 1, chunk - 1], DECAY)
    for x in (4.5, 9.25):
        label(axes, x, middle, "×")
    for x, text, colour in [(2, "finish", STATE), (7, "kept", DECAY), (13, "summarise", INPUT)]:
        label(axes, x, length + chunk + 3.9, text, color=colour)
    return figure
