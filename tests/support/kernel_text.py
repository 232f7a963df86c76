"""Kernels from text. Triton reads a kernel's source, so the text has to be in a file."""

import importlib.util
import textwrap

HEADER = "import triton\nimport triton.language as tl\n\n\n"


def define(text, folder, **names):
    """The module that `text` makes, with `names` among its globals."""
    path = folder / f"kernels_{len(list(folder.glob('*.py')))}.py"
    path.write_text(HEADER + textwrap.dedent(text).strip() + "\n", encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return module
