"""Protobuf messages without the framework that defines them, whose import would take seconds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from moco_nb.errors import InvalidModel


class Schema:
    """The messages of a descriptor file made by scripts/descriptors.py.

    They live in a private pool, so the framework itself can be imported beside them.
    """

    def __init__(self, path: Path) -> None:
        self._pool: Any = descriptor_pool.DescriptorPool()
        self._package = self._pool.AddSerializedFile(path.read_bytes()).package
        self._classes: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        """The class of a message, such as "GraphDef" or "TensorProto.Segment"."""
        if name not in self._classes:  # protobuf would rebuild them after each collection.
            descriptor = self._pool.FindMessageTypeByName(f"{self._package}.{name}")
            self._classes[name] = message_factory.GetMessageClass(descriptor)
        return self._classes[name]

    def parse(self, name: str, data: bytes | memoryview) -> Any:
        """Parses the binary format."""
        try:
            return self[name].FromString(data)
        except DecodeError:
            raise InvalidModel("it is cut short or damaged") from None

    def parse_text(self, name: str, data: bytes | memoryview, *, partial: bool = False) -> Any:
        """Parses the text format. `partial` skips the fields that the schema leaves out."""
        from google.protobuf import text_format

        try:
            text = str(data, "utf-8-sig")
            return text_format.Parse(text, self[name](), allow_unknown_field=partial)
        except (text_format.ParseError, ValueError, RecursionError) as error:
            raise InvalidModel(f"its text does not parse ({str(error)[:200]})") from None
