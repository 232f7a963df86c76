"""Judges a puzzle's kernel. The tutorial's cells call `attempt` and `solution`."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import notebook
from .catalogue import PUZZLES, Case
from .comparison import blank, compare
from .sandbox.call import Call, signature_of
from .sandbox.launch import KernelError, Outcome
from .sandbox.transport import source_of

SOLUTIONS = Path(__file__).with_name("solutions.py")


@dataclass
class Verdict:
    passed: bool
    report: str


def attempt(name: str, kernel: Any) -> None:
    """Prints the verdict on the reader's kernel. A wrong one does not stop the notebook."""
    _check_name(name)
    if notebook.have_triton():
        print(judge(name, kernel).report)


def solution(name: str) -> None:
    """Lists a puzzle's answer, and checks it as it would the reader's. Raises if it is wrong."""
    _check_name(name)
    notebook.source(SOLUTIONS, name)
    if notebook.have_triton():
        from . import solutions

        verdict = judge(name, getattr(solutions, name))
        if not verdict.passed:
            raise AssertionError(verdict.report)
        print(verdict.report)


def judge(name: str, kernel: Any) -> Verdict:
    """Runs the kernel on each of the puzzle's cases, and reports on the first that it fails.

    Only a kernel that has passed them all in the interpreter is then tried on the GPU, if any.
    """
    _check_name(name)
    cases = list(PUZZLES[name]())
    try:
        _check_parameters(kernel, cases[0])
        if blanks := _blanks(kernel):
            lines = f"line{'s' * (len(blanks) > 1)} {', '.join(map(str, blanks))}"
            return Verdict(False, f"Your turn: replace each `...` ({lines}), and run this again.")
        trials = [Trial(kernel, case) for case in cases]
    except KernelError as error:
        return Verdict(False, f"✗ {error}")

    printed = ""  # from one case only: the one that failed, or else the first
    for trial in trials:
        outcome = trial.call.rehearse()
        if failure := trial.failure(outcome):
            return Verdict(False, f"{outcome.printed}✗ {failure}")
        printed = printed or outcome.printed
    where = "in the interpreter"
    if torch.cuda.is_available():
        where += " and on the GPU"
        for trial in trials:
            if failure := trial.failure(trial.call.run_on_gpu()):
                return Verdict(False, f"✗ Right in the interpreter, but not on the GPU. {failure}")
    claim = f"{kernel.fn.__name__} is right, and stays in bounds, at {len(trials)} sizes"
    return Verdict(True, f"{printed}✓ {claim} ({where})")


class Trial:
    """A kernel, ready to run on one case."""

    def __init__(self, kernel: Any, case: Case) -> None:
        self.case = case
        self.outputs = {name: blank(want.shape) for name, want in case.outputs.items()}
        for name in case.sums:
            self.outputs[name].zero_()
        tensors = {f"{name}_ptr": x for name, x in (case.inputs | self.outputs).items()}
        inputs = [f"{name}_ptr" for name in case.inputs]
        self.call = Call(kernel, case.grid, tensors | case.numbers, read_only=inputs)

    def failure(self, outcome: Outcome) -> str | None:
        faults = list(outcome.faults)
        if outcome.buffers is not None:
            self.call.keep(outcome)
            reports = (
                compare(name, x, self.case.outputs[name]) for name, x in self.outputs.items()
            )
            faults += filter(None, reports)
        sizes = ", ".join(f"{name} = {size}" for name, size in self.case.sizes.items())
        heading = f"With {sizes}, on a grid of {self.case.grid}:"
        return "\n\n".join([heading, *faults]) if faults else None


def _check_name(name: str) -> None:
    if name not in PUZZLES:
        raise ValueError(f"name: expected one of {', '.join(PUZZLES)}, got {name!r}")


def _check_parameters(kernel: Any, case: Case) -> None:
    try:
        given = list(signature_of(kernel).parameters)
    except TypeError as error:
        raise KernelError(error) from None
    wanted = [*(f"{name}_ptr" for name in case.inputs | case.outputs), *case.numbers]
    if set(given) != set(wanted):
        raise KernelError(
            f"Arguments are passed by name, so keep the skeleton's: {', '.join(wanted)}. "
            f"Yours are {', '.join(given)}."
        )


def _blanks(kernel: Any) -> list[int]:
    """The lines that still have a `...` of the skeleton."""
    source = source_of(kernel)
    lines = set()
    for node in ast.walk(ast.parse(source.text)):
        match node:  # but not `x[..., None]`, which is for the compiler to refuse
            case ast.Expr(ast.Constant(value)) | ast.Assign(value=ast.Constant(value)):
                lines |= {node.lineno} if value is ... else set()
    return sorted(source.first_line + line - 1 for line in lines)
