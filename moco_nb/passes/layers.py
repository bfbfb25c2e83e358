"""Moved to layer_fusion.py."""

from moco_nb.passes.layer_fusion import with_scaled_inputs

__all__ = ["with_scaled_inputs"]
