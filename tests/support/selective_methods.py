"""The methods that the selective scan's tests run over, and what each is held to."""

from unittest import mock

import pytest

from mamba_kernels.selective.checks import check_inputs
from mamba_kernels.selective.chunked import passes as chunked
from mamba_kernels.selective.inputs import Inputs

UNFUSED = ["sequential", "blelloch", "heinsen"]
IN_PYTORCH = [*UNFUSED, "chunked"]
TRITON = pytest.param("triton", marks=pytest.mark.triton)
COMPILED_TRITON = pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.gpu])
SLOW_TRITON = pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.slow])

every_method = pytest.mark.parametrize("method", [*IN_PYTORCH, TRITON])
# For sizes that the interpreter would take minutes over.
every_fast_method = pytest.mark.parametrize("method", [*IN_PYTORCH, COMPILED_TRITON])
recomputing_methods = pytest.mark.parametrize("method", ["chunked", TRITON])


def cases(names, everywhere, others):
    """Every method on every case, except that Triton's slow interpreter skips the `others`."""
    rows = []
    for index, case in enumerate([*everywhere, *others]):
        case = case if "," in names else (case,)
        triton = TRITON if index < len(everywhere) else COMPILED_TRITON
        rows += [(method, *case) for method in IN_PYTORCH]
        rows.append(pytest.param("triton", *case, marks=triton.marks))
    return pytest.mark.parametrize(f"method, {names}", rows, ids=str)


def as_inputs(arguments):
    return check_inputs(*(arguments.get(name) for name in Inputs._fields))


def floor(method):
    """Log space is not promised 1e-5: its error grows with the sum of |delta A|."""
    return 1e-3 if method == "heinsen" else 0.0


def shortest_chunks():
    """Chunks of 16 steps and spans of 64, which otherwise only large states get."""
    return mock.patch.multiple(chunked, CPU_TILE=1, ACCELERATOR_TILE=1)
