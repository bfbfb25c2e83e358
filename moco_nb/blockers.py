"""What stands in the way of a conversion, and the way out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from moco_nb.errors import NeedsFloat64, NotConstant, UnknownType, Unsupported, listed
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
    return Blocker(
        node.name, source_op or node.op.name, reason, _workable(_way_out(node, imported), imported)
    )


def _way_out(node: Node, imported: Graph) -> str:
    if isinstance(node.blocker, Unsupported) and node.blocker.way_out:
        return node.blocker.way_out
    if isinstance(node.blocker, NeedsFloat64) and node.role != "decides size":
        return 'To compute float64 in float32, give quantize="float32" (--quantize float32).'
    if isinstance(node.blocker, NeedsFloat64):
        return (
            "A size or an index is computed in float64 from an open size, and float32 could change "
            f"it. Fix the sizes of {_open_inputs(imported) or 'the inputs'} with inputs= (--input)."
        )
    if isinstance(node.blocker, UnknownType):
        return _for_unknown_type(imported)
    if isinstance(node.blocker, NotConstant):
        return (
            "Fix the value with constants= (--const), or the input shapes with inputs= (--input)."
        )
    return (
        "Cut the graph before or after it with inputs= and outputs= (--input, --output), "
        "or register a lowering with moco_nb.lowering."
    )


def _open_inputs(imported: Graph) -> str:
    dynamic = [value for value in imported.inputs if not value.is_static]
    return listed(f"{value.name!r} {shape_text(value.type.shape)}" for value in dynamic)


def _for_unknown_type(imported: Graph) -> str:
    """The shapes that would do are not known, so none is suggested."""
    if shapeless := [repr(value.name) for value in imported.inputs if value.type.shape is None]:
        return (
            f"The model gives no shape for {listed(shapeless)}. Give each as a list of sizes in "
            "inputs= (--input NAME=SIZES), where [] is a scalar, or fix its value with constants= "
            "(--const)."
        )
    if unfixed := _open_inputs(imported):
        return f"Fix the sizes of {unfixed} with inputs= (--input), or give a type with hints=."
    return "Give the tensor's type with hints=."


def _workable(way_out: str, imported: Graph) -> str:
    """A graph of one op cannot be cut."""
    working = [node for node in imported.nodes if node.op.name != "Identity"]
    can_be_cut = len(working) > 1 or any(node.regions for node in working)
    if can_be_cut or not way_out.startswith("Cut the graph"):
        return way_out
    other = way_out.partition(", or ")[2] or "change the model."
    return f"That op is the whole model, so {other}"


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
