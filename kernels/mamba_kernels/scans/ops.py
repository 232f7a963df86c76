"""The scan's two operators. The second is the fused kernel for its gradients."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual

from mamba_kernels._runtime import devices
from mamba_kernels._runtime.batching import in_front
from mamba_kernels._runtime.operator import Operator
from mamba_kernels._runtime.plans import Tensors
from mamba_kernels._runtime.recording import Recording
from mamba_kernels.scans import derivatives
from mamba_kernels.scans.definition import (
    ALGORITHMS,
    Scan,
    definition,
    fastest,
    solve,
    states_dtype,
)


class Solved(NamedTuple):
    """A scan's gates and states, and the gradient of its states."""

    a: Tensor
    h0: Tensor | None
    h: Tensor
    dh: Tensor
    dim: int
    reverse: bool


def _allocate(scan: Scan) -> Tensors:
    return [torch.empty_like(scan.b, dtype=states_dtype(scan))]


def _record(record: Recording, scan: Scan) -> Tensors | None:
    if not devices.uses_kernels(scan.method, record.device) or scan.b.numel() == 0:
        return None
    from mamba_kernels.scans.fused.passes import record_forward

    return record_forward(record, scan.dim, scan.reverse, states_dtype(scan))


def _run(scan: Scan) -> Tensors:
    (h,), algorithm = _allocate(scan), ALGORITHMS.get(scan.method) or fastest(scan.b, scan.dim)
    return [h.copy_(solve(algorithm, scan))]


def _scan(method: str, a: Tensor, b: Tensor, h0: Tensor | None, dim: int, reverse: bool) -> Tensor:
    return SCAN(Scan(a, b, h0, dim, reverse, method))[0]


def _backward(kept: Tensors, options: tuple, needed: tuple, dh: Tensor) -> Tensors:
    (a, h0, h), (dim, reverse, method) = kept, options
    if devices.uses_kernels(method, h.device):
        da, db = SCAN_BACKWARD(Solved(a, h0, h, dh, dim, reverse))
    else:
        da, db = derivatives.gradients(partial(_scan, method), a, h0, h, dh, dim, reverse)
    return da, db, derivatives.initial_gradient(a, db, dim, reverse) if needed[2] else None


def _forward_mode(scan: Scan) -> Tensors:
    """By the product rule, dh[t] = a[t] dh[t-1] + (da[t] h[t-1] + db[t])."""
    a, b, h0, dim, reverse, method = scan
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (a, b, h0)):
        return definition(scan)  # Below, the backward would keep a and h without their tangents.
    (a, da), (b, db) = unpack_dual(a, level=0), unpack_dual(b, level=0)
    h0, dh0 = (None, None) if h0 is None else unpack_dual(h0, level=0)
    h = _scan(method, a, b, h0, dim, reverse)
    tokens = torch.zeros_like(h) if da is None else da * derivatives.delayed(h, h0, dim, reverse)
    dh = _scan(method, a, tokens if db is None else tokens + db, dh0, dim, reverse)
    return [make_dual(h, dh.to(h.dtype), level=0)]


def _as_rows(operator: Operator, size: int, axes: tuple, flat: tuple) -> tuple[Tensors, list[int]]:
    """Under vmap, the mapped axis is just more rows."""
    pairs = zip(flat, axes, strict=True)
    moved = [in_front(x, axis, size) if isinstance(x, Tensor) else x for x, axis in pairs]
    moved[operator.schema.names.index("dim")] += 1
    return operator(*operator.schema.nest(tuple(moved))), [0] * len(operator.results)


def _backward_definition(solved: Solved) -> Tensors:
    return [x.to(solved.h.dtype) for x in derivatives.gradients(partial(_scan, "auto"), *solved)]


def _record_backward(record: Recording, solved: Solved) -> Tensors | None:
    if not devices.uses_kernels("triton", record.device) or solved.h.numel() == 0:
        return None
    from mamba_kernels.scans.fused.passes import record_backward

    return record_backward(record, solved.dim, solved.reverse)


SCAN = Operator(
    "scan",
    results=("h",),
    definition=definition,
    allocate=_allocate,
    record=_record,
    flops=lambda scan: 2 * scan.b.numel(),
    run=_run,
    keeps=("a", "h0", "h"),
    backward=_backward,
    forward_mode=_forward_mode,
    batched=_as_rows,
)
SCAN_BACKWARD = Operator(
    "scan_backward",
    results=("da", "db"),
    definition=_backward_definition,
    allocate=lambda solved: (torch.empty_like(solved.h), torch.empty_like(solved.h)),
    record=_record_backward,
    flops=lambda solved: 3 * solved.h.numel(),
    batched=_as_rows,
)
