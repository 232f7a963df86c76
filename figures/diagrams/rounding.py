"""Where along a sequence each way of scanning loses its digits."""

import math

import torch
from matplotlib.figure import Figure
from torch import Tensor

from figures.style import DECAY, INK, METHODS, PEER, WIDTH


def underflow(a: Tensor) -> Figure:
    """The running product of the gates, exactly and as fp32 holds it."""
    exact = a.double().log10().cumsum(-1)
    held = a.float().cumprod(-1).double().log10()
    limit = -torch.tensor(torch.finfo(torch.float32).max).log10()
    figure = Figure(figsize=(WIDTH, 2.7))
    axes = figure.subplots()
    axes.plot(exact, ":", color=DECAY, label="the true product")
    axes.plot(held, color=DECAY, linewidth=2.5, label="in fp32")
    axes.axhline(float(limit), color=INK, linewidth=0.8)
    axes.text(0, float(limit) - 3, "below here,\n1 / product overflows", va="top")
    last = int(held.isfinite().sum()) - 1
    axes.plot(last, held[last], "x", color=PEER, markersize=9, markeredgewidth=2)
    axes.text(last, float(held[last]), "   then exactly 0", va="center", color=PEER)
    axes.yaxis.set_major_formatter("1e{x:.0f}")
    axes.set(xlabel="step $t$", ylabel="product of the gates")
    axes.legend(loc="upper right")
    return figure


def errors_along(attempts: dict[str, Tensor], truth: Tensor) -> Figure:
    """Each attempt's relative error in windows that double in length. Tensors are (rows, L)."""
    ends = [2**power for power in range(3, truth.shape[-1].bit_length())]
    windows = [slice(end // 2, end) for end in ends]
    looks = [
        (PEER, "s:"),
        (METHODS["heinsen"], "o-"),
        (METHODS["chunked"], "^--"),
        (METHODS["sequential"], ".-"),
    ]
    figure = Figure(figsize=(WIDTH, 3.4))
    axes = figure.subplots()
    for (name, h), (colour, marks) in zip(attempts.items(), looks, strict=True):
        errors = torch.stack([(h - truth)[:, w].norm() / truth[:, w].norm() for w in windows])
        axes.plot(ends, errors, marks, color=colour, label=name)
        if not errors.isfinite().all():
            last = int(errors.isfinite().sum()) - 1
            axes.annotate(
                "then NaN",
                (ends[last], float(errors[last])),
                (6, -13),
                textcoords="offset points",
                color=colour,
            )
    axes.set(xscale="log", yscale="log", xlabel="step $t$", ylabel="relative error in fp32")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(lambda error, _: f"1e{math.log10(error):.0f}")
    axes.margins(y=0.15)
    axes.grid(axis="y")
    figure.legend(loc="outside upper left", ncols=2, columnspacing=1)
    return figure
