"""Turns an MLIR module into an untyped graph, with jaxlib's own parser. Calls are inlined."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

import moco_nb.dialects.stablehlo.lower  # noqa: F401  (registers the lowerings)
from moco_nb import limits
from moco_nb.dialects.stablehlo.dialect import SHAPED, stablehlo
from moco_nb.dialects.stablehlo.primitives import with_whole_functions
from moco_nb.errors import InvalidModel, LimitExceeded, Unsupported
from moco_nb.ir import Array, Graph, Node, TensorType, Value
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.names import UniqueNames

try:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import sdy
    from jaxlib.mlir.dialects import stablehlo as bindings
except ImportError:
    raise Unsupported('Reading a JAX program needs jaxlib: pip install "moco_nb[jax]"') from None

_BYTECODE = b"ML\xefR"
_DTYPES = {
    "i1": "bool", "index": "int64", "bf16": "bfloat16",
    "complex<f32>": "complex64", "complex<f64>": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{u}i{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (4, 8, 16, 32, 64)},
}  # fmt: skip
_DIMENSION_NUMBERS = {
    "#stablehlo.conv": bindings.ConvDimensionNumbers,
    "#stablehlo.dot": bindings.DotDimensionNumbers,
    "#stablehlo.gather": bindings.GatherDimensionNumbers,
    "#stablehlo.scatter": bindings.ScatterDimensionNumbers,
}
_RENAMED = {"scattered_dims_to_operand_dims": "scatter_dims_to_operand_dims"}
_OF_THE_CALL = "call_target_name", "api_version", "backend_config", "has_side_effect"
_TRANSFORMATION = re.compile(r"\b(p?jit|jvp|vmap|checkpoint)\([^/]*\)/")


def read_module(data: bytes, platforms: Sequence[str] = ()) -> Graph:
    """The function `main`, from bytecode or text. Of several `platforms`, it takes the CPU."""
    context = ir.Context()
    context.allow_unregistered_dialects = True
    bindings.register_dialect(context)
    sdy.register_dialect(context)
    # Without a handler, MLIR prints its complaints.
    with context, context.attach_diagnostic_handler(lambda diagnostic: True):
        try:
            if not data.startswith(_BYTECODE):
                version = bindings.get_current_version()
                data = bindings.serialize_portable_artifact_str(data.decode("utf-8-sig"), version)
            module = bindings.deserialize_portable_artifact(context, data)
        except (ValueError, ir.MLIRError):
            raise InvalidModel(
                "The StableHLO module cannot be parsed. It is damaged, or newer than the installed "
                "jaxlib."
            ) from None
        return _Reader(module).main([name.lower() for name in platforms])


def _type(value: Any, with_shape: bool = False) -> TensorType:
    type_ = value.type
    if not isinstance(type_, ir.RankedTensorType):  # A token only orders side effects.
        return TensorType()
    if (dtype := _DTYPES.get(str(type_.element_type))) is None:
        raise Unsupported(f"The program has tensors of {type_.element_type}, which no target has.")
    return TensorType(dtype, [max(size, -1) for size in type_.shape] if with_shape else None)


def _array(attribute: Any) -> Array:
    """The bindings give only numpy's own dtypes as a buffer, so the others are read as text."""
    type_ = Value(_type(attribute, with_shape=True))
    dtype, shape = numpy_dtype(type_.dtype), type_.static_shape
    stored = np.asarray(attribute) if dtype.isbuiltin == 1 else _from_text(str(attribute), dtype)
    if attribute.is_splat:
        return np.broadcast_to(np.array(stored.flat[0], dtype), shape)
    return np.array(stored, dtype).reshape(shape)


def _from_text(text: str, dtype: np.dtype[Any]) -> Array:
    """A long tensor is one string of hexadecimal bytes. In a list, only inf and NaN are as bits."""
    content = text.removeprefix("dense<").rpartition("> :")[0]
    if content.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(content[3:-1]), dtype)
    words = re.findall(r"[^\[\], ]+", content)
    return np.array(
        [np.uint16(int(w, 16)).view(dtype) if "x" in w else float(w) for w in words], dtype
    )


def _plain(attribute: Any) -> Any:
    """An attribute in plain Python. An enum is its name."""
    if isinstance(attribute, ir.DenseElementsAttr):
        return tuple(_array(attribute).ravel().tolist())
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(_plain, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: _plain(entry.attr) for entry in attribute}
    if hasattr(attribute, "value"):
        return attribute.value
    return str(attribute).removesuffix(">").rpartition(" ")[2]


def _attributes(operation: Any) -> dict[str, Any]:
    """Those with a dot in their name are other dialects' annotations, such as shardings."""
    attrs = {}
    for name in operation.attributes:
        attribute = operation.attributes[name]
        if name.endswith("dimension_numbers"):
            kind = _DIMENSION_NUMBERS[str(attribute).partition("<")[0]]
            for key in (key for key in vars(kind) if re.search("_dim|_map$", key)):
                part = getattr(kind(attribute), key)
                attrs[_RENAMED.get(key, key)] = tuple(part) if isinstance(part, list) else part
        elif "." not in name or name == "mhlo.attributes":
            attrs[name] = _plain(attribute)
    return attrs


class _Scope:
    """The values of one block. One from an outer block becomes an extra input."""

    def __init__(self, arguments: Any, values: Sequence[Value], outer: _Scope | None) -> None:
        self.values: dict[Any, Value] = dict(zip(arguments, values, strict=True))
        self.outer, self.captured = outer, dict[Value, Value]()

    def find(self, operand: Any) -> Value:
        if operand in self.values or not self.outer:
            return self.values[operand]
        value = self.outer.find(operand)
        return value if value.const else self.captured.setdefault(value, Value(name=value.name))


