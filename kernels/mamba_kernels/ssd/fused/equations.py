"""Mamba-2's equations, on one chunk: Q steps of some channels of one head.

x is (Q, channels), B and C are (Q, N), and the state h is (N, channels). `logs` is the running sum
of log2 of the decays since the chunk began, and `total` is its last value.
"""

import triton
import triton.language as tl


@triton.jit
def decay(later: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """What is left between two steps. `logs` is wider than the inputs, so digits are to spare."""
    return tl.exp2((later - earlier).to(tl.float32))


@triton.jit
def causal(in_order: tl.tensor, later: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """The decay between each pair of steps, or zero if that would be back in time."""
    return tl.exp2(tl.where(in_order, (later - earlier).to(tl.float32), -float("inf")))


@triton.jit
def decays(
    dt: tl.tensor, logs: tl.tensor, total: tl.tensor, BACKWARD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights from step to step, from the state to each step, and from each to the state.

    Gradients take the same paths the other way, so for them these are transposed.
    """
    t = tl.arange(0, dt.shape[0])
    from_start, to_end = decay(logs, 0.0), decay(total, logs) * dt
    if BACKWARD:
        between = causal(t >= t[:, None], logs, logs[:, None]) * dt[:, None]
        read, write = to_end, from_start
    else:
        between = causal(t[:, None] >= t, logs[:, None], logs) * dt
        read, write = from_start, to_end
    return between, read, write


@triton.jit
def read_out(
    h: tl.tensor, x: tl.tensor, B: tl.tensor, C: tl.tensor, between: tl.tensor, read: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """y: masked attention inside the chunk, plus what is left of the state from before it."""
    scores = product(C, tl.trans(B), None, K) * between
    carried = product(C, h, None, K) * read[:, None]
    return product(scores, x, carried, K)


@triton.jit
def advance(
    h: tl.tensor, x: tl.tensor, B: tl.tensor, write: tl.tensor, total: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """The state after the chunk: what is left of h, plus what is left of each step's x B."""
    return product(tl.trans(B), x * write[:, None], h * decay(total, 0.0), K, K.fine)


@triton.jit
def product(
    a: tl.tensor, b: tl.tensor, plus: tl.tensor, K: tl.constexpr, FINE: tl.constexpr = False
) -> tl.tensor:
    """a @ b + plus, in fp32, from operands that are as precise as the scan's inputs.

    If FINE, a second product in half precision adds what rounding took from b.
    """
    if K.precision == "bf16":
        a, rounded = a.to(tl.bfloat16), b.to(tl.bfloat16)
        total = tl.dot(a, rounded, plus)
        return tl.dot(a, (b - rounded).to(tl.bfloat16), total) if FINE else total
    elif K.precision == "fp16":
        a, a_unit = as_fp16(a)
        rounded, b_unit = as_fp16(b)
        unit = a_unit * b_unit
        total = tl.dot(a, rounded, None if plus is None else plus * (1.0 / unit))
        if FINE:
            total = tl.dot(a, (b * (1.0 / b_unit) - rounded).to(tl.float16), total)
        return total * unit
    elif a.shape[1] > K.depth:
        # A thread loads all its operands before it starts, so a long sum would spill registers.
        PARTS: tl.constexpr = a.shape[1] // K.depth
        a = tl.permute(tl.reshape(a.to(tl.float32), [a.shape[0], PARTS, K.depth]), [1, 0, 2])
        b = tl.reshape(b.to(tl.float32), [PARTS, K.depth, b.shape[1]])
        total = tl.sum(tl.dot(a, b, input_precision=K.precision), 0)
        return total if plus is None else total + plus
    else:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), plus, input_precision=K.precision)


@triton.jit
def as_fp16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x in a unit that makes its largest number 2^15, since fp16 ends at 2^16; and that unit."""
    if x.dtype == tl.float16:
        return x, 1.0
    else:
        unit = tl.maximum(tl.max(tl.abs(x)), 2.0**-24) * 2.0**-15
        return (x * (1.0 / unit)).to(tl.float16), unit
