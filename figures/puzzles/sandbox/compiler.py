"""A worker that takes a kernel through the front end of Triton's compiler, with no GPU.

That is where a GPU's objections come from: a variable that changes shape in a loop, an `if` on a
tile, a `break`. It takes hundredths of a second, where the whole compiler takes a second or so.
"""

import ast
from types import SimpleNamespace
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError
from triton.runtime import driver

from . import transport
from .launch import Launch, Outcome

NO_CARD = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 80, 32),
)
NO_INDEXING = (
    "neither a pointer nor a tile can be indexed. Write tl.load(pointer + offsets) or "
    "tl.store(pointer + offsets, values), and pick or change part of a tile with tl.where."
)
# Triton's words for two slips that are natural after PyTorch, and what to do about them.
ADVICE = {
    "unsupported tensor index": NO_INDEXING,
    "simultaneous multiple comparison": "put each comparison in brackets: (n < N) & (t < L).",
}


class Accepted(Exception):
    """Stops the compiler once its front end is done."""


def run(launch: Launch) -> Outcome:
    try:
        launch.kernel.run(grid=launch.grid, warmup=True, **launch.arguments, **launch.options)
    except Accepted:
        pass
    except CompilationError as error:
        return Outcome(faults=[explain(error)])
    except RuntimeError as error:  # Raised before compiling starts, and so with no line.
        if "Unsupported function referenced" not in str(error):
            raise
        advice = "Inside a kernel, call only tl functions and other @triton.jit functions"
        return Outcome(faults=[f"{advice}: tl.exp, say, and not torch.exp.\n  {error}"])
    return Outcome()


def explain(error: CompilationError) -> str:
    """The root cause, at the innermost line that the reader wrote."""
    place, cause, indexed = "", error, False
    while True:
        for source in reversed(transport.ARRIVED.values()):
            if source.text == getattr(cause, "src", None) and hasattr(cause.node, "lineno"):
                place = "\n  " + source.quote(source.first_line + cause.node.lineno - 1)
                indexed = any(map(indexes_as_in_pytorch, ast.walk(cause.node)))
                break
        if cause.__cause__ is None:
            break
        cause = cause.__cause__
    reason = NO_INDEXING if indexed else getattr(cause, "error_message", None) or cause
    reason = next((advice for words, advice in ADVICE.items() if words in str(reason)), reason)
    return f"Triton cannot compile this: {reason}{place}"


def indexes_as_in_pytorch(node: ast.AST) -> bool:
    """`x[i] = ...` or `x_ptr[i]`, for which Triton's own messages point elsewhere."""
    return isinstance(node, ast.Subscript) and (
        isinstance(node.ctx, ast.Store) or ast.unparse(node.value).endswith("_ptr")
    )


def make_ir_and_stop(self: ASTSource, *args: Any, make_ir: Any = ASTSource.make_ir) -> None:
    make_ir(self, *args)
    raise Accepted


driver.set_active(NO_CARD)
ASTSource.make_ir = make_ir_and_stop
