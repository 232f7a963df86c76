"""Decoding in plain PyTorch: convolve a few new steps after those in a state, and keep them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mamba_kernels.convolution.definition import Convolution, last_steps
from mamba_kernels.step.definition import read_indices


class Update(NamedTuple):
    """On one device, with any strides."""

    x: Tensor  # (batch, dim) or (batch, dim, L)
    state: Tensor  # (batch or pool, dim, at least W - 1), overwritten
    weight: Tensor  # (dim, W)
    bias: Tensor | None  # (dim,)
    cursors: Tensor | None  # (batch,): the state is a ring, and its next slot is this one
    indices: Tensor | None  # (batch,): rows of the pool


def advance(update: Update, convolve: Callable[[Convolution], Tensor]) -> Tensor:
    """The output, with x's shape. Autograd keeps only copies of the state that is overwritten."""
    x, state, weight, bias, cursors, indices = update
    if x.ndim == 2:
        return advance(update._replace(x=x[..., None]), convolve)[..., 0]
    if indices is not None:
        values = read_indices("conv_state_indices", indices, len(state))
        live = [row for row, index in enumerate(values) if index >= 0]
        picked, out = state[indices[live]], torch.zeros_like(x)
        own_cursors = None if cursors is None else cursors[live]
        out[live] = advance(Update(x[live], picked, weight, bias, own_cursors, None), convolve)
        state[indices[live]] = picked
        return out

    L, slots, new = x.shape[2], state.shape[2], x.to(state.dtype)
    if cursors is None or slots == 0:
        history = state.clone()
        after = last_steps(torch.cat([history, new], 2), slots)
    else:

        def ring(start: int, stop: int) -> Tensor:
            offsets = torch.arange(start, stop, device=x.device)
            return ((cursors[:, None, None] + offsets) % slots).expand(-1, x.shape[1], -1)

        kept, before = min(L, slots), state.clone()
        history = before.gather(2, ring(1 - weight.shape[1], 0))
        after = before.scatter(2, ring(L - kept, L), last_steps(new, kept))
    out = convolve(Convolution(x, weight, bias, history, None))
    state.copy_(after)
    return out
