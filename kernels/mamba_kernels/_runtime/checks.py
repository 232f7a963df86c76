"""Argument checks. Each error names the argument, what was expected and what came."""

from collections.abc import Sequence

import torch
from torch import Tensor

REAL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPLEX_DTYPES = (torch.complex64, torch.complex128)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        expected = ", ".join([f"'{choice}'" for choice in choices])
        raise ValueError(f"{name} must be one of {expected}, got {value!r}")


def check_tensor(
    name: str, value: object, device: torch.device | None = None, *, allow_complex: bool = False
) -> None:
    """Require a floating-point tensor, on `device` if one is given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in REAL_DTYPES and not (allow_complex and value.dtype in COMPLEX_DTYPES):
        expected = "float16, bfloat16, float32 or float64"
        if allow_complex:
            expected += ", or complex64 or complex128"
        raise TypeError(f"{name} must have dtype {expected}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on device {device} like the others, got {value.device}")


def check_shape(name: str, value: Tensor, expected: Sequence[int], meaning: str) -> None:
    """`meaning` spells the shape in words or letters, such as "(batch, dim, L)"."""
    if value.shape != tuple(expected):
        raise ValueError(
            f"{name} must have shape {meaning} = {tuple(expected)}, got {tuple(value.shape)}"
        )


def check_broadcast(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    for size, other_size in zip(value.shape[::-1], other.shape[::-1], strict=False):
        if size != other_size and size != 1 and other_size != 1:
            raise ValueError(
                f"{name} must broadcast against {other_name} of shape {tuple(other.shape)}, "
                f"got {tuple(value.shape)}"
            )


def check_real(
    name: str, value: Tensor, device: torch.device, shape: tuple[int, ...], meaning: str
) -> None:
    check_tensor(name, value, device)
    check_shape(name, value, shape, meaning)


def check_flag(name: str, value: object) -> bool:
    """Catches a tensor or a string that slipped into a flag's position."""
    if not (value is None or isinstance(value, int) or is_numpy_bool(value)):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def is_numpy_bool(value: object) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")


def check_indices(name: str, value: object, device: torch.device) -> None:
    """Require a vector of integers, on `device` or on the CPU."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype int32 or int64, got {value.dtype}")
    if not value.is_cpu and value.device != device:
        raise ValueError(f"{name} must be on device {device} or the CPU, got {value.device}")
    if value.ndim != 1:
        raise ValueError(f"{name} must have one axis, got shape {tuple(value.shape)}")


def check_writable(name: str, value: Tensor) -> None:
    for size, stride in zip(value.shape, value.stride(), strict=True):
        if stride == 0 and size > 1 and value.numel() != 0:
            raise ValueError(
                f"{name} must own every element, since it is overwritten, got an expanded tensor "
                f"with strides {value.stride()}: pass a clone"
            )
