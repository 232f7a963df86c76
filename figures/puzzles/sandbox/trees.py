"""`tl.associative_scan` and `tl.reduce` for the interpreter, grouped as a GPU might group them.

From left to right, a combine that is not associative gives the right answer. In a tree it does
not, and nor does a reduction's that is not commutative. A tree is also far quicker to interpret,
since each round combines whole tiles. Both functions become methods of Triton's `operation`.
"""

from typing import Any

import numpy as np

from .launch import KernelError


class TruthOfTile(KernelError):
    """A kernel asked Python whether a whole tile is true."""


def scan(operation: Any, tiles: Any) -> list[Any]:
    axis, values = operation.axis, [tile.handle.data for tile in tiles]
    steps = np.indices(values[0].shape)[axis]
    for level in range(values[0].shape[axis].bit_length() - 1):
        earlier = [np.roll(x, 2**level, axis) for x in values]
        combined = _combine(operation, tiles, earlier, values)
        values = [np.where(steps >= 2**level, *pair) for pair in zip(combined, values, strict=True)]
    return [operation.to_tensor(x, tile.dtype) for x, tile in zip(values, tiles, strict=True)]


def reduce(operation: Any, tiles: Any) -> list[Any]:
    values = [tile.handle.data for tile in tiles]
    axes = range(values[0].ndim) if operation.axis is None else [operation.axis]
    for axis in axes:
        while values[0].shape[axis] > 1:
            left, right = zip(*(np.split(x, 2, axis) for x in values), strict=True)
            values = _combine(operation, tiles, left, right)
    if not operation.keep_dims:
        values = [x.squeeze(tuple(axes)) for x in values]
    return [operation.to_tensor(x, tile.dtype) for x, tile in zip(values, tiles, strict=True)]


def _combine(operation: Any, tiles: Any, left: Any, right: Any) -> list[np.ndarray]:
    dtypes, shape = [tile.dtype for tile in tiles] * 2, left[0].shape

    def call(operands: list[Any]) -> list[np.ndarray]:
        results = operation.combine_fn(*map(operation.to_tensor, operands, dtypes))
        results = results if isinstance(results, tuple) else (results,)
        return [x.handle.data if hasattr(x, "handle") else np.array([x]) for x in results]

    try:
        return [np.broadcast_to(x, shape) for x in call([*left, *right])]
    except TruthOfTile:  # A combine is written for scalars, so it may have an `if`.
        each = [call([x[index] for x in (*left, *right)]) for index in np.ndindex(shape)]
        return [np.reshape(column, shape) for column in zip(*each, strict=True)]
