"""Finds the rewrite at which a conversion went wrong, by bisecting its history."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress

from moco_nb.ir import Array, Graph
from moco_nb.measures import Error, is_float
from moco_nb.rewrite import History, PassRecord
from moco_nb.verify.criteria import Criterion
from moco_nb.verify.ends import Ends
from moco_nb.verify.jobs import CannotRun, RunFailed
from moco_nb.verify.models import INTERPRETER, Model
from moco_nb.verify.nodes import NodeComparison, gives_new_nan
from moco_nb.verify.report import Fault
from moco_nb.verify.rounding import Rounding
from moco_nb.verify.streams import Trial

_GROWN_ROUNDING = (
    "rounding that the model amplifies, and no node's fault: the source's own outputs move as far "
    "when the last digits of its tensors do"
)


class Blame:
    """Runs stages in the interpreter, on the inputs that showed the difference."""

    def __init__(
        self,
        history: History,
        reference: Model,
        trial: Trial,
        exact: Criterion,
        fails: Callable[[Graph], bool] | None = None,
    ) -> None:
        """`fails` judges a stage instead, where the difference shows only over several trials."""
        self._fails, self._seeks_nan = fails, False
        self._history, self._reference, self._trial, self._exact = history, reference, trial, exact
        self._rounding = Rounding(reference, trial.feed, exact)
        records = history.records
        count = next((i for i, r in enumerate(records) if r.stage == "quantized"), len(records))
        self._lossless = [record for record in records[:count] if record.after is not record.before]
        self._is_quantized = count < len(records)

    def is_wrong(self, graph: Graph) -> bool:
        """Raises CannotRun if the interpreter lacks one of its ops."""
        ends = Ends(self._reference.graph, graph)
        if self._trial.continues and len(graph.inputs) < len(self._trial.feed):
            return False  # The state is inside this stage's ops, where it cannot be fed.
        try:
            if self._fails:
                return self._fails(graph)
            got = Model(graph).outputs(ends.forward(self._trial.feed))
        except CannotRun:
            raise
        except RunFailed:
            return True
        pairs = ends.outputs(self._trial.want, got)
        return gives_new_nan(pairs) if self._seeks_nan else self._differ(pairs, ends)

    def _differ(self, pairs: list[tuple[Array, Array | None]], ends: Ends) -> bool:
        """Whether any output differs by more than rounding explains."""
        for i, (want, array) in enumerate(pairs):
            if i in ends.hidden:
                continue
            if array is None or array.shape != want.shape:
                return True
            error = Error().add(want, array)
            if not (
                self._exact.accepts(error, is_float(want)) or self._rounding.explains(i, error)
            ):
                return True
        return False

    def before_quantizing(self) -> Fault | None:
        """A fault that the noise of quantisation could hide."""
        try:
            if self._is_quantized and self._lossless and self.is_wrong(self._lossless[-1].after):
                return self._bisect()
        except CannotRun:
            pass
        return None

    def find(self, candidate: Model) -> Fault:
        """Where the result gives NaN, a stage is wrong only if it does too.

        A rewrite may move the last digits of any tensor, so one that does no more is not blamed.
        """
        feed = self._trial.feed
        self._rounding = Rounding(self._reference, feed, self._exact, is_everywhere=True)
        ends, runtime = Ends(self._reference.graph, candidate.graph), candidate.runtime
        with suppress(RunFailed):
            pairs = ends.outputs(self._trial.want, candidate.outputs(ends.forward(feed)))
            self._seeks_nan = gives_new_nan(pairs)
            is_over_tolerance = not (self._is_quantized or self._fails)
            if is_over_tolerance and not self._differ(pairs, ends):
                return Fault(explanation=_GROWN_ROUNDING)
        try:
            if self._lossless and self.is_wrong(self._lossless[-1].after):
                return self._bisect()
        except CannotRun as error:
            return Fault(explanation=f"unknown, as {INTERPRETER} cannot run every stage ({error})")
        if self._is_quantized:
            explanation = (
                "quantisation, as every earlier stage matches; see keep_float= and min_snr="
            )
            return Fault(pass_name="quantize", explanation=explanation)
        explanation = f"the file, or {runtime} itself, as every stage matches in {INTERPRETER}"
        return Fault(pass_name="export", explanation=explanation)

    def _bisect(self) -> Fault:
        imported = self._history.stages["imported"]
        if self.is_wrong(imported):
            return self._in_lowering(imported)
        records = self._lossless
        record = records[_first(len(records), lambda i: self.is_wrong(records[i].after))]
        return self._in_pass(record)

    def _in_lowering(self, imported: Graph) -> Fault:
        """Here every node has a counterpart, as nothing is fused yet."""
        nodes = NodeComparison(
            self._reference, Model(imported), Ends(imported, imported), self._exact, False
        )
        with suppress(RunFailed):
            nodes.compare([self._trial], imported.outputs)
        fault = nodes.first_fault(imported.outputs) or Fault()
        if fault.explanation:
            return fault
        culprit = (
            f"the lowering of {fault.op}, or a change to the loaded graph"
            if fault.op
            else "the import"
        )
        explanation = f"{culprit}: the graph differs from the source before any pass"
        return fault._replace(
            pass_name="canonicalize", rule=fault.op and f"lower {fault.op}", explanation=explanation
        )

    def _in_pass(self, record: PassRecord) -> Fault:
        fault = Fault(pass_name=record.name, explanation=f"the pass {record.name!r}")
        if not record.rewrites:
            return fault
        position = _first(len(record.rewrites), lambda i: self.is_wrong(record.graph_after(i + 1)))
        rewrite = record.rewrites[position]
        rule = f", rule {rewrite.rule!r}" * (rewrite.rule != record.name)
        explanation = fault.explanation + rule
        fault = fault._replace(rule=rewrite.rule, explanation=explanation)
        if not rewrite.replaced:
            return fault
        root, ops = rewrite.removed[-1], {n.name: n.op.name for n in self._reference.graph.walk()}
        covers = (*dict.fromkeys(n.name for n in rewrite.removed if n.name != root.name), root.name)
        return fault._replace(node=root.name, op=ops.get(root.name, root.op.name), covers=covers)


def _first(count: int, is_wrong: Callable[[int], bool]) -> int:
    """The first of so many steps that is wrong, where the last is known to be."""
    return bisect_left(range(count - 1), True, key=is_wrong)
