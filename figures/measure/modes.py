"""What packed sequences and deterministic gradients cost, beside our plain scan."""

import functools
from collections.abc import Iterator
from dataclasses import asdict

import torch

from figures.measure.case import Case, Row
from figures.measure.inputs import PASSES
from figures.measure.timer import measure
from figures.measure.workload import OURS, Workload

MEAN_PACKED_LENGTH = 512
MODES = {
    Workload(8, 1536, 2048): ("plain", "deterministic"),
    Workload(64, 768, 1024): ("plain", "deterministic"),
    Workload(8, 1536, 2048, N=64): ("plain", "deterministic"),
    Workload(1, 5120, 8192): ("plain", "packed", "deterministic"),
    Workload(1, 8192, 8192): ("plain", "packed"),
    Workload(1, 1536, 16384): ("plain", "packed"),
}


def _random_offsets(length: int, device: str) -> torch.Tensor:
    count = max(length // MEAN_PACKED_LENGTH - 1, 1)
    cuts = torch.randint(1, length, (count,), generator=torch.Generator().manual_seed(0))
    return torch.tensor([0, *sorted(cuts.tolist()), length], dtype=torch.int32, device=device)


def _time(work: Workload, mode: str, which: str, device: str, budget_ms: float = 30.0) -> Row:
    packing = {"cu_seqlens": _random_offsets(work.length, device)} if mode == "packed" else {}
    call = work.call(OURS, which, device, **packing)
    torch.use_deterministic_algorithms(mode == "deterministic")
    try:
        return measure(call, device, budget_ms)
    finally:
        torch.use_deterministic_algorithms(False)


def cases(device: str, tiny: bool) -> Iterator[Case]:
    chosen = {Workload(1, 4, 9): ("plain", "packed", "deterministic")} if tiny else MODES
    for work, modes in chosen.items():
        for mode in modes:
            for which in PASSES:
                run = functools.partial(_time, work, mode, which, device)
                labels = {**asdict(work), "mode": mode, "pass": which}
                yield Case(labels, run, warm=[functools.partial(run, budget_ms=0)])
