"""The shipped fused kernels, made to follow a plan other than the one their rule would choose."""

from torch import Tensor

from mamba_kernels._runtime.sizes import ceil_div
from mamba_kernels.selective.checks import check_inputs
from mamba_kernels.selective.fused.arguments import CHUNK
from mamba_kernels.selective.fused.plan import Plan, Tile


def plan(tile: Tile, length: int, segments: int = 1) -> Plan:
    return Plan(tile, ceil_div(length, segments * CHUNK) * CHUNK)


def run(inputs: dict[str, Tensor], forward: Plan, backward: Plan | None = None) -> object:
    """The forward pass of `mamba_inputs`, and the backward if it has a plan."""
    from mamba_kernels.selective.fused import passes

    checked = check_inputs(*inputs.values())
    if backward is None:
        return passes.forward(checked, True, "mamba", False, forward)[0]
    out, _, saved = passes.forward(checked, True, "mamba", True, forward)
    # Any noise of the right shape serves as the output's gradient.
    return out, passes.backward(checked, True, "mamba", saved, inputs["z"], None, False, backward)
