"""The selective scan's argument checks. They read no values, so they never wait for a GPU."""

import torch
from torch import Tensor

from mamba_kernels._runtime.checks import (
    check_choice,
    check_indices,
    check_real,
    check_shape,
    check_tensor,
)
from mamba_kernels.selective.inputs import Inputs
from mamba_kernels.selective.precision import real_dtype


def check_inputs(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Inputs:
    """Raise unless the arguments fit together. A (batch, N, L) B or C gains an axis of groups."""
    check_tensor("u", u)
    device, shape = u.device, u.shape
    check_tensor("A", A, device, allow_complex=True)
    _check_u_against_A(shape, A.shape)
    batch, dim, L = shape
    N, is_complex = A.shape[1], A.is_complex()

    check_real("delta", delta, device, shape, "(batch, dim, L)")
    B = _check_matrix("B", B, device, batch, dim, N, L, is_complex)
    C = _check_matrix("C", C, device, batch, dim, N, L, is_complex)
    if D is not None:
        check_real("D", D, device, (dim,), "(dim,)")
    if z is not None:
        check_real("z", z, device, shape, "(batch, dim, L)")
    if delta_bias is not None:
        check_real("delta_bias", delta_bias, device, (dim,), "(dim,)")

    sequences, meaning = batch, "(batch, dim, N)"
    if cu_seqlens is not None:
        _check_offsets(cu_seqlens, u)
        sequences, meaning = cu_seqlens.shape[0] - 1, "(sequences, dim, N)"
    if initial_state is not None:
        check_tensor("initial_state", initial_state, device, allow_complex=is_complex)
        check_shape("initial_state", initial_state, (sequences, dim, N), meaning)
    return Inputs(u, delta, A, B, C, D, z, delta_bias, initial_state, cu_seqlens)


def check_method(method: str, inputs: Inputs) -> None:
    check_choice("method", method, ("auto", "chunked", "triton"))
    for name, tensor in zip(Inputs._fields, inputs, strict=True):
        if method == "triton" and tensor is not None and real_dtype([tensor]) == torch.float64:
            raise TypeError(
                f"{name} must have at most single precision for method='triton', which "
                f"computes in fp32, got {tensor.dtype}; method='auto' keeps float64"
            )


def _check_u_against_A(u: torch.Size, A: torch.Size) -> None:
    if len(u) != 3:
        raise ValueError(f"u must have shape (batch, dim, L), got {tuple(u)}")
    if len(A) != 2:
        raise ValueError(f"A must have shape (dim, N) with dim = {u[1]}, got {tuple(A)}")
    if u[1] == A[0]:
        return
    if u[2] == A[0]:
        raise ValueError(
            f"u must have shape (batch, dim, L) with dim = {A[0]} as in A, got {tuple(u)}, which "
            "looks like (batch, L, dim): pass u.transpose(1, 2), and likewise delta, z, B and C"
        )
    raise ValueError(f"A must have shape (dim, N) with dim = {u[1]} as in u, got {tuple(A)}")


def _check_matrix(
    name: str,
    matrix: Tensor,
    device: torch.device,
    batch: int,
    dim: int,
    N: int,
    L: int,
    is_complex: bool,
) -> Tensor:
    check_tensor(name, matrix, device, allow_complex=is_complex)
    shape = matrix.shape
    if len(shape) == 2 and shape == (dim, N):
        return matrix

    length, letters = (2 * L, "2L") if is_complex else (L, "L")
    if is_complex and len(shape) > 2 and matrix.is_complex():
        raise TypeError(
            f"a varying {name} must be real with a last axis of 2L, got {matrix.dtype}: "
            f"pass torch.view_as_real({name}).flatten(-2)"
        )
    if len(shape) == 3 and shape == (batch, N, length):
        return matrix.unsqueeze(1)
    if len(shape) == 4 and (shape[0], shape[2], shape[3]) == (batch, N, length):
        if shape[1] == 0 or dim % shape[1] != 0:
            raise ValueError(
                f"{name} must have a number of groups that divides dim = {dim}, "
                f"got {shape[1]} in shape {tuple(shape)}"
            )
        return matrix
    advice = f": pass {name}.transpose(1, 2)" if shape == (batch, length, N) else ""
    raise ValueError(
        f"{name} must have shape (dim, N) = {(dim, N)}, (batch, N, {letters}) = "
        f"{(batch, N, length)} or (batch, groups, N, {letters}), got {tuple(shape)}{advice}"
    )


def _check_offsets(cu_seqlens: Tensor, u: Tensor) -> None:
    check_indices("cu_seqlens", cu_seqlens, u.device)
    batch, _, L = u.shape
    if batch != 1:
        raise ValueError(f"u must have batch 1 when cu_seqlens packs it, got {tuple(u.shape)}")
    count = cu_seqlens.shape[0]
    if count == 0 or (count == 1 and L != 0):
        raise ValueError(f"cu_seqlens must hold offsets from 0 to L = {L}, got {count} of them")
