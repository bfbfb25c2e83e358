"""The Circle dialect: `lower` takes it to Canonical, and `legalize` makes it from Canonical."""

from moco_nb.dialects.circle.dialect import circle

__all__ = ["circle"]
