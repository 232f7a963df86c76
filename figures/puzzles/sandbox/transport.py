"""Carries a kernel to a worker as source, with the helpers and constants that it names.

The worker applies `triton.jit` again, so it may interpret what the notebook would compile.
"""

import ast
import collections
import importlib
import inspect
import io
import linecache
import pickle
import textwrap
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .launch import KernelError


@dataclass(frozen=True)
class Source:
    name: str
    first_line: int  # of the `def`, in its cell or file
    text: str  # from the `def` on

    def quote(self, line: int) -> str:
        """Names a line, numbered as in its cell or file, and shows it."""
        code = self.text.splitlines()[line - self.first_line].strip()
        return f"line {line}, in {self.name}:  {code}"


# In a worker: every function that has arrived, by the file name that its frames bear.
ARRIVED: dict[str, Source] = {}
# In a worker: what it gives those functions in place of Python's built-ins.
BUILTINS: dict[str, Any] = {}


def is_kernel(value: Any) -> bool:
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    return isinstance(value, JITFunction | InterpretedFunction)


def source_of(kernel: Any) -> Source:
    try:
        lines, first_line = inspect.getsourcelines(kernel.fn)
    except OSError:
        raise KernelError(
            f"Triton needs the source of {kernel.fn.__name__}: define it in a cell or a file."
        ) from None
    decorators = next(at for at, line in enumerate(lines) if line.lstrip().startswith("def "))
    text = textwrap.dedent("".join(lines[decorators:]))
    return Source(kernel.fn.__name__, first_line + decorators, text)


def pack(value: Any) -> bytes:
    """Pickles a value that may hold kernels."""
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump(value)
    except RecursionError:
        raise KernelError("The kernel's helpers call each other in a circle.") from None
    return stream.getvalue()


def define(source: Source, scope: dict[str, Any]) -> Any:
    """Makes a kernel from its source, in which `scope` holds the globals."""
    import triton
    import triton.language as tl

    if not triton.knobs.runtime.interpret:
        source = _without_prints(source)
    filename = f"<kernel {len(ARRIVED)}>"
    ARRIVED[filename] = source
    text = "\n" * (source.first_line - 1) + source.text
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    # The interpreter takes over those modules of the language that it finds among the globals.
    scope = BUILTINS | scope | {"__name__": "kernels", "__language__": tl, "__core__": tl.core}
    exec(compile(text, filename, "exec"), scope)
    scope[source.name] = triton.jit(scope[source.name])
    return scope[source.name]


def _without_prints(source: Source) -> Source:
    """The interpreter does the printing. The compiler would refuse most of it, `print(x)` too."""
    lines = source.text.splitlines(keepends=True)
    statements = [node for node in ast.walk(ast.parse(source.text)) if isinstance(node, ast.Expr)]
    for node in sorted(statements, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        match node:
            case ast.Expr(ast.Call(ast.Name("print")), lineno=first, end_lineno=int(last)):
                before = lines[first - 1].encode()[: node.col_offset].decode()
                after = lines[last - 1].encode()[node.end_col_offset :].decode()
                lines[first - 1 : last] = [f"{before}pass{after}"] + ["\n"] * (last - first)
    return Source(source.name, source.first_line, "".join(lines))


class _Excerpt(ModuleType):
    """What a kernel uses of a module. A worker that imported it would miss any later edit."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Excerpt):
            return _empty_module, (value.__name__,), vars(value)
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if is_kernel(value) and _is_tritons(value.fn.__module__):
            return getattr, (importlib.import_module(value.fn.__module__), value.fn.__name__)
        if is_kernel(value):
            source = source_of(value)
            return define, (source, _scope_of(value, source))
        if _is_named_tuple(value):  # a worker cannot import a class from a notebook
            return _named_tuple, (value.__name__, value._fields, value._field_defaults)
        return NotImplemented


def _scope_of(kernel: Any, source: Source) -> dict[str, Any]:
    """What the kernel names that is defined outside it."""
    function = kernel.fn
    outside = function.__globals__ | inspect.getclosurevars(function).nonlocals
    own = {source.name, *function.__code__.co_varnames, *function.__code__.co_cellvars}
    scope: dict[str, Any] = {}
    for node in ast.walk(ast.parse(source.text)):
        if isinstance(node, ast.Name | ast.Attribute):
            path = ast.unparse(node).split(".")
            if path[0] in outside and path[0] not in own:
                _carry(path, outside, scope)
        if isinstance(node, ast.Name) and node.id in scope:
            value = outside[node.id]
            if not _may_be_global(value):
                raise KernelError(
                    f"`{node.id}` is a Python {type(value).__name__} from outside the kernel. A "
                    "kernel can use its own arguments and variables, `@triton.jit` functions and "
                    f"`tl.constexpr` constants.\n  "
                    + source.quote(source.first_line + node.lineno - 1)
                )
    return scope


def _carry(path: list[str], here: dict[str, Any], there: dict[str, Any]) -> None:
    """Copies what a dotted name, such as `helpers.then`, needs from one namespace to another."""
    name, *rest = path
    value = here[name]
    if not isinstance(value, ModuleType) or _is_tritons(value.__name__):
        there[name] = value
        return
    excerpt = there.setdefault(name, _Excerpt(value.__name__))
    if rest and rest[0] in vars(value):
        _carry(rest, vars(value), vars(excerpt))


def _may_be_global(value: Any) -> bool:
    return (
        isinstance(value, ModuleType)
        or is_kernel(value)
        or _is_named_tuple(value)
        or _is_tritons(getattr(value, "__module__", None) or "")
    )


def _is_tritons(module: str) -> bool:
    return module.partition(".")[0] == "triton"


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields")


def _empty_module(name: str) -> ModuleType:
    return ModuleType(name)


def _named_tuple(name: str, fields: tuple[str, ...], defaults: dict[str, Any]) -> type:
    return collections.namedtuple(name, fields, defaults=defaults.values())
