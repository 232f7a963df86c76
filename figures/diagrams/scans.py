"""The scan algorithms, drawn from runs of the real functions."""

from typing import Any
from unittest import mock

import altair as alt
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from figures.diagrams.canvas import arrow, box, label, sheet
from figures.diagrams.trace import Scan, trace
from figures.style import DECAY, FAINT, INK, INPUT, STATE
from mamba_kernels.scans import blelloch, chunked


def rounds(scans: dict[str, Scan], length: int = 32) -> Any:
    """Each scan's merges, revealed a round at a time, with its work and depth so far."""
    rows = []
    for name, scan in scans.items():
        made = {(t, t): 0 for t in range(length)}  # the round in which each stretch was first known
        merges = trace(scan, length)
        for number, first, middle, last in merges:
            rows.append(
                {
                    "scan": name,
                    "round": number,
                    "first": first,
                    "step": last,
                    "left_step": middle - 1,
                    "left_round": made[first, middle - 1],
                    "right_round": made[middle, last],
                    "depth": merges[-1].round,
                    "work": len(merges),
                }
            )
            made.setdefault((first, last), number)
    deepest = max(pd.DataFrame(rows)["depth"])
    choice = alt.binding_radio(options=list(scans), name="scan ")
    slider = alt.binding_range(min=1, max=deepest, step=1, name="round ")
    controls = [
        alt.param(name="chosen", value=list(scans)[0], bind=choice),
        alt.param(name="now", value=deepest, bind=slider),
    ]
    x = alt.X("step:Q", title="step t", scale=alt.Scale(domain=[-0.5, length - 0.5], nice=False))
    x = x.axis(values=list(range(0, length, 4)), grid=False, format="d")
    y = alt.Y("round:Q", title="round", scale=alt.Scale(domain=[deepest + 0.5, -0.5], nice=False))
    y = y.axis(values=list(range(0, deepest + 1, 5)), format="d", grid=False)
    merged = alt.Chart(pd.DataFrame(rows)).transform_filter("datum.scan == chosen")
    shown = alt.condition("datum.round <= now", alt.value(1), alt.value(0.2))
    wires = merged.mark_rule(color=INK).encode(x, y, opacity=shown)
    kinds = alt.Scale(domain=["one step", "a stretch", "a state"], range=[INPUT, FAINT, STATE])
    shapes = alt.Scale(domain=kinds.domain, range=["square", "diamond", "circle"])
    kind = [
        alt.Color("kind:N", scale=kinds, title=None),
        alt.Shape("kind:N", scale=shapes, title=None),
    ]
    steps = pd.DataFrame({"step": range(length), "round": 0, "kind": "one step"})
    counters = (
        merged.transform_calculate(done="datum.round <= now ? 1 : 0")
        .transform_aggregate(done="sum(done)", work="max(work)", depth="max(depth)")
        .transform_calculate(
            text="['After round ' + now, 'depth: ' + min(now, datum.depth) + ' of ' + datum.depth,"
            " 'work: ' + datum.done + ' of ' + datum.work]"
        )
        .mark_text(align="left", fontSize=14, fontWeight="bold", lineHeight=19)
        .encode(x=alt.value(10), y=alt.value(365), text="text:N")
    )
    layers = [
        wires.encode(x2="left_step:Q", y2="left_round:Q"),
        wires.encode(x2="step:Q", y2="right_round:Q"),
        alt.Chart(steps).mark_point(filled=True, size=50, opacity=1).encode(x, y, *kind),
        merged.transform_calculate(
            kind="datum.first == 0 ? 'a state' : 'a stretch'",
            steps="datum.first + ' to ' + datum.step",
        )
        .mark_point(filled=True, size=60)
        .encode(x, y, *kind, opacity=shown, tooltip=["steps:N"]),
        counters,
    ]
    return alt.layer(*layers).add_params(*controls).properties(width="container", height=420)


def _number(value: Tensor) -> str:
    """A gate such as 0.125 reads better as a fraction."""
    top, bottom = float(value).as_integer_ratio()
    if top == 1 and bottom > 1:
        return {2: "½", 4: "¼", 8: "⅛"}.get(bottom, f"1/{bottom}")
    return f"{float(value):g}"


