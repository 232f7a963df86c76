"""The hardware-aware selective scan.

To read it, start from equations.py, then forward_kernels.py and backward_kernels.py.
"""
