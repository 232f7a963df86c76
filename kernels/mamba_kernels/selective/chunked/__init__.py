"""The selective scan in plain PyTorch, in bounded memory. Start from passes.py."""
