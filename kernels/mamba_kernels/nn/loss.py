"""The next-token loss, and the mapping that carries it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mamba_kernels._runtime.private import register_container
from mamba_kernels.nn.checks import can_read, check_integers, check_tokens
from mamba_kernels.nn.projections import widen

IGNORED = -100  # A label that adds nothing to the loss.


class Output(dict):
    """`loss`, `logits` and `state`, where there is one: by key, by attribute or by position."""

    def __getattr__(self, name: str) -> Any:
        if name in ("loss", "logits", "state"):
            return self.get(name)
        raise AttributeError(f"Output has loss, logits and state, but no {name!r}")

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]


register_container(
    Output,
    lambda output: (list(output.values()), list(output)),
    lambda values, keys: Output(zip(keys, values, strict=True)),
    serialized_type_name="mamba_kernels.nn.loss.Output",
)


def next_token_loss(logits: Tensor, labels: Tensor, count: Tensor | int | None = None) -> Tensor:
    """Cross-entropy of each position against the next label: the mean, or the sum over `count`."""
    batch, L, vocab_size = logits.shape
    check_integers("labels", labels, (batch, L))
    if can_read(labels):
        check_tokens(f"labels other than {IGNORED}", labels[labels != IGNORED], vocab_size)
    # Shifting the labels spares a copy of the logits.
    targets = F.pad(labels.to(logits.device).long(), (0, 1), value=IGNORED)[:, 1:]
    reduction = "mean" if count is None else "sum"
    loss = F.cross_entropy(widen(logits).flatten(0, 1), targets.flatten(), reduction=reduction)
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
