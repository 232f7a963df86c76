"""The scan in Triton. To read it, start from kernels.py."""
