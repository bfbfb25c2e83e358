"""Finds the rewrite at which a conversion went wrong, by bisecting its history."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

from moco_nb.ir import Array, Graph
from moco_nb.measures import Error, is_float
from moco_nb.rewrite import History, PassRecord
from moco_nb.verify.judging.comparison import Comparison
from moco_nb.verify.judging.criteria import Criterion
from moco_nb.verify.judging.simulation import Sensitivity
from moco_nb.verify.locating.nodes import NodeComparison, gives_new_nan
from moco_nb.verify.report import Fault
from moco_nb.verify.running.pair import ModelPair, Trial
from moco_nb.verify.running.process import CannotRun, RunFailed
from moco_nb.verify.running.runners import INTERPRETER

_GROWN_ROUNDING = (
    "rounding that the model amplifies, and no node's fault: the source's own outputs move as far "
    "when the last digits of its tensors do"
)
_QUANTIZATION = "quantisation, as every earlier stage matches; see keep_float= and min_snr="
_EXPORT = "the file, or {} itself, as every stage matches in " + INTERPRETER
_UNKNOWN = "unknown, as " + INTERPRETER + " cannot run every stage ({})"
_IMPORT = "{}: the graph differs from the source before any pass"


def pass_at_fault(
    history: History, ran: Comparison, exact: Criterion, errors: list[float]
) -> Fault | None:
    """Runs the stages before quantisation in the interpreter, where they must meet `exact`.

    `errors` are those of the outputs that differ. Without any, it looks for a fault that the noise
    of quantisation hides. Where the result gives NaN, a stage is wrong only if it does too.
    """
    pair, trial, is_quantized = ran.pair, ran.worst, "quantized" in history.stages
    if trial is None or ran.failure or not (errors or is_quantized):
        return None
    # One trial cannot judge a slight error, which shows only in how an output varies.
    is_slight, seeks_nan = errors and all(error <= exact.tolerance for error in errors), False
    # A rewrite may move the last digits of any tensor, so one that does no more is not blamed.
    sensitivity = Sensitivity(pair.reference, trial.feed, exact, is_everywhere=bool(errors))

    def differs(i: int, want: Array, got: Array | None) -> bool:
        if got is None or got.shape != want.shape:
            return True
        error = Error().add(want, got)
        return not (exact.accepts(error, is_float(want)) or sensitivity.explains(i, error))

    def is_wrong(stage: Graph) -> bool:
        if trial.continues and len(stage.inputs) < len(trial.feed):
            return False  # The state is inside this stage's ops, where it cannot be fed.
        try:
            if is_slight:
                return ran.fails_at(stage)
            outputs = (staged := pair.against(stage)).rerun(trial)
        except CannotRun:  # The interpreter lacks one of the stage's ops.
            raise
        except RunFailed:
            return True
        wrong = (differs(i, *outputs[i]) for i in staged.compared)
        return gives_new_nan(outputs) if seeks_nan else any(wrong)

    if errors:
        with suppress(RunFailed):
            seeks_nan = gives_new_nan(outputs := pair.rerun(trial))
            wrong = (differs(i, *outputs[i]) for i in pair.compared)
            if not (is_quantized or is_slight or any(wrong)):
                return Fault(explanation=_GROWN_ROUNDING)
    before = takewhile(lambda record: record.stage != "quantized", history.records)
    records = [record for record in before if record.after is not record.before]
    try:
        if records and is_wrong(records[-1].after):
            if is_wrong(imported := history.stages["imported"]):
                return _in_lowering(pair.against(imported), trial, exact)
            return _in_passes(records, imported, is_wrong)
    except CannotRun as error:
        return Fault(explanation=_UNKNOWN.format(error)) if errors else None
    if is_quantized:
        return Fault(pass_name="quantize", explanation=_QUANTIZATION) if errors else None
    return Fault(pass_name="export", explanation=_EXPORT.format(pair.candidate.runtime))


def _in_lowering(pair: ModelPair, trial: Trial, exact: Criterion) -> Fault:
    """The candidate is the imported graph, in which every node has a twin as nothing is fused."""
    nodes, outputs = NodeComparison(pair, exact), pair.candidate.graph.outputs
    with suppress(RunFailed):
        nodes.compare([trial], outputs)
    if (fault := nodes.first_fault(outputs) or Fault()).explanation:
        return fault
    culprit = fault.op and f"the lowering of {fault.op}, or a change to the loaded graph"
    fault = fault._replace(pass_name="canonicalize", rule=fault.op and f"lower {fault.op}")
    return fault._replace(explanation=_IMPORT.format(culprit or "the import"))


def _in_passes(records: list[PassRecord], source: Graph, is_wrong: Callable[..., bool]) -> Fault:
    """Bisects the passes, and then the rewrites of the first wrong one. The last is wrong."""
    record = records[bisect_left(records[:-1], True, key=lambda record: is_wrong(record.after))]
    fault = Fault(pass_name=record.name, explanation=f"the pass {record.name!r}")
    if not (rewrites := record.rewrites):
        return fault
    counts = range(1, len(rewrites))
    rewrite = rewrites[bisect_left(counts, True, key=lambda n: is_wrong(record.graph_after(n)))]
    rule = f", rule {rewrite.rule!r}" * (rewrite.rule != record.name)
    fault = fault._replace(rule=rewrite.rule, explanation=fault.explanation + rule)
    if not rewrite.replaced:
        return fault
    root, ops = rewrite.removed[-1], {node.name: node.op.name for node in source.walk()}
    covers = (*dict.fromkeys(n.name for n in rewrite.removed if n.name != root.name), root.name)
    return fault._replace(node=root.name, op=ops.get(root.name, root.op.name), covers=covers)
