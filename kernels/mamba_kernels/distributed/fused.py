"""A rank's summaries on a GPU, from the parts with which both scans split time among programs.

One launch summarises every piece of every sequence, and a small one joins each sequence's pieces.
Neither makes an output. Forward they read neither C nor z, and backward neither u nor B.
"""

import triton
import triton.language as tl

from mamba_kernels._runtime.plans import Tensors
from mamba_kernels._runtime.recording import Recording
from mamba_kernels.selective.fused import launcher, memory
from mamba_kernels.selective.fused.arguments import Operands, Sizes, Strided, Summaries
from mamba_kernels.selective.fused.backward_kernels import summarise_backward
from mamba_kernels.selective.fused.forward_kernels import UNSPECIALIZED, summarise_forward
from mamba_kernels.selective.fused.layout import for_each_state
from mamba_kernels.selective.fused.pieces import locate
from mamba_kernels.selective.fused.plan import plan_summary
from mamba_kernels.selective.inputs import Inputs, Options
from mamba_kernels.ssd import definition as ssd
from mamba_kernels.ssd.fused import memory as ssd_memory
from mamba_kernels.ssd.fused.equations import decay
from mamba_kernels.ssd.fused.passes import Pass
from mamba_kernels.ssd.fused.sweeps import my_work, summarise


@triton.jit(do_not_specialize=UNSPECIALIZED)
def selective_pieces_kernel(
    x: Operands, dout: Strided, summaries: Summaries,
    sizes: Sizes, sequences: tl.tensor, first_block: tl.tensor, blocks: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    piece = locate(x.offsets, sizes, sequences, first_block, blocks, K)
    if dout is None:
        summarise_forward(x, summaries, piece, K)
    else:
        summarise_backward(x, dout, summaries, piece, K)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def selective_join_kernel(
    x: Operands, decays: tl.tensor, states: tl.tensor, initial: tl.tensor, summaries: Summaries,
    BACKWARD: tl.constexpr,
    sizes: Sizes, sequences: tl.tensor, first_block: tl.tensor, blocks: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of each sequence's first piece go through all its pieces."""
    piece = locate(x.offsets, sizes, sequences, first_block, blocks, K)
    if piece.earlier == 0:
        rate, h = memory.load_rate(x.A, piece, K), memory.load_boundary(initial, piece, K)
        whole = tl.zeros_like(rate) + 1.0
        for i in tl.range(0, piece.later + 1, num_stages=4):
            other = piece.index + (piece.later - i if BACKWARD else i)
            elapsed = memory.load_per_channel(summaries.elapsed + other * piece.dim, piece)
            a = tl.exp2(for_each_state(elapsed, K) * rate)
            h = a * h + memory.load_state(summaries.state, other, piece, K)
            whole *= a
        memory.store_matrix(decays, piece.sequence, piece, whole, K)
        memory.store_matrix(states, piece.sequence, piece, h, K)


def record_selective(record: Recording, options: Options) -> Tensors:
    """The recording's inputs are the scan's, and then dout or None."""
    inputs, dout = Inputs(*record.inputs[:-1]), record.inputs[-1]
    # A stands in for the matrix that goes unread: it has a fixed one's shape, which is not copied.
    if dout is None:
        inputs = inputs._replace(C=inputs.A, D=None, z=None)
    else:
        inputs = inputs._replace(B=inputs.A, D=None, initial_state=None)
    (batch, dim, length), N = inputs.u.shape, inputs.A.shape[1]
    span = dim // (launcher.groups_of(inputs.B) or launcher.groups_of(inputs.C) or 1)
    plan = plan_summary(batch * dim, span, N, length, record.card.multiprocessors)
    launch = launcher.Launcher(record.part(inputs), options.softplus, options.rule, plan)
    decays, states = (record.empty(launch.sequences, dim, N) for _ in range(2))
    summaries = Summaries(record.empty(launch.pieces, N, dim), record.empty(launch.pieces, dim))
    initial = record.contiguous(inputs.initial_state)

    launch.prepare()
    launch(selective_pieces_kernel, launcher.strided(dout), summaries)
    launch(selective_join_kernel, decays, states, initial, summaries, dout is not None)
    return decays, states


@triton.jit(do_not_specialize=ssd_memory.UNSPECIALIZED)
def ssd_pieces_kernel(
    x: ssd_memory.Strided, B: ssd_memory.Strided, z: ssd_memory.Strided, BACKWARD: tl.constexpr,
    summaries: tl.tensor, totals: tl.tensor, dts: tl.tensor, logs: tl.tensor, offsets: tl.tensor,
    sequences: tl.tensor, length: tl.tensor, span: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    piece = ssd_memory.locate(my_work(K)[0], offsets, sequences, length, span, K)
    summarise(x, B, z, BACKWARD, summaries, totals, dts, logs, piece, K)


@triton.jit(do_not_specialize=ssd_memory.UNSPECIALIZED)
def ssd_join_kernel(
    decays: tl.tensor, states: tl.tensor, initial: tl.tensor, BACKWARD: tl.constexpr,
    summaries: tl.tensor, totals: tl.tensor, dts: tl.tensor, logs: tl.tensor, offsets: tl.tensor,
    sequences: tl.tensor, length: tl.tensor, span: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of each sequence's first piece go through all its pieces."""
    index, strip, head, _group, p = my_work(K)
    piece = ssd_memory.locate(index, offsets, sequences, length, span, K)
    if piece.earlier == 0:
        n, h = tl.arange(0, K.states), tl.full([K.states, K.width], 0.0, tl.float32)
        if initial is not None:
            h += ssd_memory.load_state(initial, piece.sequence, head, p, n, K, PUBLIC=True)
        whole = tl.full([], 1.0, tl.float32)
        for k in range(piece.later + 1):
            other = index + (piece.later - k if BACKWARD else k)
            a = decay(tl.load(totals + other * K.strips + strip), 0.0)
            h = a * h + ssd_memory.load_state(summaries, other, head, p, n, K)
            whole *= a
        ssd_memory.store_state(states, piece.sequence, head, p, h, K, PUBLIC=True)
        tl.store(decays + piece.sequence * K.heads + head, whole, strip % K.across == 0)


def record_ssd(record: Recording, options: ssd.Options) -> Tensors:
    """The recording's inputs are the scan's, and then dout or None."""
    inputs, dout = ssd.Inputs(*record.inputs[:-1]), record.inputs[-1]
    if backward := dout is not None:  # The same scan in reverse, on dout, with C in place of B.
        inputs = inputs._replace(x=dout, B=inputs.C, initial_states=None)
    s = Pass(record, inputs, options, backward=False, only_summaries=True)
    decays, states = record.empty(s.sequences, s.K.heads, 1, 1), s.states(s.sequences)
    s.sweep(ssd_pieces_kernel, s.x, s.B, s.z if backward else None, backward)
    s.sweep(ssd_join_kernel, decays, states, s.initial, backward)
    return decays, states
