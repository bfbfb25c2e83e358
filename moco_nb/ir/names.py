"""Tensor names. TensorFlow calls a node's first output "x:0", and users call it "x"."""

from __future__ import annotations

from collections.abc import Iterable


def bare(name: str) -> str:
    """The name without ":0". Two names mean the same tensor if their bare forms are equal."""
    return name.removesuffix(":0")


def spellings(name: str) -> tuple[str, ...]:
    """The names that may mean this tensor, the closest first."""
    return name, bare(name), f"{name}:0"


class UniqueNames:
    """Hands out names, adding a number to any that is taken."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._last_suffix = dict.fromkeys(reserved, 0)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._last_suffix:
            self._last_suffix[wanted] += 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._last_suffix[name] = 0
        return name
