"""One rank's share of a scan, or of a block, beside the plain call on the same steps.

One card plays the middle rank of eight, which makes both summaries and uses the others'. Its
all-gather is a real one, by NCCL, in a group of one, and copies of its own message stand in for the
others'. So the times have all that a rank does, but no transfer between cards.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import mamba_kernels
from figures.measure import ssd
from figures.measure.case import Case, Row
from figures.measure.inputs import BOTH, DTYPES, PASSES, mamba_inputs, one_pass
from figures.measure.timer import compare
from mamba_kernels import distributed
from mamba_kernels.distributed.exchange import Ranks

RANKS = 8
PLAIN, RANK = "plain", "a rank"
MAMBA_1, MAMBA_2 = "Mamba-1", "Mamba-2"
SCAN, BLOCK = "scan", "block"


@dataclass(frozen=True)
class Work:
    kind: str
    batch: int
    dim: int  # The scan's channels. 1,536 is the 130M models' width, and 5,120 the largest's.
    length: int  # Of the rank's share.
    part: str = SCAN
    dtype: str = "bf16"

    def call(self, name: str, which: str, device: str) -> Callable[[], tuple]:
        if self.part == BLOCK:
            return self._block({"sequence_group": dist.group.WORLD} if name == RANK else {}, device)
        module: Any = distributed if name == RANK else mamba_kernels
        if self.kind == MAMBA_1:
            inputs = mamba_inputs(self.batch, self.dim, self.length, 16, DTYPES[self.dtype], device)
            return one_pass(lambda *x: module.selective_scan(*x, True), inputs, which)

        def scan(*x: Tensor) -> Tensor:
            return module.mamba_chunk_scan_combined(*x[:5], D=x[5], dt_bias=x[6], dt_softplus=True)

        P = min(self.dim, 64)
        shape = ssd.Scan(self.batch, self.length, self.dim // P, P, N=2 * P, dtype=self.dtype)
        return one_pass(scan, shape.tensors(device), which)

    def _block(self, options: dict[str, Any], device: str) -> Callable[[], tuple]:
        made: dict[str, Any] = {"device": device, "dtype": DTYPES[self.dtype]}
        P = min(self.dim, 64)
        mamba2 = functools.partial(mamba_kernels.Mamba2, headdim=P, d_state=2 * P)
        block = (mamba_kernels.Mamba if self.kind == MAMBA_1 else mamba2)(self.dim // 2, **made)
        x = torch.randn(self.batch, self.length, self.dim // 2, **made).requires_grad_()
        leaves = [x, *block.parameters()]
        return lambda: torch.autograd.grad(block(x, **options), leaves, x.detach())


SHAPES = [(1, 5120, 65536), (1, 1536, 131072), (1, 1536, 32768), (8, 1536, 2048), (1, 1536, 8192)]
WORKS = [Work(kind, *shape) for shape in SHAPES for kind in (MAMBA_1, MAMBA_2)]
BLOCKS = [Work(kind, 1, 1536, 131072, BLOCK) for kind in (MAMBA_1, MAMBA_2)]
TINY = [Work(kind, 1, 4, 5, part, "fp32") for kind in (MAMBA_1, MAMBA_2) for part in (SCAN, BLOCK)]


@contextlib.contextmanager
def as_the_middle_rank(device: str) -> Iterator[list[int]]:
    """Yields a list that holds the bytes of the last message."""
    if not dist.is_initialized():
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    start, gather, sent = Ranks.__init__, dist.all_gather_into_tensor, [0]

    def among_eight(ranks: Ranks, *arguments: Any) -> None:
        start(ranks, *arguments)
        ranks.rank, ranks.size = RANKS // 2, RANKS

    def gather_copies(messages: Tensor, message: Tensor, group: Any) -> None:
        rows, sent[0] = messages.view(RANKS, -1), len(message)
        gather(rows[0], message, group)
        rows[1:] = message

    with (
        mock.patch.object(Ranks, "__init__", among_eight),
        mock.patch.object(dist, "all_gather_into_tensor", gather_copies),
    ):
        yield sent


def _time(work: Work, which: str, device: str) -> list[Row]:
    with as_the_middle_rank(device) as sent:
        calls = {name: work.call(name, which, device) for name in (PLAIN, RANK)}
        calls[RANK]()  # The ranks agree on the size of their messages.
        timings = compare(calls, device)
    timings[RANK]["message_bytes"] = sent[0]
    return [{"implementation": name, **timing} for name, timing in timings.items()]


def _warm(work: Work, name: str, which: str, device: str) -> None:
    with as_the_middle_rank(device):
        work.call(name, which, device)()


def cases(device: str, tiny: bool) -> Iterator[Case]:
    works = TINY if tiny else WORKS + BLOCKS
    for which in reversed(PASSES):
        for work in works:
            if work.part == SCAN or which == BOTH:
                warm = [functools.partial(_warm, work, x, which, device) for x in (PLAIN, RANK)]
                run = functools.partial(_time, work, which, device)
                # NCCL's threads stay in the process.
                yield Case({**asdict(work), "pass": which}, run, warm, taints=True, limit_s=120)
