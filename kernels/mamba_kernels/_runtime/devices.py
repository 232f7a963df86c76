"""Where Triton can run, and how large the card is. Nothing here imports Triton."""

import contextlib
import functools
import importlib.util
import os

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, which takes CPU tensors."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def prefers_triton(device: torch.device) -> bool:
    """Whether method="auto" should take Triton. The interpreter is never the fastest way."""
    return HAS_TRITON and device.type == "cuda"


def require_triton(device: torch.device) -> None:
    """Raise unless method="triton" can run on this device."""
    if not HAS_TRITON:
        raise RuntimeError(
            "method='triton' needs Triton, which is not installed; method='auto' runs without it"
        )
    if device.type not in ("cuda", "meta") and not (device.type == "cpu" and interpreting()):
        raise RuntimeError(
            "method='triton' needs tensors on a GPU, or on the CPU with TRITON_INTERPRET=1 set "
            f"before Triton is first imported, got tensors on {device}; method='auto' runs anywhere"
        )


def on_device(device: torch.device) -> contextlib.AbstractContextManager:
    """Triton launches on the current GPU, wherever the tensors are: make theirs current."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return contextlib.nullcontext()


def multiprocessor_count(device: torch.device) -> int:
    """The card's size, from which launchers choose their tiles."""
    return _multiprocessor_count(device)


@functools.cache
def _multiprocessor_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 1  # The interpreter runs one program at a time.
    return torch.cuda.get_device_properties(device).multi_processor_count
