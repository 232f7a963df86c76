"""One step of the selective scan, for decoding: `selective_state_update`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_kernels._runtime.checks import check_shape, check_tensor
from mamba_kernels._runtime.devices import prefers_triton
from mamba_kernels._runtime.shortcuts import below_autograd, is_differentiating
from mamba_kernels.selective.autograd import entry_point
from mamba_kernels.selective.checks import check_flag, check_indices, check_real
from mamba_kernels.selective.ops import LIBRARY, TAGS
from mamba_kernels.selective.packing import send
from mamba_kernels.selective.precision import real_dtype


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Take one step of `selective_scan`, overwriting `state`, as mamba-ssm's function does.

    On a GPU this is one Triton kernel, which can be compiled and captured in a CUDA graph. It is
    plain PyTorch elsewhere, in float64, and whenever a gradient may be wanted, so that gradients
    flow through the output and the state: decode under `torch.no_grad()`.

    The state may have a head axis, (batch, heads, dim, N). Then x, dt and z have one after their
    batch, A, D and dt_bias have one in front, and B and C may be (batch, G, N), where head k reads
    group k // (heads / G).

    Args:
        state: (batch, dim, N), or (pool, dim, N) with `state_batch_indices`. Any real dtype and
            strides. Overwritten with the next state.
        x: The input, (batch, dim).
        dt: The step size, (batch, dim).
        A: (dim, N), real.
        B: (batch, N).
        C: (batch, N).
        D: The skip connection, (dim,).
        z: The gate, (batch, dim).
        dt_bias: Added to dt, (dim,).
        dt_softplus: Whether to apply softplus to dt, after the bias.
        state_batch_indices: The row of the pool for each row of x, (batch,), int32 or int64. A
            negative index gives zero output and changes no state. An index past the pool, or one
            that repeats, raises if the indices are on the CPU. The Triton kernel leaves indices on
            a GPU unread by the host: such rows get NaN output, and change no state.

    Returns:
        The output, with the shape and dtype of x.
    """
    softplus = check_flag("dt_softplus", dt_softplus)
    tensors = (state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices)
    _check_step(*tensors)
    return entry_point(UPDATE, _run_with_autograd)(*tensors, softplus)


def _step_in_pytorch(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    indices: Tensor | None,
    softplus: bool,
) -> Tensor:
    if indices is not None:
        live = [row for row, index in enumerate(_read_indices(indices, len(state))) if index >= 0]
        rows = indices[live].to(state.device)
        picked, z = state[rows], None if z is None else z[live]
        out = x.new_zeros(x.shape)
        out[live] = _step_in_pytorch(
            picked, x[live], dt[live], A, B[live], C[live], D, z, dt_bias, None, softplus
        )
        state[rows] = picked
        return out

    dtype = real_dtype((state, x, dt, A, B, C, D, z, dt_bias))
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
    return y.reshape(x.shape).to(x.dtype).contiguous()


def _run(*arguments: Any) -> Tensor:
    *tensors, indices, softplus = arguments
    state, x, dt, A, B, C, D, z, dt_bias = tensors
    fits_kernel = real_dtype(tensors) == torch.float32 and state.numel() != 0 and x.numel() != 0
    if not (prefers_triton(state.device) and fits_kernel):
        return _step_in_pytorch(*arguments)

    from mamba_kernels.step import fused as step_kernel

    if indices is not None and indices.is_cpu:
        indices = send("state_batch_indices", _read_indices(indices, len(state)), indices, state)
    out = step_kernel.launch(state, x, dt, A, B, C, D, z, dt_bias, indices, softplus)
    torch.autograd.graph.increment_version(state)  # PyTorch did not see the kernel's write.
    return out


def _read_indices(indices: Tensor, pool: int) -> list[int]:
    values, seen = indices.tolist(), set()
    for index in values:
        if index >= pool:
            raise IndexError(
                f"state_batch_indices must be less than the pool's {pool} rows, got {index}"
            )
        if index >= 0 and index in seen:
            raise ValueError(f"state_batch_indices must not repeat a row, got {index} twice")
        seen.add(index)
    return values


def _check_step(*tensors: Any) -> None:
    state, x, dt, A, B, C, D, z, dt_bias, indices = tensors
    check_tensor("state", state)
    device, shape = state.device, state.shape
    if len(shape) not in (3, 4):
        raise ValueError(
            f"state must have shape (batch, dim, N) or (batch, heads, dim, N), got {tuple(shape)}"
        )
    for size, stride in zip(shape, state.stride(), strict=True):
        if stride == 0 and size > 1 and state.numel() != 0:
            raise ValueError(
                "state must own every element, since it is overwritten, got an expanded tensor "
                f"with strides {state.stride()}: pass a clone"
            )
    batch, heads, dim, N = shape[0], shape[1] if len(shape) == 4 else 1, shape[-2], shape[-1]
    if indices is not None:
        check_indices("state_batch_indices", indices, device)
        check_tensor("x", x, device)
        check_shape("state_batch_indices", indices, x.shape[:1], "(batch,)")
        batch = indices.shape[0]

    def check(name: str, value: Tensor, before: tuple, after: tuple, meaning: str) -> None:
        """A head axis of length 1 may be left out or put in, for each argument on its own."""
        has_heads = len(shape) == 4
        if heads == 1 and isinstance(value, Tensor):
            has_heads = value.ndim > len(before) + len(after)
        if has_heads:
            before, meaning = (*before, heads), meaning.replace("dim", "heads, dim")
        check_real(name, value, device, (*before, *after), meaning)

    check("x", x, (batch,), (dim,), "(batch, dim)")
    check("dt", dt, (batch,), (dim,), "(batch, dim)")
    check("A", A, (), (dim, N), "(dim, N)")
    if D is not None:
        check("D", D, (), (dim,), "(dim,)")
    if z is not None:
        check("z", z, (batch,), (dim,), "(batch, dim)")
    if dt_bias is not None:
        check("dt_bias", dt_bias, (), (dim,), "(dim,)")
    for name, matrix in (("B", B), ("C", C)):
        check_tensor(name, matrix, device)
        if matrix.ndim != 3:
            check_shape(name, matrix, (batch, N), "(batch, N)")
            continue
        groups = matrix.shape[1]
        check_shape(name, matrix, (batch, groups, N), "(batch, groups, N)")
        if groups == 0 or heads % groups != 0:
            raise ValueError(
                f"{name} must have a number of groups that divides heads = {heads}, got {groups}"
            )


LIBRARY.define(
    "selective_state_update(Tensor(a!) state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, "
    "Tensor? D, Tensor? z, Tensor? dt_bias, Tensor? indices, bool softplus) -> Tensor",
    tags=TAGS,
)
UPDATE = torch.ops.mamba_kernels.selective_state_update.default


def _run_with_autograd(*arguments: Any) -> Tensor:
    if is_differentiating(*arguments):
        return _step_in_pytorch(*arguments)
    return below_autograd(UPDATE, *arguments)


LIBRARY.impl(UPDATE, _run, "CompositeExplicitAutograd")
LIBRARY.impl(UPDATE, _run_with_autograd, "Autograd")
LIBRARY.impl(UPDATE, _step_in_pytorch, "FuncTorchBatched")
torch.library.register_fake(UPDATE, lambda state, x, *_: x.new_empty(x.shape), lib=LIBRARY)
