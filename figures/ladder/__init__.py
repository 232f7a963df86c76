"""What the tutorial's ladder of kernels stands on. The kernels themselves are in its cells."""
