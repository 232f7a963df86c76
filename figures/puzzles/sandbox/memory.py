"""The memory that an interpreted kernel sees. It checks each access before allowing it.

Each tensor is given a made-up address, very far from all the others. So a stray pointer still
shows which tensor it came from, and it is never a real address of this process.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .launch import KernelError, Pointer

Kind = Literal["reads", "writes", "adds to"]
Program = tuple[int, ...]

SPACING = 2**48  # bytes between the made-up addresses
MOST_FAULTS = 4  # the later ones are usually echoes of the first
# What one program must not have done to an element, if another is to do this to it.
CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "reads": ("writes", "adds to"),
    "writes": ("writes", "reads", "adds to"),
    "adds to": ("writes", "reads"),
}


@dataclass
class Fault:
    deed: str  # of the first program that was seen to do it
    place: str
    programs: dict[Program, None] = field(default_factory=dict)  # in order

    def __str__(self) -> str:
        first, *others = self.programs
        also = f" (and {len(others)} more like it)" if others else ""
        return f"Program {_name(first)}{also} {self.deed}\n  {self.place}"


class Buffer:
    """Some bytes, and who has touched the element that starts at each."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        # Programs are counted from 1, in the order in which they run.
        self.first_to = {kind: np.zeros(data.size, np.int16) for kind in CONFLICTS}
        self.written_in = np.zeros(data.size, np.int32)  # the last epoch


