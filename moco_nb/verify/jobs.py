"""What passes between the verifier and a runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from moco_nb.ir import Array

Arrays: TypeAlias = dict[str, Array]
Run: TypeAlias = Callable[[Arrays, bool], Arrays]
"""From the inputs to as many of the wanted tensors as the runtime can show, all by name.

The flag says that the call continues the one before, so state inside the runtime is not reset.
"""


class Job(NamedTuple):
    """A model for a runtime to open."""

    format: str
    path: str
    wanted: tuple[str, ...]
    details: Mapping[str, Any]
    """What else the format needs, such as the signature."""


class RunFailed(Exception):
    """A runtime raised an error, died or ran out of time."""


class CannotRun(RunFailed):
    """No input would do better: the model does not load, or cannot be fed as it was cut."""


def complaint(error: BaseException) -> str:
    """On one line. A long one loses its middle, where runtimes put their own stack."""
    text = " ".join(str(getattr(error, "message", error)).split()).rstrip(".")
    return (text if len(text) <= 300 else f"{text[:100]} … {text[-200:]}") or type(error).__name__
