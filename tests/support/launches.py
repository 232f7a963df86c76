"""Each operator's launches on meta tensors, for `offline_compiler` to compile."""

import itertools

import torch

from mamba_kernels._runtime.recording import play
from mamba_kernels.convolution.definition import Convolution
from mamba_kernels.convolution.ops import CONVOLUTION, CONVOLUTION_GRADIENTS, CONVOLUTION_UPDATE
from mamba_kernels.convolution.update import Update
from mamba_kernels.cross_entropy.ops import CROSS_ENTROPY
from mamba_kernels.decode.definition import Limits, Manner, Projection, Recurrence, Shaping
from mamba_kernels.decode.ops import PROJECTION, RECURRENCE
from mamba_kernels.distributed import summaries
from mamba_kernels.gated_norm.definition import Form, Gated
from mamba_kernels.gated_norm.ops import GATED_NORM, GATED_NORM_GRADIENTS
from mamba_kernels.norm.ops import ADD_NORM, NORM_GRADIENTS
from mamba_kernels.scans.definition import Scan
from mamba_kernels.scans.ops import SCAN, SCAN_BACKWARD, Solved
from mamba_kernels.selective.fused.plan import MOST_STATES
from mamba_kernels.selective.inputs import Given, Gradients, Inputs, Options, Wanted
from mamba_kernels.selective.ops import SELECTIVE_SCAN, SELECTIVE_SCAN_BACKWARD
from mamba_kernels.ssd import ops as ssd_ops
from mamba_kernels.step.definition import Token
from mamba_kernels.step.ops import STEP


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def first_order(shape, dtype):
    x = empty(*shape, dtype=dtype)
    SCAN.compute(Scan(x, x, x[:, :1], 1, False, "triton"))
    SCAN_BACKWARD.compute(Solved(x, x[:, :1], x, x, 1, False))


def selective(
    batch, dim, N, L, dtype, groups=1, sequences=None, rule="mamba", ordered=False, on_a_rank=False
):
    x, D = empty(batch, dim, L, dtype=dtype), empty(dim)
    B = empty(batch, groups, N, L, dtype=dtype) if groups else empty(dim, N)
    offsets = sequences and empty(sequences + 1, dtype=torch.int32)
    state = empty(sequences or batch, dim, N)
    inputs, options = (
        Inputs(x, x, empty(dim, N), B, B, D, x, D, state, offsets),
        Options(True, rule, "triton"),
    )
    saved = SELECTIVE_SCAN.compute(inputs, options, Wanted(save=True))[2]
    torch.use_deterministic_algorithms(ordered)
    SELECTIVE_SCAN_BACKWARD.compute(inputs, options, Given(saved, x, state, True))
    torch.use_deterministic_algorithms(False)
    for dout in (None, x) * on_a_rank:
        summaries.SELECTIVE.fused(inputs, options, dout)


def ssd(P, N, dtype, packed=True, on_a_rank=False):
    """Few heads, so that time is split."""
    x, B, A = empty(1, 2**14, 4, P, dtype=dtype), empty(1, 2**14, 2, N, dtype=dtype), empty(4)
    ids, offsets = empty(1, 2**14, dtype=torch.int32), empty(4, dtype=torch.int32)
    optional = (A, x, A, empty(3, 4, P, N), ids, offsets) if packed else (None,) * 6
    inputs = ssd_ops.Inputs(x, empty(1, 2**14, 4, dtype=dtype), A, B, B, *optional)
    options = ssd_ops.Options(packed, 0.0, 1.0, "triton")
    states = ssd_ops.SSD.compute(inputs, options, ssd_ops.Wanted(packed))[1]
    ssd_ops.SSD_BACKWARD.compute(inputs, options, ssd_ops.Given(x, states))
    for dout in (None, x) * on_a_rank:
        summaries.SSD.fused(inputs, options, dout)


def step(N, dtype, options=True):
    batch, dim = 8, 1536
    x, B, D = empty(batch, dim, dtype=dtype), empty(batch, N, dtype=dtype), empty(dim)
    optional = (D, x, D, empty(batch, dtype=torch.int32)) if options else (None,) * 4
    STEP.compute(Token(empty(batch, dim, N), x, x, empty(dim, N), B, B, *optional), options)


def convolution(x, history=None, offsets=None, seq_idx=None):
    c = Convolution(x, empty(x.shape[1], 4), empty(x.shape[1]), history, offsets)
    CONVOLUTION_GRADIENTS.compute(CONVOLUTION.compute(c, seq_idx, True)[0], c, seq_idx, True)


def convolution_update(x, rows=None):
    batch, dim = x.shape[:2]
    state = empty(batch, dim, 4, dtype=x.dtype)
    CONVOLUTION_UPDATE.compute(Update(x, state, empty(dim, 4), None, rows, rows), True)


def norm(N, rms):
    x, total, weight = empty(4096, N, dtype=torch.bfloat16), empty(4096, N), empty(N)
    bias = None if rms else weight
    ADD_NORM.compute(x, weight, bias, total, 1e-5, rms)
    NORM_GRADIENTS.compute(x, total, total, weight, bias, 1e-5, rms, True)


