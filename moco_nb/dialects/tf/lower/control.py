"""Branches and loops. The importer gives TF1's dataflow forms the same regions as TF2's have."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings import control
from moco_nb.canonical.lowerings.control import Regions, replaced, sizes_outside, while_regions
from moco_nb.canonical.lowerings.operands import Types, Values
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.sequences import is_blank, is_filled, sized
from moco_nb.errors import Unsupported
from moco_nb.ir import Dim, Graph, Node, TensorType, Value, dims
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.inference import MOST_SYMBOLIC_ELEMENTS

LOOPS = ("While", "StatelessWhile")
SWITCHES = ("Switch", "_SwitchN")
_OF_THE_MODULE = """module version platforms Sout dim_args_spec function_list disabled_checks
    has_token_input_output use_shardy_partitioner"""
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
def switch(b: Builder, x: Value, choice: Value, *, output_types: Types) -> list[Value]:
    """Passes its input on, as the importer has made an If or a Case that does the choosing."""
    return [x] * len(output_types)


tf.op(*_DATAFLOW)(lambda b, x: x)


@tf.op("Merge")
def merge(b: Builder, x: Value, *others: Value) -> Value:
    """Passes on the result of the If or Case that the importer has made of its inputs."""
    if others:
        raise Unsupported("its inputs are not the sides of one Switch")
    return x


@tf.op("_Refused")
def refused(b: Builder, *inputs: Value, reason: str) -> Value:
    raise Unsupported(reason)


@tf.op("ToBool")
def _truth(b: Builder, x: Value) -> Value:
    """A scalar is true unless it is zero, and any other tensor is true unless it is empty."""
    if x.type.shape not in (None, ()):
        return b.greater(b.const(b.product(b.dims(x))), 0)
    return x if x.dtype == "bool" else b.not_equal(x, 0)


def _branches(b: Builder, regions: Regions, arguments: Values) -> list[Callable[[Builder], Values]]:
    """Gives a function for each branch. If one starts a list, the others take its item shape."""
    filled: dict[int, Value] = {}
    for region in regions if any(map(is_blank, arguments)) else ():
        results = enumerate(_trial_results(b, region, arguments))
        filled |= {i: value for i, value in results if is_filled(value)}

    def run(region: Graph, b: Builder) -> list[Value]:
        results = b.inline(region, arguments)
        for i, example in filled.items():
            if is_blank(results[i]):
                if (sizes := sizes_outside(b, example.shape[1:], arguments)) is None:
                    raise Unsupported("one branch starts a list whose item shape is not known")
                results[i] = sized(b, results[i], sizes)
        return results

    return [partial(run, region) for region in regions]


@tf.op("If", "StatelessIf")
def if_(b: Builder, condition: Value, *arguments: Value, regions: Regions) -> Values:
    return b.cond(_truth(b, condition), *_branches(b, regions, arguments))


@tf.op("Case", "StatelessCase")
def case(b: Builder, index: Value, *arguments: Value, regions: Regions) -> Values:
    return control.switch(b, index, _branches(b, regions, arguments))


@tf.op("XlaCallModule", harmless=_OF_THE_MODULE.split())
def xla_call_module(b: Builder, *arguments: Value, regions: Regions) -> Values:
    """The importer has read the attributes into a region, which is in the StableHLO dialect."""
    require(regions and len(regions[0].inputs) == len(arguments), "it does not fit its module")
    return b.inline(regions[0], arguments)


def _passes_through(body: Graph, position: int) -> bool:
    """Whether a loop's body gives back this input unchanged, which makes it a loop invariant."""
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


def _filled_lists(b: Builder, body: Graph, inputs: Values) -> dict[int, Value]:
    """By position, what the body makes of each list whose item shape is not known before it."""
    if not any(map(is_blank, inputs)):
        return {}
    unknown = [Value(x.type) if not _passes_through(body, i) else x for i, x in enumerate(inputs)]
    results = enumerate(_trial_results(b, body, unknown))
    return {i: result for i, result in results if is_blank(inputs[i]) and is_filled(result)}


