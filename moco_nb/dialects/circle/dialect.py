"""The operators that only Circle has. All of its others are TFL's."""

from moco_nb.dialects.tfl.dialect import is_harmless
from moco_nb.ir import Dialect

circle = Dialect("circle", is_harmless)
