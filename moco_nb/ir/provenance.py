"""Where a graph came from: its source, the part that was asked for, and what else the file held."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from moco_nb.ir.empty import EMPTY
from moco_nb.ir.types import TensorType

if TYPE_CHECKING:
    from moco_nb.ir.graph import Graph


class Source:
    """A model as it was when it was loaded, so that `verify` can run that same model later.

    It holds only memory that the imported graph's weights are views of already.
    """

    def __init__(
        self,
        importer: str,
        data: memoryview | None = None,
        path: Path | None = None,
        live: Any = None,
    ) -> None:
        self.importer = importer
        """The module under `moco_nb.importers` that reads it."""
        self.data = data
        """A private copy of the file or message; None for a folder or a live object."""
        self.path, self.live = path, live
        self.title = ""
        """What to call a model that has no file."""
        self.files: dict[Path, memoryview] = {}
        """Private copies of the other files that were read, such as a checkpoint's."""
        self.traces: dict[str | None, Any] = {}
        """By signature, what was traced from a live model, with its variables' values."""

    @property
    def label(self) -> str:
        """What a message calls it, at the start of a sentence."""
        return str(self.path) if self.path else "The data"

    def is_same_model(self, other: Source) -> bool:
        """Whether both were opened from one file, one live object or equal bytes."""
        if self.path or (self.live is not None and self.data is None):
            return self.path == other.path and self.live is other.live
        return self is other or self.data == other.data

    def __deepcopy__(self, memo: dict[int, Any]) -> Source:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Live TensorFlow objects cannot be pickled, so they are left behind."""
        files = {path: bytes(content) for path, content in self.files.items()}
        return _unpickled, (self.importer, self.data and bytes(self.data), self.path, files)


def _unpickled(
    importer: str, data: bytes | None, path: Path | None, files: dict[Path, bytes]
) -> Source:
    source = Source(importer, None if data is None else memoryview(data), path)
    source.files = {name: memoryview(content) for name, content in files.items()}
    return source


class Selection(NamedTuple):
    """Which part of one signature to load. Names are as the user wrote them: "x" means "x:0"."""

    inputs: Mapping[str, TensorType] | None = None
    outputs: tuple[str, ...] | None = None
    constants: Mapping[str, Any] = EMPTY
    hints: Mapping[str, TensorType] = EMPTY
    signature: str | None = None
    """None asks for the default, and "*" for the default or, failing that, the first."""
    tags: tuple[str, ...] | None = None
    trusted: bool = False
    """Whether code inside the file may run."""

    @property
    def cuts(self) -> list[str]:
        """The tensors whose own producers are not needed."""
        return [*(self.inputs or ()), *self.constants]


class Extras(NamedTuple):
    """What a file holds beside its graphs. Each target writes the fields of its own format."""

    tflite_metadata: Mapping[str, bytes] = EMPTY
    described_interface: object = None
    """The `Graph.interface` that a description in `tflite_metadata` was written for."""
    appended_files: bytes = b""
    """The zip archive after a TFLite file, which holds labels and vocabularies."""
    onnx_properties: Mapping[str, str] = EMPTY


class Provenance(NamedTuple):
    """What importing learnt of a signature. A graph built by hand has the defaults."""

    format: str = ""
    source: Source | None = None
    selection: Selection = Selection()
    signature: str | None = None
    """The key of this signature in the source."""
    key: str | None = None
    """The key that it is to have in a file, where that is not `signature`."""
    signatures: tuple[str, ...] = ()
    """The keys of all the source's signatures, so that those left out can be named."""
    companions: tuple[Graph, ...] = ()
    """The source's other signatures, where converting this graph converts them too."""
    extras: Extras = Extras()
    notes: tuple[str, ...] = ()
    """What the user should know of how the source was read."""
    tags: tuple[str, ...] = ()
    """Which graph of a SavedModel this is."""
    checkpoint: Path | None = None
    """The prefix of the checkpoint that was read beside a MetaGraphDef."""
    variable_nodes: Mapping[str, str] = EMPTY
    """For each state of a TensorFlow graph, the node of its variable."""
    runtime_state: Mapping[str, int | None] = EMPTY
    """The states that a TFLite runtime keeps inside itself, with the index of a variable tensor."""
    size_ranges: Mapping[str, tuple[range, ...]] = EMPTY
    """For each axis of each input, the only sizes for which a traced program is right."""
    is_hybrid: bool = False
    """Whether a TFLite source has dynamic-range kernels, which take float data and int8 weights."""
    hybrid_nodes: frozenset[str] = frozenset()
    """The nodes of an ONNX source whose kernels round their data to 8 bits, unlike ours."""
