"""A profile: all that the converter knows about one runtime, as data."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from moco_nb.canonical import ops
from moco_nb.formats.files import Files
from moco_nb.ir import Dialect, Model, Node, Op
from moco_nb.ir.empty import EMPTY
from moco_nb.options import Options
from moco_nb.rewrite import Match, Pass
from moco_nb.targets.integer_kernels import IntegerKernels
from moco_nb.targets.low_bit import LowBitKernels

if TYPE_CHECKING:
    from moco_nb.targets.legalizer import Rules
    from moco_nb.targets.screening import Screen

PassMaker: TypeAlias = "Callable[[Profile, Options], Pass]"
ANY_RANK = sys.maxsize
_Row = TypeVar("_Row")


class Format(NamedTuple):
    """A file format, with the code that takes a Canonical graph to it."""

    title: str
    dialects: tuple[Dialect, ...]
    """The dialects whose ops the file can hold. Rules write the first, unless they name another."""
    has_signatures: bool
    """Whether one file can hold several signatures."""
    has_quantized_tensors: bool
    """Whether a tensor's type holds its scale, so that kernels read its integers as reals."""
    index_dtype: str
    """The dtype in which operators take sizes and axes."""
    passes: Callable[[Profile, Options], Sequence[Pass]]
    """The passes from Canonical to the dialects. A node left outside them blocks the conversion."""
    write: Callable[[Model, str], Files]
    """Lays out a model under a file name. Weights are evaluated only as the chunks are written."""
    passes_before_lowering: Callable[[Profile, Options], Sequence[Pass]] = lambda *_: ()
    """Passes on the imported graph, which may keep nodes that are the format's own already."""

    @property
    def name(self) -> str:
        """The value of `to=` that asks for this format."""
        return self.title.lower()

    @property
    def dialect_names(self) -> tuple[str, ...]:
        """The names of `dialects`, which is how ops and graphs refer to them."""
        return tuple([dialect.name for dialect in self.dialects])


class Kernel(NamedTuple):
    """What a runtime's implementation of one operator takes."""

    dtypes: frozenset[str]
    """The dtypes of data that it computes exactly. Quantised data is in `Profile.integer`."""
    max_rank: int = ANY_RANK
    max_broadcast_rank: int = ANY_RANK
    """The highest rank at which its operands may differ in shape."""
    constraints: Mapping[str, Callable[[Match], bool]] = EMPTY
    """Its other demands on a Canonical node: each completes "It needs ...", and has a test."""


NO_KERNEL = Kernel(frozenset())


class Workaround(NamedTuple):
    """A fault of a runtime that the converter steers around."""

    seen_in: str | None
    """The runtime and version in which the fault can be shown; no other has been tried. With None,
    the workaround is only a precaution."""
    fault: str


class Accuracy(NamedTuple):
    """How far a runtime's kernels are from exact, beyond the rounding of their dtypes."""

    approximated: Collection[Op] = ops.Sigmoid, ops.Tanh, ops.Erf, ops.Gelu, ops.Elu, ops.Softplus
    approximation_error: float = 2.4e-7
    """The absolute error of those functions in float32, however small the result."""
    int16_bits: int = 12
    """The bits that 16-bit integer kernels keep, as their tables and shifts lose the last few."""


class Rewrites(NamedTuple):
    """A device's own rewrites, by the point of the conversion at which they run."""

    early: Sequence[PassMaker] = ()
    """On Canonical, once constants and shapes are folded. What they give is then simplified."""
    tuning: Sequence[PassMaker] = ()
    """Once the layout is chosen. What they give is simplified again."""
    late: Sequence[PassMaker] = ()
    """Just before quantisation. No simplification follows, so none can undo them."""
    quantized: Sequence[PassMaker] = ()
    """On Canonical in QDQ form, just before the format's passes. Float models pass here too."""
    rules: Sequence[Rules] = ()
    """For the legalizer, which tries them before the format's own."""
    final: Sequence[PassMaker] = ()
    """On the format's operators, after its own passes."""


