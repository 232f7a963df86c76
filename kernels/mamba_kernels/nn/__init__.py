"""The Mamba block, and a language model built from it."""

from mamba_kernels.nn.bidirectional import BiMamba
from mamba_kernels.nn.block import Mamba
from mamba_kernels.nn.language_model import MambaLM
from mamba_kernels.nn.norm import RMSNorm
from mamba_kernels.nn.residual import Block

__all__ = ["BiMamba", "Block", "Mamba", "MambaLM", "RMSNorm"]
