"""A `vmap` rule for operators whose channels never interact.

V calls on dim channels are one call on V x dim channels, with V times the groups. That holds
whichever arguments are mapped, parameters included.
"""

from typing import Any

from torch import Tensor


def as_channels(operator: Any, size: int, axes: tuple, flat: tuple) -> tuple[list, list]:
    """Nothing is saved, as its layout is each route's own: the backward makes it again."""
    folded = []
    for name, x, axis in zip(operator.schema.names, flat, axes, strict=True):
        if name in ("save", "saved"):
            x = False if name == "save" else None
        elif isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()):
            x = in_front(x, axis, size)
            channels = _channel_axis(x.ndim - 1)
            x = x.movedim(0, channels).flatten(channels, channels + 1)
        elif axis is not None:
            raise ValueError(f"{name} must be the same for every example under vmap, got it mapped")
        folded.append(x)
    results = operator.op(*folded)
    unfolded, axes_out = [], []
    for x in results if isinstance(results, tuple) else [results]:
        axis = None if x.shape == (0,) else _channel_axis(x.ndim)  # None for an absent result.
        unfolded.append(x if axis is None else x.unflatten(axis, (size, x.shape[axis] // size)))
        axes_out.append(axis)
    return unfolded, axes_out


def in_front(x: Tensor, axis: int | None, size: int) -> Tensor:
    """x with the mapped axis first."""
    return x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)


def _channel_axis(ndim: int) -> int:
    """Parameters start with their channels; the rest have channels or groups after the batch."""
    return 0 if ndim <= 2 else 1