class Profile(NamedTuple):
    """What one runtime can run, what it runs fast, and what it gets wrong."""

    runtime: str
    package: str
    """The Python package in which `verify` runs it."""
    format: Format
    channels_last: bool
    """The layout that its convolutions and pools take."""
    kernels: Mapping[str, Kernel]
    """By the format's name for each operator."""
    integer: IntegerKernels
    """Its kernels for quantised data and weights, with their constraints on scales."""
    fast_forms: Mapping[str, str]
    """The optional rewrites that pay in this runtime, by name, each with the reason."""
    workarounds: Mapping[str, Workaround]
    """The rewrites that this runtime needs to be right, by name."""
    has_every_operator: bool = False
    """Whether it is the format's reference runtime, which runs all that a source file can hold."""
    custom_kernels: Collection[str] = ()
    """The custom operators that it runs as they are, so that a source's need no lowering."""
    keeps_memory: Callable[[Node], bool] = lambda node: False
    """Whether a source's fused op that has memory, such as an LSTM, runs rightly as it is."""
    rewrites: Rewrites = Rewrites()
    screen: Screen | None = None
    """For a device, what finds the final nodes that it does not take. It replaces the check
    against `kernels`, which then say only what the legalizer may write."""
    device_runner: str = ""
    """The module of `verify.running` that runs its files, if that is not the format's own."""
    low_bit: LowBitKernels = LowBitKernels()
    """Its kernels for weights of under 8 bits, and for blockwise ones."""
    accuracy: Accuracy = Accuracy()
    opset: int = 0
    """The ONNX opset that the kernels belong to, or 0 until one has been chosen."""

    def has_kernel(self, operator: str, dtype: str) -> bool:
        """Whether the runtime runs this operator on plain data of this dtype."""
        return dtype in self.kernels.get(operator, NO_KERNEL).dtypes

    def has_integer_kernel(self, operator: str, dtype: str) -> bool:
        """Whether the runtime runs this operator on quantised data of this dtype."""
        return self.integer.has(operator, dtype)

    def integer_for(self, options: Options) -> IntegerKernels:
        """Integer ports are for hardware that needs every integer kernel, fast here or not."""
        return self.integer.without_costs() if options.io_dtype else self.integer

    def wants(self, rewrite: str) -> bool:
        """Whether the profile lists a fast form or a workaround of this name."""
        return rewrite in self.fast_forms or rewrite in self.workarounds

    def restricted(
        self,
        runtime: str,
        *,
        without_operators: Collection[str] = (),
        without_dtypes: Collection[str] = (),
        max_rank: int = ANY_RANK,
    ) -> Profile:
        """The profile of a runtime that reads the same files, but has only some of the kernels."""
        lacks = {*without_operators, *without_dtypes}
        kernels = {
            name: old._replace(dtypes=old.dtypes - lacks, max_rank=min(old.max_rank, max_rank))
            for name, old in self.kernels.items()
            if name not in lacks
        }
        integer = self.integer.restricted(lambda *kernel: lacks.isdisjoint(kernel))
        return self._replace(
            runtime=runtime,
            kernels=kernels,
            integer=integer._replace(hybrid=[name for name in integer.hybrid if name in kernels]),
            low_bit=self.low_bit.without(without_operators),
            has_every_operator=False,
            keeps_memory=lambda node: False,
        )


def kernel_table(rows: Mapping[str, _Row]) -> dict[str, _Row]:
    """Expands rows whose keys each list several operators, separated by spaces."""
    return {operator: row for operators, row in rows.items() for operator in operators.split()}


def workarounds(seen_in: str | None, **faults: str) -> dict[str, Workaround]:
    """Workarounds by name, for faults that were all seen in one version of one runtime."""
    return {name: Workaround(seen_in, fault) for name, fault in faults.items()}
