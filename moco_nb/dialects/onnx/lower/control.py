"""If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from moco_nb.canonical import Builder, Size, require
from moco_nb.canonical.draws import draws_in
from moco_nb.canonical.lowerings.control import Regions, sizes_outside
from moco_nb.canonical.lowerings.operands import Ints, Values, sizes_of
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import optional
from moco_nb.dialects.onnx.lower.sequences import TensorSequence, hold, identity, listed, stacked
from moco_nb.errors import InvalidModel, Unsupported
from moco_nb.ir import Graph, Value
from moco_nb.ir.emitter import flattened
from moco_nb.ir.graph import needed

_Step = Callable[[Builder, Value, Values], Values]
_MOST_UNROLLED = 256
_DEEPEST_LOOPS = 6


def run_region(b: Builder, region: Graph, arguments: Values) -> list[Value]:
    """Inlines a region, and fails with the first reason that its outputs cannot be converted."""
    require(len(arguments) == len(region.inputs), "its subgraph takes other inputs than it gives")
    start = len(b.nodes)
    outputs = b.inline(region, arguments)
    for node in needed(list(flattened(b.nodes[start:])), outputs):
        if node.blocker and not isinstance(node.output, TensorSequence):
            reason = f"in {node.name!r} ({node.op.name}), {node.blocker}"
            raise type(node.blocker)(reason) from node.blocker.__cause__
    return outputs


@onnx.op("If")
def if_(
    b: Builder, condition: Value, *captured: Value, regions: Regions, only_branch: int | None = None
) -> Values:
    """The importer sets `only_branch` where the model fails whenever it takes the other."""
    require(len(regions) == 2, "it needs two branches")
    taken = int(not condition.item) if condition.const else only_branch
    if taken is not None:
        return [identity(b, x) for x in run_region(b, regions[taken], captured)]
    results: list[list[Value]] = []

    def branch(b: Builder, region: Graph) -> list[Value]:
        results.append(run_region(b, region, captured))
        groups = [listed(b, x) if isinstance(x, TensorSequence) else [x] for x in results[-1]]
        return [tensor for group in groups for tensor in group]

    try:
        tensors = iter(b.cond(condition, *[partial(branch, region=r) for r in regions]))
    except InvalidModel as error:
        if not results:
            b.child().build(run_region, regions[1], captured)  # invalid only if this fails too
        raise Unsupported(str(error)) from None
    outputs: list[Value] = []
    for x, other in zip(*results, strict=True):
        if (count := _item_count(x)) != _item_count(other):
            raise Unsupported("its branches give sequences or optionals of different lengths")
        if isinstance(x, TensorSequence):
            outputs.append(hold(b, islice(tensors, count), x.is_optional))
        else:
            outputs.append(next(tensors))
    return outputs


def _item_count(x: Value) -> int | None:
    """The fixed length of a sequence, or None for a tensor."""
    if not isinstance(x, TensorSequence):
        return None
    return len(x.items) if isinstance(x.items, list) else x.items.static_dim(0)


def _loop_depth(graph: Graph) -> int:
    inner = [(node, region) for node in graph.nodes for region in node.regions]
    return max((_loop_depth(r) + (node.op.name != "If") for node, r in inner), default=0)


def _only_body(regions: Regions) -> Graph:
    require(len(regions) == 1, "it needs one body")
    (body,) = regions
    if _loop_depth(body) >= _DEEPEST_LOOPS:  # each level is traced several times
        raise Unsupported(f"its loops are nested more than {_DEEPEST_LOOPS} deep")
    return body


class _Collector:
    """Stacks the value that each turn of a loop gives, in a few tensors of loop state."""

    def __init__(self, b: Builder, sample: Value, count: Size | None, outer: Values):
        self._shape, sizes = sample.shape, sizes_outside(b, sample.shape, outer)
        self._allocated: list[Size] = []
        if count is not None and sizes is not None:
            self._allocated = [count, *sizes]
            # TFLite checks that a turn fits even if there will be none.
            self.start = [b.fill([b.maximum(count, 1), *sizes], 0, sample.dtype)]
        else:  # the elements so far, and the shape of one turn's
            shape = sizes or [n if isinstance(n, int) else 0 for n in sample.shape]
            self.start = [b.fill([0], 0, sample.dtype), b.vector([1, *shape])]

    def add(self, b: Builder, turn: Value, x: Value, state: Values) -> list[Value]:
        if self._allocated:
            return [b.update_slice(state[0], b.unsqueeze(x, [0]), [turn, *[0] * x.rank])]
        return [b.concat([state[0], b.reshape(x, [-1])], 0), b.vector([1, *b.dims(x)])]

    def result(self, b: Builder, turns: Value, state: Values) -> Value:
        if self._allocated:
            return b.reshape(b.slice_axis(state[0], 0, 0, self._allocated[0]), self._allocated)
        found = b.elements(state[1])[1:]
        sizes = [n if isinstance(n, int) else size for n, size in zip(self._shape, found)]
        return b.reshape(state[0], [turns, *sizes])


def _iterate(
    b: Builder, step: _Step, limit: Size | None, state: Values, captured: Values, collected: int
) -> list[Value]:
    """Runs `step(builder, turn, state)`, which gives the next state and the values to collect.

    The state starts with whether to go on. The result is the rest of it, then the stacks.
    """
    are_sequences = [isinstance(x, TensorSequence) for x in state]
    has_sequences = any(are_sequences)
    if has_sequences and (unrolled := _unrolled(b, step, limit, state)):
        return unrolled
    size, outer = len(state), [*state, *captured]
    trial = [x if isinstance(x, TensorSequence) else Value(x.type) for x in state[1:]]
    sample = state
    if collected or has_sequences:
        sample = b.child().build(step, Value(b.const(0).type), [state[0], *trial])
    # The trial speaks for every turn only if the condition cannot depend on a growing state.
    is_steady = not has_sequences and all(x.type == y.type for x, y in zip(trial, sample[1:]))
    runs_to_limit = is_steady and all(go.const and go.item for go in (state[0], sample[0]))
    count = b.size(b.maximum(limit, 0)) if runs_to_limit and limit is not None else None
    collectors = [_Collector(b, x, count, outer) for x in sample[size:]]
    start = [_as_tensor(b, x, after, outer) for x, after in zip(state, sample)]

    def held(b: Builder, tensors: Values) -> list[Value]:
        return [hold(b, x) if is_sequence else x for x, is_sequence in zip(tensors, are_sequences)]

    def shares(tensors: Values) -> list[list[Value]]:
        rest = iter(tensors[size:])
        return [list(islice(rest, len(collector.start))) for collector in collectors]

    def goes_on(b: Builder, turn: Value, go: Value, *_: Value) -> Value:
        return go if limit is None else b.logical_and(go, b.less(turn, limit))

    def body(b: Builder, turn: Value, *tensors: Value) -> list[Value]:
        results = step(b, turn, held(b, tensors))
        after = [stacked(b, x) if isinstance(x, TensorSequence) else x for x in results[:size]]
        for collector, x, share in zip(collectors, results[size:], shares(tensors)):
            after += collector.add(b, turn, x, share)
        return [turn + 1, *after]

    start += [x for collector in collectors for x in collector.start]
    turns, *last = b.while_loop(goes_on, body, [b.const(0), *start])
    stacks = [c.result(b, turns, share) for c, share in zip(collectors, shares(last))]
    return [*held(b, last)[1:], *stacks]


def _as_tensor(b: Builder, x: Value, after_a_turn: Value, outer: Values) -> Value:
    """Loop state as a tensor. An empty sequence takes the shape of what the loop puts in."""
    if not isinstance(x, TensorSequence):
        return x
    if x.is_optional:
        raise Unsupported("it carries an optional")
    if x.items:
        return stacked(b, x)
    filled = b.child().build(stacked, after_a_turn)
    if (sizes := sizes_outside(b, filled.shape[1:], outer)) is None:
        raise Unsupported("the shapes in its sequence are not known before it starts")
    return b.fill([0, *sizes], 0, filled.dtype)


def _unrolled(b: Builder, step: _Step, limit: Size | None, state: Values) -> list[Value] | None:
    """Unrolls a short loop of fixed length, so that a sequence's tensors may differ in shape."""
    if not isinstance(limit, int) or not 0 < limit <= _MOST_UNROLLED:
        return None
    start, size, turns = len(b.nodes), len(state), []
    for turn in range(limit):
        # Each copy of a seeded draw would give the same numbers.
        is_seeded = turn == 1 and any(node.attrs["seeds"] for node in draws_in(b.nodes[start:]))
        if not (state[0].const and state[0].item) or is_seeded or len(b.nodes) > _MOST_UNROLLED**2:
            del b.nodes[start:]
            return None
        results = step(b, b.const(turn), state)
        state = results[:size]
        turns.append(results[size:])
    return [*(identity(b, x) for x in state[1:]), *(b.stack(xs, 0) for xs in zip(*turns))]


