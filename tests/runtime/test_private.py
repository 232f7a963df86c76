"""Private names of PyTorch and Triton stand in one file, and the package can do without each."""

import ast
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mamba_kernels
from mamba_kernels._runtime import private

PACKAGE = Path(mamba_kernels.__file__).parent


@pytest.mark.triton
def test_this_pytorch_and_triton_have_them_all():
    private.launch_settings()
    for name in private.NAMES:
        if torch.version.cuda or "cuda" not in name:
            pkgutil.resolve_name(name)


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("shard", range(2))
def test_results_stay_right_without_each(shard):
    private.launch_settings()
    names = [
        name for name in dict.fromkeys(private.NAMES) if torch.version.cuda or "cuda" not in name
    ]
    script = Path(__file__).parents[1] / "support/without_a_name.py"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or a fork could not use the GPU.
    command = [sys.executable, script, *names[shard::2]]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == names[shard::2], done.stderr


def test_a_module_whose_hooks_cannot_be_read_is_taken_to_have_some():
    layer = torch.nn.Linear(1, 1)
    assert not private.has_hooks(layer)
    del layer._backward_pre_hooks
    assert private.has_hooks(layer)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_file_uses_one():
    trees = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    of_pytorch = {*dir(torch.Tensor), *dir(torch.nn.Module())}
    found = []
    for path, tree in trees.items():
        for node in ast.walk(tree) if path.name != "private.py" else []:
            names = []
            if isinstance(node, ast.Attribute):
                names = ast.unparse(node).split(".")
                if node.attr in of_pytorch:
                    names = ["torch", node.attr]
            elif isinstance(node, ast.ImportFrom):
                names = [*(node.module or "").split("."), *(x.name for x in node.names)]
            elif isinstance(node, ast.Import):
                names = node.names[0].name.split(".")
            theirs = names[:1] in (["torch"], ["triton"], ["tl"], ["forward_ad"], ["nn"], ["F"])
            found += [(path.name, name) for name in names if theirs and is_private(name)]
    assert found == []
