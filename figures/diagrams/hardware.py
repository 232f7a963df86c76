"""Threads, warps and programs, and how a kernel's tile is dealt out among them."""

from matplotlib.figure import Figure

from figures.diagrams.canvas import arrow, box, label, sheet
from figures.style import DECAY, FAINT, INK, INPUT, STATE
from mamba_kernels.selective.fused.plan import Tile


def hierarchy() -> Figure:
    """The four sizes of team on a GPU, each drawn as a row of the one before."""
    levels = [
        ("thread", "a few steps", 4, "a plain loop, in registers"),
        ("warp", "32 threads", 32, "a tree, by shuffles"),
        ("block", "a few warps", 4, "summaries meet in shared memory"),
        ("grid", "many blocks", 12, "summaries meet in GPU memory"),
    ]
    figure, axes = sheet((0, 14), (5.5, -0.6))
    left, width = 2.6, 5.4
    for row, (name, members, count, how) in enumerate(levels):
        y, each = 1.6 * row, width / count
        label(axes, 0.1, y - 0.2, name, ha="left", weight="bold")
        label(axes, 0.1, y + 0.22, members, ha="left")
        for i in range(count):
            first = i == 0 and row > 0
            colour = INPUT if row == 0 else STATE if first else INK
            box(
                axes,
                left + each * (i + 0.5),
                y,
                "",
                colour,
                (each - 0.05, 0.6),
                0.6 if first else 0.14,
            )
        if row > 0:
            corners = [left, left + width, left + each - 0.03, left]
            axes.fill(
                corners, [y - 1.26, y - 1.26, y - 0.32, y - 0.32], color=STATE, alpha=0.1, lw=0
            )
        label(axes, left + width + 0.3, y, how, ha="left")
    return figure


def program_tile() -> Figure:
    """One program's band of channels, the tile it is on, and what it holds meanwhile."""
    figure, axes = sheet((-0.9, 13.1), (7.5, -1.1))
    for band in range(3):
        label(axes, 10.3, band, f"program {band}", ha="left", color=STATE if band == 1 else INK)
        for tile in range(5):
            mine = band == 1
            fill = 0.55 if mine and tile == 2 else 0.14 if mine and tile < 2 else 0.03
            box(axes, 1 + 2 * tile, band, "", STATE if mine else FAINT, (1.92, 0.9), fill)
    for tile in range(2):
        arrow(axes, (1.5 + 2 * tile, 1), (2.5 + 2 * tile, 1), STATE)
    label(axes, 5, -0.8, "time, a tile of steps at a go →")
    label(axes, -0.45, 1, "channels", rotation=90)
    axes.fill([4.04, 5.96, 12.8, -0.6], [1.45, 1.45, 3.2, 3.2], color=STATE, alpha=0.07, lw=0)

    box(axes, 6.1, 5.25, size=(13.4, 4.1), fill=0.02)
    label(axes, -0.3, 3.6, "On the chip, for this tile", ha="left", weight="bold")
    box(axes, 0.9, 5, "load\n$u$, $\\Delta$, $z$,\n$B$, $C$", size=(2, 1.6))
    for x, name, colour in [(3.9, "$a$", DECAY), (5.3, "$b$", INPUT), (7.7, "$h$", STATE)]:
        for layer in (2, 1):
            box(axes, x + 0.1 * layer, 5 - 0.1 * layer, "", colour, (1, 1), 0.05)
        box(axes, x, 5, name, colour, (1, 1), 0.3)
    box(axes, 11.4, 5, "store\nout", size=(2, 1.6))
    for start, end, text in [(2, 3.3, ""), (6.1, 7.1, "scan"), (8.5, 10.3, "$\\sum_n C h$")]:
        arrow(axes, (start, 5), (end, 5))
        label(axes, (start + end) / 2, 4.5, text)
    label(axes, 4.6, 5.95, "for each of $N$ states")
    box(axes, 7.7, 6.7, "carry: $N$ numbers a channel", STATE, (5.2, 0.65))
    arrow(axes, (7.4, 6.35), (7.4, 5.55), STATE)
    arrow(axes, (8.1, 5.55), (8.1, 6.35), STATE)
    return figure


def loop_to_tree(threads: int = 4, steps: int = 2) -> Figure:
    """Three ways to deal a tile to the same threads, each of which holds the same few steps."""
    figure, axes = sheet((-1.1, 18.1), (5.6, -1.6))
    left = 0.0
    for lanes, title in [(1, "loop"), (2, "in between"), (threads, "tree")]:
        channels = threads // lanes
        centre = left + (lanes * steps - 1) / 2 + 0.5
        label(axes, centre, -1.2, title, weight="bold")
        for thread in range(threads):
            row, lane = divmod(thread, lanes)
            x = left + lane * steps + steps / 2
            box(axes, x, row, f"thread {thread}", STATE, (steps - 0.1, 0.6), fontsize=9.5)
            if lane:
                arc = {"connectionstyle": "arc3,rad=-0.5"}
                arrow(axes, (x - steps + 0.55, row - 0.32), (x - 0.55, row - 0.32), DECAY, **arc)
        count = "1 channel" if channels == 1 else f"{channels} channels"
        label(axes, centre, 4.5, f"{count}\n× {lanes * steps} steps")
        left += lanes * steps + 1.9
    label(axes, -0.7, 1.5, "channels", rotation=90)
    label(axes, 13.8, 1.1, "time →")
    return figure


def owners(tile: Tile) -> Figure:
    """Which thread holds each recurrence of one of the fused kernel's tiles."""
    steps, states, channels = tile.steps, tile.states, tile.channels
    lanes = channels // tile.folds
    neighbours = states * lanes // tile.threads  # the run of states that one thread holds
    figure, axes = sheet((-2, states + 10.5), (channels + 0.9, -1.6))
    for n in range(states):
        for d in range(channels):
            two, which_of_two = divmod(n // neighbours, 2)
            thread = (two * lanes + d % lanes) * 2 + which_of_two
            look = (STATE, (0.9, 0.9), 0.45) if thread == 0 else (FAINT, (0.9, 0.9), 0.08)
            box(axes, n, d, str(thread), *look, fontsize=8)
    label(axes, (states - 1) / 2, -1.1, f"{states} states")
    label(axes, -1.2, (channels - 1) / 2, f"{channels} channels", rotation=90)

    mine, left, width = tile.cells, states + 1.0, 8.5
    label(axes, left, 0, "In thread 0's registers:", ha="left", color=STATE)
    for row in range(mine):
        y = 1.3 + row * min(1, (channels - 3) / mine)
        for t in range(steps):
            box(
                axes,
                left + width * (t + 0.5) / steps,
                y,
                "",
                STATE,
                (0.8 * width / steps, 0.7),
                0.45,
            )
    arrow(axes, (left, y + 0.9), (left + width, y + 0.9), STATE)
    label(axes, left, y + 1.7, f"all {steps} steps of each", ha="left")
    return figure
