"""Selective copying: repeat, in order, the few data tokens scattered through a stretch of noise.

The gaps between them vary, so a model must choose what to store by looking at it. A two-layer
Mamba is trained beside a control whose delta, B and C are learned but ignore the input. The task is
smaller than the paper's, which has length 4,096, 16 tokens to recall and 400,000 steps.

Both models take the same number of steps. The learning rate falls to zero over `steps`, or over
`seconds` if those run out sooner.
"""

import functools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from figures.experiments import training
from mamba_kernels.nn import Mamba, MambaLM

NOISE, MARKER, VOCABULARY = 0, 1, 16  # The other 14 tokens are data.
FLAGS = {
    "length": (256, "positions before the markers"),
    "recall": (8, "data tokens to repeat"),
    "d_model": (64, "the models' width"),
    "batch": (64, "sequences in a step"),
    "learning_rate": (3e-3, "Adam's peak rate"),
    "steps": (16_000, "for each model"),
    "seconds": (45.0, "the most time to train both for, compiling aside"),
    "samples": (4096, "fresh sequences to evaluate on"),
}
REPORTS = 50  # Rows of history for each model; the rate changes between them.


def draw(batch: int, length: int, recall: int, device: str) -> tuple[Tensor, Tensor]:
    """Tokens (batch, length + recall), which end in a marker for each answer (batch, recall)."""
    answers = torch.randint(2, VOCABULARY, (batch, recall), device=device)
    places = torch.rand(batch, length, device=device).topk(recall).indices.sort().values
    tokens = torch.full((batch, length), NOISE, device=device).scatter(1, places, answers)
    return F.pad(tokens, (0, recall), value=MARKER), answers


