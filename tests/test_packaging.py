"""A wheel and a git address each give a working package, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
USE = """
import sys
sys.modules["triton"] = None  # PyTorch is all that it needs
import torch, mamba_kernels
print(mamba_kernels.__file__)
print(mamba_kernels.scan(torch.full((3,), 0.5), torch.tensor([1.0, 2.0, 3.0])).tolist())
print(tuple(mamba_kernels.nn.Mamba(8)(torch.ones(1, 5, 8)).shape))
"""


def run(*command, cwd, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(clone):
    pytest.importorskip("build")
    run(sys.executable, "-m", "build", "--no-isolation", cwd=clone)  # by way of the sdist
    (built,) = clone.glob("dist/*-py3-none-any.whl")
    return str(built)


def git_address(clone):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    settings = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", *settings, "commit", "-m", "Test", cwd=clone)
    return f"git+{clone.as_uri()}"


def files_in(package):
    paths = (path.relative_to(package) for path in package.rglob("*") if path.is_file())
    return {path for path in paths if path.suffix in (".py", ".typed")}


@pytest.mark.parametrize(
    "make_requirement", [wheel, pytest.param(git_address, marks=pytest.mark.slow)]
)
def test_an_installed_package_works(make_requirement, tmp_path):
    clone, installed = tmp_path / "clone", tmp_path / "installed"
    ignore = shutil.ignore_patterns(
        ".*", "_*build", "_*cache__", "*.egg-info", "node_modules", "dist", "build"
    )
    shutil.copytree(ROOT, clone, ignore=ignore)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", installed]
    run(*install, make_requirement(clone), cwd=tmp_path)
    shutil.rmtree(clone)

    names = {path.name for path in installed.iterdir() if path.suffix != ".dist-info"}
    assert names == {"mamba_kernels"}
    assert files_in(installed / "mamba_kernels") == files_in(ROOT / "kernels/mamba_kernels")
    assert list(installed.glob("*.dist-info/licenses/LICENSE"))
    output = run(sys.executable, "-c", USE, cwd=tmp_path, PYTHONPATH=str(installed))
    origin = str(installed / "mamba_kernels/__init__.py")
    assert output.splitlines() == [origin, "[1.0, 2.5, 4.25]", "(1, 5, 8)"]
