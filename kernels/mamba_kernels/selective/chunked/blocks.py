"""How the chunked scan lays out its tensors, and the way there and back.

The channels are cut into blocks, each within one group of B and one of C:

    tiles (a, h, g)       (batch, blocks, steps, N, width)
    u, delta, y           (batch, blocks, steps, 1, width)
    varying B, C          (batch, blocks, steps, N, 1)
    A, fixed B, C         (blocks, 1, N, width)

Channels come last, so that sums over N add whole rows. Time does not come first: PyTorch shares out
the outermost axis among threads, so each keeps the same blocks, in its own cache, whether an
operation covers one step or all of them.
"""

import math
from itertools import repeat

import torch
from torch import Tensor

from mamba_kernels.selective.inputs import Inputs

TIME, STATES = -3, -2
THREAD_SHARE = 2**15  # elements: PyTorch wakes one more thread for each such part of an operation
VECTOR = 8  # elements
NARROWEST_BLOCK = 64  # channels: shorter rows waste a CPU's vectors


class Blocks:
    """The rows of the batch that go through together, and the blocks of channels."""

    def __init__(self, inputs: Inputs) -> None:
        batch, dim, _ = inputs.u.shape
        self.rows = max(batch, 1)
        self.count = math.lcm(*(max(M.shape[1], 1) for M in (inputs.B, inputs.C) if M.ndim == 4))
        if inputs.u.is_cpu:
            threads = torch.get_num_threads()
            # More rows than it takes to keep every thread busy would only crowd the cache.
            turns = max(1, batch * inputs.A.numel() // (threads * THREAD_SHARE))
            self.rows = math.ceil(self.rows / turns)
            # Cut further until every thread can have as many blocks as the next.
            width = dim // self.count
            cuts = math.gcd(width, threads // math.gcd(threads, self.rows * self.count))
            self.count *= cuts if width >= cuts * NARROWEST_BLOCK else 1
        self.width = dim // self.count

    def state(self, x: Tensor) -> Tensor:
        """A view of (..., dim, N) as one step of a tile."""
        return x.unflatten(-2, (self.count, 1, self.width)).mT

    def matrix(self, x: Tensor) -> Tensor:
        """A, B or C, or a (dim, 1) parameter, from the shape that it came in."""
        if x.ndim == 2:
            return self.state(x).contiguous()
        return x.mT.repeat_interleave(self.count // max(x.shape[1], 1), dim=1)[..., None]

    def load(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy of a (batch, dim, steps) tensor."""
        batch, _, steps = x.shape
        if self._is_slow_to_transpose(x, steps):
            x = _transposed(x.contiguous().to(dtype), batch * self.count, self.width)
        else:
            x = self.state(x).to(dtype, memory_format=torch.contiguous_format, copy=True)
        return x.view(batch, self.count, steps, 1, self.width)

    def unload(self, values: Tensor, like: Tensor) -> Tensor:
        """Back to (batch, dim, steps), to be combined with a part of `like`. May be a view."""
        batch, blocks, steps, _, width = values.shape
        if self._is_slow_to_transpose(like, steps):
            return _transposed(values, batch * blocks, steps).view(batch, blocks * width, steps)
        return values.movedim(TIME, 1).reshape(batch, steps, blocks * width).mT

    def _is_slow_to_transpose(self, x: Tensor, steps: int) -> bool:
        return x.is_cpu and x.stride(2) == 1 and min(steps, self.width) >= VECTOR


def as_given(dmatrix: Tensor, like: Tensor) -> Tensor:
    """The derivative of what `Blocks.matrix` made of `like`, in the shape of `like`."""
    if dmatrix.ndim == 4:
        return dmatrix.mT.reshape(like.shape)
    groups = max(like.shape[1], 1)
    dmatrix = dmatrix[..., 0].unflatten(1, (groups, dmatrix.shape[1] // groups)).sum(2).mT
    if dmatrix.is_complex():
        return torch.stack([dmatrix.real, -dmatrix.imag], dim=-1).flatten(-2)
    return dmatrix


def in_chunks(length: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Views of the tensors for each chunk of this length. Each has the whole of a fixed B or C."""
    parts = (repeat(x) if x.ndim == 4 else x.split(length, TIME) for x in tensors)
    return list(zip(*parts, strict=False))


def _transposed(x: Tensor, count: int, rows: int) -> Tensor:
    """Transpose each of the `count` matrices of `rows` rows that x is in memory.

    On a CPU `mT.contiguous()` moves one number at a time. A channel shuffle of a channels-last
    image is the same thing, done to each pixel with vectors, and several times faster.
    """
    image = x.view(1, count, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(image, rows).permute(0, 2, 3, 1).contiguous()
