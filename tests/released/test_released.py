"""What was written against a release, or stored with it, still works. A folder is one release."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from make_files import parameters
from torch.testing import assert_close

import mamba_kernels
from mamba_kernels.nn import MambaLM

pytestmark = pytest.mark.parametrize(
    "folder",
    [path.parent for path in Path(__file__).parent.glob("*/names.json")],
    ids=lambda x: x.name,
)


def run_of(folder, name):
    return torch.load(folder / "runs.pt")[name]


def test_functions_take_what_they_took(folder):
    for name, old in json.loads((folder / "names.json").read_text())["signatures"].items():
        new = parameters(pkgutil.resolve_name(name))
        by_position = [x[0] for x in old if x[1] == "POSITIONAL_OR_KEYWORD"]
        assert [x[0] for x in new if x[1] == "POSITIONAL_OR_KEYWORD"][
            : len(by_position)
        ] == by_position
        defaults = {x[0]: x[2] for x in new}
        assert all("_empty" in x[2] or defaults[x[0]] == x[2] for x in old), name
        added = [x for x in new if x[0] not in [y[0] for y in old] and "VAR" not in x[1]]
        assert not [x for x in added if "_empty" in x[2]], name


def test_operators_take_what_they_took(folder):
    for text in json.loads((folder / "names.json").read_text())["schemas"]:
        old = torch._C.parse_schema(text)
        new = getattr(torch.ops.mamba_kernels, old.name.partition("::")[2]).default._schema
        assert new.is_backward_compatible_with(old), text


def from_the_state_dict(folder):
    model = MambaLM(11, 4, 2, d_state=2)
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    return model


def from_the_pickle(folder):
    model = torch.load(folder / "model.pt", weights_only=False)
    assert model.step_function is mamba_kernels.selective_state_update
    return model


def from_the_checkpoint(folder):
    pytest.importorskip("safetensors")
    return MambaLM.from_pretrained(folder / "checkpoint")


@pytest.mark.parametrize("load", [from_the_state_dict, from_the_pickle, from_the_checkpoint])
def test_a_stored_model_runs_trains_and_generates(folder, load):
    model, ((tokens,), logits) = load(folder), run_of(folder, "model")
    assert_close(model(tokens), logits)
    model(tokens).square().sum().backward()
    assert all(x.grad.any() for x in model.parameters())
    assert torch.equal(model.generate(tokens, 4), run_of(folder, "generated"))


@pytest.mark.parametrize(
    "name", ["block", "chunked", pytest.param("triton", marks=pytest.mark.triton)]
)
def test_an_exported_program_runs_and_trains(folder, name, device):
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(torch.export.load(folder / f"{name}.pt2"), device)
    inputs, expected = run_of(folder, name)
    leaves = [x.to(device).requires_grad_() for x in inputs]
    results = program.module()(*leaves)
    assert_close(results, expected, check_device=False)
    assert all(x.any() for x in torch.autograd.grad(results[0].square().sum(), leaves))


@pytest.mark.slow
def test_importing_the_package_is_enough_to_load_a_program(folder):
    code = "import sys, torch, mamba_kernels; torch.export.load(sys.argv[1])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", code, folder / "chunked.pt2"], env=environment, check=True
    )
