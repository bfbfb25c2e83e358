"""The few lines that say what a graph or a conversion is, in pictures and in plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from moco_nb.ir import Graph, Node, Value
from moco_nb.notebook.facts import facts_of, graphs_in
from moco_nb.notebook.words import (
    amount,
    counted,
    dotted,
    file_size,
    is_known,
    shortened,
    shortened_name,
    type_label,
)

if TYPE_CHECKING:
    from moco_nb.result import Result

_DIALECTS = {
    "tf": "TensorFlow",
    "tfl": "TFLite",
    "tflite": "TFLite",
    "circle": "Circle",
    "onnx": "ONNX",
    "canonical": "Canonical",
}
_FORMATS = {**_DIALECTS, "graphdef": "GraphDef", "savedmodel": "SavedModel", "keras": "Keras"}
_MOST_LISTED = 4
_MOST_NOTES = 12
_LINE_LENGTH = 80


class Overview(NamedTuple):
    title: str
    kind: str
    figures: list[tuple[str, str]]
    """Each number with what it counts."""
    lines: list[tuple[str, str]]
    """Each label with its text."""
    warnings: list[str]

    def __str__(self) -> str:
        figures = ", ".join(" ".join(figure) for figure in self.figures)
        width = max((len(label) for label, _ in self.lines), default=0)
        lines = [f"  {label:{width}}  {text}" for label, text in self.lines]
        warnings = [f"  ! {warning}" for warning in self.warnings]
        return "\n".join([f"{self.title} ({self.kind}): {figures}", *lines, *warnings])


def title_of(graph: Graph) -> str:
    """The file's name, since exporters give every graph the same one."""
    path = (source := graph.provenance.source) and source.path
    return shortened(
        path.stem if path and path.stem != "saved_model" else graph.name or "graph", 48
    )


def kind_of(graph: Graph) -> str:
    """The file's format while the graph is still in that file's dialect, else the dialect."""
    dialect = _DIALECTS.get(graph.dialect, graph.dialect)
    written = str(graph.provenance.format)
    written = _FORMATS.get(written.lower().replace("_", ""), written)
    return f"{dialect} {written}" if graph.dialect == "tf" and written else dialect


def op_counts(nodes: Iterable[Node], length: int = _LINE_LENGTH) -> str:
    """The commonest ops, as many as fit in `length` characters."""
    return _listed(Counter(node.op.name for node in nodes).most_common(), length)


def _listed(counts: list[tuple[str, int]], length: int = _LINE_LENGTH) -> str:
    texts = [f"{count} {shortened(op, length - 8)}" for op, count in counts[:20]]
    for shown in range(len(texts), 0, -1):
        rest = sum(count for _, count in counts[shown:])
        text = ", ".join(texts[:shown]) + f" and {rest:,} more" * bool(rest)
        if len(text) <= length or shown == 1:
            return text
    return "none"


def _main_ops(graph: Graph) -> str:
    """The layers first, then the other ops that run, then those that only make constants."""
    facts = facts_of(graph).of
    counts = Counter(node.op.name for node in facts)
    running = Counter(node.op.name for node, known in facts.items() if not known.is_constant)
    layers = {node.op.name for node, known in facts.items() if known.multiply_adds}
    order = sorted(counts, key=lambda op: (op not in layers, -running[op]))
    return _listed([(op, counts[op]) for op in order])


def _tensors(label: str, names: Iterable[str], values: Iterable[Value]) -> list[tuple[str, str]]:
    texts = [
        dotted(shortened_name(name, 60), shortened(type_label(value.type), 60))
        for name, value in zip(names, values)
    ]
    if len(texts) > _MOST_LISTED:
        texts[_MOST_LISTED - 1 :] = [f"and {len(texts) - _MOST_LISTED + 1} more"]
    label += "s" * (len(texts) > 1)
    return [("" if index else label, text) for index, text in enumerate(texts)]


def _interface(graph: Graph) -> list[tuple[str, str]]:
    inputs = _tensors("input", graph.input_names, graph.inputs)
    return inputs + _tensors("output", graph.output_names, graph.outputs)


def _costs(graph: Graph) -> list[tuple[str, str]]:
    facts = facts_of(graph)
    is_open = facts.multiply_adds and not all(value.is_static for value in graph.inputs)
    is_partial = any(known.multiply_adds is None for known in facts.of.values())
    products = amount(facts.multiply_adds)
    if is_partial:
        products = f"{products}+" if facts.multiply_adds else "?"
    return [
        (amount(facts.parameters), "parameters"),
        (products, "multiply-adds" + " (open sizes as 1)" * bool(is_open)),
    ]


def _notes(notes: Iterable[str]) -> list[str]:
    texts = [shortened(note, 500) for note in notes]
    if len(texts) > _MOST_NOTES:
        texts[_MOST_NOTES:] = [f"and {len(texts) - _MOST_NOTES} more notes"]
    return texts


def graph_overview(graph: Graph) -> Overview:
    facts = facts_of(graph).of
    blocked = [node for node, known in facts.items() if known.is_unsupported]
    used = [value for _, inner in graphs_in(graph) for value in inner.use_counts if value]
    untyped = sum(not is_known(value.type) for value in used)
    warnings = [f"Unsupported: {op_counts(blocked)}"] if blocked else []
    if untyped:
        warnings.append(f"{counted(untyped, 'tensor')} of unknown shape or dtype")
    number, _, noun = counted(len(facts), "node").partition(" ")
    return Overview(
        title_of(graph),
        shortened(kind_of(graph), 40),
        [(number, noun), *_costs(graph)],
        [*_interface(graph), ("ops", _main_ops(graph))],
        warnings,
    )


def result_overview(result: Result) -> Overview:
    source, final = result.history.stages["imported"], result.graph
    before, after = (len(facts_of(graph).of) for graph in (source, final))
    target = dotted(_FORMATS[result.options.to], result.options.quantize)
    return Overview(
        title_of(source),
        f"{shortened(kind_of(source), 40)} → {target}",
        [
            (f"{before:,} → {after:,}", "nodes"),
            (file_size(result.nbytes), "file"),
            *_costs(final),
        ],
        [*_interface(final), ("before", _main_ops(source)), ("after", _main_ops(final))],
        _notes(result.notes),
    )
