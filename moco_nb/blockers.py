"""What stands in the way of a conversion, and the way out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from moco_nb.errors import NeedsFloat64, NotConstant, UnknownType, Unsupported
from moco_nb.ir import Graph, Node
from moco_nb.ir.dims import shape_text

_MOST_LISTED = 40


class Blocker(NamedTuple):
    """A node that cannot be converted, under the name and the op that the source gives it."""

    node: str
    op: str
    reason: str
    way_out: str


def find_blockers(graph: Graph, imported: Graph, dialects: tuple[str, ...]) -> list[Blocker]:
    """The nodes outside these dialects, less those that only lack an earlier blocker's types."""
    stuck = list(_stuck(graph, dialects))
    causes = [node for node in stuck if not isinstance(node.blocker, UnknownType)]
    if not stuck:
        return []
    sources = {node.name: node for node in imported.walk()}
    found = [_blocker(node, sources.get(node.name), imported) for node in causes or stuck[:1]]
    return list(dict.fromkeys(found))


def cpu_fallbacks(graph: Graph, imported: Graph) -> list[Blocker]:
    """The nodes of a final graph that run on the CPU beside the device, in the source's words."""
    source_ops = {node.name: node.op.name for node in imported.walk()}
    found = [
        Blocker(node.name, source_ops.get(node.name, node.op.name), why.reason, why.way_out)
        for node in graph.walk()
        if (why := node.cpu_fallback)
    ]
    return list(dict.fromkeys(found))


def _stuck(graph: Graph, dialects: tuple[str, ...], is_lowered: bool = True) -> Iterator[Node]:
    """The nodes that block. Inside one nothing is lowered, so only a stated reason counts."""
    for node in graph.nodes:
        is_stuck = bool(node.blocker) or (is_lowered and node.op.dialect not in dialects)
        if is_stuck:
            yield node
        for region in node.regions:
            yield from _stuck(region, dialects, is_lowered and not is_stuck)


def _blocker(node: Node, source: Node | None, imported: Graph) -> Blocker:
    source_op = source and source.op.name
    reason = str(node.blocker or "the target has no such op").rstrip(".")
    if node.op.is_canonical and source_op not in (None, node.op.name):
        reason = f"as {node.op.name}, {reason}"
    if source and source.op.dialect == "aten" and (line := source.attrs.get("source_line")):
        reason += f" ({line})"
    return Blocker(node.name, source_op or node.op.name, reason, _way_out(node, imported))


def _way_out(node: Node, imported: Graph) -> str:
    if isinstance(node.blocker, Unsupported) and node.blocker.way_out:
        return node.blocker.way_out
    if isinstance(node.blocker, NeedsFloat64) and node.role != "decides size":
        return 'To compute float64 in float32, give quantize="float32" (--quantize float32).'
    if isinstance(node.blocker, NeedsFloat64):
        dynamic = [value for value in imported.inputs if not value.is_static]
        unfixed = ", ".join(f"{value.name!r} {shape_text(value.type.shape)}" for value in dynamic)
        return (
            "A size or an index is computed in float64 from an open size, and float32 could change "
            f"it. Fix the sizes of {unfixed or 'the inputs'} with inputs= (--input)."
        )
    if isinstance(node.blocker, UnknownType):
        name = next((value.name for value in imported.inputs if value.type.shape is None), "x")
        return (
            f"Give the input shapes, as in inputs={{{name!r}: [1, 224, 224, 3]}} "
            f"(--input {name}=1,224,224,3), or a tensor's type with hints=."
        )
    if isinstance(node.blocker, NotConstant):
        return (
            "Fix the value with constants= (--const), or the input shapes with inputs= (--input)."
        )
    return (
        "Cut the graph before or after it with inputs= and outputs= (--input, --output), "
        "or register a lowering with moco_nb.lowering."
    )


def refusal(blockers: list[Blocker], target: str) -> Unsupported:
    """One error for all blockers: a line for each op and reason, then the ways out."""
    alike: dict[tuple[str, str], list[str]] = {}
    for blocker in blockers:
        alike.setdefault((blocker.op, blocker.reason), []).append(blocker.node)
    lines = [
        f"  {op} at node {nodes[0]!r}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)}: {reason}"
        for (op, reason), nodes in alike.items()
    ]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more; moco_nb.check lists all"]
    ways_out = dict.fromkeys(blocker.way_out for blocker in blockers)
    return Unsupported("\n".join([f"Cannot convert to {target}:", *lines, *ways_out]))
