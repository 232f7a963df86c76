"""Applies a diff to a pair of kernels, so that the diff on the page is the change that runs."""

import hashlib
import inspect
import linecache
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FUNCTIONS = ("forward_kernel", "fused_forward", "backward_kernel", "fused_backward")


class _Scan(torch.autograd.Function):
    """The tutorial's `MambaScan`, round any two launchers."""

    @staticmethod
    def forward(ctx: Any, scope: dict[str, Any], *inputs: Tensor) -> Tensor:
        out, saved = scope["fused_forward"](*inputs)
        ctx.save_for_backward(saved, *inputs)
        ctx.launcher = scope["fused_backward"]
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.launcher(dout.contiguous(), *ctx.saved_tensors)


@dataclass(frozen=True, repr=False)
class Edited:
    """A differentiable function of the eight inputs. Printing it gives all of its code."""

    diff: str
    sources: dict[str, str]
    scope: dict[str, Any]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return _Scan.apply(self.scope, *inputs)

    @property
    def launchers(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        return self.scope["fused_forward"], self.scope["fused_backward"]

    def __repr__(self) -> str:
        return "\n\n".join(self.sources.values())


def edit(before: Edited | Callable[..., Any], diff: str) -> Edited:
    """The `FUNCTIONS` of an earlier edit, or those defined beside `before`, changed by a diff.

    A line `@@ name, name` opens a hunk, and says which functions it applies to. Its other lines
    start with `-`, `+` or a space. Those without a `+` must occur, together, once in each function.
    """
    if isinstance(before, Edited):
        sources, notebook = dict(before.sources), before.scope["__notebook__"]
    else:
        notebook = before.__globals__
        kernels = (getattr(notebook[name], "fn", notebook[name]) for name in FUNCTIONS)
        sources = dict(zip(FUNCTIONS, map(inspect.getsource, kernels), strict=True))
    diff = diff.strip("\n")
    preamble, *hunks = re.split(r"^@@ *", diff, flags=re.MULTILINE)
    if preamble.strip():
        raise ValueError(f"diff: expected a first line such as '@@ {FUNCTIONS[0]}'")
    for hunk in hunks:
        header, *lines = hunk.rstrip("\n").split("\n")
        for name in re.split(r"[,\s]+", header.strip()):
            if name not in sources:
                raise ValueError(f"diff: expected one of {FUNCTIONS} after '@@', got {name!r}")
            sources[name] = _apply(lines, sources[name], name)
    return Edited(diff, sources, _define("\n\n".join(sources.values()), notebook))


def _apply(hunk: list[str], source: str, name: str) -> str:
    if odd := [line for line in hunk if line[:1] not in "+- "]:
        raise ValueError(f"diff: expected '+', '-' or a space at the start of {odd[0]!r}")
    old, new = ([line[1:] for line in hunk if line[:1] != sign] for sign in "+-")
    lines = source.splitlines()
    places = [i for i in range(len(lines)) if lines[i : i + len(old)] == old]
    if len(places) != 1:
        raise ValueError(
            f"diff: expected these lines once in {name}, but found them {len(places)} times. If "
            "you have changed them in a cell above, change them here too.\n" + "\n".join(old)
        )
    lines[places[0] : places[0] + len(old)] = new
    return "\n".join(lines) + "\n"


def _define(code: str, notebook: dict[str, Any]) -> dict[str, Any]:
    # Triton reads a kernel's source through linecache, as it does for a notebook's cells.
    file = f"<edited-{hashlib.sha256(code.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
    scope = notebook | {"__notebook__": notebook}
    exec(compile(code, file, "exec"), scope)
    return scope
