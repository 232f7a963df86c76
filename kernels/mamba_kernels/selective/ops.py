"""The fused and chunked scans as two `torch.library` operators, a forward and a backward.

Compilers, `torch.export` and `torch.func` see each as one opaque step. `method` is "triton" or
"chunked". The operators take `Inputs` that `check_inputs` has passed, except that `cu_seqlens`
may still be on the CPU.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mamba_kernels.selective import batching, fused
from mamba_kernels.selective.autograd import Differentiated, entry_point, with_autograd
from mamba_kernels.selective.chunked import passes as chunked
from mamba_kernels.selective.inputs import Gradients, Inputs
from mamba_kernels.selective.packing import last_state_shape, offsets_for_kernel
from mamba_kernels.selective.precision import state_dtype

LIBRARY = torch.library.Library("mamba_kernels", "FRAGMENT")
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_ARGUMENTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
    "Tensor? delta_bias, Tensor? initial_state, Tensor? cu_seqlens, "
    "bool softplus, str rule, str method"
)
_TENSORS, _SHARED = len(Inputs._fields), len(Inputs._fields) + 3

LIBRARY.define(f"selective_scan({_ARGUMENTS}, bool save) -> (Tensor, Tensor, Tensor)", tags=TAGS)
# Returns the nine gradients and the output, with an empty tensor for each that is absent.
LIBRARY.define(
    f"selective_scan_backward({_ARGUMENTS}, Tensor saved, Tensor dout, Tensor? dlast_state, "
    f"bool recompute_out) -> ({', '.join(['Tensor'] * 10)})",
    tags=TAGS,
)
FORWARD = torch.ops.mamba_kernels.selective_scan.default
BACKWARD = torch.ops.mamba_kernels.selective_scan_backward.default


def forward(
    inputs: Inputs, softplus: bool, rule: str, method: str, save: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the last states and, if `save`, the states that `backward` needs.

    Differentiable whatever `save` is: autograd keeps saved states for itself.
    """
    return entry_point(FORWARD, _forward_with_autograd)(*inputs, softplus, rule, method, save)


def backward(
    inputs: Inputs,
    softplus: bool,
    rule: str,
    method: str,
    saved: Tensor,
    dout: Tensor,
    dlast_state: Tensor | None,
    recompute_out: bool,
) -> tuple[Gradients, Tensor | None]:
    """Every gradient, and the output again if `recompute_out`. Differentiating them raises."""
    results = entry_point(BACKWARD, _backward_with_autograd)(
        *inputs, softplus, rule, method, saved, dout, dlast_state, recompute_out
    )
    present: list[Any] = [None if inputs[i] is None else results[i] for i in range(9)]
    return Gradients(*present), results[9] if recompute_out else None


def is_fused(inputs: Inputs, method: str) -> bool:
    if method != "triton" or inputs.A.is_complex():
        return False
    return inputs.u.numel() != 0 and inputs.A.numel() != 0


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, (softplus, rule, method, save) = Inputs(*arguments[:_TENSORS]), arguments[_TENSORS:]
    if is_fused(inputs, method):
        return fused.forward(offsets_for_kernel(inputs), softplus, rule, save)
    return chunked.forward(inputs, softplus, rule, save, inner=method)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, (softplus, rule, method, *rest) = Inputs(*arguments[:_TENSORS]), arguments[_TENSORS:]
    saved, dout, dlast_state, recompute_out = rest
    expected = _saved_shape(inputs, method)
    if saved.shape != expected or dout.shape != inputs.u.shape:
        raise ValueError(
            f"saved and dout must have shapes {expected} and {tuple(inputs.u.shape)}, as from a "
            f"forward with save=True, got {tuple(saved.shape)} and {tuple(dout.shape)}"
        )
    if is_fused(inputs, method):
        gradients, out = fused.backward(offsets_for_kernel(inputs), softplus, rule, *rest)
    else:
        gradients, out = chunked.backward(
            inputs, softplus, rule, saved, dout, dlast_state, recompute_out, inner=method
        )
    return tuple(dout.new_empty(0) if result is None else result for result in (*gradients, out))


def _saved_shape(inputs: Inputs, method: str) -> tuple[int, ...]:
    return tuple((fused if is_fused(inputs, method) else chunked).saved_shape(inputs))


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, (_, _, method, save) = Inputs(*arguments[:_TENSORS]), arguments[_TENSORS:]
    u, dtype = inputs.u, state_dtype(inputs)
    last_state = u.new_empty(last_state_shape(inputs), dtype=dtype)
    saved = u.new_empty(_saved_shape(inputs, method) if save else (0,), dtype=dtype)
    return torch.empty_like(u), last_state, saved


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, (_, dout, _, recompute_out) = Inputs(*arguments[:_TENSORS]), arguments[_SHARED:]

    def gradient(name: str) -> Tensor:
        like = getattr(inputs, name)
        if like is None:
            return dout.new_empty(0)
        return torch.empty_like(like) if name in ("u", "delta", "z") else like.new_empty(like.shape)

    out = torch.empty_like(inputs.u) if recompute_out else dout.new_empty(0)
    return (*map(gradient, Gradients._fields), out)


class _SelectiveScan(Differentiated):
    @staticmethod
    def forward(ctx: Any, call: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        out, last_state, saved = call(*arguments[:_SHARED], True)
        ctx.save_for_backward(saved, *arguments[:_TENSORS])
        ctx.options = arguments[_TENSORS:_SHARED]
        ctx.set_materialize_grads(False)
        returned = saved if arguments[_SHARED] else saved.new_empty(0)
        ctx.mark_non_differentiable(returned)
        return out, last_state, returned

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlast_state: Tensor | None, _: None) -> Any:
        saved, *tensors = ctx.saved_tensors
        inputs, (softplus, rule, method) = Inputs(*tensors), ctx.options
        if dout is None:
            dout = torch.zeros_like(inputs.u)
        gradients, _out = backward(inputs, softplus, rule, method, saved, dout, dlast_state, False)
        return None, *gradients, None, None, None, None, None


class _SelectiveScanBackward(Differentiated):
    """Ties the gradients to every input, so that a second derivative raises and is never zero."""

    @staticmethod
    def forward(ctx: Any, call: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return call(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise NotImplementedError(
            'selective_scan has no second derivative by method "chunked" or "triton", which '
            '"auto" chooses between: pass method="sequential" or "blelloch"'
        )


_forward_with_autograd = partial(with_autograd, FORWARD, _SelectiveScan)
_backward_with_autograd = partial(with_autograd, BACKWARD, _SelectiveScanBackward)

for _operator, _run, _fake, _autograd, _vmap in (
    (FORWARD, _run_forward, _fake_forward, _forward_with_autograd, batching.vmap_forward),
    (BACKWARD, _run_backward, _fake_backward, _backward_with_autograd, batching.vmap_backward),
):
    LIBRARY.impl(_operator, _run, "CompositeExplicitAutograd")
    LIBRARY.impl(_operator, _autograd, "Autograd")
    torch.library.register_fake(_operator, _fake, lib=LIBRARY)
    torch.library.register_vmap(_operator, _vmap, lib=LIBRARY)