def gated_norm(dim, form):
    x = empty(4096, dim, dtype=torch.bfloat16)
    g = Gated(x, empty(dim), None if form.rms else empty(dim), x)
    GATED_NORM_GRADIENTS.compute(GATED_NORM.compute(g, form)[0], g, form)


def decode_projection(batch, width, dtype):
    weight, taps = empty(4 * width, width, dtype=dtype), empty(2 * width, 4, dtype=dtype)
    history = empty(batch, *taps.shape, dtype=dtype)
    tensors = Projection(empty(batch, width), weight, None, empty(width), None, history, taps, None)
    PROJECTION.compute(tensors, Shaping(1e-5, 1, 0), Manner(str(dtype)[6:], False, True))


def decode_recurrence(batch, N, heads=None):
    x, B, manner = empty(batch, 1536), empty(batch, N), Manner("bfloat16", False, True)
    if heads:
        state, dt, D = empty(batch, heads, 1536 // heads, N), empty(batch, heads), empty(heads)
        tensors = Recurrence(state, x, dt, None, D, D, B, B, D, x)
    else:
        state, dt, D = empty(batch, 1536, N), empty(batch, 48), empty(1536)
        tensors = Recurrence(state, x, dt, empty(1536, 48), D, empty(1536, N), B, B, D, x)
    RECURRENCE.compute(tensors, Limits(0.0, torch.inf), manner)


def around_a_block(dtype):
    # Not at the top, since the tests must be collected without Triton too.
    from mamba_kernels.nn.whole.kernels import record_gathering, record_preparation

    def record(each):
        weight, A, dselection, dB = each.inputs
        g = Gradients(None, None, A, dB, dB, None, None, None, None)
        return *record_preparation(each, [weight], A, dtype), record_gathering(
            each, dselection, g, A
        )

    narrow = empty(80, 4096, dtype=dtype), empty(2, 1, 16, 2048, dtype=dtype)
    play(record, (empty(3072, 768), empty(1536, 16), *narrow))


def the_largest():
    """Every kernel, where it takes the most shared memory. For every card."""
    selective(64, 2048, MOST_STATES, 256, torch.bfloat16)
    selective(1, 64, MOST_STATES, 2**16, torch.float32, sequences=3, on_a_rank=True)  # Split.
    first_order((1024, 2**14), torch.float32)
    first_order((64, 1024, 1024), torch.float32)
    first_order((4, 2**20), torch.bfloat16)
    ssd(64, ssd_ops.MOST_STATES, torch.bfloat16, on_a_rank=True)
    step(512, torch.bfloat16)
    convolution(empty(8, 1536, 2048, dtype=torch.bfloat16))
    convolution_update(empty(8, 1536, dtype=torch.bfloat16))
    norm(8192, rms=True)
    decode_projection(1024, 2048, torch.bfloat16)
    decode_recurrence(1, 16)
    gated_norm(8192, Form(1e-5, 8192, False, True))
    around_a_block(torch.bfloat16)
    logits = empty(2048, 50280, dtype=torch.bfloat16)[:, :50277]
    CROSS_ENTROPY.compute(logits, empty(2048, dtype=torch.int64), 1.0)


def every_kind_of_scan():
    many_rows = [(8192, L) for L in (17, 128, 1002, 4095, 4096)]
    few_rows = [(4, L) for L in (100, 2**14, 2**20 - 1, 2**20)]
    time_in_the_middle = [(64, 1024, 1024), (1, 400, 33), (1, 2**16, 256), (2, 2**16, 3)]
    dtypes = [torch.bfloat16, torch.float32, torch.complex64]
    for shape, dtype in itertools.product(many_rows + few_rows + time_in_the_middle, dtypes):
        first_order(shape, dtype)
    for dtype in (torch.float16, torch.float64, torch.complex128):
        first_order((4, 2**20), dtype)


def every_kind_of_selective_scan():
    for N in (1, 4, 8, 16, 32, 64, 128):
        selective(64, 2048, N, 256, torch.float32)
    selective(1, 64, 16, 2**16, torch.float16)  # Split.
    selective(1, 256, 16, 127, torch.bfloat16)  # The narrow tile.
    selective(1, 1536, 16, 4096, torch.float16, sequences=7, ordered=True)
    selective(2, 8, 16, 64, torch.float32, groups=8, rule="zoh")
    selective(64, 2048, 16, 64, torch.float32, groups=None)


def every_kind_of_small_kernel():
    for N, dtype in itertools.product([1, 16], [torch.float16, torch.bfloat16, torch.float32]):
        step(N, dtype)
        step(N, dtype, options=False)
    convolution(empty(1, 48, 301), empty(2, 48, 4), empty(3, dtype=torch.int64))
    convolution(empty(2, 300, 48).mT, empty(2, 48, 3), seq_idx=empty(2, 300, dtype=torch.int32))
    convolution(empty(2, 48, 1), empty(2, 48, 4))
    convolution_update(empty(8, 48, 3), empty(8, dtype=torch.int32))
    norm(190, rms=False)
    for batch, dtype in (1, torch.bfloat16), (8, torch.float16), (64, torch.float32):
        decode_projection(batch, 768, dtype)
    decode_recurrence(64, 128, heads=24)
    gated_norm(190, Form(1e-5, 38, True, False))