class FixedMamba(Mamba):
    """The block around a time-invariant scan. As in S4, each channel has its own B and C."""

    def __init__(self, d_model: int, **options: Any) -> None:
        super().__init__(d_model, **options)
        self.delta_bias = self.dt_proj.bias
        self.B = nn.Parameter(torch.ones_like(self.A_log))
        self.C = nn.Parameter(torch.randn_like(self.A_log))
        del self.x_proj, self.dt_proj

    def _recomputes(self) -> bool:
        return False

    def _select(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return torch.zeros_like(u), self.B, self.C, self.delta_bias


def build(name: str, d_model: int, device: str, **options: Any) -> MambaLM:
    model = training.two_layers(VOCABULARY, d_model, device, **options)
    if name == "fixed":
        for layer in model.backbone.layers:
            layer.mixer = FixedMamba(d_model, device=device, **options)
    return model


@dataclass
class Run:
    models: dict[str, MambaLM]
    history: pd.DataFrame  # model, step, loss, accuracy
    deltas: pd.DataFrame  # The rows of `learned_deltas`.
    seconds: float
    stopped_by: str  # "steps" or "seconds"


def train(
    models: dict[str, MambaLM],
    task: training.Task,
    learning_rate: float,
    steps: int,
    seconds: float,
    progress: bool = True,
) -> Run:
    trainers = {name: training.Trainer(model, task) for name, model in models.items()}
    history: list[dict[str, Any]] = []
    done, start, elapsed = 0, time.monotonic(), 0.0
    with training.progress_bar("selective copying", steps, progress) as bar:
        while done < steps and elapsed < seconds:
            count = min(math.ceil(steps / REPORTS), steps - done)
            # The clock steers the rate only when it is well ahead, so that most runs repeat.
            remaining = min(1 - done / steps, 2 * (1 - elapsed / seconds))
            for name, trainer in trainers.items():
                rate = learning_rate * min(1, 2 * remaining)
                history.append({"model": name, **trainer.train(count, rate)})
            done, elapsed = done + count, time.monotonic() - start
            bar.set_postfix({row["model"]: row["accuracy"] for row in history}, refresh=False)
            bar.update(count)
    deltas = pd.DataFrame(learned_deltas(models, task()[0]))
    stopped_by = "steps" if done == steps else "seconds"
    return Run(models, pd.DataFrame(history), deltas, elapsed, stopped_by)


@torch.no_grad()
def learned_deltas(models: Mapping[str, MambaLM], tokens: Tensor) -> Iterator[dict[str, Any]]:
    """Delta's mean and median over the channels, at each token of the batch's first sequence.

    `delta_selective` is the mean over the eighth of the channels that open most for data against
    noise, as judged on the batch's other sequences.
    """
    is_data, is_noise = tokens[1:] > MARKER, tokens[1:] == NOISE
    for name, model in models.items():
        with training.observed_deltas(model) as before_softplus:
            model(tokens)
        for layer, raw in enumerate(before_softplus):
            delta, others = F.softplus(raw[0]).cpu(), F.softplus(raw[1:]).mT
            contrast = others[is_data].mean(0) / others[is_noise].mean(0)
            chosen = contrast.topk(math.ceil(len(contrast) / 8)).indices.cpu()
            for position, token in enumerate(tokens[0].tolist()):
                yield {
                    "model": name,
                    "layer": layer,
                    "position": position,
                    "token": token,
                    "kind": {NOISE: "noise", MARKER: "marker"}.get(token, "data"),
                    "delta": delta[:, position].mean().item(),
                    "delta_median": delta[:, position].median().item(),
                    "delta_selective": delta[chosen, position].mean().item(),
                }


@torch.no_grad()
def channels_that_skip(model: MambaLM, tokens: Tensor) -> list[int]:
    """For each layer, how many channels open to five times their usual delta for every data token.

    The convolution may deliver a token up to three steps late.
    """
    with training.observed_deltas(model) as before_softplus:
        model(tokens[None])
    places = (tokens > MARKER).nonzero()[:, 0].tolist()
    counts = []
    for raw in before_softplus:
        delta = F.softplus(raw[0])  # (dim, L)
        opened = torch.stack([delta[:, t : t + 4].amax(1) for t in places]).amin(0)
        counts.append(int((opened > 5 * delta.median(1).values).sum()))
    return counts


@torch.no_grad()
def accuracy(model: MambaLM, task: training.Task, batches: int) -> float:
    """The share of answers that are right, on fresh sequences."""
    shares = []
    for _ in range(batches):
        tokens, answers = task()
        shares.append((model(tokens, last=answers.shape[1]).argmax(2) == answers).float().mean())
    return torch.stack(shares).mean().item()


def train_live(
    steps: int = 600,
    seconds: float = math.inf,
    control: bool = False,
    device: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Run:
    """A version for a CPU and half a minute: 3 tokens among 24. `control` adds the fixed model.

    Without a limit on `seconds`, what it learns does not depend on how busy the machine is.
    """
    device = device or training.default_device()
    torch.manual_seed(seed)
    names = ["selective", "fixed"] if control else ["selective"]
    models = {name: build(name, 32, device, d_state=4, dt_min=0.01, dt_max=0.5) for name in names}
    return train(models, functools.partial(draw, 32, 24, 3, device), 1e-2, steps, seconds, progress)


def main() -> None:
    s = training.parse(__doc__, FLAGS)
    if s.recall > s.length:
        raise SystemExit(f"recall must be at most length = {s.length}, got {s.recall}")
    torch.manual_seed(s.seed)
    models = {name: build(name, s.d_model, s.device) for name in ("selective", "fixed")}
    task = functools.partial(draw, s.batch, s.length, s.recall, s.device)
    run = train(models, task, s.learning_rate, s.steps, s.seconds)

    batches = math.ceil(s.samples / s.batch)
    used = {name: getattr(s, name) for name in [*FLAGS, "seed"]} | {
        "steps": run.history["step"].max(),
        "samples": batches * s.batch,
        "seconds": run.seconds,
        "stopped_by": run.stopped_by,
    }
    results = []
    for name, model in models.items():
        torch.manual_seed(s.seed + 1)  # The same sequences for both.
        results.append({"model": name, "accuracy": accuracy(model, task, batches), **used})
        print(f"{name}: {results[-1]['accuracy']:.2%} after {used['steps']} steps")
    tables = {"_training": run.history, "_delta": run.deltas}
    records = {suffix: table.to_dict("records") for suffix, table in tables.items()}
    training.save("selective_copying", {"": results, **records}, s)


if __name__ == "__main__":
    main()
