"""How a program that holds one tile of long rows learns what all the earlier tiles do.

Each program posts its tile's summary, the one step (a, b) that does all its steps, on a board in
memory. Tiles form groups of K.fan, those form groups of groups, and so on, and the last member
of each group posts the group's summary too. So the way from the start of a row to any tile is a
few summaries from each level:

    tile 23, fan 4:    [0 ... 15]    [16 ... 19]    [20] [21] [22]

Which summaries are combined depends on the tile's number alone, never on which were ready first,
so every run rounds alike.

The board starts as zeros. After a line for the ticket counter it holds the groups, level by level,
each as (rows, fan, words). A word is a float's bits, inverted so that zero can mean "not yet". Each
word thus vouches for itself, and no flag or fence has to order it with another.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from mamba_kernels.scans.fused import numbers


def board_size(blocks: int, tiles: int, rows: int, fan: int, is_complex: bool) -> int:
    """In words, for `blocks` blocks of `rows` rows, each of them `tiles` tiles long."""
    groups = 0
    while tiles > 1:
        tiles = triton.cdiv(tiles, fan)
        groups += tiles
    return 32 + blocks * groups * rows * fan * (4 if is_complex else 2)


@triton.jit
def take_ticket(board):
    """Number programs in the order that they start, so that none waits for one yet to start."""
    return tl.atomic_add(board, 1, sem="relaxed").to(tl.int32)


@triton.jit
def afresh(n, place):
    """n again, but whatever follows from it is computed anew, and not held through the wait.

    How many tiles can wait at once sets the speed, so registers are dearer than arithmetic. The
    compiler cannot know that a ticket is never negative.
    """
    return n * (1 + (place[2] >> 31))


@triton.jit
def post(group, member, a, b, K: tl.constexpr):
    if K.complex:
        floats = tl.join(tl.join(a[0], a[1]), tl.join(b[0], b[1])).reshape(K.rows, 4)
    else:
        floats = tl.join(a[0], b[0])
    words = ~numbers.to_bits(floats)
    words = tl.where(words == 0, 1, words)  # Only one NaN inverts to zero. Post another NaN.
    WORDS: tl.constexpr = words.shape[1]
    places = (tl.arange(0, K.rows)[:, None] * K.fan + member) * WORDS + tl.arange(0, WORDS)
    tl.atomic_add(group + places, words, sem="relaxed")


@triton.jit
def peek(pointers, mask):
    """Read past this multiprocessor's cache, where others' posts would never show."""
    if is_hip():  # Triton ignores `volatile` there.
        return tl.where(mask, tl.atomic_add(pointers, 0, mask, sem="relaxed"), 1)
    else:
        return tl.load(pointers, mask, 1, volatile=True)


@triton.jit
def await_earlier(group, member, WORDS: tl.constexpr, K: tl.constexpr):
    """The one step that does all of a group's members before this one, once they are posted."""
    # There must be a word for each thread, or two might read the same one and disagree.
    places = tl.arange(0, K.rows * K.fan * WORDS)
    wanted = places // WORDS % K.fan < member
    words = peek(group + places, wanted)
    while tl.max((words == 0).to(tl.int32), 0) > 0:
        words = peek(group + places, wanted)

    floats = numbers.from_bits(~words)
    if K.complex:
        a, b = tl.split(floats.reshape(K.rows, K.fan, 2, 2))
        a, b = tl.split(a), tl.split(b)
    else:
        real_a, real_b = tl.split(floats.reshape(K.rows, K.fan, 2))
        a, b = (real_a,), (real_b,)
    earlier = tl.arange(0, K.fan) < member
    a = numbers.where(earlier, a, numbers.constant_like(a, 1.0))
    b = numbers.where(earlier, b, numbers.constant_like(b, 0.0))
    a, b = numbers.combine_prefixes(a, b, 1)
    return numbers.last(a), numbers.last(b)


@triton.jit
def look_back(start, own_a, own_b, board, place, K: tl.constexpr):
    """The state that enters this tile, from the state at the start of its rows. All are (rows,).

    `place` is (this block of rows, how many blocks, this tile, how many tiles in a block).
    """
    block, blocks, node, nodes = place
    WORDS: tl.constexpr = 4 if K.complex else 2
    # (a, b) leads from the start of the node that holds this tile, to this tile.
    a, b = numbers.constant_like(start, 1.0), numbers.constant_like(start, 0.0)
    ends_node, level = node >= 0, 0
    while nodes > 1:
        groups, member = tl.cdiv(nodes, K.fan), node % K.fan
        number = (level + block * groups + node // K.fan).to(tl.int64)
        group = board + 32 + number * (K.rows * K.fan * WORDS)
        if ends_node:
            node_b = numbers.multiply_add(own_a, b, own_b)
            post(group, member, numbers.multiply(own_a, a), node_b, K)
        earlier_a, earlier_b = await_earlier(group, member, WORDS, K)
        a, b = numbers.multiply(a, earlier_a), numbers.multiply_add(a, earlier_b, b)
        ends_node &= member == K.fan - 1
        node, nodes, level = node // K.fan, groups, level + blocks * groups
    return numbers.multiply_add(a, start, b)
