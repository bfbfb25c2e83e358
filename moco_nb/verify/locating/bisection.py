"""Finds the rewrite at which a conversion went wrong, by bisecting its history."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from moco_nb.ir import Graph
from moco_nb.measures import Error, is_float
from moco_nb.rewrite import History, PassRecord
from moco_nb.verify.judging.criteria import Criterion
from moco_nb.verify.judging.sensitivity import Sensitivity
from moco_nb.verify.locating.nodes import NodeComparison, gives_new_nan
from moco_nb.verify.report import Fault
from moco_nb.verify.running.jobs import CannotRun, RunFailed
from moco_nb.verify.running.pair import ModelPair, Outputs, Trial
from moco_nb.verify.running.runner import INTERPRETER

_GROWN_ROUNDING = (
    "rounding that the model amplifies, and no node's fault: the source's own outputs move as far "
    "when the last digits of its tensors do"
)
_QUANTIZATION = "quantisation, as every earlier stage matches; see keep_float= and min_snr="
_EXPORT = "the file, or {} itself, as every stage matches in " + INTERPRETER
_IMPORT = "{}: the graph differs from the source before any pass"


class Bisection:
    """Runs the stages before quantisation in the interpreter, on the trial that showed the most.

    They must meet the criterion `exact`.
    """

    def __init__(self, history: History, pair: ModelPair, trial: Trial, exact: Criterion) -> None:
        self._imported, self._pair = history.stages["imported"], pair
        self._trial, self._exact = trial, exact
        self._fails: Callable[[Graph], bool] | None = None
        self._seeks_nan = False
        self._sensitivity = Sensitivity(pair.reference, trial.feed, exact)
        records = list(takewhile(lambda record: record.stage != "quantized", history.records))
        self._lossless = [record for record in records if record.after is not record.before]
        self._is_quantized = len(records) < len(history.records)

    def hidden_fault(self) -> Fault | None:
        """Where the outputs match, looks for a fault that the noise of quantisation hides."""
        with suppress(CannotRun):
            return self._bisect() if self._is_quantized else None
        return None

    def cause(self, fails: Callable[[Graph], bool] | None) -> Fault:
        """Where the outputs differ, says why. `fails` judges a stage if one trial cannot.

        Where the result gives NaN, a stage is wrong only if it does too. A rewrite may move the
        last digits of any tensor, so one that does no more is not blamed.
        """
        pair, self._fails = self._pair, fails
        self._sensitivity = replace(self._sensitivity, is_everywhere=True)
        with suppress(RunFailed):
            self._seeks_nan = gives_new_nan(outputs := pair.rerun(self._trial))
            if not (self._is_quantized or fails or self._differ(outputs, pair)):
                return Fault(explanation=_GROWN_ROUNDING)
        try:
            if fault := self._bisect():
                return fault
        except CannotRun as error:
            return Fault(explanation=f"unknown, as {INTERPRETER} cannot run every stage ({error})")
        if self._is_quantized:
            return Fault(pass_name="quantize", explanation=_QUANTIZATION)
        return Fault(pass_name="export", explanation=_EXPORT.format(pair.candidate.runtime))

    def _is_wrong(self, stage: Graph) -> bool:
        """Raises CannotRun if the interpreter lacks one of the stage's ops."""
        if self._trial.continues and len(stage.inputs) < len(self._trial.feed):
            return False  # The state is inside this stage's ops, where it cannot be fed.
        try:
            if self._fails:
                return self._fails(stage)
            outputs = (pair := self._pair.against(stage)).rerun(self._trial)
        except CannotRun:
            raise
        except RunFailed:
            return True
        return gives_new_nan(outputs) if self._seeks_nan else self._differ(outputs, pair)

    def _differ(self, outputs: Outputs, pair: ModelPair) -> bool:
        """Whether any output differs by more than rounding explains."""
        for i in pair.compared:
            want, got = outputs[i]
            if got is None or got.shape != want.shape:
                return True
            is_accepted = self._exact.accepts(error := Error().add(want, got), is_float(want))
            if not (is_accepted or self._sensitivity.explains(i, error)):
                return True
        return False

    def _bisect(self) -> Fault | None:
        records = self._lossless
        if not (records and self._is_wrong(records[-1].after)):
            return None
        if self._is_wrong(self._imported):
            return self._in_lowering()
        return self._in_pass(records[self._first_wrong(len(records), lambda i: records[i].after)])

    def _first_wrong(self, count: int, stage: Callable[[int], Graph]) -> int:
        """The number of the first wrong one of so many stages, where the last is known to be."""
        return bisect_left(range(count - 1), True, key=lambda i: self._is_wrong(stage(i)))

    def _in_lowering(self) -> Fault:
        """Here every node has a twin, as nothing is fused yet."""
        nodes = NodeComparison(self._pair.against(self._imported), self._exact)
        with suppress(RunFailed):
            nodes.compare([self._trial], self._imported.outputs)
        fault = nodes.first_fault(self._imported.outputs) or Fault()
        if fault.explanation:
            return fault
        culprit = fault.op and f"the lowering of {fault.op}, or a change to the loaded graph"
        fault = fault._replace(pass_name="canonicalize", rule=fault.op and f"lower {fault.op}")
        return fault._replace(explanation=_IMPORT.format(culprit or "the import"))

    def _in_pass(self, record: PassRecord) -> Fault:
        fault = Fault(pass_name=record.name, explanation=f"the pass {record.name!r}")
        if not (rewrites := record.rewrites):
            return fault
        rewrite = rewrites[self._first_wrong(len(rewrites), lambda i: record.graph_after(i + 1))]
        rule = f", rule {rewrite.rule!r}" * (rewrite.rule != record.name)
        fault = fault._replace(rule=rewrite.rule, explanation=fault.explanation + rule)
        if not rewrite.replaced:
            return fault
        root, ops = rewrite.removed[-1], {n.name: n.op.name for n in self._imported.walk()}
        covers = (*dict.fromkeys(n.name for n in rewrite.removed if n.name != root.name), root.name)
        return fault._replace(node=root.name, op=ops.get(root.name, root.op.name), covers=covers)
