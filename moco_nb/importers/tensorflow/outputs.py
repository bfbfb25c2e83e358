"""Which tensors of a bare graph are its outputs."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from moco_nb.importers.tensorflow.definitions import parse_tensor

_HOUSEKEEPING_OPS = re.compile(
    r"NoOp|Assert|ControlTrigger|Print(V2)?|Save(V2|Slices)?|Restore(V2|Slice)?|MergeV2Checkpoints"
    r"|ShardedFile\w+|Assign\w*|(Resource)?(Sparse)?Apply\w+|\w*Summary\w*|VarIsInitializedOp"
    r"|IsVariableInitialized|InitializeTable\w*|LookupTableImport\w*|MakeIterator|Queue(En|Cl)\w+"
    r"|IteratorToStringHandle|TensorArrayClose\w*"
)
_HOUSEKEEPING_SCOPES = re.compile(
    r"(^|/)(gradients|gradient_tape|save|report_uninitialized_\w+)(_\d+)?/|^saver_filename$"
)
_INPUT_OPS = ("Placeholder", "PlaceholderV2", "IteratorGetNext")


def _descendants(consumers: Mapping[str, list[str]], roots: Iterable[str]) -> set[str]:
    found, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += consumers.get(name, ())
    return found


def default_outputs(protos: Mapping[str, Any], fed: Collection[str]) -> list[str]:
    """The nodes that nothing consumes, less savers, initialisers, summaries and training ops."""
    consumers: dict[str, list[str]] = {}
    awaited = set()
    for name, proto in protos.items():
        for text in proto.input:
            if text[:1] == "^":
                awaited.add(text[1:])
            else:
                consumers.setdefault(parse_tensor(text)[0], []).append(name)
    ops = {name: proto.op for name, proto in protos.items()}
    housekeeping_ops = {op for op in set(ops.values()) if _HOUSEKEEPING_OPS.fullmatch(op)}
    scoped = [name for name in ops if _HOUSEKEEPING_SCOPES.search(name)]
    housekeeping = _descendants(consumers, scoped) | {
        name for name in ops if ops[name] in housekeeping_ops
    }

    def is_observer(name: str) -> bool:
        """A summary or a gradient reads the model's results without being part of it."""
        return name in housekeeping and (
            ops[name] not in housekeeping_ops or "Summary" in ops[name]
        )

    sinks = [
        name
        for name in ops
        if name not in housekeeping
        and (name not in awaited or name in consumers)
        and all(map(is_observer, consumers.get(name, ())))
    ]
    computed = _descendants(consumers, fed or [name for name in ops if ops[name] in _INPUT_OPS])
    # TF1's cond leaves an unread Identity on each side of its Switch, which it calls a pivot.
    pivots = {
        name
        for switch in ops
        if ops[switch] in ("Switch", "RefSwitch")
        for name in consumers.get(switch, ())
        if ops[name] == "Identity"
    }
    # Each kind of unlikely output is dropped, unless nothing else would be left.
    for unwanted in (
        lambda name: name in pivots or ops[name] in ("Switch", *_INPUT_OPS),
        lambda name: name not in computed,
        lambda name: ops[name] == "Exit",
    ):
        sinks = [name for name in sinks if not unwanted(name)] or sinks
    return sinks
