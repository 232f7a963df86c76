"""What the chunked scan does to one chunk, in a few reused tiles that stay in cache.

The shapes are in `blocks`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_kernels.discretization import exprel
from mamba_kernels.selective.chunked.blocks import STATES, Blocks
from mamba_kernels.selective.chunked.recurrence import Steps, recur
from mamba_kernels.selective.inputs import Inputs
from mamba_kernels.selective.precision import real_dtype, state_dtype, widen_matrix


class Workspace:
    """One call's parameters, and its tiles: a, h, scratch and any other `names`."""

    def __init__(
        self, inputs: Inputs, softplus: bool, rule: str, inner: str, steps: int, *names: str
    ) -> None:
        self.inputs, self.softplus, self.rule, self.inner = inputs, softplus, rule, inner
        self.real, self.dtype = real_dtype(inputs), state_dtype(inputs)
        self.blocks = blocks = Blocks(inputs)
        self.A, self.B, self.C = (
            blocks.matrix(widen_matrix(M, inputs)) for M in (inputs.A, inputs.B, inputs.C)
        )
        self.D, self._delta_bias = (
            None if x is None else blocks.matrix(x.to(self.real)[:, None])
            for x in (inputs.D, inputs.delta_bias)
        )
        self._A_log2e = self.A * math.log2(math.e)
        # A GPU may round a matrix product to TF32, and a CPU that has been told to, to bf16.
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        exact = self.A.is_cpu and precision in ("none", "ieee")
        self._exact_products = exact and not self.dtype.is_complex

        names = ("a", "h", "scratch", *names)
        shape = (blocks.rows, blocks.count, min(steps, inputs.u.shape[2]), *self.A.shape[STATES:])
        self.memory = {name: self.A.new_empty(shape) for name in names}
        self._tiles: dict[tuple[str, torch.Size], Steps] = {}

    def tile(self, name: str, like: Tensor) -> Steps:
        """A contiguous tile with the rows and steps of `like`, at the start of its memory."""
        key = name, like.shape[:STATES]
        if key not in self._tiles:
            shape = (*like.shape[:STATES], *self.A.shape[STATES:])
            self._tiles[key] = Steps(self.memory[name].view(-1)[: math.prod(shape)].view(shape))
        return self._tiles[key]

    def load(self, x: Tensor) -> Tensor:
        """A copy of a (batch, dim, steps) tensor, laid out and widened."""
        return self.blocks.load(x, self.real)

    def load_delta(self, rows: slice, span: slice) -> tuple[Tensor, Tensor]:
        """The step sizes, and what they were before the softplus."""
        raw = self.load(self.inputs.delta[rows, :, span])
        if self._delta_bias is not None:
            raw += self._delta_bias
        return F.softplus(raw) if self.softplus else raw, raw

    def states(
        self, u: Tensor, delta: Tensor, B: Tensor, carry: Tensor
    ) -> tuple[Steps, Tensor, Tensor, Steps]:
        """a, weight, weight u and h, for h = a h_before + weight u B, until the next call."""
        a, h = self.tile("a", u), self.tile("h", u)
        if self.dtype.is_complex:
            torch.mul(delta, self.A, out=a.values).exp_()
        else:
            torch.mul(delta, self._A_log2e, out=a.values).exp2_()  # faster than exp
        weight = exprel(delta * self.A) * delta if self.rule == "zoh" else delta
        weighted_u = weight * u
        torch.mul(B, weighted_u, out=h.values)
        h.first.addcmul_(a.first, carry)
        recur(a, h, self.inner)
        return a, weight, weighted_u, h

    def read_out(self, C: Tensor, h: Tensor) -> Tensor:
        """The sum of C h over N; twice its real part when complex."""
        y = self.sum_over_states(C, h)
        return 2 * y.real if y.is_complex() else y

    def sum_over_states(self, matrix: Tensor, tile: Tensor) -> Tensor:
        """The sum over N of B or C times a tile."""
        if self._is_matrix_product(matrix):
            return _product(matrix.mT, tile)
        return self.times(matrix, tile).sum(STATES, keepdim=True)

    def add_products(self, dmatrix: Tensor, tile: Tensor, x: Tensor) -> None:
        """dB or dC += tile x, summed over everything that shares an entry."""
        if self._is_matrix_product(dmatrix) and x.shape[STATES] == 1:
            dmatrix += _product(x, tile.mT).mT
        else:
            dmatrix += self.times(x, tile).sum_to_size(dmatrix.shape)

    def times(self, x: Tensor, tile: Tensor) -> Tensor:
        """x times a tile, until the next call."""
        return torch.mul(x, tile, out=self.tile("scratch", tile).values)

    def _is_matrix_product(self, matrix: Tensor) -> bool:
        """One pass in place of two, when a block's channels share the B or C."""
        return self._exact_products and matrix.ndim == 5


def window(matrix: Tensor, rows: slice, span: slice) -> Tensor:
    """The part of B or C, or of a gradient of one, that these rows and steps use."""
    return matrix if matrix.ndim == 4 else matrix[rows, :, span]


def zoh_weight_slope(delta: Tensor, A: Tensor, a: Tensor, weight: Tensor) -> Tensor:
    """The derivative in A of (exp(delta A) - 1) / A: by its series where the quotient cancels."""
    x = delta * A
    series = torch.zeros_like(x)
    for k in reversed(range(15 if delta.dtype == torch.float64 else 8)):
        series.mul_(x).add_((k + 1) / math.factorial(k + 2))
    return torch.where(x.abs() < 0.5, delta * delta * series, (delta * a - weight) / A)


def _product(row: Tensor, matrix: Tensor) -> Tensor:
    """row @ matrix. Autocast leaves alone a call with `out`."""
    return torch.matmul(row, matrix, out=row.new_empty(0))