class _Reader:
    def __init__(self, module: Any) -> None:
        functions = (each.operation for each in module.body if each.operation.name == "func.func")
        self._functions = {f.attributes["sym_name"].value: f for f in functions}
        self._names, self._size, self._depth = UniqueNames(), 0, 0
        self._iota_axes: dict[Value, int] = {}

    def _body(self, name: str) -> Any:
        if name not in self._functions or not self._functions[name].regions[0].blocks:
            raise InvalidModel(f"The StableHLO module has no function {name!r}.")
        return self._functions[name].regions[0].blocks[0]

    def main(self, platforms: Sequence[str]) -> Graph:
        block, nodes = self._body("main"), list[Node]()
        values = [Value(_type(x, with_shape=True)) for x in block.arguments]
        if len(platforms) > 1:
            index = platforms.index("cpu") if "cpu" in platforms else 0
            values[0] = Value.constant(np.array(index, values[0].dtype))
        inputs = [value for value in values if value.type.dtype and not value.const]
        if len(inputs) + (len(platforms) > 1) < len(values):
            raise Unsupported("The program has side effects, such as printing or a callback.")
        for position, value in enumerate(inputs):
            value.name = self._names.claim(f"input_{position}")
        outputs = self._block(block, _Scope(block.arguments, values, None), nodes, "")
        names = [f"output_{position}" for position in range(len(outputs))]
        return with_whole_functions(Graph(inputs, nodes, outputs, names, dialect=stablehlo.name))

    def _block(self, block: Any, scope: _Scope, nodes: list[Node], caller: str) -> list[Value]:
        """Adds the block's nodes, and gives what it returns."""
        *operations, last = (each.operation for each in block)
        self._size, self._depth = self._size + len(operations), self._depth + 1
        if self._size > limits.NODES or self._depth > limits.NESTING:
            raise LimitExceeded(
                f"With its functions inlined the program has over {limits.NODES} nodes, or calls "
                f"nested over {limits.NESTING} deep, the limits."
            )
        for operation in operations:
            results = self._operation(operation, scope, nodes, caller)
            scope.values |= zip(operation.results, results)
        self._depth -= 1
        return list(map(scope.find, last.operands))

    def _operation(self, operation: Any, scope: _Scope, nodes: list[Node], caller: str) -> Any:
        kind, location = operation.name.removeprefix("stablehlo."), operation.location
        if kind == "constant":
            return [Value.constant(_array(operation.attributes["value"]))]
        own = location.name_str if isinstance(location, ir.NameLoc) else kind
        name = caller + _TRANSFORMATION.sub("", own)
        inputs, attrs = list(map(scope.find, operation.operands)), _attributes(operation)
        blocks = [region.blocks[0] for region in operation.regions]
        if kind == "composite" and stablehlo[attrs["name"]].lowering and "chlo." in attrs["name"]:
            kind, attrs = attrs["name"], attrs.get("composite_attributes", {})
        elif kind in ("func.call", "composite"):
            body = self._body(attrs.get("callee") or attrs["decomposition"])
            prefix = name.rpartition("/")[0] + "/" * ("/" in name)
            return self._block(body, _Scope(body.arguments, inputs, None), nodes, prefix)
        elif kind == "custom_call":
            kind = _custom_kind(attrs["call_target_name"])
            blocks = list(map(self._body, attrs.pop("called_computations", ())))
            attrs |= attrs.pop("mhlo.attributes", {})
            attrs = {key: value for key, value in attrs.items() if key not in _OF_THE_CALL}
        if not operation.results:  # It checks the inputs' sizes.
            return []
        name = self._names.claim(name)
        types = [_type(result, kind in SHAPED) for result in operation.results]
        outputs = [Value(t, f"{name}:{i}" if i else name) for i, t in enumerate(types)]
        if kind.endswith("iota"):
            self._iota_axes[outputs[0]] = attrs["iota_dimension"]
        elif kind == "reduce" and inputs[1] in self._iota_axes:
            attrs["iota_axis"] = self._iota_axes[inputs[1]]
        regions, captured = self._regions(blocks, scope, f"{name}/")
        nodes.append(
            Node(stablehlo[kind], (*inputs, *captured), tuple(outputs), attrs, regions, name)
        )
        return outputs

    def _regions(
        self, blocks: Sequence[Any], outer: _Scope, caller: str
    ) -> tuple[tuple[Graph, ...], list[Value]]:
        """Reads a node's regions, and gives them all the same captured values as extra inputs."""
        read = []
        for block in blocks:
            inputs = [Value(name=self._names.claim(f"{caller}argument")) for _ in block.arguments]
            scope, nodes = _Scope(block.arguments, inputs, outer), list[Node]()
            read.append((scope, inputs, nodes, self._block(block, scope, nodes, caller)))
        captures = list({value: None for scope, *_ in read for value in scope.captured})
        regions = []
        for scope, inputs, nodes, outputs in read:
            extra = [scope.captured.get(value) or Value(name=value.name) for value in captures]
            region = Graph([*inputs, *extra], nodes, outputs, dialect=stablehlo.name)
            regions.append(with_whole_functions(region))
        return tuple(regions), captures


def _custom_kind(target: str) -> str:
    """Older programs call CHLO's functions by names such as "mhlo.erf"."""
    name = target.removeprefix("stablehlo.")
    return re.sub(r"^mhlo\.", "chlo.", name).replace("topk", "top_k")
