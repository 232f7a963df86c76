"""The edits from the last rung to the package's kernels."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from figures.diagrams.canvas import arrow, box, label, sheet
from figures.style import DECAY, FAINT, GRADIENT, INK, INPUT, STATE


def dealt(tiles: dict[str, Tensor], states: int = 5) -> Figure:
    """The first steps and states of tiles (steps, N, channels) that hold threads' numbers."""
    height = states + 4.2
    figure, axes = sheet((-1.4, 17.2), (height * len(tiles) - 3, -2.8))
    for panel, (title, owners) in enumerate(tiles.items()):
        top, channels = height * panel, owners.shape[2]
        steps = 3 if channels <= 4 else 2
        width = (17 - 0.6 * (steps - 1)) / (steps * channels)
        label(axes, -1.3, top - 2.2, title, ha="left", weight="bold")
        label(axes, -0.7, top + (states - 1) / 2, "states", rotation=90)
        for t in range(steps):
            left = t * (channels * width + 0.6)
            label(axes, left + channels * width / 2, top - 1.05, f"step {t}")
            label(axes, left + channels * width / 2, top + states, f"{channels} channels")
            for n in range(states):
                for d, thread in enumerate(owners[t, n].tolist()):
                    colour, fill = (STATE, 0.4) if thread == 0 else (FAINT, 0.06)
                    x, size = left + (d + 0.5) * width, (width - 0.08, 0.9)
                    box(axes, x, top + n, str(thread), colour, size, fill, fontsize=10)
    return figure


def _bar(axes: Axes, start: float, stop: float, y: float, text: str, colour: str) -> None:
    box(axes, (start + stop) / 2, y, text, colour, (stop - start - 0.08, 0.9), 0.2, fontsize=10)


def staging(states: int = 4, tiles: int = 4) -> Figure:
    """Where one tile's share of B lies in memory, and when it is fetched."""
    figure, axes = sheet((-0.2, 16.2), (13.6, -0.6))
    count = states * tiles
    layouts = {
        "B as given, (N, L): a scrap for each state": lambda i: i % tiles == 1,
        "B copied as (L, N): one run": lambda i: i // states == 1,
    }
    for row, (title, wanted) in enumerate(layouts.items()):
        label(axes, 0, 2.4 * row, title, ha="left")
        for i in range(count):
            colour, fill = (INPUT, 0.7) if wanted(i) else (FAINT, 0.05)
            box(axes, (i + 0.5) * 16 / count, 2.4 * row + 1, "", colour, (15 / count, 0.7), fill)

    label(axes, 0, 5.6, "Asking when it is needed", ha="left")
    label(axes, 0, 9.2, "Asking ahead, into shared memory", ha="left")
    for tile in range(3):
        for y, start in [(6.6, 5.3 * tile), (10.2, 2.65 * tile)]:
            _bar(axes, start, start + 2.65, y, f"load {tile}", INPUT)
            _bar(axes, start + 2.65, start + 5.3, y + 1, f"scan {tile}", STATE)
    arrow(axes, (0, 12.4), (16, 12.4))
    label(axes, 16, 13.1, "time on the clock", ha="right")
    return figure


def two_levels(chunk: int = 32, steps: int = 8, chunks: int = 4) -> Figure:
    """A row's chunks, one chunk's tiles and one tile's steps, each enlarged from the one above."""
    figure, axes = sheet((-0.4, 16.2), (12.4, -0.6))
    levels = [
        (f"In memory: a state for each chunk of {chunk} steps", chunks, 2),
        (f"Rebuilt, in registers: one for each tile of {steps}", chunk // steps, 1),
        ("Computed again: every state of one tile", steps, None),
    ]
    for row, (title, count, enlarged) in enumerate(levels):
        y, each = 1.1 + 4.3 * row, 16 / count
        label(axes, 0, y - 1.1, title, ha="left")
        for i in range(count):
            colour = STATE if i == enlarged else FAINT
            box(axes, (i + 0.5) * each, y, "", colour, (each - 0.1, 1), 0.12)
            box(axes, i * each + 0.55, y, "", STATE, (0.55, 0.55), 0.9 if row == 0 else 0)
        if enlarged is not None:
            corners = [enlarged * each, (enlarged + 1) * each, 16, 0]
            axes.fill(corners, [y + 0.55] * 2 + [y + 2.6] * 2, color=STATE, alpha=0.12, lw=0)
    arrow(axes, (16, 10.9), (0, 10.9), GRADIENT)
    label(axes, 8, 11.7, "the gradient takes each level from right to left", color=GRADIENT)
    return figure


def splitting(pieces: int = 4) -> Figure:
    """Who is busy when, if one program walks a whole row and if several share it."""
    figure, axes = sheet((-0.2, 16.2), (pieces + 6.4, -0.6))
    each = 16 / pieces
    label(axes, 0, 0, "One program walks the row", ha="left")
    label(axes, 0, 2.8, f"{pieces} programs share it", ha="left")
    for piece in range(pieces):
        y = 3.8 + piece
        _bar(axes, piece * each, (piece + 1) * each, 1, f"piece {piece}", STATE)
        _bar(axes, 0, 0.9 * each, y, "summarise", DECAY)
        _bar(axes, 0.9 * each + 1, 1.9 * each + 1, y, f"piece {piece}", STATE)
    middle = 3.8 + (pieces - 1) / 2
    box(axes, 0.9 * each + 0.5, middle, "scan", INK, (0.85, pieces - 0.1), rotation=90, fontsize=10)
    arrow(axes, (0, pieces + 4.6), (16, pieces + 4.6))
    label(axes, 16, pieces + 5.3, "time on the clock", ha="right")
    return figure
