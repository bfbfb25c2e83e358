"""A progress bar that only long work shows."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from operator import length_hint
from time import monotonic
from typing import TypeVar

Item = TypeVar("Item")

PATIENCE = 2.0
"""Seconds of work before a bar appears."""


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """The same items, with a bar in a notebook or a terminal once they have taken a while."""
    total = total or length_hint(items) or None
    deadline, bar = monotonic() + PATIENCE, None
    try:
        for done, item in enumerate(items, 1):
            yield item
            if bar is not None:
                bar.update()
            elif done != total and monotonic() > deadline and _is_watched():
                from tqdm.auto import tqdm

                bar = tqdm(desc=description, initial=done, total=total, leave=False)
    finally:
        if bar is not None:
            bar.close()


def _is_watched() -> bool:
    """Whether a person can see a bar: in a notebook or a terminal, but not in a log file."""
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
