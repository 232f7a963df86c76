"""The backward pass: the mirrored graph, and the states that are saved for it."""

from matplotlib.figure import Figure

from figures.diagrams.canvas import arrow, box, label, sheet
from figures.style import DECAY, GRADIENT, INK, INPUT, STATE, SUBSCRIPTED


def mirror(length: int = 4, marked: int = 1) -> Figure:
    """The forward graph above the backward one, with the gate into one step marked in each."""
    figure, axes = sheet((-2.2, 10.9), (7.5, -1.3))
    passes = [
        ("forward", 1.5, "h", "b", STATE, INPUT),
        ("backward", 4.7, "g", "dh", GRADIENT, GRADIENT),
    ]
    for name, y, state, token, colour, token_colour in passes:
        forward = name == "forward"
        side = -1 if forward else 1
        label(axes, -2.1, y + 2.35 * side, name, ha="left", weight="bold")
        for t in range(length):
            x = 0.6 + 3.2 * t
            fill = 0.5 if t == marked else 0.14
            box(axes, x, y, f"${state}_{t}$", colour, (1.04, 0.8), fill, fontsize=SUBSCRIPTED)
            name = f"${token}_{t}$"
            box(axes, x, y + 1.6 * side, name, token_colour, (1.3, 0.7), 0.05, fontsize=SUBSCRIPTED)
            arrow(axes, (x, y + 1.25 * side), (x, y + 0.42 * side), token_colour)
            ends = [(x - 2.68, y), (x - 0.52, y)][::-side]
            bold = t == marked + (not forward)
            arrow(axes, ends[0], ends[1], DECAY, linewidth=3 if bold else 1.2)
            label(
                axes,
                x - 1.6,
                y + 0.45 * side,
                f"$\\times\\, a_{t}$",
                color=DECAY,
                fontsize=SUBSCRIPTED,
            )
    x = 0.6 + 3.2 * marked
    label(axes, x, 2.7, f"$h_{marked}$ is reached through $a_{marked}$,", fontsize=SUBSCRIPTED)
    label(axes, x, 3.5, f"but $g_{marked}$ through $a_{marked + 1}$", fontsize=SUBSCRIPTED)
    return figure


def checkpoints(length: int = 32, interval: int = 8, at: int = 2) -> Figure:
    """Which states exist after the forward pass, and while the backward works on one interval."""
    figure, axes = sheet((-0.8, length - 0.2), (14.6, -2.4))
    rows = ["Autograd keeps every state", "Our forward keeps one in each interval"]
    rows.append("The backward rebuilds one interval")
    for row, title in enumerate(rows):
        y = 4 * row
        alive = 0
        for t in range(length):
            kept = row == 0 or t % interval == 0
            exists = kept or (row == 2 and t // interval == at)
            alive += exists
            size = (0.75, 0.75) if exists else (0.1, 0.1)
            box(axes, t, y, "", STATE if exists else INK, size, fill=float(kept))
        label(axes, -0.5, y - 1.4, title, ha="left")
        label(axes, length - 0.5, y - 1.4, f"{alive} states", ha="right", color=STATE)
    first, last = at * interval, (at + 1) * interval - 1
    arrow(axes, (first, 9.6), (last, 9.6), STATE)
    label(axes, first - 0.6, 9.6, "1. recompute $h$", ha="right", color=STATE)
    arrow(axes, (last, 11.3), (first, 11.3), GRADIENT)
    label(axes, first - 0.6, 11.3, "2. pass $g$ back", ha="right", color=GRADIENT)
    arrow(axes, (length - 1, 11.3), (last + 1, 11.3), GRADIENT, alpha=0.35)
    box(axes, 0, 13.5, "", STATE, (0.75, 0.75), fill=1)
    label(axes, 0.9, 13.5, "stored", ha="left")
    box(axes, 6, 13.5, "", STATE, (0.75, 0.75), fill=0)
    label(axes, 6.9, 13.5, "rebuilt for a moment", ha="left")
    label(axes, length - 0.5, 13.5, "time →", ha="right")
    return figure
