"""Where kernels cannot run, "auto" takes PyTorch and warns once, and "triton" says why not."""

import os
import subprocess
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch

from mamba_kernels._runtime import devices

GPU = torch.device("cuda", 0)


class Failing:
    def __getitem__(self, grid):
        raise RuntimeError("Failed to find C compiler")


@pytest.fixture
def pretend(monkeypatch):
    """A GPU that no call has seen yet."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(devices, "on_device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    caches = devices.prefers_kernels, devices._try_a_kernel
    for cache in caches:
        cache.cache_clear()
    yield monkeypatch
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("target", "value", "cause"),
    [
        ("mamba_kernels._runtime.devices.HAS_TRITON", False, "Triton, which is not installed"),
        pytest.param(
            "torch.cuda.get_device_capability",
            lambda _: (6, 1),
            "7.0 or more, got 6.1",
            marks=pytest.mark.triton,
        ),
        pytest.param(
            "mamba_kernels._runtime.probe.empty_kernel",
            Failing(),
            "find C compiler",
            marks=pytest.mark.triton,
        ),
    ],
)
def test_a_gpu_that_cannot_run_kernels(target, value, cause, pretend):
    if devices.HAS_TRITON:
        with pytest.MonkeyPatch.context() as patch:  # Triton reads this as it is imported.
            patch.setenv("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
            import mamba_kernels._runtime.probe  # noqa: F401
    pretend.setattr(target, value)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert not any(devices.uses_kernels("auto", GPU) for _ in range(3))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=cause):
        devices.uses_kernels("triton", GPU)


def test_a_cpu_draws_no_warning(pretend):
    with warnings.catch_warnings(action="error"):
        assert not devices.uses_kernels("auto", torch.device("cpu"))


TRAIN = """
import copy, torch, warnings
from mamba_kernels.nn import Mamba
warnings.simplefilter("always", RuntimeWarning)
block, x = Mamba(2, 2), torch.randn(1, 5, 2)
results = []
for block, x in [(copy.deepcopy(block).cuda(), x.cuda()), (block, x)]:
    out, state = block(x, return_state=True)
    out.sum().backward()
    with torch.no_grad():
        results.append([out, block.A_log.grad, block.step(x[:, :1], *state)[0]])
torch.testing.assert_close(*results, check_device=False)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variables", "warned"),
    [({"CC": "/no/such/compiler"}, 1), ({"TRITON_INTERPRET": "1"}, 0)],
    ids=str,
)
def test_a_real_gpu_without_compiled_kernels(variables, warned, tmp_path):
    if "TRITON_INTERPRET" in variables:
        triton, numpy = pytest.importorskip("triton"), pytest.importorskip("numpy")
        if (
            triton.__version__.startswith("3.6.")
            and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0"
        ):
            pytest.skip("Triton 3.6's interpreter needs NumPy below 2.4")
    variables = variables | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TRITON_CACHE_DIR": str(tmp_path),
    }
    done = subprocess.run(
        [sys.executable, "-c", TRAIN], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("mamba_kernels runs in plain PyTorch") == warned
