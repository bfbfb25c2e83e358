"""Writes ONNX. Weights are spliced into the wire format and never pass through protobuf."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from moco_nb import __version__
from moco_nb.errors import UnknownType, Unsupported
from moco_nb.formats import state
from moco_nb.formats.files import Chunk, Files, chunk_size
from moco_nb.formats.onnx import DTYPE_CODES, message
from moco_nb.formats.packing import packed
from moco_nb.formats.wire import field_header
from moco_nb.ir import Constant, Dim, Graph, Model, Node, Value
from moco_nb.ir.dims import plain_shape
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.sharing import ConstantPool
from moco_nb.targets.onnx.initializers import SmallerForms
from moco_nb.targets.onnx.opsets import DEFAULT_OPSET
from moco_nb.targets.state import state_records

LARGEST_FILE = 2**31 - 1
"""Protobuf's limit. Past it the weights go in a file of their own."""
_SMALL_BYTES = 1024
_PAGE = 4096
_IR_VERSIONS = {13: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}
"""By the first opset of each: the oldest that will do lets the most runtimes read the file."""
_DTYPE_OPSETS = {name: 21 if code < 23 else 25 for name, code in DTYPE_CODES.items() if code > 16}
"""An opset that has the dtype, for those that came after bfloat16."""
_SUBGRAPHS = {"If": ("then_branch", "else_branch"), "Loop": ("body",)}
_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9


def export(model: Model, file_name: str) -> Files:
    """The model's file, and a data file beside it if the weights do not fit."""
    graph = model.graph
    writer, body = _Writer(graph), message("GraphProto")()
    writer.write(body, graph, graph.input_names, graph.output_names)
    opset, properties = graph.opset or DEFAULT_OPSET, model.extras.onnx_properties
    if records := list(state_records(graph, partial(writer.write_first_value, body))):
        properties = {**properties, state.KEY: state.encode(records)}
    # onnxruntime's own ops may read a dtype that the standard ops of this opset lack.
    newest = max([opset, *(_DTYPE_OPSETS.get(c.dtype, 0) for c in writer.initializers.values())])
    header = message("ModelProto")(
        ir_version=max(version for first, version in _IR_VERSIONS.items() if first <= newest),
        producer_name="moco_nb",
        producer_version=__version__,
        opset_import=[{"domain": each, "version": 1 if each else opset} for each in writer.domains],
        metadata_props=[{"key": key, "value": text} for key, text in properties.items()],
    )

    def assemble(initializers: list[list[Chunk]]) -> list[Chunk]:
        fields = [chunk for tensor in initializers for chunk in _field(_GRAPH_INITIALIZER, tensor)]
        # A parser joins the nodes of two messages that follow each other.
        parts = [writer.prelude.SerializeToString(), body.SerializeToString(), *fields]
        return [header.SerializeToString(), *_field(_MODEL_GRAPH, parts)]

    whole = assemble([_inline(*pair) for pair in writer.initializers.items()])
    if sum(map(chunk_size, whole)) <= LARGEST_FILE:
        return {file_name: whole}
    data_name = f"{file_name}.data"
    data: list[Chunk] = []
    return {
        file_name: assemble(list(_external(writer.initializers, data_name, data))),
        data_name: data,
    }


def _field(number: int, chunks: Sequence[Chunk]) -> list[Chunk]:
    return [field_header(number, sum(map(chunk_size, chunks))), *chunks]


def _dtype_code(value: Value | Constant, name: str) -> int:
    if value.dtype not in DTYPE_CODES:
        raise Unsupported(f"Cannot convert to onnx: {name!r} is {value.dtype}, which ONNX lacks.")
    return DTYPE_CODES[value.dtype]


def _header(name: str, const: Constant) -> Any:
    return message("TensorProto")(name=name, data_type=_dtype_code(const, name), dims=const.shape)


def _inline(name: str, const: Constant) -> list[Chunk]:
    tensor = _header(name, const)
    if const.dtype == "string":
        texts = const.numpy().flat
        tensor.string_data.extend(s.encode() if isinstance(s, str) else bytes(s) for s in texts)
        return [tensor.SerializeToString()]
    return [tensor.SerializeToString(), *_field(_TENSOR_RAW_DATA, [packed(const)])]


def _external(
    initializers: dict[str, Constant], location: str, data: list[Chunk]
) -> Iterator[list[Chunk]]:
    """Yields each initializer, and appends large ones to `data`, aligned for memory mapping."""
    offset = 0
    for name, const in initializers.items():
        if const.dtype == "string" or const.nbytes <= _SMALL_BYTES:
            yield _inline(name, const)
            continue
        tensor, raw, gap = _header(name, const), packed(const), -offset % _PAGE
        tensor.data_location = tensor.EXTERNAL
        entries = {"location": location, "offset": offset + gap, "length": raw.nbytes}
        for key, entry in entries.items():
            tensor.external_data.add(key=key, value=str(entry))
        data += bytes(gap), raw
        offset += gap + raw.nbytes
        yield [tensor.SerializeToString()]


