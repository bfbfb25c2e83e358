"""Which checkpoint a .meta file takes its variables from."""

from __future__ import annotations

import re
from pathlib import Path

_CHECKPOINT_FILE = re.compile(r"(.+)\.(index|data-\d+-of-\d+)")
_STEP = re.compile(r"-(\d+)$")
_LISTED = re.compile(rb'model_checkpoint_paths?: *"(?:[^"]*[/\\])?([^"]*)"')
"""A line of the file "checkpoint", in which a saver lists what it wrote, the latest first."""


def checkpoint_beside(meta: Path) -> tuple[Path, list[str]]:
    """The prefix of the checkpoint's files, with a note if it is not the .meta file's own name.

    Another name is taken only where nothing in the folder suggests that it is another step's.
    """
    own = meta.stem
    if meta.with_name(f"{own}.index").is_file():
        return meta.with_name(own), []
    files = [path.name for path in meta.parent.glob("*")]
    found = {match[1] for match in map(_CHECKPOINT_FILE.fullmatch, files) if match}
    other = found.pop() if len(found) == 1 else own
    if other == own or f"{other}.meta" in files or _is_another_step(meta.parent, own, other):
        return meta.with_name(own), []
    note = f"The variables are from {other!r}, the only checkpoint beside {meta.name!r}."
    return meta.with_name(other), [note]


def _is_another_step(folder: Path, own: str, other: str) -> bool:
    """A number at the end of `own` is no step if `other` goes on from it, as after a date."""
    step = _STEP.search(own)
    if step and not (other.endswith(step[0]) or other.startswith((f"{own}.", f"{own}-"))):
        return True
    listing = folder / "checkpoint"
    saved = _LISTED.findall(listing.read_bytes()) if listing.is_file() else []
    names = [name.decode(errors="replace") for name in saved]
    return own in names or (other in names and other != names[0])
