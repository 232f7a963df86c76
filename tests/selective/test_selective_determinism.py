"""Gradients are bit-identical under `torch.use_deterministic_algorithms(True)`."""

import hashlib
import os
import subprocess
import sys

import pytest
import torch

from reference import assert_matches_reference, draw, ours, outputs_and_gradients
from selective_methods import COMPILED_TRITON, every_method, floor, recomputing_methods


@pytest.fixture(autouse=True)
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def digests(device, method, runs, **keywords):
    """The distinct results of several forward and backward passes."""
    interpreted = method == "triton" and str(device) == "cpu"
    sizes = (1, 32, 2, 3) if interpreted else (1 if "offsets" in keywords else 4, 256, 16, 512)
    arguments, found = draw(*sizes, device=device, **keywords), set()
    for _ in range(1 if interpreted else runs):
        results = outputs_and_gradients(ours(method), arguments).values()
        found.add(hashlib.sha256(b"".join(x.cpu().numpy().tobytes() for x in results)).hexdigest())
    return found


@pytest.mark.slow
@recomputing_methods
def test_twenty_passes_agree_with_each_other_and_another_process(method, device):
    program = (
        "import torch, test_selective_determinism as tests\n"
        f"torch.set_num_threads({torch.get_num_threads()})\n"
        "torch.use_deterministic_algorithms(True)\n"
        f"print(*tests.digests('{device}', '{method}', 1))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    elsewhere = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert digests(device, method, 20) == {elsewhere.strip()}


@pytest.mark.slow
@pytest.mark.triton
def test_the_kernels_sums_do_not_depend_on_the_order_of_its_programs(device, monkeypatch):
    """The interpreter runs programs in one order, which would hide a race. So reverse it."""
    if device.type != "cpu":
        pytest.skip("a GPU varies the order by itself")
    from triton.runtime.interpreter import interpreter_builder as builder

    def backwards(x, y, z):
        builder.grid_idx = builder.grid_dim[0] - 1 - x, y, z

    def in_both_orders():
        arguments = draw(1, 48, 2, 3, options=())
        usual = outputs_and_gradients(ours("triton"), arguments)
        with monkeypatch.context() as patch:
            patch.setattr(builder, "set_grid_idx", backwards)
            turned = outputs_and_gradients(ours("triton"), arguments)
        return [torch.equal(usual[name], turned[name]) for name in usual]

    assert all(in_both_orders())
    torch.use_deterministic_algorithms(False)
    assert not all(in_both_orders())


@pytest.mark.parametrize("method", ["chunked", COMPILED_TRITON])
@pytest.mark.parametrize(
    "keywords",
    [{"B": "fixed", "C": 4}, {"offsets": [0, 100, 100, 333, 512]}, {"complex_A": True}],
    ids=["fixed and grouped", "packed", "complex"],
)
def test_other_forms_repeat_too(method, keywords, device):
    assert len(digests(device, method, 20 if device.type == "cuda" else 2, **keywords)) == 1


@every_method
def test_deterministic_results_are_right(method, device):
    """This mode also fills new tensors with NaN, so it shows any that is left unwritten."""
    arguments = draw(1, 4, 3, 7, offsets=[0, 3, 3, 7], device=device)
    assert_matches_reference(arguments, method, floor=floor(method))
