"""Moved to `aliasing`."""

from moco_nb.targets.tflite.aliasing import copy_read_outputs as copy_read_outputs
