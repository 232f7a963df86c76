"""Real and complex arithmetic for the scan's kernels.

Triton has no complex type, so a tile of numbers is a tuple of tiles: (real,) or (real, imaginary).
Tuples exist only while compiling, and a real scan pays nothing for them.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def multiply(x, y):
    if len(x) == 1:
        return (x[0] * y[0],)
    else:
        return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


@triton.jit
def add(x, y):
    if len(x) == 1:
        return (x[0] + y[0],)
    else:
        return x[0] + y[0], x[1] + y[1]


@triton.jit
def multiply_add(a, h, b):
    return add(multiply(a, h), b)


@triton.jit
def conjugate(x):
    if len(x) == 1:
        return x
    else:
        return x[0], -x[1]


@triton.jit
def where(condition, x, y):
    if len(x) == 1:
        return (tl.where(condition, x[0], y[0]),)
    else:
        return tl.where(condition, x[0], y[0]), tl.where(condition, x[1], y[1])


@triton.jit
def expand(x, AXIS: tl.constexpr):
    return [tl.expand_dims(part, AXIS) for part in x]


@triton.jit
def pick(x, chosen, AXIS: tl.constexpr):
    """The one chosen entry along an axis. Tiles cannot be indexed, so zero the rest and add up.

    Within a thread that compiles to nothing, but only for integers: adding 0.0 changes -0.0.
    """
    return [from_bits(tl.sum(tl.where(chosen, to_bits(part), 0), AXIS)) for part in x]


@triton.jit
def last(x):
    """(rows, steps) -> (rows,)."""
    return pick(x, tl.arange(0, x[0].shape[1]) == x[0].shape[1] - 1, 1)


@triton.jit
def to_bits(x):
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def from_bits(x):
    return x.to(tl.float64 if x.dtype == tl.int64 else tl.float32, bitcast=True)


@triton.jit
def widen(x):
    """Half precision is for storage only."""
    return [part.to(tl.float64 if part.dtype == tl.float64 else tl.float32) for part in x]


@triton.jit
def zeros(shape, pointer, COMPLEX: tl.constexpr):
    """In the dtype that this pointer's numbers are widened to."""
    zero = tl.zeros(shape, pointer.dtype.element_ty)
    if COMPLEX:
        return widen((zero, zero))
    else:
        return widen((zero,))


@triton.jit
def constant_like(x, value: tl.constexpr):
    """A tile of one real value."""
    zero = tl.zeros_like(x[0])
    if len(x) == 1:
        return (zero + value,)
    else:
        return zero + value, zero


@triton.jit
def load(pointer, offsets, mask, other: tl.constexpr, COMPLEX: tl.constexpr):
    """Offsets count numbers: a complex one takes two neighbouring floats."""
    if COMPLEX:
        part = tl.arange(0, 2)
        pointers = pointer + 2 * tl.expand_dims(offsets, -1) + part
        return tl.split(tl.load(pointers, tl.expand_dims(mask, -1), tl.where(part == 0, other, 0)))
    else:
        return (tl.load(pointer + offsets, mask, other),)


@triton.jit
def store(pointer, offsets, x, mask):
    if len(x) == 1:
        tl.store(pointer + offsets, x[0], mask)
    else:
        floats = 2 * tl.expand_dims(offsets, -1) + tl.arange(0, 2)
        tl.store(pointer + floats, tl.join(x[0], x[1]), tl.expand_dims(mask, -1))


@triton.jit
def combine(a1, b1, a2, b2):
    """Two steps in a row are again a step: a2 (a1 h + b1) + b2 = (a2 a1) h + (a2 b1 + b2)."""
    return a2 * a1, a2 * b1 + b2


@triton.jit
def combine_complex(a1_re, a1_im, b1_re, b1_im, a2_re, a2_im, b2_re, b2_im):
    a = multiply((a2_re, a2_im), (a1_re, a1_im))
    b = multiply_add((a2_re, a2_im), (b1_re, b1_im), (b2_re, b2_im))
    return a[0], a[1], b[0], b[1]


@triton.jit
def combine_prefixes(a, b, AXIS: tl.constexpr):
    """For each step along an axis, the one step that does all the steps up to it."""
    if len(a) == 1:
        steps = tl.associative_scan((a[0], b[0]), AXIS, combine)
        return (steps[0],), (steps[1],)
    else:
        steps = tl.associative_scan((a[0], a[1], b[0], b[1]), AXIS, combine_complex)
        return (steps[0], steps[1]), (steps[2], steps[3])
