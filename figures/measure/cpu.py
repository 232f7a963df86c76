"""Training on a CPU: our scan beside mamba.py and a loop under autograd. Needs no GPU."""

import functools
from collections.abc import Iterator

import torch

from figures.measure.case import Case, Row
from figures.measure.inputs import BOTH
from figures.measure.timer import take_turns
from figures.measure.workload import OURS, Workload

THREADS = 2  # Fixed, so that a laptop and a server can be compared.


def _time(work: Workload, names: tuple[str, ...], rounds: int) -> list[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    try:
        times = take_turns([work.call(name, BOTH, "cpu") for name in names], rounds)
    finally:
        torch.set_num_threads(threads)
    pairs = zip(names, times, strict=True)
    return [{"implementation": name, "threads": THREADS, "ms": ms} for name, ms in pairs]


def cases(device: str, tiny: bool) -> Iterator[Case]:
    work = Workload(*((2, 4, 8) if tiny else (2, 1536, 512)), dtype="fp32")
    # The two that are closest take turns. mambapy may be missing, so it has a case of its own.
    for names, rounds in (((OURS, "loop"), 21), (("mambapy",), 3)):
        run = functools.partial(_time, work, names, 1 if tiny else rounds)
        yield work.case(names[0], BOTH, "cpu", run=run, warm=[], limit_s=300)
