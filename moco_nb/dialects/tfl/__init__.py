"""The TFL dialect: `lower` takes it to Canonical, and `legalize` makes it from Canonical."""

from moco_nb.dialects.tfl.dialect import tfl

__all__ = ["tfl"]
