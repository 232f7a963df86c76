"""The scan as PyTorch operators, so that autograd, vmap, compile and export see one step.

A traced Python loop would fix the length; an operator leaves it free.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mamba_kernels._runtime.recording import play
from mamba_kernels._runtime.shortcuts import (
    BareFunction,
    below_autograd,
    is_differentiating,
    is_watched,
    shortcut,
)
from mamba_kernels.scans import definition, derivatives

_library = torch.library.Library("mamba_kernels", "FRAGMENT")
_library.define("scan(Tensor a, Tensor b, Tensor? h0, int dim, bool reverse, str method) -> Tensor")
_library.define(
    "scan_backward(Tensor a, Tensor? h0, Tensor h, Tensor dh, int dim, bool reverse)"
    " -> (Tensor, Tensor)"
)
scan_operator = torch.ops.mamba_kernels.scan.default
backward_operator = torch.ops.mamba_kernels.scan_backward.default


def _triton_backward(
    a: Tensor, h0: Tensor | None, h: Tensor, dh: Tensor, dim: int, reverse: bool
) -> tuple[Tensor, Tensor]:
    da, db = play(definition.triton_launch().backward, (a, h0, h, dh), dim, reverse)
    return da, db


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, h0, ctx.dim, ctx.reverse, ctx.method = inputs
    ctx.save_for_backward(a, h0, output)
    ctx.b_is_complex = b.is_complex()


def _backward(ctx: Any, dh: Tensor) -> tuple[Tensor | None, ...]:
    a, h0, h = ctx.saved_tensors
    dim, reverse, method = ctx.dim, ctx.reverse, ctx.method
    # The fused kernel is a dead end for autograd, so it is only for first derivatives.
    if method == "triton" and not torch.is_grad_enabled() and not _transforming():
        tensors, record = (a, h0, h, dh), definition.triton_launch().backward
        run = None if is_watched() else shortcut(record, tensors, dim, reverse)
        da, db = backward_operator(*tensors, dim, reverse) if run is None else run(tensors)
    else:
        da, db = derivatives.gradients(
            lambda *arguments: differentiable_scan(*arguments, method), a, h0, h, dh, dim, reverse
        )
    dh0 = None
    if h0 is not None and ctx.needs_input_grad[2]:
        dh0 = derivatives.initial_gradient(a, db, dim, reverse)
        dh0 = dh0 if h0.is_complex() else dh0.real
    if h.is_complex():
        da, db = da if a.is_complex() else da.real, db if ctx.b_is_complex else db.real
    return da, db, dh0, None, None, None


def _batched(
    info: Any, axes: tuple, a: Tensor, b: Tensor, h0: Tensor | None, dim: int, *options: Any
) -> tuple[Tensor, int]:
    """Under vmap, the mapped axis is just more rows."""

    def in_front(x: Tensor, axis: int | None) -> Tensor:
        return x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)

    h0 = None if h0 is None else in_front(h0, axes[2])
    return differentiable_scan(in_front(a, axes[0]), in_front(b, axes[1]), h0, dim + 1, *options), 0


_library.impl("scan", definition.run, "CompositeExplicitAutograd")
_library.impl("scan_backward", _triton_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    scan_operator, lambda a, b, h0, *_: definition.empty_states(a, b, h0), lib=_library
)
torch.library.register_fake(
    backward_operator,
    lambda a, h0, h, *_: (torch.empty_like(h), torch.empty_like(h)),
    lib=_library,
)
torch.library.register_autograd(scan_operator, _backward, setup_context=_save, lib=_library)
torch.library.register_vmap(scan_operator, _batched, lib=_library)


class _TransformableScan(torch.autograd.Function):
    """The same operator for torch.func and forward mode, which register_autograd does not serve."""

    backward: Callable = staticmethod(_backward)
    vmap: Callable = staticmethod(_batched)

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return scan_operator(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _save(ctx, inputs, output)
        ctx.save_for_forward(inputs[0], inputs[2], output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        """By the product rule, dh[t] = a[t] dh[t-1] + (da[t] h[t-1] + db[t])."""
        a, h0, h = ctx.saved_tensors
        da, db, dh0 = tangents[:3]
        tokens = da * derivatives.delayed(h, h0, ctx.dim, ctx.reverse) + db
        return differentiable_scan(a, tokens, dh0, ctx.dim, ctx.reverse, ctx.method).to(h.dtype)


class _EagerScan(BareFunction):
    """The Triton scan without its operator."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        """The playback to run comes last."""
        (h,) = inputs[-1](inputs[:3])
        _save(ctx, inputs[:-1], h)
        return h

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> Any:
        return *_backward(ctx, dh), None


def _transforming() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _refuse_lost_tangents() -> None:
    """In two cases PyTorch would skip the forward-mode rule above, and silently give zeros."""
    if torch.compiler.is_compiling():
        raise NotImplementedError("scan has no forward-mode derivative under torch.compile")
    transforms = torch._C._functorch.get_interpreter_stack() or []
    if sum(each.key() == torch._C._functorch.TransformType.Jvp for each in transforms) > 1:
        raise NotImplementedError(
            "scan cannot nest forward mode inside forward mode; use torch.func.hessian, "
            "or jacrev for one of the two"
        )


def differentiable_scan(*inputs: Any) -> Tensor:
    """Takes (a, b, h0, dim, reverse, method), as `definition.run` does."""
    if inputs[-1] == "triton" and not is_watched():
        tensors, record = inputs[:3], definition.triton_launch().forward
        run = shortcut(record, tensors, *inputs[3:5], definition.states_dtype(*tensors))
        if run is not None:
            if is_differentiating(*tensors):
                return _EagerScan.apply(*inputs, run)
            return run(tensors)[0]
    if forward_ad._current_level >= 0:
        _refuse_lost_tangents()
    if torch.compiler.is_compiling():
        return scan_operator(*inputs)
    if _transforming():
        return _TransformableScan.apply(*inputs)
    if is_differentiating(*inputs):
        return scan_operator(*inputs)
    return below_autograd(scan_operator, *inputs)
