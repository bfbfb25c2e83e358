"""A TFLite or Circle file's own tables, and the zip of associated files that may follow them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from moco_nb import limits
from moco_nb.dialects.circle import circle
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import LimitExceeded
from moco_nb.formats.flatbuffer_reader import Flatbuffer, Table, damaged
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.importers.tflite.tensors import buffer_content, entry
from moco_nb.ir import Op

_CIRCLE_SPELLINGS = {"adjoint_lhs": "adj_x", "adjoint_rhs": "adj_y"}
_END_MARK = b"PK\x05\x06"
_LONGEST_END = 22 + 2**16


class Operator(NamedTuple):
    """An operator as the file has it, with its options decoded."""

    op: Op
    inputs: tuple[int, ...]
    """Tensor indices, with -1 for an absent input."""
    outputs: tuple[int, ...]
    attrs: dict[str, Any]
    subgraphs: tuple[int, ...]
    intermediates: tuple[int, ...]


class ModelFile:
    """The file's tables, with every index checked as it is followed."""

    def __init__(self, data: memoryview) -> None:
        self.format = "circle" if bytes(data[4:8]) == b"CIR0" else "tflite"
        self.file = Flatbuffer(data, schema(self.format))
        self.root = self.file.root("Model")
        self._subgraphs: tuple[Table, ...] = self.root["subgraphs"]
        self._buffers: tuple[Table, ...] = self.root["buffers"]
        self._codes = [self._code(code) for code in self.root["operator_codes"]]

    def subgraph(self, index: int) -> Table:
        return entry(self._subgraphs, index, "subgraph")

    def buffer(self, index: int) -> memoryview:
        if index == 0 and not self._buffers:
            return memoryview(b"")
        return buffer_content(self.file, entry(self._buffers, index, "buffer"))

    @cached_property
    def metadata(self) -> dict[str, memoryview]:
        return {table["name"]: self.buffer(table["buffer"]) for table in self.root["metadata"]}

    @cached_property
    def operators(self) -> list[list[Operator]]:
        """The operators of each subgraph."""
        return [list(map(self._operator, subgraph["operators"])) for subgraph in self._subgraphs]

    def _code(self, code: Table) -> tuple[Op, dict[str, Any]]:
        """The op and its fixed attributes. Its number is in either of two fields.

        Circle's own ops have negative numbers.
        """
        numbers = self.file.schema.enums["BuiltinOperator"]
        name, old = code["builtin_code"], code["deprecated_builtin_code"]
        number = numbers.get(name, name)
        number = max(number, old) if number and old >= 0 else number or old
        name = self.file.schema.names("BuiltinOperator").get(number, f"BUILTIN_{number}")
        attrs = {"version": code["version"]} if code["version"] > 1 else {}
        if name == "CUSTOM":
            attrs["custom_code"] = code["custom_code"]
        return (circle if number < 0 else tfl)[name], attrs

    def _operator(self, operator: Table) -> Operator:
        op, attrs = entry(self._codes, operator["opcode_index"], "operator code")
        attrs, subgraphs = dict(attrs), list[int]()
        for name, value in self._options(op, operator):
            if "subgraph" in name:
                subgraphs += value if isinstance(value, tuple) else [value]
            elif isinstance(value, memoryview | bytes):
                self.file.spend(len(value))
                attrs[name] = bytes(value)
            else:
                attrs[_CIRCLE_SPELLINGS.get(name, name)] = value
        tensors = operator["inputs"], operator["outputs"]
        return Operator(op, *tensors, attrs, tuple(subgraphs), operator["intermediates"])

    def _options(self, op: Op, operator: Table) -> Iterator[tuple[str, Any]]:
        if op.name == "CUSTOM":
            offset, size = (operator[f"large_custom_options_{p}"] for p in ("offset", "size"))
            options = self.file.view(offset, size) if offset > 1 else operator["custom_options"]
            yield "custom_options", options
        for union in ("builtin_options", "builtin_options_2"):
            # The runtimes ignore options of another op's type.
            if operator[f"{union}_type"] == self.file.schema.options.get(op.name):
                options = operator[union]
                for name, field in options.fields.items() if options else ():
                    value = options[name]
                    if field.enum and isinstance(value, int):
                        raise damaged(f"the {name} of a {op.name} is the unknown number {value}")
                    yield name, value


def appended_zip(data: memoryview) -> memoryview | None:
    """The archive at the end of the file, if there is one, checked to be readable."""
    if _END_MARK not in bytes(data[-_LONGEST_END:]):
        return None
    import io
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            size = sum(member.file_size for member in members)
            faulty = size > limits.SPLAT_BYTES or archive.testzip()
    except zipfile.BadZipFile:
        return None  # Some weights happen to spell the mark.
    except Exception as error:  # Each compression method raises errors of its own.
        raise damaged(f"its appended files cannot be read ({error})") from None
    if size > limits.SPLAT_BYTES:
        raise LimitExceeded(f"The appended files unpack to over {limits.SPLAT_BYTES} bytes.")
    if faulty:
        raise damaged(f"the appended file {faulty!r} cannot be read")
    return data[min(member.header_offset for member in members) :] if members else None
