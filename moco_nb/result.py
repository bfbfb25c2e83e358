"""A finished conversion."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, overload

from moco_nb.errors import LimitExceeded, UsageError
from moco_nb.formats.files import (
    Files,
    checked_path,
    chunk_size,
    joined,
    make_folder,
    only_file,
    result_name,
    save_atomically,
    write_stream,
)
from moco_nb.ir import Graph
from moco_nb.ir.graph import views
from moco_nb.options import TARGETS, Options
from moco_nb.rewrite import History
from moco_nb.targets import exporter

if TYPE_CHECKING:
    from pandas import DataFrame

    from moco_nb.verify import Report


class Result:
    """The converted model, with every stage that led to it."""

    def __init__(self, history: History, options: Options) -> None:
        self.history, self.options = history, options
        self._files = self._export(f"model.{options.to}")

    def _export(self, file_name: str) -> Files:
        return exporter(self.options.to).export(self.graph, file_name)

    @property
    def graph(self) -> Graph:
        """The final graph, in the target's dialect."""
        return self.history.graph

    @property
    def stages(self) -> dict[str, Graph]:
        """The graph after each stage, from "imported" to the target's name."""
        return dict(self.history.stages)

    @property
    def notes(self) -> list[str]:
        """Each change that the target forced, and anything else that the user should know."""
        return list(self.history.notes)

    @property
    def nbytes(self) -> int:
        return sum(chunk_size(chunk) for chunks in self._files.values() for chunk in chunks)

    def __bytes__(self) -> bytes:
        try:
            return joined(only_file(self._files))
        except MemoryError:
            raise LimitExceeded(
                f"{self.nbytes:,} bytes do not fit in memory. Use save()."
            ) from None

    @overload
    def save(self, path: str | os.PathLike[str]) -> Path: ...
    @overload
    def save(self, path: BinaryIO) -> None: ...
    def save(self, path: Any) -> Path | None:
        """Writes the model to a path, into a folder, or to a binary file object.

        A regular file that is there already is replaced only when the new one is whole.
        """
        if not isinstance(path, os.PathLike) and hasattr(path, "write"):
            self._write_to(path)
            return None
        file = checked_path(path)
        if os.path.isdir(file) or os.path.basename(os.fsdecode(path)) in ("", os.curdir):
            file = self._file_in(file)
        if (suffix := file.suffix[1:].lower()) in TARGETS and suffix != self.options.to:
            raise UsageError(f"This result is {self.options.to}; convert with to={suffix!r}.")
        chunks, *beside = self._files.values()
        save_atomically(file.parent, self._export(file.name) if beside else {file.name: chunks})
        return file

    def _write_to(self, file: BinaryIO) -> None:
        try:
            file.write(b"")
        except (TypeError, ValueError, OSError):
            raise UsageError(
                f"Cannot write bytes to {file!r}. Give a file that is open in the mode 'wb'."
            ) from None
        try:
            write_stream(file, only_file(self._files))
            if hasattr(file, "flush"):
                file.flush()
        except OSError as error:
            raise UsageError(f"Cannot write to {file!r}: {error.strerror or error}.") from None

    def _file_in(self, folder: Path) -> Path:
        """Makes the folder, and names the file after the source as the command line does."""
        opened = self.stages["imported"].metadata["source"]
        source = opened and opened.path
        file = folder / result_name(source or Path("model"), self.options.to)
        if source and os.path.realpath(file) == os.path.realpath(source):
            raise UsageError(f"{file} is the source. To overwrite it, give save() that path.")
        make_folder(folder)
        return file

    def verify(self, inputs: Any = None, **keywords: Any) -> Report:
        """Runs the source and the result in their own runtimes, and compares them."""
        from moco_nb.verify import verify_result

        return verify_result(self, inputs, **keywords)

    def passes(self) -> DataFrame:
        """A row for each pass: what it changed, and how long it took."""
        return views().passes(self)  # type: ignore[no-any-return]

    def trace(self, name: str) -> DataFrame:
        """What became of a source node, or where a final node came from."""
        return views().trace(self, name)  # type: ignore[no-any-return]

    def damage(self) -> DataFrame:
        """A row for each quantised tensor: its noise on the samples, and its worst channel."""
        from pandas import DataFrame

        rows = self.stages.get("quantized", self.graph).metadata.get("damage")
        if rows is None:
            raise UsageError("Damage is measured with quantize='int8' or 'int16x8', and samples.")
        return DataFrame(list(rows))

    def explore(self) -> Any:
        """A widget that steps through the stages, the passes and each rewrite."""
        return views().explore_result(self)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "A Result cannot be pickled, as it holds the passes that made it. Pickle "
            "bytes(result), result.graph or result.stages."
        )

    def __copy__(self) -> Result:
        """A result never changes, so it serves as its own copy."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Result:
        return self

    def __repr__(self) -> str:
        return str(views().result_text(self))

    def _repr_html_(self) -> str:
        return str(views().result_html(self))
