"""A worker that runs a compiled kernel, in a CUDA context that can be thrown away."""

import torch

from .launch import Launch, Outcome, Pointer, map_pointers


def run(launch: Launch) -> Outcome:
    buffers = [torch.from_numpy(buffer).cuda() for buffer in launch.buffers]

    def tensor(pointer: Pointer) -> torch.Tensor:
        empty = torch.empty(0, dtype=getattr(torch, pointer.dtype), device="cuda")
        storage = buffers[pointer.buffer].untyped_storage()
        offset = pointer.start // pointer.itemsize
        return empty.set_(storage, offset, pointer.shape, pointer.strides)

    launch.kernel[launch.grid](**map_pointers(launch, tensor), **launch.options)
    torch.cuda.synchronize()
    return Outcome([buffer.cpu().numpy() for buffer in buffers])
