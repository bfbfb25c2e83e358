"""The user's samples, as feeds."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moco_nb.errors import UsageError
from moco_nb.ir import Graph
from moco_nb.quantize.samples import feeds
from moco_nb.verify.models import Feed

_LARGEST_BATCH_BYTES = 2**22


def given_feeds(samples: Any, graph: Graph) -> list[Feed]:
    """Arrays that fit the inputs as they are make one run, unless they are a large stack."""
    if isinstance(samples, Mapping) or hasattr(samples, "__array__"):
        with suppress(UsageError):
            whole = list(feeds([samples], graph, "verification"))
            if sum(array.nbytes for feed in whole for array in feed) <= _LARGEST_BATCH_BYTES:
                return whole
    return list(feeds(samples, graph, "verification"))
