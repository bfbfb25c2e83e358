"""Writes ONNX. Weights are spliced into the wire format and never pass through protobuf."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from moco_nb.errors import UnknownType, Unsupported
from moco_nb.formats import state
from moco_nb.formats.files import Chunk, Files, chunk_size
from moco_nb.formats.onnx import DTYPE_CODES, SCHEMA
from moco_nb.formats.packing import packed, sparse_form
from moco_nb.formats.wire import field_header
from moco_nb.ir import Array, Constant, Graph, Model, Node, Value
from moco_nb.ir.constant import squeezed
from moco_nb.ir.dims import plain_shape
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.op import Attrs
from moco_nb.ir.sharing import ConstantPool
from moco_nb.targets.onnx.opsets import DEFAULT_OPSET
from moco_nb.targets.state import state_records
from moco_nb.version import __version__

Names = Sequence[str]

LARGEST_FILE = 2**31 - 1
"""Protobuf's limit. Past it the weights go in a file of their own."""
_SMALL_BYTES = 1024
_PAGE = 4096
_IR_VERSIONS = {13: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}
"""By the first opset of each: the oldest that will do lets the most runtimes read the file."""
_DTYPE_OPSETS = {name: 21 if code < 23 else 25 for name, code in DTYPE_CODES.items() if code > 16}
"""An opset that has the dtype, for those that came after bfloat16."""
_MOVABLE = "float16", "float32", "float64", "int8", "uint8", "int16", "uint16", "int32", "int64"
"""The dtypes that onnxruntime can transpose and scatter in every opset."""
_SUBGRAPHS = {"If": ("then_branch", "else_branch"), "Loop": ("body",)}
_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9


def export(model: Model, file_name: str) -> Files:
    """The model's file, and a data file beside it if the weights do not fit."""
    graph = model.graph
    writer, body = _Writer(graph), SCHEMA["GraphProto"]()
    writer.write(body, graph, graph.input_names, graph.output_names, captures=0)
    opset, properties = graph.opset or DEFAULT_OPSET, model.extras.onnx_properties
    if records := list(state_records(graph, partial(writer.write_first_value, body))):
        properties = {**properties, state.KEY: state.encode(records)}
    # onnxruntime's own ops may read a dtype that the standard ops of this opset lack.
    newest = max([opset, *(_DTYPE_OPSETS.get(c.dtype, 0) for c in writer.initializers.values())])
    header = SCHEMA["ModelProto"](
        ir_version=max(version for first, version in _IR_VERSIONS.items() if first <= newest),
        producer_name="moco_nb",
        producer_version=__version__,
        opset_import=[{"domain": each, "version": 1 if each else opset} for each in writer.domains],
        metadata_props=[{"key": key, "value": text} for key, text in properties.items()],
    )

    def assemble(places: Mapping[str, Mapping[str, object]]) -> list[Chunk]:
        # A parser joins the nodes of two messages that follow each other.
        parts: list[Chunk] = [writer.prelude.SerializeToString(), body.SerializeToString()]
        for name, const in writer.initializers.items():
            parts += _field(_GRAPH_INITIALIZER, _tensor(name, const, places.get(name)))
        return [header.SerializeToString(), *_field(_MODEL_GRAPH, parts)]

    if sum(map(chunk_size, whole := assemble({}))) <= LARGEST_FILE:
        return {file_name: whole}
    data_name, data, places, end = f"{file_name}.data", list[Chunk](), {}, 0
    for name, const in writer.initializers.items():
        if const.dtype != "string" and const.nbytes > _SMALL_BYTES:
            raw, gap = packed(const), -end % _PAGE  # Aligned, it can be mapped into memory.
            places[name] = {"location": data_name, "offset": end + gap, "length": raw.nbytes}
            data += bytes(gap), raw
            end += gap + raw.nbytes
    return {file_name: assemble(places), data_name: data}


def _field(number: int, chunks: Sequence[Chunk]) -> list[Chunk]:
    return [field_header(number, sum(map(chunk_size, chunks))), *chunks]


def _dtype_code(value: Value | Constant, name: str) -> int:
    if value.dtype not in DTYPE_CODES:
        raise Unsupported(f"Cannot convert to onnx: {name!r} is {value.dtype}, which ONNX lacks.")
    return DTYPE_CODES[value.dtype]