@onnx.op("Loop")
def loop(b: Builder, *inputs: Any, regions: Regions, captures: int = 0) -> list[Value]:
    """The operands after the condition are the state, and then what the body captures."""
    (trips, condition), rest = optional(b, inputs[:2], None, True, dtype="bool"), inputs[2:]
    body, size = _only_body(regions), len(rest) - captures
    state, captured = rest[:size], rest[size:]
    require(all(rest), "a value that it carries is absent")
    require(len(body.outputs) > size, "its body gives too few outputs")

    def step(b: Builder, turn: Value, state: Values) -> list[Value]:
        counters = [
            b.reshape(x, [1]) if declared.type.shape == (1,) else x
            for x, declared in zip((b.cast(turn, "int64"), state[0]), body.inputs)
        ]
        go, *results = run_region(b, body, [*counters, *state[1:], *captured])
        return [b.scalar(go), *results]

    limit = sizes_of(b, trips)[0] if trips else None
    go = b.scalar(condition)
    return _iterate(b, step, limit, [go, *state], captured, len(body.outputs) - size - 1)


@onnx.op("Scan")
def scan(
    b: Builder,
    *inputs: Value,
    regions: Regions,
    num_scan_inputs: int,
    opset: int = 9,
    captures: int = 0,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:
    """Opset 8 has a batch axis, and scans each example by itself. Later opsets have none."""
    body, end = _only_body(regions), len(inputs) - captures
    own, captured = inputs[opset < 9 : end], inputs[end:]
    size = len(own) - num_scan_inputs
    require(0 <= size < len(own), "num_scan_inputs does not fit its inputs")
    collected = len(body.outputs) - size

    def scan_example(b: Builder, own: Values) -> list[Value]:
        scanned = []
        for i, x in enumerate(own[size:]):
            x = b.move_axis(x, _entry(scan_input_axes, i), 0)
            is_reversed = _entry(scan_input_directions or directions, i)
            scanned.append(b.reverse(x, [0]) if is_reversed else x)

        def step(b: Builder, turn: Value, state: Values) -> list[Value]:
            slices = [b.gather(x, turn) for x in scanned]
            return [state[0], *run_region(b, body, [*state[1:], *slices, *captured])]

        state = [b.const(True, "bool"), *own[:size]]
        results = _iterate(b, step, b.dim(scanned[0], 0), state, [*scanned, *captured], collected)
        for i, x in enumerate(results[size:]):
            x = b.reverse(x, [0]) if _entry(scan_output_directions, i) else x
            results[size + i] = b.move_axis(x, 0, _entry(scan_output_axes, i))
        return results

    if opset >= 9:
        return scan_example(b, own)
    if inputs[0] is not None:
        raise Unsupported("opset 8's sequence_lens leaves the rest of each output undefined")

    def each_example(b: Builder, turn: Value, state: Values) -> list[Value]:
        return [state[0], *scan_example(b, [b.gather(x, turn) for x in own])]

    return _iterate(b, each_example, b.dim(own[0], 0), [b.const(True, "bool")], inputs[1:], 1)


def _entry(entries: Ints, index: int) -> int:
    """One entry of a list attribute whose default is all zeros."""
    return entries[index] if entries else 0


@onnx.op("SequenceMap")
def sequence_map(b: Builder, *inputs: Value, regions: Regions, captures: int = 0) -> list[Value]:
    (body,), count = regions, len(listed(b, inputs[0]))
    mapped = len(inputs) - captures
    columns = [
        listed(b, x) if i < mapped and x.dtype == "variant" else [x] * count
        for i, x in enumerate(inputs)
    ]
    rows = [run_region(b, body, arguments) for arguments in zip(*columns, strict=True)]
    return [hold(b, [row[i] for row in rows]) for i in range(len(body.outputs))]
