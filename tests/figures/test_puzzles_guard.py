"""`guarded`: a right kernel runs as usual, and a wrong one is reported and harms nothing."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from figures.puzzles.guard import KernelError, guarded
from figures.puzzles.sandbox import call, worker
from kernel_text import HEADER, define

pytestmark = [pytest.mark.triton, pytest.mark.xdist_group("puzzles")]

RUNNING_SUM = """
@triton.jit
def running_sum(b_ptr, h_ptr, L, STEPS: tl.constexpr):
    t = tl.arange(0, STEPS)
    at = tl.program_id(0) * L + t
    b = tl.load(b_ptr + at, mask=t < L, other=0.0)
    h = tl.cumsum(b, axis=0)
    tl.store(h_ptr + at, h, mask=t < L)
"""
SCAN = "h = tl.cumsum(b, axis=0)"


@pytest.fixture
def running_sum(tmp_path, device):
    """Runs the kernel above, with one phrase replaced, and sees that the result is right."""

    def run(old="", new="", **names):
        assert old in RUNNING_SUM
        kernel = define(RUNNING_SUM.replace(old, new), tmp_path, **names).running_sum
        b, h = torch.randn(3, 20, device=device), torch.zeros(3, 20, device=device)
        try:
            guarded(kernel)[(3,)](b, h, L=20, STEPS=32, num_warps=1)
        except KernelError:
            assert not h.any(), "a kernel that was stopped has changed its output"
            raise
        torch.testing.assert_close(h, b.cumsum(-1))

    return run


@pytest.mark.parametrize(
    "old, new, expected",
    [
        (
            "h, mask=t < L",
            "h",
            r"Program 2 writes h_ptr out of bounds, at offsets 60 to 71. It has shape \(3, 20\), "
            r"so its offsets are 0 to 59.\n  line 11, in running_sum:  tl.store\(h_ptr \+ at, h\)",
        ),
        (", mask=t < L, other=0.0", "", "Program 2 reads b_ptr out of bounds"),
        ("b_ptr + at", "b_ptr + at - 1", "Program 0 reads b_ptr out of bounds, at offset -1"),
        ("h_ptr + at", "h_ptr + at + 2**30", r"Program 0 \(and 2 more like it\) writes h_ptr out"),
        ("h_ptr + at", "h_ptr + at.to(tl.int64) * -(2**55)", "out of bounds"),
        ("h_ptr + at", "h_ptr + t", "1 .* writes h_ptr at offsets 0 to 19, which program 0"),
        ("h_ptr + at", "h_ptr + at // 2", "several values at once"),
        ("h_ptr + at", "h_ptr.to(tl.pointer_type(tl.float64)) + at", "must stay a pointer"),
        (", other=0.0)", ")\n    b += tl.sum(b) * 0", r"no `other`.*\n  line 9, in running_sum"),
        (SCAN, "h = b[0]", r"cannot compile.*\n  line 10, in running_sum:  h = b\[0\]"),
        (SCAN, "h = b\n    if t < L:\n        h = -b", "cannot compile"),
        (SCAN, "h = b + b[-1]", "neither a pointer nor a tile can be indexed"),
        (SCAN, "h = b_ptr[at]", "neither a pointer nor a tile can be indexed"),
        (SCAN, "h = b\n    h[0] = 1.0", "neither a pointer nor a tile can be indexed"),
        (SCAN, "h = tl.cumsum(c, axis=0)", "c is not defined"),
        ("tl.arange(0, STEPS)", "tl.arange(0, 20)", "power of 2"),
    ],
)
def test_a_fault_is_reported_and_the_next_kernel_runs(running_sum, old, new, expected):
    with pytest.raises(KernelError, match=expected):
        running_sum(old, new)
    running_sum()


def test_an_endless_loop_is_stopped(running_sum, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KernelError, match="endless loop.\n  line"):
        patch.setattr(call, "PROGRAM_CPU_SECONDS", 0.3)
        running_sum(SCAN, "h = b\n    while L > 0:\n        h += b")
    running_sum()


def test_print_works_with_or_without_a_gpu(running_sum, capsys):
    running_sum(SCAN, f"print('Δ', L); print(\n        L + 1\n    )\n    {SCAN}")
    assert capsys.readouterr().out == "Δ [20]\n[21]\n" * 3


def test_helpers_and_constants_travel_as_they_are_now(running_sum, tmp_path):
    helpers = """
        @triton.jit
        def inner(x):
            return tl.cumsum(x, axis=AXIS)

        @triton.jit
        def outer(x):
            return inner(x)
    """
    import triton.language as tl

    module = define(helpers, tmp_path, AXIS=tl.constexpr(0))
    running_sum(SCAN, "h = outer(b)", outer=module.outer)
    running_sum(SCAN, "h = helpers.outer(b)", helpers=module)
    module.AXIS = tl.constexpr(1)
    with pytest.raises(KernelError, match="in inner:  return tl.cumsum"):
        running_sum(SCAN, "h = helpers.outer(b)", helpers=module)


@pytest.mark.parametrize("value", [2, torch.ones(3), lambda x: x], ids=["int", "Tensor", "lambda"])
def test_a_variable_of_the_notebook_is_named(running_sum, value):
    with pytest.raises(KernelError, match=r"`A` is a Python \w+ from outside(.|\n)*line 10"):
        running_sum(SCAN, "h = b * A", A=value)
    running_sum(b=value, load=value)  # the kernel's own `b`, and `tl.load`, are not those


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64])
def test_views_tuples_and_shared_storage_behave_as_in_a_plain_launch(dtype, tmp_path, device):
    class Strided(NamedTuple):
        pointer: torch.Tensor
        stride: int

    text = """
        @triton.jit
        def double(x, y, STEPS: tl.constexpr = 4):
            t = tl.program_id(0) * STEPS + tl.arange(0, STEPS)
            tl.store(y.pointer + t * y.stride, 2 * tl.load(x[0] + t * x[1]).to(tl.float32))
    """
    double = guarded(define(text, tmp_path).double)
    table = torch.arange(50, device=device).view(10, 5).to(dtype)
    want = table.clone()
    want[1:9, 3] = 2 * want[2:, 1]
    double[lambda meta: (8 // meta["STEPS"],)]((table[2:, 1], 5), Strided(table[1:9, 3], 5))
    assert torch.equal(table, want)
    with pytest.raises(KernelError, match=r"reads x\[0\] out of bounds, at offsets 1 to 3"):
        double[(1,)]((table[2:, 1], 1), Strided(table[1:9, 3], 5))


def test_a_bad_launch_is_refused(tmp_path):
    kernel, x = guarded(define(RUNNING_SUM, tmp_path).running_sum), torch.zeros(4)
    with pytest.raises(TypeError, match="kernel: expected a function with @triton.jit"):
        guarded(print)
    with pytest.raises(TypeError, match="STEPS"):
        kernel[(1,)](x, x, 4)
    with pytest.raises(ValueError, match="grid: expected one to three counts"):
        kernel[3](x, x, 4, 4)
    with pytest.raises(ValueError, match="grid: expected at most 4,096 programs"):
        kernel[(100, 100)](x, x, 4, 4)
    with pytest.raises(ValueError, match="tensors: expected at most"):
        kernel[(1,)](torch.empty(2**23), x, 4, 4)


@pytest.mark.slow
def test_a_worker_that_dies_or_is_interrupted_is_replaced(running_sum, monkeypatch):
    def interrupt(replies):
        raise KeyboardInterrupt

    def crash(replies, load=worker.pickle.load):
        call.COMPILER.process.kill()
        replies.read()
        return load(replies)

    for failure, error in [(interrupt, KeyboardInterrupt), (crash, KernelError)]:
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(worker.pickle, "load", failure)
            running_sum(SCAN, "h = b[0]")  # an answer that must not be taken for the next one
        running_sum()


@pytest.mark.slow
def test_a_script_that_imported_triton_without_the_interpreter(tmp_path):
    script = f"""{HEADER}import torch
