"""Moved."""

from moco_nb.targets.integer_limits import MOST_BYTE_PRODUCTS

__all__ = ["MOST_BYTE_PRODUCTS"]
