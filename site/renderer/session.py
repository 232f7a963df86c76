"""Looks after a notebook's kernel, from the folder into which the notebook unpacks its files.

It prepares Triton, folds away what answers print, and notices edits to code that is already loaded.
"""

import ast
import html
import io
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stdout
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from IPython import get_ipython
from IPython.core.error import InputRejected
from IPython.display import display
from IPython.utils.capture import capture_output

FOLDER = Path(__file__).resolve().parent
# A restarted kernel knows nothing of this module, so each cell has to carry its own advice.
GUARD = 'assert "set_up" in globals(), "Run the set-up cell first, at the top of the notebook."'
ANSWER = "# @title Answer, in code"
RESTART = "Restart the kernel (in Colab, the session)"

_loaded: dict[Path, bytes] = {}  # each imported file of the folder, as it was then


class Advice(InputRejected):
    """Stops a cell with one line, and no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def start() -> Path:
    """Prepares this kernel, if that is not yet done, and returns the folder."""
    _prepare_triton()
    if _find in sys.path_hooks:
        return FOLDER
    package = sys.modules.get("mamba_kernels")
    if package is not None and not Path(package.__file__ or "").is_relative_to(FOLDER):
        raise Advice(f"Another mamba_kernels is already imported. {RESTART}, and run this first.")
    sys.path_hooks.insert(0, _find)
    sys.path_importer_cache.clear()
    sys.path[:0] = [str(FOLDER / "kernels"), str(FOLDER)]
    if shell := get_ipython():
        watcher = _Watcher(shell)
        shell.events.register("pre_run_cell", watcher.before)
        shell.events.register("post_run_cell", watcher.after)
        shell.ast_transformers.append(watcher)
    return FOLDER


def _prepare_triton() -> None:
    import torch

    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # or Triton 3.9 warns that it may change
    if torch.cuda.is_available():
        return
    # Triton chooses between its compiler and its interpreter when it is first imported.
    triton = sys.modules.get("triton")
    if triton is not None and isinstance(triton.language.cumsum, triton.JITFunction):
        raise Advice(f"Triton was imported before this cell. {RESTART}, and run this first.")
    os.environ["TRITON_INTERPRET"] = "1"


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        _loaded[Path(self.path)] = code = self.get_data(self.path)
        return self.source_to_code(code, self.path)


def _find(folder: str) -> FileFinder:
    if not Path(folder).is_relative_to(FOLDER):
        raise ImportError(folder)  # which leaves it to Python's own finder
    return FileFinder(folder, (_Loader, [".py"]))


def _edits() -> str:
    """Advice, if a file has changed since it was imported.

    Reloading it for the reader would leave the old code in every module that imported from it,
    and in the operators that PyTorch has registered.
    """
    for path, code in _loaded.items():
        if path.exists() and path.read_bytes() != code:
            return (
                f"{path.relative_to(FOLDER)} has changed, but its old code is still loaded. "
                f"{RESTART} and run all: your edit is kept."
            )
    return ""


def folded(shown: Iterable[str | dict[str, Any]]) -> dict[str, str]:
    """Printed text and displayed bundles, as one bundle that is closed until it is clicked.

    A notebook's own way to hide an output lasts only until the cell is run.
    """
    parts = []
    for item in shown:
        if isinstance(item, dict) and "text/html" in item:
            parts.append(item["text/html"])
        else:
            text = item if isinstance(item, str) else item.get("text/plain", "")
            parts.append(f"<pre>{html.escape(text)}</pre>")
    page = f"<details><summary><b>Answer: the output</b></summary>{''.join(parts)}</details>"
    return {"text/html": page, "text/plain": "[The answer's output]"}


class _Printed(io.TextIOBase):
    """Puts what is printed among what is displayed, so that their order is kept."""

    def __init__(self, shown: list[Any]) -> None:
        self.shown = shown

    def write(self, text: str) -> int:
        before = self.shown.pop() if self.shown and isinstance(self.shown[-1], str) else ""
        self.shown.append(before + text)
        return len(text)


class _Watcher:
    """IPython calls `before`, `visit` and `after` for each cell."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.ours = False  # whether the cell is one of the notebook's, and not the reader's own
        self.catching = ExitStack()
        self.shown: list[Any] = []

    def before(self, cell: Any) -> None:
        self.ours = GUARD in cell.raw_cell
        if cell.raw_cell.startswith(ANSWER):
            self.catching.enter_context(capture_output(stdout=False, stderr=False))
            self.shown = self.shell.display_pub.outputs
            self.catching.enter_context(redirect_stdout(_Printed(self.shown)))
            trap = self.shell.display_trap  # which shows the value of the cell's last line
            self.catching.callback(setattr, trap, "hook", trap.hook)
            trap.hook = sys.displayhook

    def visit(self, tree: ast.AST) -> ast.AST:
        if self.ours and (advice := _edits()):  # or its check would pass on the old code
            raise Advice(advice)
        return tree

    def after(self, result: Any) -> None:
        self.catching.close()
        shown, self.shown = self.shown, []
        if shown:
            display(folded(x if isinstance(x, str) else x["data"] for x in shown), raw=True)
        error = getattr(result, "error_in_exec", None)
        if not self.ours and (advice := _edits()):
            print(advice, file=sys.stderr)
        elif self.ours and isinstance(error, NameError) and error.name:
            advice = f"If `{error.name}` is from an earlier cell, run all the cells above this one."
            print(advice, file=sys.stderr)