class Memory:
    def __init__(self, buffers: list[np.ndarray], current_line: Callable[[], str]) -> None:
        self.buffers = [Buffer(data) for data in buffers]
        self.current_line = current_line
        self.tensors: list[tuple[Pointer, np.ndarray]] = []  # with which offsets are its elements
        self.programs: list[Program] = []
        self.epoch = 0  # a stretch of one program with no barrier in it
        self.found: dict[tuple[str, str, str], Fault] = {}

    def place(self, pointer: Pointer) -> int:
        """Gives a tensor its address."""
        offsets = np.zeros((), np.int64)
        for size, stride in zip(pointer.shape, pointer.strides, strict=True):
            offsets = offsets[..., None] + stride * np.arange(size if stride else min(size, 1))
        is_element = np.zeros(offsets.max(initial=0) + 1, bool)
        is_element[offsets] = True
        self.tensors.append((pointer, is_element))
        return len(self.tensors) * SPACING

    def begin(self, program: Program) -> None:
        self.programs.append(program)
        self.barrier()

    def barrier(self) -> None:
        self.epoch += 1

    def faults(self) -> list[str]:
        """Those out of bounds come first, since a missing mask causes races too."""
        keys = sorted(self.found, key=lambda key: not key[0].endswith("out of bounds"))
        return [str(self.found[key]) for key in keys[:MOST_FAULTS]]

    def access(
        self,
        kind: Kind,
        addresses: np.ndarray,
        mask: np.ndarray,
        itemsize: int,
        values: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The real addresses for a tile of made-up ones, and the mask less what is forbidden."""
        addresses = addresses.astype(np.int64)
        real, allowed = np.zeros(addresses.shape, np.uint64), np.zeros(addresses.shape, bool)
        owners = np.clip((addresses + SPACING // 2) // SPACING, 1, len(self.tensors))
        for owner in np.unique(owners[mask]):
            pointer, is_element = self.tensors[owner - 1]
            lanes = mask & (owners == owner)
            offsets, misaligned = np.divmod(addresses[lanes] - owner * SPACING, pointer.itemsize)
            if itemsize != pointer.itemsize or misaligned.any():
                raise KernelError(f"{pointer.name} must stay a pointer to {pointer.dtype}.")
            inside = (offsets >= 0) & (offsets < is_element.size)
            inside[inside] = is_element[offsets[inside]]
            if not inside.all():
                self._out_of_bounds(kind, pointer, offsets[~inside], is_element)
            if kind != "reads" and pointer.read_only:
                self.report("input", pointer, f"{kind} {pointer.name}, which is an input.")
                continue
            lanes[lanes] = inside
            offsets, buffer = offsets[inside], self.buffers[pointer.buffer]
            self._touch(kind, pointer, offsets, None if values is None else values[lanes])
            real[lanes] = buffer.data.ctypes.data + pointer.start + offsets * itemsize
            allowed |= lanes
        return real, allowed

    def report(self, what: str, pointer: Pointer | None, deed: str) -> None:
        """Records what the running program did, once for each line and tensor."""
        place, program = self.current_line(), self.programs[-1]
        key = (what, pointer.name if pointer else "", place)
        self.found.setdefault(key, Fault(deed, place)).programs[program] = None

    def _out_of_bounds(
        self, kind: Kind, pointer: Pointer, offsets: np.ndarray, is_element: np.ndarray
    ) -> None:
        if is_element.all():
            extent = (
                f"has shape {pointer.shape}, so its offsets are {runs(is_element.nonzero()[0])}"
            )
        else:
            extent = f"has shape {pointer.shape} and strides {pointer.strides}"
        deed = f"{kind} {pointer.name} out of bounds, at {_offsets(offsets)}. It {extent}."
        self.report(f"{kind} out of bounds", pointer, deed)

    def _touch(
        self, kind: Kind, pointer: Pointer, offsets: np.ndarray, values: np.ndarray | None
    ) -> None:
        """Looks for races: accesses whose result would depend on who gets there first."""
        buffer, at = self.buffers[pointer.buffer], pointer.start + offsets * pointer.itemsize
        me = len(self.programs)
        changes = np.ones(at.size, bool)
        if kind == "writes":
            assert values is not None
            new = values.view(np.uint8).reshape(at.size, pointer.itemsize)
            # Writing the same value twice is harmless, in either order.
            changes = (buffer.data[at[:, None] + np.arange(pointer.itemsize)] != new).any(axis=1)
            _, first, same = np.unique(at, return_index=True, return_inverse=True)
            if (clash := (new != new[first][same]).any(axis=1)).any():
                deed = f"writes several values at once to {pointer.name}, at "
                self.report("clash", pointer, f"{deed}{_offsets(offsets[clash])}.")

        for earlier in CONFLICTS[kind]:
            rivals = buffer.first_to[earlier][at]
            racing = (rivals != 0) & (rivals != me) & (changes | (earlier != "writes"))
            if racing.any():
                rival = rivals[racing][0]
                deed = (
                    f"{kind} {pointer.name} at {_offsets(offsets[racing & (rivals == rival)])}, "
                    f"which program {_name(self.programs[rival - 1])} {earlier}. That is a race: "
                    "on a GPU they run in any order, or at once."
                )
                self.report("race", pointer, deed)
                break

        if kind == "writes":
            buffer.written_in[at] = self.epoch
        elif (unsettled := buffer.written_in[at] == self.epoch).any():
            deed = (
                f"{kind} {pointer.name} at {_offsets(offsets[unsettled])}, which it wrote itself. "
                "On a GPU the thread that writes may not have got there yet. Keep the value in a "
                "variable, or put tl.debug_barrier() between the two."
            )
            self.report("unsettled", pointer, deed)
        untouched = at[buffer.first_to[kind][at] == 0]
        buffer.first_to[kind][untouched] = me


def runs(numbers: np.ndarray, most: int = 4) -> str:
    """Some integers in few words, such as "-1, 6 to 9"."""
    numbers = np.unique(numbers)
    groups = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    words = [f"{run[0]} to {run[-1]}" if run.size > 1 else f"{run[0]}" for run in groups[:most]]
    rest = sum(run.size for run in groups[most:])
    return ", ".join(words) + (f" and {rest} more" if rest else "")


def _offsets(offsets: np.ndarray) -> str:
    return f"offset{'s' * (np.unique(offsets).size > 1)} {runs(offsets)}"


def _name(program: Program) -> str:
    return str(program[0] if len(program) == 1 else program)
