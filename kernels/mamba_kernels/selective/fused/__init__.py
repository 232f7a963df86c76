"""The hardware-aware selective scan. Triton is imported when a kernel is first wanted.

To read it, start from equations.py, then forward_kernels.py and backward_kernels.py.
"""

import functools
import importlib
from typing import Any

from torch import Tensor

from mamba_kernels.selective.inputs import Gradients, Inputs

from .arguments import saved_shape
from .plan import MOST_STATES

__all__ = ["backward", "forward", "load_passes", "saved_shape"]


@functools.cache
def load_passes(many_states: bool = False) -> Any:
    return importlib.import_module(".many_states" if many_states else ".passes", __name__)


def forward(inputs: Inputs, softplus: bool, rule: str, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the last states and, if `save`, the sparse states that `backward` needs."""
    passes = load_passes(inputs.A.shape[1] > MOST_STATES)
    out, last_state, saved = passes.forward(inputs, softplus, rule, save)
    return out, last_state, saved if save else last_state.new_empty(0)


def backward(
    inputs: Inputs,
    softplus: bool,
    rule: str,
    saved: Tensor,
    dout: Tensor,
    dlast_state: Tensor | None,
    recompute_out: bool,
) -> tuple[Gradients, Tensor | None]:
    """Every gradient, and the output again if `recompute_out`."""
    passes = load_passes(inputs.A.shape[1] > MOST_STATES)
    return passes.backward(inputs, softplus, rule, saved, dout, dlast_state, recompute_out)
