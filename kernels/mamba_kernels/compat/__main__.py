"""Run a script or a module as `python` would, after `mamba_kernels.compat.install()`."""

import os
import runpy
import sys

from mamba_kernels.compat import install

USAGE = "usage: python -m mamba_kernels.compat (SCRIPT | -m MODULE) [ARGUMENT ...]"


def _run_script(script: str) -> None:
    path = os.path.expanduser(script)
    if not os.path.exists(path):
        sys.exit(f"SCRIPT must be a Python file, but {script!r} does not exist\n{USAGE}")
    if not sys.flags.safe_path:  # `python -m` put the working folder where the script's belongs.
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    runpy.run_path(os.path.abspath(path), run_name="__main__")


def main() -> None:
    match sys.argv[1:]:
        case ["-h" | "--help", *_]:
            print(USAGE, __doc__, sep="\n\n")
        case ["-m", module, *_]:
            del sys.argv[:2]
            install()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            del sys.argv[0]
            install()
            _run_script(script)
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    main()
