"""Run a script or a module as `python` would, after `mamba_kernels.compat.install()`."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from mamba_kernels.compat import install

USAGE = "usage: python -m mamba_kernels.compat (SCRIPT | -m MODULE) [ARGUMENT ...]"


def _run_script(script: str) -> None:
    path = os.path.abspath(os.path.expanduser(script))
    if not os.path.isfile(path):
        sys.exit(f"SCRIPT must be a Python file, but there is none at {script!r}\n{USAGE}")
    if not sys.flags.safe_path:  # `python -m` put the working folder where the script's belongs.
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    code = loader.source_to_code(loader.get_data(path), path)
    _run_as_main(code, __file__=path, __loader__=loader)


def _run_module(name: str) -> None:
    spec: Any = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None:
        sys.exit(f"MODULE must be one that `python -m` can run, got {name!r}\n{USAGE}")
    sys.argv[0] = spec.origin
    names = {"__file__": spec.origin, "__loader__": spec.loader, "__package__": spec.parent}
    _run_as_main(spec.loader.get_code(spec.name), __spec__=spec, **names)


def _run_as_main(code: Any, **names: Any) -> None:
    """runpy would undo this at the last line, and an exit handler could not pickle its classes."""
    sys.modules["__main__"] = module = ModuleType("__main__")
    vars(module).update(names)
    exec(code, vars(module))


def main() -> None:
    match sys.argv[1:]:
        case ["-h" | "--help", *_]:
            print(USAGE, __doc__, sep="\n\n")
        case ["-m", module, *_]:
            del sys.argv[:2]
            install()
            _run_module(module)
        case [script, *_] if not script.startswith("-"):
            del sys.argv[0]
            install()
            _run_script(script)
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    main()
