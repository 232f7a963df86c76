"""The short causal convolution in front of the scan."""
