"""Runs a kernel that may be wrong, where it can harm neither the notebook nor its GPU.

A launch goes through up to three worker processes, and stops at the first that finds a fault:

1. `compiler`: Triton's front end, since the interpreter accepts much that a GPU would not.
2. `interpreter`: Triton's interpreter, on a `memory` that checks every access.
3. `gpu`: the compiled kernel, on the inputs that it has just been seen to handle.

They are processes because Triton chooses between compiling and interpreting when it is imported,
and because a CUDA context does not recover from a bad address. Only `call` and `gpu` import
PyTorch, so the first two start quickly.

triton-viz 3.0 also traces accesses, but it cannot be imported under Triton 3.9, and under 3.6 its
sanitizer fails on `tl.associative_scan`.
"""
