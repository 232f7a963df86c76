"""How the Triton scan shares its work among programs, from the shape and the card's size.

The scan is bound by memory, so the aim is to keep enough loads in flight. The tiles were the
fastest of a sweep on an H200 in fp32 and bf16; those for wider dtypes just avoid spills. All sizes
are powers of two, so that a new length seldom compiles.

Programs walk along whole rows if that makes a `crowd`: enough of them to each multiprocessor.
Otherwise each takes one tile, and looks back.
"""

from typing import NamedTuple

from mamba_kernels._runtime.sizes import power_of_two


class Traffic(NamedTuple):
    rows: int
    L: int
    width: int  # rows that lie side by side in memory: 1 if time is the inner axis
    itemsize: int
    load_bytes: int  # the most that a thread can load at once from every tensor
    gradient: bool


class Tiling(NamedTuple):
    rows: int
    steps: int
    run: int  # steps that a thread is dealt, or 0 to scan the tile as it was loaded
    warps: int
    stages: int = 1  # tiles whose loads are in flight at once
    fan: int = 0  # the size of a group in the look-back, or 0 if programs walk along whole rows
    registers: int = 0  # the most for a thread, or 0 to leave it to the compiler


SMALL = Tiling(4, 32, 0, 1)


def choose(traffic: Traffic, multiprocessors: int) -> Tiling:
    if traffic.L <= 128 and traffic.rows * traffic.L <= 2**16:
        return SMALL  # Any tile would be done as soon as it was launched.
    rule = along_rows if traffic.width == 1 else across_rows
    return rule(traffic, multiprocessors)


def along_rows(traffic: Traffic, multiprocessors: int) -> Tiling:
    """Time is contiguous."""
    L, crowd = traffic.L, traffic.rows / multiprocessors
    if traffic.load_bytes == 16 and traffic.itemsize <= 4:  # The loads leave threads with runs.
        if crowd < 1.5 and L > 16384:
            return looking_back(traffic, 1)
        if L >= 2048 and filled(L, 2048) >= 0.8:
            # Few programs must each keep more loads in flight: 32 KB beyond the tile in hand.
            few = crowd < 16 and L >= 8192 and not traffic.gradient
            return Tiling(1, 2048, 0, 4, stages=1 + 8 // traffic.itemsize if few else 1)
        steps = fit(traffic, 512)
        return Tiling(512 // steps, steps, 0, 2)
    if crowd < 12 and L > 4096:
        return looking_back(traffic, 1)
    # Half the depth spares the backward's registers, and suits short rows that take many tiles.
    short_tiles = traffic.load_bytes == 2 and fit(traffic, 64) < min(L, 64)
    return dealt(traffic, 1, warps=1, depth=8 if traffic.gradient or short_tiles else 16)


def across_rows(traffic: Traffic, multiprocessors: int) -> Tiling:
    """Rows are contiguous. A tile takes 32 of them, to use whole lines of memory, if it can."""
    rows = min(max(power_of_two(traffic.width), 4), 32)
    crowd = traffic.rows / rows / multiprocessors
    if traffic.L * rows <= 1024:
        return dealt(traffic, rows, warps=1, depth=16)
    if crowd < 1.5 and traffic.L * rows > 16384:
        return looking_back(traffic, rows)
    worth_staging = 16 if traffic.gradient else 2 * traffic.itemsize
    if traffic.itemsize <= 4 and traffic.load_bytes >= worth_staging:
        return dealt(traffic, rows, warps=4, depth=16)._replace(stages=3)
    # Starting narrow loads ahead costs more than it gains. Few programs take more warps instead.
    return dealt(traffic, rows, warps=8 if crowd < 3 else 4, depth=16)


def dealt(traffic: Traffic, rows: int, warps: int, depth: int) -> Tiling:
    """A tile of at least `rows` rows, with up to `depth` numbers to a thread."""
    depth = min(depth, 64 // traffic.itemsize)
    size = 32 * warps * depth
    steps = fit(traffic, size // rows)
    return Tiling(size // steps, steps, min(depth, steps), warps)


def looking_back(traffic: Traffic, rows: int) -> Tiling:
    """These tiles spend much of their time waiting, so a multiprocessor should hold many.

    A thread takes 64 registers' worth of gates and tokens, and is allowed few registers more.
    """
    run = 128 // traffic.itemsize
    if traffic.gradient:  # It holds h as well.
        run = 32 if traffic.itemsize <= 4 else run // 2
    if rows == 1:  # The fewer warps, the fewer barriers.
        warps = min(64 // run, 4)
        return Tiling(1, 32 * warps * run, run, warps, fan=128, registers=128 if run == 64 else 0)
    if traffic.load_bytes == 2:  # A load in flight takes a whole register, even for two bytes.
        run = 32
    registers = 0 if traffic.gradient else {64: 128, 32: 96}.get(run, 0)
    # Tall, as every row has its own summaries to post and to read.
    return Tiling(rows, 128 * run // rows, run, 4, fan=min(256 // rows, 32), registers=registers)


def fit(traffic: Traffic, most: int) -> int:
    """The most steps that L fills well enough. Half precision has less time to waste on padding."""
    steps = min(max(power_of_two(traffic.L), 4), most)
    while steps > 4 and filled(traffic.L, steps) < (0.6 if traffic.itemsize == 2 else 0.5):
        steps //= 2
    return steps


def filled(L: int, steps: int) -> float:
    return L / (L + -L % steps)
