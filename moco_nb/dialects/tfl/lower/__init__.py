"""Importing this registers the lowering of each TFL op to Canonical."""

from moco_nb.dialects.tfl.lower import (
    arithmetic,
    control,
    layers,
    movement,
    recurrent,
    tensorflow,
)

__all__ = ["arithmetic", "control", "layers", "movement", "recurrent", "tensorflow"]
