"""What passes between the verifier and a runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from moco_nb.ir import Array
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.provenance import Selection

Arrays: TypeAlias = dict[str, Array]
Run: TypeAlias = Callable[[Arrays, bool], Arrays]
"""From the inputs to as many of the wanted tensors as the runtime can show, all by name.

The flag says that the call continues the one before, so state inside the runtime is not reset.
"""


class Job(NamedTuple):
    """A model for a runtime to open, and the tensors that are wanted of it."""

    format: str
    path: str
    wanted: tuple[str, ...]
    selection: Selection
    """The signature and the tags, and for Keras the shapes to trace with."""
    io_names: tuple[Sequence[str], Sequence[str]] = (), ()
    """A flatbuffer's inputs and outputs in order, as its tensors may have no distinct names."""
    is_cut: bool = False
    """Whether inner tensors are fed or wanted."""
    state: Mapping[str, str] = EMPTY
    """For each state, the name of its next value."""
    variables: Mapping[str, Any] = EMPTY
    """For each state that lives inside the runtime, its node or the index of its tensor."""
    folder: str = ""
    """Where the model's other files are, if they are not beside it."""
    checkpoint: str = ""
    """The prefix of the checkpoint in that folder."""


class RunFailed(Exception):
    """A runtime raised an error, died or ran out of time."""


class CannotRun(RunFailed):
    """No input would do better: the model does not load, or cannot be fed as it was cut."""


def complaint(error: BaseException) -> str:
    """The error on one line. A long one loses its middle, where runtimes put their own stack."""
    text = " ".join(str(getattr(error, "message", error)).split()).rstrip(".")
    return (text if len(text) <= 300 else f"{text[:100]} … {text[-200:]}") or type(error).__name__


def guarded(failure: type[RunFailed], action: Callable[..., Any], *arguments: Any) -> Any:
    """Calls into a runtime, and turns whatever that raises into `failure`."""
    try:
        return action(*arguments)
    except CannotRun:
        raise
    except Exception as error:  # Runtimes, and a live model's own code, raise every kind.
        raise failure(complaint(error)) from None
