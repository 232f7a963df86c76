"""Carries `compat.install()` into child processes, which find this folder on their PYTHONPATH.

Python imports this as it starts. Many children never want PyTorch, so nothing more is imported
until one of them asks for a package that is served.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

HERE = os.path.dirname(__file__)
PACKAGES = {
    *("mamba_ssm", "causal_conv1d", "causal_conv1d_cuda"),
    *("selective_scan_cuda", "selective_scan_cuda_core", "selective_scan_cuda_oflex"),
}


class InstallOnDemand:
    def find_spec(self, name: str, *_: Any) -> Any:
        """Python holds its global import lock here, so the work is left to `exec_module`."""
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader) if _is_served(name) else None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        del sys.modules[placeholder.__name__]
        _install()
        importlib.import_module(placeholder.__name__)

    def find_distributions(self, context: Any) -> Any:
        name = (context.name or "").lower().replace("-", "_")
        return _install().find_distributions(context) if _is_served(name) else []


def _is_served(name: str) -> bool:
    """Not after `uninstall`, nor in a child from an environment that lacks our package."""
    wanted = name in PACKAGES and HERE in os.environ.get("PYTHONPATH", "")
    return wanted and importlib.util.find_spec("mamba_kernels") is not None


def _install() -> Any:
    from mamba_kernels import compat

    compat.install()
    return compat._FINDER


def _run_the_hidden_one() -> None:
    """The system, or another tool, may have a sitecustomize further along the path."""
    later = sys.path[sys.path.index(HERE) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, InstallOnDemand())
    _run_the_hidden_one()