def _with_lists_sized(b: Builder, body: Graph, inputs: Values) -> list[Value]:
    """A list whose item shape is not known starts with the shape that the body writes."""
    start = list(inputs)
    for i, result in _filled_lists(b, body, inputs).items():
        sizes = sizes_outside(b, result.shape[1:], inputs)
        if sizes is None:  # Only running the first step tells.
            sizes = b.dims(b.inline(body, inputs)[i])[1:]
        start[i] = sized(b, inputs[i], sizes)
    return start


def _uneven(b: Builder, body: Graph, inputs: Values, concatenated: Mapping[int, bool]) -> list[int]:
    """The positions of the concatenated lists whose items the body does not give a known size."""
    filled = _filled_lists(b, body, inputs) if concatenated else {}

    def is_even(i: int) -> bool:
        item = filled[i].shape[1:] if i in filled else None
        if item is None:
            return not is_blank(inputs[i]) or _passes_through(body, i)
        return all(map(dims.knowledge, item)) or sizes_outside(b, item, inputs) is not None

    uneven = [i for i in concatenated if not is_even(i)]
    if not all(map(concatenated.get, uneven)):
        raise Unsupported("the items of its list may differ in shape, and it is not only joined")
    return uneven


@tf.op(*LOOPS)
def while_(
    b: Builder, *inputs: Value, regions: Regions, concatenated: Mapping[int, bool] = EMPTY
) -> Values:
    """The importer gives `concatenated`, for the lists that may hold uneven items."""
    # Most models have no loop, and need not pay for these imports.
    from moco_nb.dialects.tf.lower.recurrent_loops import as_recurrent_layer
    from moco_nb.dialects.tf.lower.uneven_lists import appending_rows, as_one_item

    start = list(inputs)
    if uneven := _uneven(b, regions[1], inputs, concatenated):
        regions = [appending_rows(r, [r.inputs[i] for i in uneven])[0] for r in regions]
        start = replaced(start, uneven, [b.fill([1, 0], 0, start[i].dtype) for i in uneven])
    start = _with_lists_sized(b, regions[1], start)
    changing = [i for i in range(len(start)) if not _passes_through(regions[1], i)]
    if not changing:
        return start
    last = while_regions(b, regions, start, changing, _truth)
    results = replaced(start, changing, as_recurrent_layer(b, b.nodes[-1]) or last)
    return replaced(results, uneven, [as_one_item(b, results[i]) for i in uneven])


def _trial_results(b: Builder, region: Graph, arguments: Values) -> list[Value]:
    """Runs a region without emitting it, and gives values that have its results' types.

    Every enclosing region is run once as a trial and once for real, so without remembering the
    answer, a region inside `depth` others would be run 2**depth times.
    """
    anonymous: dict[Dim, int] = {}
    key = region, *[_description(value, anonymous) for value in arguments]
    trials = b.regions_seen.trials
    if key not in trials:
        trials[key] = list(anonymous), [y.type for y in b.child().inline(region, arguments)]
    earlier, types = trials[key]
    renamed: dict[Dim, Dim] = dict(zip(earlier, anonymous))

    def now(dim: Dim) -> Dim:
        return dim if dims.knowledge(dim) else renamed.setdefault(dim, dims.unknown())

    return [Value(TensorType.of(t.dtype, t.shape and tuple(map(now, t.shape)))) for t in types]


def _description(value: Value, anonymous: dict[Dim, int]) -> Hashable:
    """All of a value that can decide a type. Anonymous sizes, new in each run, are numbered."""

    def describe(dim: Dim | None) -> Hashable:
        if dim is None or dims.knowledge(dim):
            return dim
        return "anonymous", anonymous.setdefault(dim, len(anonymous))

    content: Hashable = None
    if value.const and value.const.size <= MOST_SYMBOLIC_ELEMENTS:
        content = value.array.tobytes()
    elif value.elements is not None:
        content = tuple(map(describe, value.elements.flat))
    shape = None if value.type.shape is None else tuple(map(describe, value.shape))
    return value.type.dtype, shape, content
