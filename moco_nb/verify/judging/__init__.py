"""Gives the verdict on each output, allowing for what rounding explains."""
