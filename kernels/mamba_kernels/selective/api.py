"""The public `selective_scan`: check the arguments, choose a method, run it."""

from typing import Any

from torch import Tensor

from mamba_kernels._runtime.checks import check_choice, check_flag
from mamba_kernels.scans.api import METHODS
from mamba_kernels.selective.checks import check_inputs
from mamba_kernels.selective.definition import definition
from mamba_kernels.selective.inputs import Inputs, Options, Wanted
from mamba_kernels.selective.ops import SELECTIVE_SCAN

RULES = ("mamba", "zoh")


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    rule: str = "mamba",
    method: str = "auto",
) -> Any:
    """Mamba's selective scan. The first ten arguments are those of mamba-ssm's `selective_scan_fn`.

    For each channel, with a state h of N numbers:

        delta  = softplus(delta + delta_bias)
        h[t]   = exp(delta[t] * A) * h[t-1] + delta[t] * B[t] * u[t]
        y[t]   = sum(C[t] * h[t]) + D * u[t]
        out[t] = y[t] * silu(z[t])

    Sizes may be anything from 0, strides anything, and fp16, bf16, fp32 and float64 may be mixed.
    Arithmetic is in fp32, or in float64 if any input is, with or without autocast. No input is
    modified, and every floating-point one is differentiable.

    Args:
        u: The input, (batch, dim, L).
        delta: The step sizes, (batch, dim, L).
        A: The diagonal state matrix of each channel, (dim, N). If it is complex, the sum over N
            becomes twice its real part.
        B: Fixed (dim, N), varying (batch, N, L), or grouped (batch, G, N, L), where channel d reads
            group d // (dim / G). With a complex A, a fixed B may be complex, and a varying one is
            real with a last axis of 2L, real and imaginary parts alternating.
        C: Like B, in a form and with groups of its own.
        D: The skip connection, (dim,).
        z: The gate, (batch, dim, L).
        delta_bias: Added to delta, (dim,).
        delta_softplus: Whether to apply softplus to delta, after the bias.
        return_last_state: Whether to return the last state too.
        initial_state: The state before the first step, (batch, dim, N). Zero by default.
        cu_seqlens: Offsets [0, ..., L] of sequences packed along L, int32 or int64. Batch must be
            1, and the states have a row for each sequence, empty ones included. Offsets on the CPU
            are checked, wherever u is. The fused kernel leaves offsets on a GPU unread by the
            host, and answers malformed ones with NaN in every result that they bear on; the other
            methods wait for the GPU, and check them.
        rule: `"mamba"`, as above, or `"zoh"`, the exact zero-order hold, which has
            (exp(delta * A) - 1) / A * B in place of delta * B.
        method: `"triton"` is the fused kernel, or for a complex A chunks over the Triton `scan`.
            It needs a GPU or `TRITON_INTERPRET=1`, and refuses float64. `"chunked"` is plain
            PyTorch. Both recompute the states in backward, and raise on a second or forward-mode
            derivative. `"auto"` takes the first on a GPU that can run it, else the second; and in
            forward mode it makes all the gates.
            `"sequential"`, `"blelloch"` and `"heinsen"` hand all the (batch, dim, N, L) gates
            to that method of `scan`, and have every derivative.

    Returns:
        `out`, (batch, dim, L) in u's dtype; or `(out, last_state)`, where the state is
        (batch, dim, N), at least fp32, and complex if A is.
    """
    check_choice("rule", rule, RULES)
    check_choice("method", method, METHODS)
    softplus = check_flag("delta_softplus", delta_softplus)
    return_last_state = check_flag("return_last_state", return_last_state)
    inputs = Inputs(u, delta, A, B, C, D, z, delta_bias, initial_state, cu_seqlens)
    if method in ("auto", "triton", "chunked"):
        options, wanted = Options(softplus, rule, method), Wanted(False, return_last_state)
        out, last_state, _ = SELECTIVE_SCAN(inputs, options, wanted)
    else:
        out, last_state = definition(check_inputs(*inputs), softplus, rule, method)
    return (out, last_state) if return_last_state else out


selective_scan_fn = selective_scan