def sweeps(a: Tensor, b: Tensor) -> Figure:
    """Blelloch's tree with its numbers: each node's pair, and the state that enters it."""
    levels = blelloch.up_sweep(a, b)
    entering = blelloch.down_sweep(levels, torch.zeros(()))
    states = blelloch.blelloch_scan(a, b, torch.zeros(()))
    length, height = len(a), len(levels)
    figure, axes = sheet((-0.05, length + 0.05), (2 * height * 0.72 + 1.1, -0.75))

    def row(y: float, count: int, parents_y: float | None, up: bool) -> list[float]:
        width = length / count
        centres = [width * (i + 0.5) for i in range(count)]
        for i, x in enumerate(centres):
            box(axes, x, y, "", INK if up else STATE, (width - 0.08, 0.42), 0.06 if up else 0.14)
            if parents_y is not None and up:
                for side in (-1, 1):
                    child = x + side * width / 4
                    arrow(axes, (child, parents_y + 0.21), (child, y - 0.21))
            elif parents_y is not None:
                arrow(axes, (x, parents_y + 0.21), (x, y - 0.21), DECAY if i % 2 else STATE)
        return centres

    for k, (gates, tokens) in enumerate(levels):
        y = 0.72 * k
        centres = row(y, len(gates), y - 0.72 if k else None, up=True)
        for x, gate, token in zip(centres, gates, tokens, strict=True):
            label(axes, x - 0.04, y, _number(gate) + ",", ha="right", color=DECAY)
            label(axes, x + 0.02, y, _number(token), ha="left", color=INPUT)
    for k, values in enumerate([*entering, states]):
        y = 0.72 * (height + k) + 0.4
        centres = row(y, len(values), y - 0.72 if 0 < k < height else None, up=False)
        for x, value in zip(centres, values, strict=True):
            label(axes, x, y, _number(value), color=STATE, weight="bold")
            if k == height:
                arrow(axes, (x, y - 0.51), (x, y - 0.21), DECAY)
    label(axes, 0.04, -0.5, "Up-sweep: combine the pairs $(a, b)$", ha="left")
    label(axes, 0.04, 0.72 * height - 0.08, "Down-sweep: the state that enters each", ha="left")
    label(axes, 0.04, 1.44 * height + 0.85, "One more step gives each $h$", ha="left")
    return figure


def chunks(a: Tensor, b: Tensor, chunk: int) -> Figure:
    """The chunked scan's three stages, with the numbers that it passes between them."""
    with mock.patch.object(chunked, "sequential_scan", wraps=chunked.sequential_scan) as loop:
        states = chunked.chunked_scan(a, b, torch.zeros(()), chunk)
    within, across = (call.args for call in loop.call_args_list)
    from_zero = chunked.sequential_scan(*within).flatten()
    leaving = chunked.sequential_scan(*across)

    gap = 0.2
    pitch = chunk + gap
    figure, axes = sheet((-0.55, pitch * len(leaving) - 0.65), (5.4, -0.85))
    for t in range(len(a)):
        x = t + gap * (t // chunk)
        box(axes, x, 0, size=(0.96, 0.5), fill=0.06)
        label(axes, x - 0.03, 0, _number(a[t]) + ",", ha="right", color=DECAY)
        label(axes, x + 0.02, 0, _number(b[t]), ha="left", color=INPUT)
        box(axes, x, 1, _number(from_zero[t]), STATE, (0.78, 0.5), 0.04, fontsize=10)
        box(axes, x, 5, _number(states[t]), STATE, (0.78, 0.5), 0.3)
        arrow(axes, (x, 0.25), (x, 0.75))
        if t % chunk:
            arrow(axes, (x - 0.61, 1), (x - 0.39, 1), STATE)
        if t >= chunk:
            arrow(axes, (pitch * (t // chunk) - 1 - gap, 3.75), (x, 4.75), STATE, alpha=0.6)
    for i, (gate, token) in enumerate(zip(*across[:2], strict=True)):
        x = pitch * i + chunk - 1
        box(axes, x - 0.35, 2.25, size=(1.6, 0.5), fill=0.06)
        label(axes, x - 0.4, 2.25, _number(gate) + ",", ha="right", color=DECAY)
        label(axes, x - 0.35, 2.25, _number(token), ha="left", color=INPUT)
        box(axes, x, 3.5, _number(leaving[i]), STATE, (0.78, 0.5), 0.3)
        arrow(axes, (x, 1.25), (x, 2))
        arrow(axes, (x, 2.5), (x, 3.25))
        if i:
            arrow(axes, (x - pitch + 0.39, 3.5), (x - 0.39, 3.5), STATE)
    stages = {-0.55: "the steps $(a, b)$", 1.55: "1. from zero,", 2.25: "to a summary"}
    for y, text in (stages | {3.5: "2. the carries", 4.45: "3. finish"}).items():
        label(axes, -0.45, y, text, ha="left")
    return figure
