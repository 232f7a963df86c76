"""Every kernel compiles for each supported card, as launched there, and fits its shared memory."""

import itertools

import pytest
import torch

from mamba_kernels._runtime.recording import play
from offline_compiler import CARDS, compile_for

pytestmark = pytest.mark.compile_targets


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def first_order_scans():
    from mamba_kernels.scans.fused import passes as triton_launch

    many_rows = [(8192, L) for L in (17, 128, 1002, 4095, 4096)]
    few_rows = [(4, L) for L in (100, 2**14, 2**20 - 1, 2**20)]
    time_in_the_middle = [(64, 1024, 1024), (1, 400, 33), (1, 2**16, 256), (2, 2**16, 3)]
    dtypes = [torch.bfloat16, torch.float32, torch.complex64]
    problems = list(itertools.product(many_rows + few_rows + time_in_the_middle, dtypes))
    problems += itertools.product([(4, 2**20)], [torch.float16, torch.float64, torch.complex128])
    for shape, dtype in problems:
        x = empty(*shape, dtype=dtype)
        play(triton_launch.forward, (x, x, x[:, :1]), 1, False, dtype)
        play(triton_launch.backward, (x, x[:, :1], x, x), 1, False)


def steps():
    from mamba_kernels.step import fused as step_kernel

    batch, dim = 8, 1536
    for N, dtype in itertools.product([1, 16, 512], [torch.float16, torch.bfloat16, torch.float32]):
        x, B, D = empty(batch, dim, dtype=dtype), empty(batch, N, dtype=dtype), empty(dim)
        required = empty(batch, dim, N), x, x, empty(dim, N), B, B
        step_kernel.launch(*required, D, x, D, empty(batch, dtype=torch.int32), True)
        step_kernel.launch(*required, None, None, None, None, False)


def fused_scans():
    from mamba_kernels.selective import fused
    from mamba_kernels.selective.inputs import Inputs

    def both(batch, dim, N, L, dtype, groups=1, sequences=None, rule="mamba", ordered=False):
        x, D = empty(batch, dim, L, dtype=dtype), empty(dim)
        B = empty(batch, groups, N, L, dtype=dtype) if groups else empty(dim, N)
        offsets = sequences and empty(sequences + 1, dtype=torch.int32)
        state = empty(sequences or batch, dim, N)
        inputs = Inputs(x, x, empty(dim, N), B, B, D, x, D, state, offsets)
        saved = fused.forward(inputs, True, rule, True)[2]
        torch.use_deterministic_algorithms(ordered)
        fused.backward(inputs, True, rule, saved, x, state, True)

    for N in (1, 4, 8, 16, 32, 64, 128, 256):  # fp32 takes the most shared memory.
        both(64, 2048, N, 256, torch.float32)
    both(1, 64, 16, 2**16, torch.float16)  # Split.
    both(1, 64, 256, 2**16, torch.float32)
    both(1, 256, 16, 127, torch.bfloat16)  # The narrow tile.
    both(1, 1536, 16, 4096, torch.float16, sequences=7, ordered=True)
    both(2, 8, 16, 64, torch.float32, groups=8, rule="zoh")
    both(64, 2048, 16, 64, torch.float32, groups=None)


FUSED_KERNELS = {
    "check_offsets_kernel",
    "time_major_kernel",
    "summarise_forward_kernel",
    "forward_kernel",
    "summarise_backward_kernel",
    "backward_kernel",
    "totals_kernel",
}


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("launches", "names"),
    [
        (first_order_scans, {"forward_kernel", "backward_kernel"}),
        (steps, {"step_kernel"}),
        (fused_scans, FUSED_KERNELS),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_compiles_and_fits(card, launches, names):
    kernels = compile_for(card, launches)
    assert {name for name, _ in kernels} == names
    assert [kernel for kernel in kernels if kernel[1] > CARDS[card].shared_bytes] == []