class _Writer:
    """Fills in graphs, under names that are unique in the whole model."""

    def __init__(self, graph: Graph) -> None:
        self._main = graph
        self.initializers: dict[str, Constant] = {}
        self.prelude = message("GraphProto")()
        """The nodes that make constants from initializers. They go before all others."""
        self.domains = {"": None}
        self._pool = ConstantPool()
        self._smaller_forms = SmallerForms(graph, self._pool)
        self._constant_names: dict[object, str] = {}
        self._tensors = UniqueNames(["", *graph.input_names, *graph.output_names])
        self._nodes = UniqueNames()
        sizes = {dim for value in graph.inputs for dim in value.type.shape or ()}
        self._labels = UniqueNames(k for k, n in Counter(map(str, sizes)).items() if n > 1)
        self._inner_labels: dict[Dim, str] = {}

    def write(
        self,
        proto: Any,
        graph: Graph,
        inputs: Sequence[str],
        outputs: Sequence[str],
        captures: int = 0,
    ) -> None:
        """The last `captures` of `inputs` name tensors of the enclosing graph."""
        proto.name = self._nodes.claim(graph.name or "graph")
        names, is_interface = dict(zip(graph.inputs, inputs, strict=True)), graph is self._main
        for value in graph.inputs[: len(inputs) - captures]:
            self._describe(proto.input, names[value], value, is_interface)
        claimed = dict(zip(graph.outputs[::-1], outputs[::-1]))
        self._write_nodes(proto, graph.nodes, names, claimed)
        for value, name in zip(graph.outputs, outputs):
            if (source := self._name(value, names)) != name:
                node_name = self._nodes.claim(name)
                proto.node.add(op_type="Identity", name=node_name, input=[source], output=[name])
            self._describe(proto.output, name, value, is_interface)

    def _write_nodes(
        self, proto: Any, nodes: Sequence[Node], names: dict[Value, str], claimed: dict[Value, str]
    ) -> None:
        """Adds the nodes' outputs to `names`. Those in `claimed` have their names already."""
        for node in nodes:
            for value in node.outputs:
                if value in claimed:
                    names[value] = claimed[value]
                else:
                    names[value] = self._tensors.claim(value.name or f"{node.name}/{node.op.name}")
                    self._describe(proto.value_info, names[value], value, is_interface=False)
            self._write_node(proto, node, names)

    def _describe(self, infos: Any, name: str, value: Value, is_interface: bool) -> None:
        if value.type.dtype is None:
            raise UnknownType(f"Cannot convert to onnx: give the dtype of {name!r} with hints=.")
        tensor = infos.add(name=name).type.tensor_type
        tensor.elem_type = _dtype_code(value, name)
        if (shape := plain_shape(value.type.shape)) is not None:
            tensor.shape.SetInParent()
            add = tensor.shape.dim.add
            for dim, size in zip(value.shape, shape):
                if isinstance(size, int):
                    add(dim_value=size)
                else:
                    add(dim_param=size if is_interface or size is None else self._inner_label(dim))

    def _inner_label(self, dim: Dim) -> str:
        """Gives sizes that may differ different labels, such as "batch_1" and "batch_2".

        onnxruntime shares memory between inner tensors whose sizes have the same labels.
        """
        if dim not in self._inner_labels:
            self._inner_labels[dim] = self._labels.claim(str(dim))
        return self._inner_labels[dim]

    def write_first_value(self, proto: Any, input_name: str, first: Constant) -> str:
        """Stores a state's first value. A node reads it, or else onnxruntime would warn."""
        name = self._tensors.claim(f"{input_name}_first")
        self.initializers[name] = first
        node_name, copy = self._nodes.claim(name), self._tensors.claim(name)
        proto.node.add(op_type="Identity", name=node_name, input=[name], output=[copy])
        return name

    def _name(self, value: Value | None, names: dict[Value, str]) -> str:
        if value is None or value in names:
            return names[value] if value else ""
        const = value.const
        assert const, f"{value} is used before it is defined"
        if (key := self._pool.key(const)) not in self._constant_names:
            if nodes := self._smaller_forms.nodes_for(const):
                nodes[-1].output.name = value.name
                self._write_nodes(self.prelude, nodes, names, {})
                self._constant_names[key] = names[nodes[-1].output]
            else:
                self._constant_names[key] = self._tensors.claim(value.name or "constant")
                self.initializers[self._constant_names[key]] = const
        return self._constant_names[key]

    def _write_node(self, graph: Any, node: Node, names: dict[Value, str]) -> None:
        inputs = [self._name(value, names) for value in node.inputs]
        own = len(inputs) - node.attrs.get("captures", 0)
        domain, _, op_type = node.op.name.rpartition(".")
        self.domains[domain] = None
        proto = graph.node.add(
            op_type=op_type,
            domain=domain or None,
            name=self._nodes.claim(_title(node)),
            input=inputs[:own],
            output=[names[value] for value in node.outputs],
        )
        for key, given in sorted(node.attrs.items()):
            if key not in ("opset", "captures"):
                proto.attribute.add(name=key, **_attribute(given))
        for key, region in zip(_SUBGRAPHS.get(node.op.name, ()), node.regions, strict=True):
            captured = inputs[own:]
            parameters = region.inputs[: len(region.inputs) - len(captured)]
            given, results = (
                [self._tensors.claim(value.name or f"{node.name}/{key}") for value in values]
                for values in (parameters, region.outputs)
            )
            subgraph = proto.attribute.add(name=key, type="GRAPH").g
            self.write(subgraph, region, [*given, *captured], results, len(captured))


def _title(node: Node) -> str:
    """A node's name. One that only prepares an operand of the source's node has its op added."""
    return node.name if node.name and node.output.name else f"{node.name}/{node.op.name}"


def _attribute(given: Any) -> dict[str, Any]:
    if isinstance(given, str):
        return {"type": "STRING", "s": given.encode()}
    if isinstance(given, float):
        return {"type": "FLOAT", "f": given}
    if isinstance(given, tuple | list):
        return {"type": "INTS", "ints": given}
    return {"type": "INT", "i": given}
