"""RMS norm as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from mamba_kernels.norm.api import rms_norm_fn
from mamba_kernels.norm.checks import check_number


class RMSNorm(nn.Module):
    """`rms_norm_fn` with a weight of its own, as mamba-ssm's class of this name.

    Args:
        hidden_size: The length of the last axis.
        eps: Added to the mean square.
        dropout_p: The share of x to drop in training, before the residual is added.
        device: Where the weight is made.
        dtype: Its dtype.
    """

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps = check_number("eps", eps)
        dropout_p = check_number("dropout_p", dropout_p, below=1)
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        if self.weight.ndim != 1:
            raise ValueError(f"hidden_size must be one length, got {hidden_size}")
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        """The norm of x + residual, and with `prenorm` that sum too."""
        drop = getattr(self, "drop", None)  # One pickled by mamba-ssm 1.x has none.
        return rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=drop.p if drop is not None and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
        )

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"
