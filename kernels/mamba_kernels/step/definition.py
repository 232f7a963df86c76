"""One step as its equations read: discretize, advance the state, read out."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_kernels.selective.packing import read
from mamba_kernels.selective.precision import real_dtype


class Token(NamedTuple):
    """One token's tensors, with any strides. Each may have a head axis in front of dim."""

    state: Tensor  # (batch or pool, dim, N), overwritten
    x: Tensor  # (batch, dim)
    dt: Tensor  # (batch, dim)
    A: Tensor  # (dim, N)
    B: Tensor  # (batch, N) or (batch, groups, N)
    C: Tensor  # like B
    D: Tensor | None  # (dim,)
    z: Tensor | None  # (batch, dim)
    dt_bias: Tensor | None  # (dim,)
    indices: Tensor | None  # (batch,): rows of the pool


def definition(token: Token, softplus: bool) -> list[Tensor]:
    state, x, dt, A, B, C, D, z, dt_bias, indices = token
    if indices is not None:
        live = [
            row
            for row, index in enumerate(read_indices("state_batch_indices", indices, len(state)))
            if index >= 0
        ]
        rows = indices[live].to(state.device)
        picked, z = state[rows], None if z is None else z[live]
        own = Token(picked, x[live], dt[live], A, B[live], C[live], D, z, dt_bias, None)
        (stepped,) = definition(own, softplus)
        out = stepped.new_zeros(x.shape)
        out[live] = stepped
        state[rows] = picked
        return [out]

    dtype = real_dtype(token)
    pool = state if state.ndim == 4 else state[:, None]
    batch, heads, dim, N = pool.shape

    def for_each_channel(vector: Tensor) -> Tensor:
        return vector.to(dtype).reshape(batch, heads, dim, 1)

    def for_each_head(matrix: Tensor) -> Tensor:
        matrix = matrix.to(dtype) if matrix.ndim == 3 else matrix.to(dtype)[:, None]
        groups = matrix.shape[1]
        return matrix[:, :, None, None].expand(batch, groups, heads // groups, 1, N).flatten(1, 2)

    u, delta = for_each_channel(x), for_each_channel(dt)
    if dt_bias is not None:
        delta = delta + dt_bias[..., None]
    if softplus:
        delta = F.softplus(delta)
    # A copy, because autograd needs the old state after it is overwritten.
    h = torch.exp(delta * A) * pool.to(dtype, copy=True) + delta * u * for_each_head(B)
    y = (for_each_head(C) * h).sum(-1, keepdim=True)
    if D is not None:
        y = y + D[..., None] * u
    if z is not None:
        y = y * F.silu(for_each_channel(z))
    pool.copy_(h)
    return [y.reshape(x.shape).to(x.dtype).contiguous()]


def read_indices(name: str, indices: Tensor, pool: int) -> list[int]:
    values, seen = read(name, indices), set()
    for index in values:
        if index >= pool:
            raise IndexError(f"{name} must be less than the pool's {pool} rows, got {index}")
        if index >= 0 and index in seen:
            raise ValueError(f"{name} must not repeat a row, got {index} twice")
        seen.add(index)
    return values
