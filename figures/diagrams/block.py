"""The Mamba block, with the scan in its place, and the steps that a trained one takes."""

import torch
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import softplus

from figures.diagrams.canvas import arrow, box, label, sheet
from figures.experiments.selective_copying import MARKER, NOISE
from figures.experiments.training import observed_deltas
from figures.style import DECAY, INK, INPUT, STATE, WIDTH
from mamba_kernels.nn import MambaLM


def mamba_block() -> Figure:
    figure, axes = sheet((0, 12), (11.2, -0.3))
    label(axes, 7, 0.1, "tokens")
    box(axes, 7, 1.4, "project in", size=(7.6, 0.8))
    box(axes, 5.4, 2.9, "convolve, SiLU", size=(4.4, 0.8))
    box(axes, 1.7, 4.2, "project", DECAY, (2.2, 0.8))
    box(axes, 7.2, 6.95, "", STATE, (8.4, 3.3), 0.05)
    label(axes, 3.3, 8.1, "one fused kernel", ha="left", color=STATE)
    box(axes, 6.1, 6.3, "discretize, scan, read out", STATE, (5.4, 1), 0.25)
    box(axes, 9.7, 7.8, "× SiLU($z$)", size=(2.6, 0.8))
    box(axes, 9.7, 9.5, "project out", size=(2.6, 0.8))
    label(axes, 9.7, 10.8, "next layer")

    down_then_right = {"connectionstyle": "angle,angleA=90,angleB=0"}
    arrow(axes, (7, 0.4), (7, 1))
    arrow(axes, (5.4, 1.8), (5.4, 2.5))
    arrow(axes, (5.4, 3.3), (5.4, 5.8), INPUT)
    label(axes, 5.8, 4.2, "$u$", color=INPUT, fontsize=12)
    arrow(axes, (5.4, 4.2), (2.8, 4.2), INPUT)
    arrow(axes, (1.7, 4.6), (3.4, 6.3), DECAY, **down_then_right)
    label(axes, 1.7, 6.75, "$\\Delta$, $B$, $C$", color=DECAY, fontsize=12)
    arrow(axes, (9.7, 1.8), (9.7, 7.4))
    label(axes, 10.1, 4.2, "$z$", color=INK, fontsize=12)
    arrow(axes, (7.4, 6.8), (8.4, 7.8), **down_then_right)
    label(axes, 7.75, 7.25, "$y$", fontsize=12)
    arrow(axes, (9.7, 8.2), (9.7, 9.1))
    arrow(axes, (9.7, 9.9), (9.7, 10.5))
    return figure


def steps_by_channel(model: MambaLM, tokens: Tensor) -> Figure:
    """Each channel's delta at each token of one sequence of selective copying, layer by layer."""
    with torch.no_grad(), observed_deltas(model) as before_softplus:
        model(tokens[None])
    names = ["·" if t == NOISE else "?" if t == MARKER else str(t) for t in tokens.tolist()]
    tints = LinearSegmentedColormap.from_list("decay", [to_rgba(DECAY, 0), to_rgba(DECAY, 1)])

    figure = Figure(figsize=(WIDTH, 4.6))
    panels = figure.subplots(len(before_softplus), sharex=True, squeeze=False)[:, 0]
    for layer, (axes, raw) in enumerate(zip(panels, before_softplus, strict=True)):
        delta = softplus(raw[0]).cpu()  # (dim, L)
        share = delta / delta.amax(1, keepdim=True)
        order = share.median(1).values.argsort()  # those that are usually shut come first
        image = axes.imshow(
            share[order], cmap=tints, vmin=0, vmax=1, aspect="auto", interpolation="none"
        )
        axes.set(ylabel=f"layer {layer}'s channels", yticks=[])
    axes.set_xticks(range(len(names)), names)
    axes.set_xlabel("token (· is noise, and ? asks for the next answer)")
    for text in axes.get_xticklabels():
        if text.get_text().isdigit():
            text.set(color=INPUT, weight="bold")
    scale = "Δ, as a share of the channel's largest"
    figure.colorbar(image, ax=list(panels), label=scale, location="top", aspect=40, shrink=0.9)
    return figure
