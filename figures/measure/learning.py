"""Whether speed has cost learning: loss curves from one seed, on our stack and on the peer's.

Every run starts from the same weights and reads the same batches. The peer sums some gradients
atomically, so its own runs drift apart, and that is the yardstick for ours. The text is the source
of Python's standard library, which every machine has. No window is read twice.
"""

import collections
import functools
import math
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from figures.measure.case import Case, Row
from figures.measure.stacks import Size
from figures.measure.workload import OURS, PEER, peer_of
from figures.measure.works import MAMBA_2, TRAIN, Work

STEPS, WARMUP_STEPS, STEPS_A_ROW = 300, 30, 10
SHAPE = (4, 512)
LEARNING_RATE = 6e-4
RUNS = {PEER: 3, OURS: 1}
WORD = re.compile(r" ?\w+| ?[^\w\s]|\s+")


def batches(steps: int, batch: int, length: int, vocab_size: int) -> Tensor:
    """(steps, batch, length): shuffled windows of words, numbered from the commonest down."""
    needed = steps * batch * length
    words: list[str] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        words += WORD.findall(path.read_text(encoding="utf-8"))
        if len(words) >= needed:
            break
    else:
        raise RuntimeError(f"the standard library's source has {len(words)} words, not {needed}")
    ranks = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common())}
    windows = torch.tensor([ranks[word] for word in words[:needed]]).view(-1, length)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order].clamp(max=vocab_size - 1).view(steps, batch, length)


def _rate(step: int, steps: int) -> float:
    """A linear warm-up, under a cosine that falls to a tenth."""
    return min((step + 1) / WARMUP_STEPS, 1) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def curve(work: Work, side: str, size: Size, steps: int, device: str) -> list[Row]:
    """The mean loss of each ten steps."""
    stack = work.stack(side, size, work.weights(size, device))
    parameters = list(stack.model.parameters())
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, steps))
    losses = []
    for tokens in batches(steps, work.batch, work.length, size.vocab_size).to(device):
        with torch.autocast(device, torch.bfloat16):
            loss = stack.loss(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    means = torch.stack(losses).float().view(-1, STEPS_A_ROW).mean(1).tolist()
    return [{"step": (i + 1) * STEPS_A_ROW, "loss": loss} for i, loss in enumerate(means)]


def cases(device: str, tiny: bool) -> Iterator[Case]:
    for model in ("130M", MAMBA_2):
        work = Work(TRAIN, *SHAPE, model=model)
        size, steps = work.size(tiny), STEPS_A_ROW if tiny else STEPS
        work = work.shrunk() if tiny else work
        for side, count in RUNS.items():
            for run in range(1 if tiny else count):
                yield Case(
                    {"model": model, "implementation": side, "run": run + 1},
                    functools.partial(curve, work, side, size, steps, device),
                    peer=peer_of(side),
                    compared=["causal-conv1d"],
                    timed=False,
                    limit_s=300,
                )
