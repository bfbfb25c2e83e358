"""Branches and loops. The importer gives TF1's dataflow forms the same regions as TF2's have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from moco_nb.canonical import Builder, Size
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower import lists
from moco_nb.dialects.tf.lower.control_recurrent import as_recurrent_layer
from moco_nb.dialects.tf.lower.trials import trial_results
from moco_nb.errors import Unsupported
from moco_nb.ir import Graph, Node, TensorType, Value, dims

Regions = tuple[Graph, ...]
LOOPS = ("While", "StatelessWhile")
SWITCHES = ("Switch", "_SwitchN")
_DATAFLOW = ("Enter", "Exit", "LoopCond", "NextIteration")


def forwarded(node: Node) -> list[tuple[Value, Value]]:
    """Each output that is one of the node's inputs passed on, with that input."""
    if node.op.name in SWITCHES:
        return [(output, x) for x in node.inputs[:1] for output in node.outputs]
    is_merged = node.op.name == "Merge" and len(node.inputs) == 1
    if is_merged or node.op.name in ("Identity", "IdentityN", "RefIdentity", *_DATAFLOW):
        return list(zip(node.outputs, node.inputs))
    return []


@tf.op(*SWITCHES)
def switch(
    b: Builder, x: Value, choice: Value, *, output_types: Sequence[TensorType]
) -> list[Value]:
    """The choice is made by the If or Case that this is part of."""
    return [x] * len(output_types)


@tf.op(*_DATAFLOW, "PlaceholderWithDefault")
def forward(b: Builder, x: Value) -> Value:
    return x


@tf.op("Merge")
def merge(b: Builder, x: Value, *others: Value) -> Value:
    """It reads the If or Case that the importer made of its inputs."""
    if others:
        raise Unsupported("its inputs are not the sides of one Switch")
    return x


@tf.op("_Refused")
def refused(b: Builder, *inputs: Value, reason: str) -> Value:
    raise Unsupported(reason)


def _truth(b: Builder, x: Value) -> Value:
    """A scalar is true unless it is zero; any other tensor, unless it is empty."""
    if x.type.shape not in (None, ()):
        return b.greater(b.const(b.product(b.dims(x))), 0)
    return x if x.dtype == "bool" else b.not_equal(x, 0)


def _sizes_of_items(b: Builder, filled: Value, known: Sequence[Value]) -> list[Size] | None:
    """The item shape of a list from a trial run, as sizes of `known` values where it is open."""
    places = {
        dim: (value, axis) for value in known for axis, dim in enumerate(value.type.shape or ())
    }
    if not all(isinstance(dim, int) or dim in places for dim in filled.shape[1:]):
        return None
    return [dim if isinstance(dim, int) else b.dim(*places[dim]) for dim in filled.shape[1:]]


def _branches(
    b: Builder, regions: Regions, arguments: Sequence[Value]
) -> list[Callable[[Builder], list[Value]]]:
    """Where one branch writes the first item of a list, the others give it the same shape."""
    filled: dict[int, Value] = {}
    for region in regions if any(map(lists.is_blank, arguments)) else ():
        results = enumerate(trial_results(b, region, arguments))
        filled |= {i: value for i, value in results if lists.is_filled(value)}

    def run(region: Graph, b: Builder) -> list[Value]:
        results = b.inline(region, arguments)
        for i, example in filled.items():
            if lists.is_blank(results[i]):
                if (sizes := _sizes_of_items(b, example, arguments)) is None:
                    raise Unsupported("one branch starts a list whose item shape is not known")
                results[i] = lists.sized(b, results[i], sizes)
        return results

    return [partial(run, region) for region in regions]


@tf.op("If", "StatelessIf")
def if_(b: Builder, condition: Value, *arguments: Value, regions: Regions) -> Sequence[Value]:
    return b.cond(_truth(b, condition), *_branches(b, regions, arguments))


@tf.op("Case", "StatelessCase")
def case(b: Builder, index: Value, *arguments: Value, regions: Regions) -> Sequence[Value]:
    """An index out of range takes the last branch."""
    branches, last = _branches(b, regions, arguments), len(regions) - 1
    index = b.where(b.less(index, 0), last, index)

    def choose(b: Builder, low: int, high: int) -> Sequence[Value]:
        if low == high:
            return branches[low](b)
        middle = (low + high) // 2
        return b.cond(
            b.less_equal(index, middle),
            lambda b: choose(b, low, middle),
            lambda b: choose(b, middle + 1, high),
        )

    return choose(b, 0, last)


def _passes_through(body: Graph, position: int) -> bool:
    value = body.outputs[position]
    while node := body.producers.get(value):
        index = node.outputs.index(value)
        if node.op.name in LOOPS and _passes_through(node.regions[1], index):
            value = node.inputs[index]
        elif source := dict(forwarded(node)).get(value):
            value = source
        else:
            return False
    return value is body.inputs[position]


def _with_lists_sized(
    b: Builder, body: Graph, inputs: Sequence[Value], may_differ: bool
) -> list[Value]:
    """A list whose item shape is not known starts with the shape that the body writes."""
    sized = list(inputs)
    if not any(map(lists.is_blank, inputs)):
        return sized
    unknown = [Value(x.type) if not _passes_through(body, i) else x for i, x in enumerate(inputs)]
    for i, result in enumerate(trial_results(b, body, unknown)):
        if lists.is_blank(inputs[i]) and lists.is_filled(result):
            sizes = _sizes_of_items(b, result, inputs)
            if sizes is None and may_differ and not all(map(dims.knowledge, result.shape[1:])):
                raise Unsupported("the items of its list may differ in shape")
            if sizes is None:  # only running the first step tells
                sizes = b.dims(b.inline(body, inputs)[i])[1:]
            sized[i] = lists.sized(b, inputs[i], sizes)
    return sized


@tf.op(*LOOPS)
def while_(
    b: Builder, *inputs: Value, regions: Regions, is_concatenated: bool = False
) -> list[Value]:
    """Stacking a list needs items of one shape. Concatenating it promises no such thing."""
    test, body = regions
    start = _with_lists_sized(b, body, inputs, is_concatenated)
    changing = [i for i in range(len(start)) if not _passes_through(body, i)]

    def with_invariants(state: Sequence[Value]) -> list[Value]:
        changed = dict(zip(changing, state))
        return [changed.get(i, value) for i, value in enumerate(start)]

    def condition(b: Builder, *state: Value) -> Value:
        return _truth(b, b.inline(test, with_invariants(state))[0])

    def step(b: Builder, *state: Value) -> list[Value]:
        results = b.inline(body, with_invariants(state))
        return [results[i] for i in changing]

    if not changing:
        return start
    last = b.while_loop(condition, step, [start[i] for i in changing], body)
    return with_invariants(as_recurrent_layer(b, b.nodes[-1]) or last)
