"""A graph of TFLite or Circle operators as a model file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from moco_nb.dialects.tfl.sparse import sparse_operand
from moco_nb.errors import Unsupported
from moco_nb.formats import state
from moco_nb.formats.files import Chunk, chunk_size
from moco_nb.formats.flatbuffer_schema import Schema
from moco_nb.formats.flatbuffer_writer import ALIGNMENT, Table, serialize
from moco_nb.ir import Array, Constant, Dim, Graph, Model, Node, Value
from moco_nb.ir.dims import is_static
from moco_nb.ir.names import bare
from moco_nb.targets.state import state_records
from moco_nb.targets.tflite.versions import operator_version

LARGEST_FLATBUFFER = 2**31 - 2**26
"""Past this many bytes of weights, they go after the flatbuffer."""
_SMALL = 256
"""Constants of up to this many elements are compared by content and stored once."""
_LARGEST_SIZE = 2**31 - 1
_SUBGRAPH_FIELDS = {
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
}
_CIRCLE_SPELLINGS = {"adj_x": "adjoint_lhs", "adj_y": "adjoint_rhs"}
_NOT_OPTIONS = {"version", "variable_inputs", "intermediates"}


def write_model(model: Model, schema: Schema, open_outputs: bool = True) -> list[Chunk]:
    """Writes every node whose op is named in the schema, whatever its dialect.

    Without `open_outputs`, only inputs and inner tensors say which of their sizes are open.
    """
    file = _Model(schema)
    signatures = [file.add_signature(*each) for each in model.signatures.items()]
    for subgraph in () if open_outputs else file.subgraphs:
        for index in subgraph["outputs"]:
            subgraph["tensors"][index].pop("shape_signature", None)
    for name, data in model.extras.tflite_metadata.items():
        file.add_metadata(name, memoryview(data))
    if file.state:
        file.add_metadata(state.KEY, state.encode(file.state).encode())
    root = {
        "version": 3 if schema.name == "tflite" else 0,
        "operator_codes": [_operator_code(schema, *key) for key in file.codes],
        "subgraphs": file.subgraphs,
        "description": "moco_nb",
        "metadata": file.metadata,
        "signature_defs": signatures,
    }
    chunks = _with_buffers(schema, root, file.buffers)
    if archive := model.extras.appended_files:
        chunks.append(_moved_archive(archive, sum(map(chunk_size, chunks))))
    return chunks


def _with_buffers(schema: Schema, root: Table, buffers: list[Chunk]) -> list[Chunk]:
    sizes = list(map(chunk_size, buffers))
    tables: list[Table] = [{}, *[{"data": chunk} for chunk in buffers]]
    if sum(sizes) + ALIGNMENT * len(sizes) <= LARGEST_FLATBUFFER:
        return serialize(schema, "Model", {**root, "buffers": tables})
    outside = [i for i, chunk in enumerate(buffers) if isinstance(chunk, Constant) and sizes[i]]

    def head(offset: int) -> list[Chunk]:
        for i in outside:
            tables[i + 1] = {"offset": offset, "size": sizes[i]}
            offset += sizes[i] + -sizes[i] % ALIGNMENT
        return serialize(schema, "Model", {**root, "buffers": tables})

    chunks = head(sum(map(chunk_size, head(0))))
    for i in outside:
        chunks += buffers[i], bytes(-sizes[i] % ALIGNMENT)
    return chunks


def _moved_archive(archive: bytes, start: int) -> bytes:
    """A zip file whose offsets count from the start of the model that it is appended to."""
    import io
    import zipfile

    class AfterModel(io.BytesIO):
        def tell(self) -> int:
            return super().tell() + start

        def seek(self, position: int, whence: int = 0) -> int:
            return super().seek(position - (0 if whence else start), whence) + start

    out = AfterModel()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(out, "w") as new:
        for entry in old.infolist():
            new.writestr(entry, old.read(entry))
    return out.getvalue()


def _operator_code(schema: Schema, name: str, custom_code: str | None, version: int) -> Table:
    number = min(schema.enums["BuiltinOperator"][name], 127)
    table = {"deprecated_builtin_code": number, "builtin_code": name, "version": version}
    return table if custom_code is None else {**table, "custom_code": custom_code}


class _Model:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.subgraphs: list[Table] = []
        self.buffers: list[Chunk] = []
        self.metadata: list[Table] = []
        self.state: list[state.StateRecord] = []
        self.codes: dict[tuple[str, str | None, int], int] = {}
        self.placeholder_sizes: Mapping[Dim, int] = {}
        self._buffer_of: dict[Constant | bytes, int] = {}

    def add_buffer(self, chunk: Chunk) -> int:
        self.buffers.append(chunk)
        return len(self.buffers)  # the buffer at index 0 stands for no data

    def add_metadata(self, name: str, chunk: Chunk) -> str:
        self.metadata.append({"name": name, "buffer": self.add_buffer(chunk)})
        return name

    def buffer_of(self, const: Constant) -> int:
        key = _stored(const)
        if key not in self._buffer_of:
            self._buffer_of[key] = self.add_buffer(key)
        return self._buffer_of[key]

    def add_signature(self, key: str, graph: Graph) -> Table:
        self.placeholder_sizes = graph.placeholder_sizes
        names = dict(zip(graph.outputs, graph.output_names))
        index = self.add_subgraph(graph, key if self.subgraphs else "main", names)
        inputs, outputs = _keys(graph.input_names), _keys(graph.output_names)

        def store(name: str, first: Constant) -> str:
            return self.add_metadata(f"{state.KEY}/{key}/{inputs[name]}", first)

        self.state += [
            each._replace(input=inputs[each.input], output=outputs[each.output], signature=key)
            for each in state_records(graph, store)
        ]
        return {
            "inputs": _tensor_maps(inputs.values(), self.subgraphs[index]["inputs"]),
            "outputs": _tensor_maps(outputs.values(), self.subgraphs[index]["outputs"]),
            "signature_key": key,
            "subgraph_index": index,
        }

    def add_subgraph(self, graph: Graph, name: str, names: Mapping[Value, str]) -> int:
        index, tensors = len(self.subgraphs), _Tensors(self, names)
        self.subgraphs.append({})
        self.subgraphs[index] = {
            "inputs": list(map(tensors.index, graph.inputs)),
            "operators": [self._operator(node, tensors) for node in graph.nodes],
            "outputs": list(map(tensors.index, graph.outputs)),
            "tensors": tensors.tables,
            "name": name,
        }
        return index

    def _operator(self, node: Node, tensors: _Tensors) -> Table:
        name, attrs = node.op.name, node.attrs
        code = name, attrs.get("custom_code"), max(operator_version(node), attrs.get("version", 1))
        variables = attrs.get("variable_inputs", ())
        table: dict[str, Any] = {
            "opcode_index": self.codes.setdefault(code, len(self.codes)),
            "inputs": [
                -1
                if v is None
                else tensors.variable(v)
                if i in variables
                else tensors.index(v, node)
                for i, v in enumerate(node.inputs)
            ],
            "outputs": [tensors.index(v, node) for v in node.outputs],
        }
        if types := attrs.get("intermediates"):
            table["intermediates"] = [tensors.index(Value(type_), node) for type_ in types]
        if attrs.get("custom_options"):
            table["custom_options"] = attrs["custom_options"]
        if kind := self.schema.options.get(name):
            if name == "BATCH_MATMUL" and self.schema.name == "circle":
                attrs = {_CIRCLE_SPELLINGS.get(key, key): value for key, value in attrs.items()}
            for field, region in zip(_SUBGRAPH_FIELDS.get(name, ()), node.regions):
                title = f"{node.name}/{field.removesuffix('_subgraph_index')}"
                attrs = {**attrs, field: self.add_subgraph(region, title, {})}
            union = "builtin_options" + "_2" * (kind not in self.schema.enums["BuiltinOptions"])
            table[f"{union}_type"] = kind
            table[union] = {
                k: v for k, v in attrs.items() if k not in _NOT_OPTIONS and v is not None
            }
        return table


def _keys(names: tuple[str, ...]) -> dict[str, str]:
    """Each name as a signature has it: without ":0", so that it can be a keyword argument."""
    keys = {name: bare(name) for name in names}
    return keys if len(set(keys.values())) == len(keys) else dict(zip(names, names))


def _tensor_maps(keys: Iterable[str], indexes: list[int]) -> list[Table]:
    return [{"name": key, "tensor_index": index} for key, index in zip(keys, indexes, strict=True)]


class _Tensors:
    """One subgraph's tensors, numbered in order of first use."""

    def __init__(self, model: _Model, names: Mapping[Value, str]) -> None:
        self.tables: list[Table] = []
        self._model, self._names = model, names
        self._indexes: dict[object, int] = {}
        self._taken = set(names.values())

    def index(self, value: Value, user: Node | None = None) -> int:
        if user and (sparse := sparse_operand(user)) and sparse is value.const:
            table = self._table(
                value, self._model.buffer_of(sparse.values), self._name(value, user)
            )
            self.tables.append({**table, "sparsity": sparse.sparsity})
            return len(self.tables) - 1
        if value not in self._indexes:
            buffer = self._model.buffer_of(value.const) if value.const else 0
            key = (buffer, value.type) if buffer else value
            if key not in self._indexes:
                self._indexes[key] = len(self.tables)
                self.tables.append(self._table(value, buffer, self._name(value, user)))
            self._indexes[value] = self._indexes[key]
        return self._indexes[value]

    def variable(self, value: Value) -> int:
        """A fused recurrent operator's state, which the runtime keeps between calls."""
        self.tables.append({**self._table(value, 0, self._name(value, None)), "is_variable": True})
        return len(self.tables) - 1

    def _name(self, value: Value, user: Node | None) -> str:
        if value in self._names:
            return self._names[value]
        name = value.name
        if not name or (user and name in self._taken):
            name = f"{name or (user.name if user else 'tensor')};{len(self.tables)}"
        self._taken.add(name)
        return name

    def _table(self, value: Value, buffer: int, name: str) -> Table:
        type_ = value.type
        if type_.dtype not in self._model.schema.enums["TensorType"]:
            raise Unsupported(
                f"The tensor {name!r} is {type_}, and the file has no such dtype. "
                "Give its type with hints=, or cut the graph with inputs= and outputs=."
            )
        shape = sizes = type_.shape or ()
        table: dict[str, Any] = {"type": type_.dtype, "name": name, "buffer": buffer}
        if not is_static(shape):
            chosen = self._model.placeholder_sizes
            if type_.quantization and (axis := type_.quantization.axis) is not None:
                chosen = {**chosen, shape[axis]: len(type_.quantization.scales)}
            sizes = tuple([d if isinstance(d, int) else chosen.get(d, 1) for d in shape])
            table["shape_signature"] = [d if isinstance(d, int) else -1 for d in shape]
        if sizes and max(sizes) > _LARGEST_SIZE:  # type: ignore[type-var,operator]
            raise Unsupported(f"The tensor {name!r} is {type_}, but a size must fit in 31 bits.")
        table["shape"], table["has_rank"] = sizes, type_.shape is not None
        if quantization := type_.quantization:
            table["quantization"] = {
                "scale": quantization.scales.tolist(),
                "zero_point": quantization.zero_points.tolist(),
                "quantized_dimension": quantization.axis or 0,
            }
        return table


def _stored(const: Constant) -> Constant | bytes:
    """A constant in the form that the file holds it in."""
    if const.dtype == "string":
        return _string_table(const.numpy())
    if const.dtype in ("int4", "uint4"):
        return Constant("uint8", ((const.size + 1) // 2,), lambda: _nibbles(const.numpy()))
    return const.numpy().tobytes() if const.size <= _SMALL else const


def _string_table(strings: Array) -> bytes:
    items = [s.encode() if isinstance(s, str) else s for s in strings.ravel().tolist()]
    offsets = accumulate(map(len, items), initial=4 * (len(items) + 2))
    return np.array([len(items), *offsets], "<i4").tobytes() + b"".join(items)


def _nibbles(array: Array) -> Array:
    low_bits = np.pad(array.ravel().astype(np.int8).view(np.uint8) & 15, (0, array.size % 2))
    packed: Array = low_bits[::2] | low_bits[1::2] << 4
    return packed
