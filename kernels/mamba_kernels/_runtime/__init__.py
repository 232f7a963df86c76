"""What every operator shares. Start from operator.py."""
