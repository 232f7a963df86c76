"""Gradients are bit-identical under `torch.use_deterministic_algorithms(True)`."""

import hashlib
import os
import subprocess
import sys

import pytest
import torch

from reference import assert_matches_reference, draw, ours, outputs_and_gradients
from selective_methods import every_method, floor


@pytest.fixture(autouse=True)
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def digests(device, runs, **keywords):
    """The distinct results of several forward and backward passes."""
    batch = 1 if "offsets" in keywords else 4
    arguments, found = draw(batch, 256, 16, 512, device=device, **keywords), set()
    for _ in range(runs):
        results = outputs_and_gradients(ours("auto"), arguments).values()
        found.add(hashlib.sha256(b"".join(x.cpu().numpy().tobytes() for x in results)).hexdigest())
    return found


def test_twenty_passes_agree_with_each_other_and_another_process(device):
    program = (
        "import torch, test_selective_determinism as tests\n"
        f"torch.set_num_threads({torch.get_num_threads()})\n"
        "torch.use_deterministic_algorithms(True)\n"
        f"print(*tests.digests('{device}', 1))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    elsewhere = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert digests(device, 20) == {elsewhere.strip()}


@pytest.mark.parametrize(
    "keywords",
    [{"B": "fixed", "C": 4}, {"offsets": [0, 100, 100, 333, 512]}, {"complex_A": True}],
    ids=["fixed and grouped", "packed", "complex"],
)
def test_other_forms_repeat_too(keywords, device):
    assert len(digests(device, 20 if device.type == "cuda" else 2, **keywords)) == 1


@every_method
def test_deterministic_results_are_right(method, device):
    """This mode also fills new tensors with NaN, so it shows any that is left unwritten."""
    arguments = draw(1, 4, 3, 7, offsets=[0, 3, 3, 7], device=device)
    assert_matches_reference(arguments, method, floor=floor(method))
