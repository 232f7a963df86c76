"""The rows of the running table: each is a function of the selective scan's eight inputs.

A rung that does only part of that work has PyTorch do the rest. Its kernel is looked up in the
tutorial's `Scope`: a notebook's globals, or what `published` reads from the tutorial's source.
"""

import ast
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from figures.ladder.edits import edit
from figures.measure.workload import implementation
from mamba_kernels import scan

Scope = Mapping[str, Any]
Scan = Callable[..., Tensor]

TUTORIAL = Path(__file__).parents[2] / "annotated_mamba.py"
OURS, PEER, FLOOR = "our kernel", "mamba-ssm", "floor"


@functools.cache
def published(path: Path = TUTORIAL) -> Scope:
    """The tutorial's functions, classes and edits, defined without running any of its examples."""
    import triton

    def defines(node: ast.stmt) -> bool:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            return ast.unparse(node.value.func) == "edit"
        return isinstance(node, ast.FunctionDef | ast.ClassDef)

    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = list(filter(defines, tree.body))
    scope = {"torch": torch, "F": F, "triton": triton, "tl": triton.language}
    scope |= {"__name__": path.stem, "scan": scan, "edit": edit}
    exec(compile(tree, path, "exec"), scope)
    return scope


def _with_the_rest(core: Scan) -> Scan:
    """From a function of (u, delta, A, B, C) in fp32: the softplus before it, D and z after."""

    def whole(*inputs: Tensor) -> Tensor:
        u, delta, A, B, C, D, z, bias = (x.float() for x in inputs)
        y = core(u, F.softplus(delta + bias[:, None]), A, B, C) + D[:, None] * u
        return (y * F.silu(z)).to(inputs[0].dtype)

    return whole


def _unfused(first_order: Scan) -> Scan:
    """From a scan of (rows, L) gates and tokens, which PyTorch has to make and to read out."""

    def core(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        a, b = (delta[:, :, None] * A[:, :, None]).exp(), (delta * u)[:, :, None] * B[:, None]
        h = first_order(a.flatten(0, 2), b.flatten(0, 2)).view_as(b)
        return (C[:, None] * h).sum(2)

    return _with_the_rest(core)


def _first_order_rung(kernel: Any, most_steps: int) -> Scan:
    def launch(a: Tensor, b: Tensor) -> Tensor:
        h, (rows, L) = torch.empty_like(b), b.shape
        kernel[(rows,)](a, b, h, L, STEPS=min(most_steps, 1 << (L - 1).bit_length()))
        return h

    return _unfused(launch)


def _fused_rung(kernel: Any, channels: int | None = None) -> Scan:
    def core(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        y, (batch, dim, L), N = torch.empty_like(u), u.shape, A.shape[1]
        if channels is None:
            kernel[dim, batch](u, delta, A, B, C, y, L, N, STEPS=32)
        else:
            grid = -(-dim // channels), batch
            kernel[grid](u, delta, A, B, C, y, dim, L, N, STEPS=32, CHANNELS=channels)
        return y

    return _with_the_rest(core)


class Row(NamedTuple):
    title: str
    build: Callable[[Scope], Scan]
    backward: bool = True


def _method(title: str, name: str) -> Row:
    return Row(title, lambda _: implementation(name))


def _edit(number: int, title: str) -> Row:
    return Row(f"edit {number}: {title}", lambda scope: scope[f"edit_{number}"])


_ROWS = (
    _method("loop", "sequential"),
    _method("tree", "blelloch"),
    _method("log space", "heinsen"),
    _method("chunks", "chunked"),
    Row("rung 2: gates", lambda s: _first_order_rung(s["gated_scan"], 2**20), False),
    Row("rung 3: a carry", lambda s: _first_order_rung(s["carried_scan"], 512), False),
    Row("rung 4: many states", lambda s: _fused_rung(s["tiny_mamba"]), False),
    Row("rung 5: many channels", lambda s: _fused_rung(s["banded_mamba"], 4), False),
    Row("rung 6: five equations", lambda s: lambda *x: s["fused_forward"](*x)[0], False),
    Row("rung 7: reversed scan", lambda s: _unfused(s["GatedScan"].apply)),
    Row("rung 8: recomputation", lambda s: s["MambaScan"].apply),
    _edit(1, "one warp"),
    _edit(2, "a plain loop"),
    _edit(3, "less work"),
    _edit(4, "staged B, C"),
    _edit(5, "two levels"),
    _edit(6, "split time"),
    _method(OURS, "triton"),
    _method(PEER, PEER),
)
# By short name, in the tutorial's order.
ROWS = {row.title.partition(":")[0]: row for row in _ROWS}
