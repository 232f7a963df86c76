"""Pickles name a function by its module, and some name this one by its first."""

from mamba_kernels.step.api import selective_state_update

__all__ = ["selective_state_update"]
