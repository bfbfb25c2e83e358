"""Trial runs of a region, which show the types of its results and emit nothing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from moco_nb.canonical import Builder
from moco_nb.ir import Dim, Graph, TensorType, Value, dims
from moco_nb.ir.inference import MOST_SYMBOLIC_ELEMENTS


def trial_results(b: Builder, region: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Values that have the types of the region's results on these arguments.

    Every enclosing region is run once as a trial and once for real, so without remembering the
    answer, a region inside `depth` others would be run 2**depth times.
    """
    anonymous: dict[Dim, int] = {}
    key = trial_results, region, *[_description(value, anonymous) for value in arguments]
    if key not in b.findings:
        b.findings[key] = list(anonymous), [y.type for y in b.child().inline(region, arguments)]
    earlier, types = b.findings[key]
    renamed: dict[Dim, Dim] = dict(zip(earlier, anonymous))

    def now(dim: Dim) -> Dim:
        return dim if dims.knowledge(dim) else renamed.setdefault(dim, dims.unknown())

    return [Value(TensorType.of(t.dtype, t.shape and tuple(map(now, t.shape)))) for t in types]


def _description(value: Value, anonymous: dict[Dim, int]) -> Hashable:
    """All of a value that can decide a type. Anonymous sizes, new in each run, are numbered."""

    def describe(dim: Dim | None) -> Hashable:
        if dim is None or dims.knowledge(dim):
            return dim
        return "anonymous", anonymous.setdefault(dim, len(anonymous))

    content: Hashable = None
    if value.const and value.const.size <= MOST_SYMBOLIC_ELEMENTS:
        content = value.array.tobytes()
    elif value.elements is not None:
        content = tuple(map(describe, value.elements.flat))
    shape = None if value.type.shape is None else tuple(map(describe, value.shape))
    return value.type.dtype, shape, content
