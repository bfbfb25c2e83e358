"""Makes Python's cycle collector run less often while graphs are built.

Graphs have no cycles, yet at its usual pace the collector scans their nodes again and again, which
doubles the time of a large conversion. The user's own code always runs at the usual pace.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

# These thresholds are not round numbers, so that they can be told from the program's own.
_BESIDE_OTHER_THREADS = 50_021, 101, 101
"""Other threads' garbage is still collected, in larger batches."""
_ALONE = 2**31 - 3, 101, 101
_MANY_OBJECTS = 20_000

_lock = threading.RLock()
_requests = Counter[str]()
_usual = gc.get_threshold()


@contextmanager
def _requesting(pace: str) -> Iterator[None]:
    _count(pace, 1)
    try:
        yield
    finally:
        _count(pace, -1)


as_usual = partial(_requesting, "as usual")
"""For code that may make cycles. It overrides `seldom` in every thread."""


@contextmanager
def seldom(many: int = _MANY_OBJECTS) -> Iterator[None]:
    """For code that builds graphs. If it makes more than `many` objects, none is scanned."""
    if gc.isenabled() and gc.get_threshold()[0] and not _requests["seldom"]:
        gc.collect(0)  # The caller's fresh garbage must not grow old along with the graphs.
    with _requesting("seldom"):
        yield
        is_alone = gc.isenabled() and gc.get_threshold() == _ALONE
        if is_alone and gc.get_count()[0] > many and not gc.get_freeze_count():
            # Nothing else ran, so the young objects are ours. This ages them without a scan.
            gc.freeze()
            gc.unfreeze()


def imported(name: str) -> Any:
    """Imports a module. What that makes lives for good, so the collector need not scan it."""
    if name in sys.modules:
        return import_module(name)
    with seldom(many=0):
        return import_module(name)


def _count(pace: str, change: int) -> None:
    global _usual
    with _lock:
        _requests[pace] += change
        if (current := gc.get_threshold()) not in (_ALONE, _BESIDE_OTHER_THREADS):
            _usual = current
        slower = _ALONE if threading.active_count() == 1 else _BESIDE_OTHER_THREADS
        is_seldom = _requests["seldom"] and not _requests["as usual"] and 0 < _usual[0] < slower[0]
        gc.set_threshold(*(slower if is_seldom else _usual))
