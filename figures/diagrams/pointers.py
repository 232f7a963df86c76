"""How a program finds its numbers: a pointer, a tile of offsets, and a mask."""

from matplotlib.figure import Figure

from figures.diagrams.canvas import arrow, box, label, sheet
from figures.style import FAINT, INPUT, PEER


def masked_load(rows: int = 3, L: int = 5, steps: int = 8, row: int = 1) -> Figure:
    """A tensor as it lies in memory, above the tile that one program loads from it."""
    figure, axes = sheet((-0.7, rows * L - 0.3), (7.6, -2.3))
    label(axes, -0.4, -1.7, "b_ptr", ha="left", family="monospace")
    arrow(axes, (0, -1.3), (0, -0.5))
    for i in range(rows * L):
        box(axes, i, 0, str(i), INPUT if i // L == row else FAINT, (0.92, 0.9), fontsize=10)
    for r in range(rows):
        label(axes, r * L + (L - 1) / 2, -1, f"row {r}")
    names = ["t", f"at = {row} * L + t", "t < L", "what is loaded"]
    for line, name in enumerate(names):
        label(axes, row * L - 0.7, 2.4 + 1.1 * line, name, ha="right")
    for t in range(steps):
        at, inside = row * L + t, t < L
        colour = INPUT if inside else PEER
        arrow(axes, (at, 0.55), (at, 1.8), colour, linestyle="-" if inside else ":")
        for line, text in enumerate([str(t), str(at), "yes" if inside else "no"]):
            label(axes, at, 2.4 + 1.1 * line, text, fontsize=10)
        box(axes, at, 5.7, "b" if inside else "0", colour, (0.92, 0.9), fontsize=10)
    label(axes, row * L + (L + steps - 1) / 2, 6.8, "overhang", color=PEER)
    return figure