from figures.puzzles import checker, guard
{RUNNING_SUM}
assert isinstance(running_sum, triton.JITFunction)
h = torch.empty(3, 20)
guard.guarded(running_sum)[(3,)](torch.ones(3, 20), h, 20, 32)
assert h[2, 19] == 20
checker.solution("last_state")
"""
    (tmp_path / "script.py").write_text(script, encoding="utf-8")
    root = Path(__file__).parents[2]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(root), str(root / "kernels")])
    command = [sys.executable, "script.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr, result.stderr
    assert "✓ last_state is right" in result.stdout


@pytest.mark.gpu
def test_a_fault_that_only_a_gpu_sees_leaves_it_usable(running_sum, tmp_path):
    # A false promise of alignment. The interpreter ignores it, and a GPU faults.
    text = """
        @triton.jit
        def copy(x_ptr, y_ptr, start, STEPS: tl.constexpr):
            t = tl.multiple_of(start + tl.arange(0, STEPS), 16)
            tl.store(y_ptr + t, tl.load(x_ptr + t))
    """
    x, y = torch.randn(2, 2048, device="cuda")
    with pytest.raises(KernelError, match="misaligned"):
        guarded(define(text, tmp_path).copy)[(1,)](x, y, 3, 1024)
    running_sum()


def test_pytorch_inside_a_kernel_gets_advice(running_sum):
    with pytest.raises(KernelError, match="call only tl functions"):
        running_sum(SCAN, "h = torch.exp(b)", torch=torch)
