"""Run code that was written for mamba-ssm and causal-conv1d on this package, unedited.

names.py lists what each of their modules holds, and finder.py answers the imports. The other files
give our operators and layers the signatures that those packages have had.
"""

import os
import sys
import warnings
from pathlib import Path
from types import ModuleType

from mamba_kernels.compat.finder import Finder, is_served_package

__all__ = ["install", "uninstall"]

_FINDER = Finder()
_STARTUP = str(Path(__file__).with_name("startup"))
_displaced: dict[str, ModuleType] = {}  # What was imported under those names before `install`.


def install() -> None:
    """Make `import mamba_ssm` and `import causal_conv1d` give this package's functions and layers.

    Call it before the code that imports them. It takes precedence over the real packages, and over
    copies in the project's folder. Python processes that this one starts do likewise, through an
    entry in `PYTHONPATH`. Calling it again does nothing.

    Warns:
        RuntimeWarning: If the real packages are imported already. Names taken from them stay real.
    """
    if _FINDER in sys.meta_path:
        return
    earlier = _imported()
    # An import that failed halfway leaves submodules without their package. Nobody holds those.
    if real := [name for name, module in earlier.items() if module and "." not in name]:
        warnings.warn(
            f"the real {' and '.join(real)} had been imported before compat.install(), so code "
            "that imported it goes on using it: call install() first",
            RuntimeWarning,
            stacklevel=2,
        )
    _displaced.update({name: sys.modules.pop(name) for name in earlier})
    sys.meta_path.insert(0, _FINDER)
    _set_python_path([_STARTUP, *_rest_of_python_path()])


def uninstall() -> None:
    """Undo `install`, for later imports and processes. Names already imported go on working."""
    _set_python_path(_rest_of_python_path())
    if _FINDER not in sys.meta_path:
        return
    sys.meta_path.remove(_FINDER)
    for name in _imported():
        del sys.modules[name]
    sys.modules.update(_displaced)
    _displaced.clear()


def _imported() -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if is_served_package(name)}


def _rest_of_python_path() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != _STARTUP] if path else []


def _set_python_path(entries: list[str]) -> None:
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)
