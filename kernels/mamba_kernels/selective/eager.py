"""The fused scan for plain eager calls, with as little Python as possible.

Arguments are checked once for each signature, and then the recorded launches are played back
without the operators. Whatever is out of the ordinary is left to those.
"""

from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.recording import Recording
from mamba_kernels._runtime.shortcuts import is_differentiating, is_watched, shortcut
from mamba_kernels.selective import fused, ops
from mamba_kernels.selective.autograd import Differentiated
from mamba_kernels.selective.checks import check_inputs, choose_method
from mamba_kernels.selective.fused.plan import MOST_STATES


def forward(
    tensors: tuple[Any, ...], softplus: bool, rule: str, method: str, return_last_state: bool
) -> Any:
    """From `Inputs`, still unchecked, to what `selective_scan` returns; or None, if it cannot."""
    if method not in ("auto", "triton") or is_watched():
        return None
    save = is_differentiating(*tensors)
    run = shortcut(_record_forward, tensors, softplus, rule, method, return_last_state, save)
    if run is None:
        return None
    if save:
        return _EagerScan.apply((run, softplus, rule), *tensors)
    out, last_state, _ = run(tensors)
    return out if last_state is None else (out, last_state)


def _record_forward(
    record: Recording, softplus: bool, rule: str, method: str, last: bool, save: bool
) -> Any:
    inputs = check_inputs(*record.inputs)
    if not ops.is_fused(inputs, choose_method(method, inputs)):
        return None
    # These need Python in every call: to read the offsets, and to add up blocks of states.
    offsets = inputs.cu_seqlens
    if (offsets is not None and offsets.is_cpu) or inputs.A.shape[1] > MOST_STATES:
        return None
    out, last_state, saved = fused.load_passes().record_forward(record, softplus, rule, save)
    return out, last_state if last else None, saved


def _record_backward(record: Recording, softplus: bool, rule: str, ordered: bool) -> Any:
    """Checks again, since hooks and `.data =` can change what autograd has kept."""
    *given, saved, dout, _ = record.inputs
    inputs = check_inputs(*given)
    if saved.shape != fused.saved_shape(inputs) or dout.shape != inputs.u.shape:
        return None  # The operator says what is wrong.
    return fused.load_passes().record_backward(record, softplus, rule, False, ordered)[:-1]


class _EagerScan(Differentiated):
    @staticmethod
    def forward(ctx: Any, call: tuple, *tensors: Any) -> Any:
        run, *ctx.options = call
        out, last_state, saved = run(tensors)
        ctx.save_for_backward(*tensors, saved)
        ctx.set_materialize_grads(False)
        return out if last_state is None else (out, last_state)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlast_state: Tensor | None = None) -> Any:
        kept = ctx.saved_tensors
        tensors = *kept, torch.zeros_like(kept[0]) if dout is None else dout, dlast_state
        run = None
        if not torch.is_grad_enabled() and not is_watched():
            ordered = torch.are_deterministic_algorithms_enabled()
            run = shortcut(_record_backward, tensors, *ctx.options, ordered)
        gradients = _by_operator(tensors, *ctx.options) if run is None else run(tensors)
        return None, *gradients, None


def _by_operator(tensors: tuple[Any, ...], softplus: bool, rule: str) -> tuple[Any, ...]:
    *given, saved, dout, dlast_state = tensors
    inputs = check_inputs(*given)
    g, _ = ops.backward(inputs, softplus, rule, "triton", saved, dout, dlast_state, False)
    # The checks may have given B and C an axis of groups.
    return g._replace(B=g.B.view_as(given[3]), C=g.C.view_as(given[4]))
