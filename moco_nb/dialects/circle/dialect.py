"""The operators that only Circle has. All of its others are TFL's."""

from moco_nb.ir import Dialect

circle = Dialect("circle")
