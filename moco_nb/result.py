"""A finished conversion."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, overload

from moco_nb import displays
from moco_nb.errors import LimitExceeded, UsageError
from moco_nb.formats.files import (
    checked_path,
    chunk_size,
    joined,
    make_folder,
    only_file,
    result_name,
    save_atomically,
    write_stream,
)
from moco_nb.ir import Graph, Model
from moco_nb.options import FIRMWARE_SUFFIXES, TARGETS, Options
from moco_nb.rewrite import History
from moco_nb.targets import profile_for
from moco_nb.targets.extras import current_extras

if TYPE_CHECKING:
    from pandas import DataFrame

    from moco_nb.verify import Report


class Result(displays.Displayed):
    """The converted model, with every stage that led to it.

    The picture, the tables, the explorer, `notes` and `verify` cover all its signatures. `graph`,
    `stages` and `history` are the first one's, and `signatures` gives a result for each.
    """

    def __init__(self, histories: Mapping[str, History], options: Options) -> None:
        self._histories, self.options = dict(histories), options
        self._format = profile_for(options).format
        converted = Model({key: history.graph for key, history in histories.items()})
        extras, stale = current_extras(converted, options)
        self.model = Model(converted.signatures, extras)
        """What the file holds: the final graph of every signature, and the extras."""
        self._file_notes = [*_left_out_notes(converted, self._format.has_signatures), *stale]
        self._files = self._format.write(self.model, f"model.{options.to}")

    @property
    def signatures(self) -> dict[str, Result]:
        """By key, a result that draws, traces and verifies one signature of the same file."""
        if len(self._histories) == 1:
            return {self.signature: self}
        # A view shares the written file and `model`, and has only its own history.
        views = {key: object.__new__(Result) for key in self._histories}
        for key, view in views.items():
            vars(view).update(vars(self), _histories={key: self._histories[key]})
        return views

    @property
    def signature(self) -> str:
        """The key in the file of the signature that `graph` is."""
        return next(iter(self._histories))

    @property
    def history(self) -> History:
        """The record of every pass, from which `passes` and `trace` are made."""
        return self._histories[self.signature]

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
        """Each change that the target forced, and anything else that the user should know.

        A note that holds for only some of the signatures starts with their keys.
        """
        holders: dict[str, list[str]] = {}
        for key, history in self._histories.items():
            for note in history.notes:
                holders.setdefault(note, []).append(repr(key))
        return self._file_notes + [
            note if len(keys) >= len(self._histories) else f"In {', '.join(keys)}: {note}"
            for note, keys in holders.items()
        ]

    @property
    def nbytes(self) -> int:
        """The size of the file, with that of any data file beside it."""
        return sum(chunk_size(chunk) for chunks in self._files.values() for chunk in chunks)

    def __bytes__(self) -> bytes:
        """The content of the file."""
        with suppress(MemoryError):
            return joined(only_file(self._files))
        raise LimitExceeded(f"{self.nbytes:,} bytes do not fit in memory. Use save().")

    @overload
    def save(self, path: str | os.PathLike[str]) -> Path: ...
    @overload
    def save(self, path: BinaryIO) -> None: ...
    def save(self, path: Any) -> Path | None:
        """Writes the model to a path, into a folder, or to a binary file object.

        A regular file that is there already is replaced only when the new one is whole. In a
        folder, the file is named after the source. The file always holds every signature. For
        `device="micro"`, a name that ends in .cc or .cpp gets a C array, and a header beside it.

        Returns:
            The path that was written, or None for a file object.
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
        if file.suffix.lower() in FIRMWARE_SUFFIXES:
            from moco_nb.targets.firmware import firmware_files

            files = firmware_files(self.model, chunks, self.options, file)
        else:
            # A data file is named after the model's file, which refers to it by that name.
            files = self._format.write(self.model, file.name) if beside else {file.name: chunks}
        save_atomically(file.parent, files)
        return file

    def save_nnpackage(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the folder that onert loads: the model, named after it, and metadata/MANIFEST."""
        from moco_nb.formats.nnpackage import save_package

        if self.options.to == "onnx":
            raise UsageError("An nnpackage holds Circle or TFLite; convert with to='circle'.")
        path = checked_path(folder)
        save_package(path, f"{path.resolve().name}.{self.options.to}", only_file(self._files))
        return path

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
        opened = [graph.provenance.source for graph in self.model.signatures.values()]
        sources = [source and source.path for source in opened]
        file = folder / result_name(sources[0] or Path("model"), self.options.to)
        if os.path.realpath(file) in [os.path.realpath(source) for source in sources if source]:
            raise UsageError(f"{file} is the source. To overwrite it, give save() that path.")
        make_folder(folder)
        return file

    def verify(self, inputs: Any = None, **keywords: Any) -> Report:
        """Runs the source and the result in their own runtimes, and compares them.

        Every signature is checked. `inputs`, `labels` and `metric` may be dicts with an entry for
        each signature's key. Otherwise they are the first signature's, and the others get seeded
        inputs.

        Args:
            inputs: Samples: an array, `{input name: array}`, an iterable of either, or a file.
            per_node: Compares inner tensors too, to find the first node at fault.
            draws: How many seeded inputs to make, where none are given.
            seed: The seed of those inputs.
            tolerance: The error allowed, as a share of an output's largest magnitude.
            min_snr: The signal-to-noise ratio in dB at which an output passes instead.
            timeout: The seconds that one run may take.
            labels: The right answer for each sample, `{output name: labels}`, or a file of them.
            metric: What to measure with the labels: "accuracy", "top5", "perplexity", "mse",
                "mae", a function of `(labels, outputs)`, or a list of those.
            max_drop: The share of the source's figure that the result may lose.

        Returns:
            A report, which is true if every output matches.
        """
        from moco_nb.verify import verify_result

        return verify_result(self, inputs, **keywords)

    def passes(self) -> DataFrame:
        """A row for each pass, in order: what it changed, and how long it took.

        `rewrites` counts its changes to the graph, `decisions` what it chose without changing the
        graph, such as a quantisation range, and `declined` the rules that gave a reason for not
        applying. `name` is what `skip_passes=` takes.
        """
        return displays.views().passes(self)  # type: ignore[no-any-return]

    def trace(self, name: str) -> DataFrame:
        """What became of a source node, or where a final node came from.

        `name` is that of a node or tensor of any stage. There is a row for each related node and
        constant in each stage, with the pass and rule that made it. Rows whose `change` is
        "decided" or "declined" give a `reason`, such as why the node was not fused.
        """
        return displays.views().trace(self, name)  # type: ignore[no-any-return]

    def damage(self) -> DataFrame:
        """A row for each quantised tensor: its noise on the samples, and its worst channel.

        Noise is given as a signal-to-noise ratio in dB. It is measured only in a conversion with
        `calibration=` samples; for any other this raises UsageError.
        """
        return displays.views().damage(self)  # type: ignore[no-any-return]

    def memory(self) -> Any:
        """The arena that TFLite Micro needs, and the tensors that are live at each operator.

        It draws itself with the peak marked, and its `table()` has a row for each operator.
        """
        return displays.views().memory(self)

    def profile(self, inputs: Any = None, **keywords: Any) -> Any:
        """Times each op in the file's runtime, and says which ones XNNPACK left out, and why.

        It draws itself as the graph coloured by time, and its `table()` has a row for each
        operator. The arguments are those of `moco_nb.profile`.
        """
        return displays.views().profile(self, inputs, **keywords)

    def explore(self) -> Any:
        """A widget that steps through the stages, the passes, and each rewrite and decision."""
        return displays.views().ResultExplorer(self)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "A Result cannot be pickled, as it holds the passes that made it. Pickle "
            "bytes(result), result.graph or result.stages."
        )

    def __deepcopy__(self, memo: object = None) -> Result:
        """A result never changes, so it serves as its own copy."""
        return self

    __copy__ = __deepcopy__


def _left_out_notes(model: Model, has_signatures: bool) -> list[str]:
    """Names all that the sources held and the file does not."""
    notes = []
    if left_out := model.left_out():
        way_out = "To keep all, give signature='*' (--signature '*')"
        if len({graph.provenance.source for graph in model.signatures.values()}) > 1:
            way_out = "To keep one, join it too: moco_nb.load(source, signature=key) reads it"
        if not has_signatures:
            way_out = "The format holds one signature, which signature= (--signature) picks"
        notes.append(f"These signatures are left out: {', '.join(map(repr, left_out))}. {way_out}.")
    for key, graph in model.signatures.items():
        own, kept = graph.provenance.extras, model.extras
        has_other_entries = not own.tflite_metadata.items() <= kept.tflite_metadata.items()
        if has_other_entries or own.appended_files not in (b"", kept.appended_files):
            notes.append(
                f"The metadata and appended files of {key!r} are left out: the file has those of "
                "its first signature's source."
            )
    return notes
