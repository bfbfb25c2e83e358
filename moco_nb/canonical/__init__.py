"""The dialect that every source lowers to and every target starts from."""

from moco_nb.canonical import ops
from moco_nb.canonical.builder import Builder, infer
from moco_nb.canonical.movement import END, Size, Sizes
from moco_nb.canonical.registry import CANONICAL, normal_axis, ops_with, require
from moco_nb.ir.declaration import Trait

__all__ = [
    "CANONICAL",
    "END",
    "Builder",
    "Size",
    "Sizes",
    "Trait",
    "infer",
    "normal_axis",
    "ops",
    "ops_with",
    "require",
]
