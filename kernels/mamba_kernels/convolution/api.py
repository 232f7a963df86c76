"""The convolution as the block calls it."""

from torch import Tensor

from mamba_kernels.convolution.definition import Convolution, gradients
from mamba_kernels.convolution.ops import CONVOLUTION, CONVOLUTION_BACKWARD


def convolve(c: Convolution) -> Tensor:
    """u, with the shape and dtype of x. Differentiable."""
    return CONVOLUTION(c)[0]


def convolve_backward(c: Convolution, du: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight, bias and history."""
    return gradients(c, *CONVOLUTION_BACKWARD(du, c))
