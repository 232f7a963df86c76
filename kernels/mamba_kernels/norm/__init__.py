"""Layer norm and RMS norm, with the residual addition in front of them."""