def _tensor(name: str, const: Constant, place: Mapping[str, object] | None) -> list[Chunk]:
    """A TensorProto that holds the constant, or says at which place another file does."""
    tensor = SCHEMA["TensorProto"](name=name, data_type=_dtype_code(const, name), dims=const.shape)
    if place:
        tensor.data_location = tensor.EXTERNAL
        for key, entry in place.items():
            tensor.external_data.add(key=key, value=str(entry))
    elif const.dtype == "string":
        texts = const.numpy().flat
        tensor.string_data.extend(s.encode() if isinstance(s, str) else bytes(s) for s in texts)
    else:
        return [tensor.SerializeToString(), *_field(_TENSOR_RAW_DATA, [packed(const)])]
    return [tensor.SerializeToString()]


class _Writer:
    """Fills in graphs, under names that are unique in the whole model."""

    def __init__(self, graph: Graph) -> None:
        self._main = graph
        self.initializers: dict[str, Constant] = {}
        self.prelude = SCHEMA["GraphProto"]()
        """The nodes that make constants from initializers. They go before all others."""
        self.domains = {"": None}
        self._pool = ConstantPool()
        self._first_of_weight: dict[Constant, Constant] = {}
        # Only a sparse source pays for counting the zeros in every weight.
        operands = (value for node in graph.walk() for value in node.inputs if value)
        self._is_sparse = any(_has_sparse_source(value.const) for value in operands)
        self._constant_names: dict[object, str] = {}
        self._tensors = UniqueNames(["", *graph.input_names, *graph.output_names])
        self._nodes = UniqueNames()
        sizes = {dim for value in graph.inputs for dim in value.type.shape or ()}
        labels = UniqueNames(k for k, n in Counter(map(str, sizes)).items() if n > 1)
        self._inner_label = cache(lambda dim: labels.claim(str(dim)))
        """Gives sizes that may differ different labels, such as "batch_1" and "batch_2", since
        onnxruntime shares memory between inner tensors whose sizes have the same labels."""

    def write(self, proto: Any, graph: Graph, inputs: Names, outputs: Names, captures: int) -> None:
        """The last `captures` of `inputs` name tensors of the enclosing graph."""
        proto.name = self._nodes.claim(graph.name or "graph")
        names, is_interface = dict(zip(graph.inputs, inputs, strict=True)), graph is self._main
        for value in graph.inputs[: len(inputs) - captures]:
            self._describe(proto.input, names[value], value, is_interface)
        claimed = dict(zip(graph.outputs[::-1], outputs[::-1]))
        for node in graph.nodes:
            for value in node.outputs:
                if value in claimed:
                    names[value] = claimed[value]
                else:
                    names[value] = self._tensors.claim(value.name or f"{node.name}/{node.op.name}")
                    self._describe(proto.value_info, names[value], value, is_interface=False)
            self._write_node(proto, node, names)
        for value, name in zip(graph.outputs, outputs):
            if (source := self._name(value, names)) != name:
                self._add(proto, "Identity", name, [source], [name])
            self._describe(proto.output, name, value, is_interface)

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

    def write_first_value(self, proto: Any, input_name: str, first: Constant) -> str:
        """Stores a state's first value. A node reads it, or else onnxruntime would warn."""
        name = self._tensors.claim(f"{input_name}_first")
        self.initializers[name] = first
        self._add(proto, "Identity", name, [name], [self._tensors.claim(name)])
        return name

    def _name(self, value: Value | None, names: dict[Value, str]) -> str:
        if value and value not in names:
            assert value.const, f"{value} is used before it is defined"
            return self._constant(value.const, value.name)
        return names[value] if value else ""

    def _constant(self, const: Constant, name: str = "") -> str:
        """The name of the one tensor that has this constant's elements."""
        if (key := self._pool.key(const)) not in self._constant_names:
            if not (made := self._from_less_data(const)):
                made = self._tensors.claim(name or "constant")
                self.initializers[made] = const
            self._constant_names[key] = made
        return self._constant_names[key]

    def _from_less_data(self, const: Constant) -> str | None:
        """Computes a tied weight's transpose, or a sparse weight, if that makes the file smaller.

        onnxruntime folds these nodes as it loads the file, so they cost nothing as the model runs.
        """
        if const.dtype not in _MOVABLE or const.nbytes <= _SMALL_BYTES:
            return None
        first = self._first_of_weight.setdefault(self._pool.weight_key(const), const)
        if first is not const and (perm := self._pool.permutation(first, const)):
            x, shape = self._constant(first), first.shape
            if list(perm) != sorted(perm):
                x = self._fold("Squeeze", x) if 1 in shape else x
                x = self._fold("Transpose", x, perm=perm)
                shape = tuple([squeezed(shape)[axis] for axis in perm])
            return x if shape == const.shape else self._fold("Reshape", x, _sizes(*const.shape))
        return self._scattered(const) if self._is_sparse else None

    def _scattered(self, const: Constant) -> str | None:
        """Stores the elements that are not zero, and a mask with one bit for each element."""
        flat, fold = const.numpy().ravel(), self._fold
        is_stored = flat.view(f"u{flat.itemsize}") != 0
        mask, values = np.packbits(is_stored), flat[is_stored][None]
        if not values.size or mask.nbytes + values.nbytes > flat.nbytes - _SMALL_BYTES:
            return None
        bits_of_byte = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1).astype(bool)
        bits = fold("Gather", bits_of_byte, fold("Cast", mask, to=DTYPE_CODES["int32"]))
        places = fold("NonZero", fold("Reshape", bits, _sizes(-1)))
        zeros = fold("Expand", np.zeros((), flat.dtype), _sizes(1, flat.size))
        dense = fold("ScatterElements", zeros, places, values, axis=1)
        return fold("Reshape", dense, _sizes(*const.shape))

    def _fold(self, op: str, *operands: str | Array, **attrs: Any) -> str:
        """Adds a node on constants to the prelude, and gives the name of its output."""
        inputs = [x if isinstance(x, str) else self._constant(Constant.of(x)) for x in operands]
        name = self._tensors.claim(f"constant/{op}")
        self._add(self.prelude, op, name, inputs, [name], attrs)
        return name

    def _add(
        self, graph: Any, op: str, name: str, inputs: Names, outputs: Names, attrs: Attrs = EMPTY
    ) -> Any:
        domain, _, op_type = op.rpartition(".")
        self.domains[domain], name = None, self._nodes.claim(name)
        proto = graph.node.add(
            op_type=op_type, domain=domain or None, name=name, input=inputs, output=outputs
        )
        for key in sorted(attrs.keys() - {"opset", "captures"}):
            proto.attribute.add(name=key, **_attribute(attrs[key]))
        return proto

    def _write_node(self, graph: Any, node: Node, names: dict[Value, str]) -> None:
        inputs = [self._name(value, names) for value in node.inputs]
        own, outputs = len(inputs) - node.attrs.get("captures", 0), [names[v] for v in node.outputs]
        # A node that only prepares an operand of the source's node has its op added to its name.
        name = node.name if node.name and node.output.name else f"{node.name}/{node.op.name}"
        proto = self._add(graph, node.op.name, name, inputs[:own], outputs, node.attrs)
        for key, region in zip(_SUBGRAPHS.get(node.op.name, ()), node.regions, strict=True):
            captured = inputs[own:]
            parameters = region.inputs[: len(region.inputs) - len(captured)]
            given, results = (
                [self._tensors.claim(value.name or f"{node.name}/{key}") for value in values]
                for values in (parameters, region.outputs)
            )
            subgraph = proto.attribute.add(name=key, type="GRAPH").g
            self.write(subgraph, region, [*given, *captured], results, len(captured))


def _sizes(*sizes: int) -> Array:
    return np.array(sizes, np.int64)


def _has_sparse_source(const: object) -> bool:
    if not isinstance(const, Constant) or not const.computation:
        return False
    return bool(sparse_form(const)) or any(map(_has_sparse_source, const.computation.arguments))


def _attribute(given: Any) -> dict[str, Any]:
    if isinstance(given, str):
        return {"type": "STRING", "s": given.encode()}
    if isinstance(given, float):
        return {"type": "FLOAT", "f": given}
    if isinstance(given, tuple | list):
        if any(isinstance(item, str) for item in given):
            return {"type": "STRINGS", "strings": [item.encode() for item in given]}
        if any(isinstance(item, float) for item in given):
            return {"type": "FLOATS", "floats": given}
        return {"type": "INTS", "ints": given}
    return {"type": "INT", "i": given}
