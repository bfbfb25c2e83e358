"""Task quality on labelled samples, before and after, with 95% intervals."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from moco_nb.errors import UsageError, suggestion
from moco_nb.ir import Array, Graph
from moco_nb.ir.names import bare
from moco_nb.ir.state import state_positions
from moco_nb.measures import is_float
from moco_nb.quantize.samples import read_arrays
from moco_nb.verify.judging.comparison import Comparison
from moco_nb.verify.judging.records import HALF_STEP, Pair, log_softmax
from moco_nb.verify.report import Estimate, OutputRow, Quality
from moco_nb.verify.running.pair import Trial

_Z = 1.96
_RESAMPLES, _RESAMPLES_OF_A_CALLABLE = 1000, 200
Pairs = list[Pair]
_Figures = Callable[[Array], Array]
"""From the positions of some samples to the metric of both models on those samples."""


class Metric(NamedTuple):
    """A figure that is the mean of a score for each item, or a function of that mean."""

    score: Callable[[Array, Array, bool], Array]
    """From a label, an output, and whether that holds probabilities: a number for each item."""
    higher_is_better: bool
    finish: Callable[[Array], Array] = np.asarray
    """From the mean of those numbers to the figure that is shown."""


def _misfit(label: Array, output: Array) -> UsageError:
    fit = f"does not fit one sample's output, of shape {list(output.shape)}"
    return UsageError(f"a label of shape {list(label.shape)} {fit}")


def _scores_and_classes(label: Array, output: Array, are_probabilities: bool) -> list[Array]:
    """A row of class scores for each item that has a label, and each item's class."""
    if label.dtype.kind not in "biuf":
        raise UsageError(f"the labels must be class numbers, not {label.dtype}")
    scores, classes = np.atleast_1d(output.squeeze()), label.squeeze()
    if output.size == label.size and (output.size == 1 or output.shape[-1] == 1):
        positive = output.reshape(-1).astype(float)
        scores = np.stack([1 - positive if are_probabilities else 0 * positive, positive], axis=-1)
    elif classes.shape == scores.shape:
        if not np.allclose(classes.sum(axis=-1), 1):
            raise UsageError("a label has the shape of the class scores, but is not one-hot")
        classes = classes.argmax(axis=-1)
    elif classes.shape != scores.shape[:-1]:
        if classes.shape != scores.shape[1:]:
            raise _misfit(label, output)
        scores = np.moveaxis(scores, 0, -1)
    scores, classes = scores.reshape(-1, scores.shape[-1]), classes.reshape(-1)
    if not np.array_equal(classes, classes.astype(int)):
        raise UsageError("the labels must be whole class numbers")
    if (largest := classes.max(initial=0)) >= scores.shape[-1]:
        raise UsageError(f"a label is {largest}, but the classes end at {scores.shape[-1] - 1}")
    return [scores[classes >= 0], classes[classes >= 0].astype(int)]


def _is_among_top(count: int, label: Array, output: Array, are_probabilities: bool) -> Array:
    """Ties go to the first class, as they do in argmax."""
    if not is_float(output) and output.size == label.size and count == 1:
        return np.asarray(output.astype(label.dtype).reshape(-1) == label.reshape(-1))
    scores, classes = _scores_and_classes(label, output, are_probabilities)
    own = np.take_along_axis(scores, classes[:, None], axis=-1)
    is_earlier = np.arange(scores.shape[-1]) < classes[:, None]
    ahead = ~(scores <= own) | ((scores == own) & is_earlier)
    return np.asarray((ahead.sum(axis=-1) < count) & ~np.isnan(own[:, 0]))


def _cross_entropy(label: Array, output: Array, are_probabilities: bool) -> Array:
    scores, classes = _scores_and_classes(label, output, are_probabilities)
    if are_probabilities:
        own = scores[np.arange(len(classes)), classes].astype(float)
        return np.asarray(-np.log(np.where(own == 0, HALF_STEP, own)))
    return np.asarray(-log_softmax(scores)[np.arange(len(classes)), classes])


def _error(power: int, label: Array, output: Array, _: bool) -> Array:
    if label.dtype.kind not in "biuf":
        raise UsageError(f"the labels must be numbers, not {label.dtype}")
    if label.squeeze().shape != output.squeeze().shape:
        raise _misfit(label, output)
    return np.asarray(np.abs(output.squeeze().astype(float) - label.squeeze()) ** power)


_METRICS = {
    "accuracy": Metric(partial(_is_among_top, 1), higher_is_better=True),
    "top5": Metric(partial(_is_among_top, 5), higher_is_better=True),
    "cross_entropy": Metric(_cross_entropy, higher_is_better=False),
    "perplexity": Metric(_cross_entropy, higher_is_better=False, finish=np.exp),
    "mse": Metric(partial(_error, 2), higher_is_better=False),
    "rmse": Metric(partial(_error, 2), higher_is_better=False, finish=np.sqrt),
    "mae": Metric(partial(_error, 1), higher_is_better=False),
}
_SYNONYMS = {"top1": "accuracy", "mean_squared_error": "mse", "mean_absolute_error": "mae"}


def _default_metric(labels: list[Array], output: Array) -> str:
    """Accuracy where the labels can be classes of this output, else the mean squared error."""
    if not is_float(output) or labels[0].size != output.size:
        return "accuracy"
    is_binary = all(np.isin(label, (0, 1)).all() for label in labels)
    is_one_hot = is_binary and all((x.sum(axis=-1) == 1).all() for x in labels if x.ndim)
    return "accuracy" if is_one_hot or (is_binary and output.size == 1) else "mse"


class Task(NamedTuple):
    """The labels of the output at `position`, and what to measure with them."""

    position: int
    labels: list[Any]
    metric: str | Callable[..., Any] | None


def tasks(labels: Any, metric: Any, graph: Graph) -> list[Task]:
    """Checks `labels=` and `metric=`, so that a mistake shows before anything runs."""
    if labels is None:
        if metric is not None:
            raise UsageError("metric= needs labels=, with a label for each sample.")
        return []
    state = state_positions(graph).values()
    scored = [name for i, name in enumerate(graph.output_names) if i not in state]
    if isinstance(labels, str | os.PathLike) and len(scored) > 1:
        labels = read_arrays(labels)
    if not isinstance(labels, Mapping):
        if len(scored) != 1:
            raise UsageError(f"Give labels= as {{output name: labels}}, for any of {scored}.")
        labels = {scored[0]: labels}
    by_position = {_output(name, graph, "labels"): _entries(x) for name, x in labels.items()}
    if not by_position:
        raise UsageError("labels= is empty.")
    metrics = dict.fromkeys(by_position, metric)
    if isinstance(metric, Mapping):
        metrics = {_output(name, graph, "metric"): part for name, part in metric.items()}
        if unlabelled := metrics.keys() - by_position.keys():
            raise UsageError(f"labels= has nothing for {graph.output_names[min(unlabelled)]!r}.")
    return [
        Task(position, entries, _checked_metric(each))
        for position, entries in by_position.items()
        for chosen in [metrics.get(position)]
        for each in (chosen if isinstance(chosen, list | tuple) and chosen else [chosen])
    ]


def _output(name: Any, graph: Graph, keyword: str) -> int:
    names, wanted = [bare(n) for n in graph.output_names], bare(str(name))
    if wanted not in names:
        nearest = suggestion(wanted, names)
        raise UsageError(f"{keyword}= names {name!r}, but the outputs are {names}.{nearest}")
    return names.index(wanted)


def _entries(labels: Any) -> list[Any]:
    """The labels of one output, which may be in a file that holds nothing else."""
    if isinstance(labels, str | os.PathLike) and isinstance(labels := read_arrays(labels), dict):
        if len(labels) != 1:
            raise UsageError(f"A file with one output's labels has one array, not {[*labels]}.")
        (labels,) = labels.values()
    if hasattr(labels, "__array__") or isinstance(labels, int | float):
        return list(np.atleast_1d(labels))
    if not isinstance(labels, Iterable):
        raise UsageError("labels= takes an array, a list with a label for each sample, or a file.")
    return list(labels)


def _checked_metric(metric: Any) -> str | Callable[..., Any] | None:
    known = [*_METRICS, *_SYNONYMS]
    if isinstance(metric, str) and metric in known:
        return _SYNONYMS.get(metric, metric)
    if metric is None or callable(metric):
        return metric  # type: ignore[no-any-return]
    listed = f"a function or one of {list(_METRICS)}"
    raise UsageError(f"metric= takes {listed}, not {metric!r}.{suggestion(str(metric), known)}")


def _samples(task: Task, trials: list[Trial], pairs: Pairs, graph: Graph) -> Pairs:
    """Each run's outputs cut along the batch axis. An output without one is a single sample."""
    state, found = state_positions(graph), list[Pair]()
    for trial, (want, got) in zip(trials, pairs, strict=True):
        batches = {len(x) for i, x in enumerate(trial.feed) if x.ndim and i not in state}
        found += zip(want, got) if want.ndim and len(want) in batches else [(want, got)]
    if len(found) != len(task.labels) == len(pairs) and not _are_batches(task.labels, len(found)):
        return pairs  # There is a label for each run, so the model has no batch axis.
    return [(np.asarray(want), np.asarray(got)) for want, got in found]


def _are_batches(entries: list[Any], count: int) -> bool:
    """Whether each entry holds the labels of several samples, `count` in all."""
    is_nested = all(isinstance(entry, list | tuple) or np.ndim(entry) for entry in entries)
    return is_nested and sum(map(len, entries)) == count


def _labels(entries: list[Any], count: int, graph: Graph) -> list[Any]:
    """A label for each of `count` samples, from labels that are given singly or in batches."""
    sizes = [value.type.shape[0] for value in graph.inputs if value.type.shape]
    # Samples that do not fill the last batch of a fixed size are not run.
    spare = range(max([size for size in sizes[:1] if isinstance(size, int)], default=1))
    if len(entries) == count:
        return entries
    if _are_batches(entries, count):
        return [label for batch in entries for label in batch]
    if len(entries) - count in spare:
        return entries[:count]
    if count == 1:
        return [entries]
    raise UsageError(f"there are {len(entries):,} labels for {count:,} samples")


def measure(tasks: list[Task], ran: Comparison, graph: Graph, max_drop: float) -> list[Quality]:
    """The quality of each labelled output that both models gave for every sample."""
    if tasks and ran.refusals:
        raise UsageError(f"The source does not take every labelled sample: {ran.refusals[-1]}.")
    return [
        _quality(task, ran, graph, max_drop)
        for task in ([] if ran.failure else tasks)
        if len(ran.records[task.position].pairs) == len(ran.trials)
    ]


def with_quality(row: OutputRow, qualities: list[Quality]) -> OutputRow:
    """A significant loss of quality fails an output. Good quality excuses no other fault."""
    worse = [q.metric for q in qualities if q.is_worse and q.output == row.output]
    if worse and row.verdict != "differs":
        return row._replace(verdict="differs", detail=f"its {worse[0]} is significantly worse")
    return row


def _quality(task: Task, ran: Comparison, graph: Graph, drop: float) -> Quality:
    """Scores both models. A loss counts if its whole interval is past the share `drop`."""
    record = ran.records[task.position]
    name, samples = record.name, _samples(task, ran.trials, record.pairs, graph)
    try:
        labels = _labels(task.labels, len(samples), graph)
        with np.errstate(all="ignore"):
            if callable(task.metric):
                title = getattr(task.metric, "__name__", "metric").strip("<>")
                estimates, higher_is_better = _by_callable(task.metric, labels, samples)
            else:
                arrays, head = _as_arrays(labels), record.measures.head
                title = task.metric or _default_metric(arrays, samples[0][0])
                are_probabilities = all(head.holds_probabilities(want) for want, _ in record.pairs)
                higher_is_better = _METRICS[title].higher_is_better
                estimates = _by_name(_METRICS[title], arrays, samples, are_probabilities)
    except UsageError as error:
        raise UsageError(f"Cannot score {name!r}: {error}.") from None
    before, after, change = estimates
    least_loss = -change.high if higher_is_better else change.low
    is_lost = math.isfinite(before.value) and math.isnan(after.value)
    is_worse = is_lost or least_loss > drop * abs(before.value)
    return Quality(name, title, len(samples), before, after, change, is_worse)


def _as_arrays(labels: list[Any]) -> list[Array]:
    try:
        return [np.asarray(label) for label in labels]
    except ValueError:
        raise UsageError("a label is not an array") from None


def _by_name(
    metric: Metric, labels: list[Array], samples: Pairs, are_probabilities: bool
) -> list[Estimate]:
    sums, counts = np.zeros((len(samples), 2)), np.zeros(len(samples))
    for i, (label, pair) in enumerate(zip(labels, samples)):
        scores = [metric.score(label, output, are_probabilities) for output in pair]
        sums[i], counts[i] = [score.sum() for score in scores], scores[0].size
    if not counts.any():
        raise UsageError("every label is negative, which leaves its item out")
    sums, counts = sums[counts > 0], counts[counts > 0]
    if scores[0].dtype == bool and counts.max() == 1:
        return _proportions(sums.astype(bool))
    return _bootstrap(lambda i: metric.finish(sums[i].sum(axis=0) / counts[i].sum()), len(counts))


def _by_callable(
    metric: Callable[..., Any], labels: list[Any], samples: Pairs
) -> tuple[list[Estimate], bool]:
    """The estimates, and whether higher is better: shuffling moves a metric the wrong way."""
    truth, *outputs = (_stacked(column) for column in (labels, *zip(*samples)))

    def figure(labels: Array, outputs: Array) -> float:
        result = metric(labels, outputs)
        if np.asarray(result).dtype.kind not in "biuf":
            raise UsageError(f"the metric gave a {type(result).__name__}, not a number")
        return float(np.mean(result))

    def figures(chosen: Array) -> Array:
        return np.array([figure(truth[chosen], output[chosen]) for output in outputs])

    estimates = _bootstrap(figures, len(truth), _RESAMPLES_OF_A_CALLABLE)
    return estimates, estimates[0].value >= figure(truth, _shuffled(outputs[0]))


def _stacked(items: Sequence[Any]) -> Array:
    """One array, of objects where the items differ in shape."""
    try:
        return np.stack(items)
    except ValueError:
        return np.fromiter(items, object)


def _shuffled(outputs: Array) -> Array:
    """Outputs that no longer belong to their labels. Each keeps the shape that its place had."""
    random = np.random.default_rng(0)
    if outputs.dtype != object:
        return np.asarray(random.permutation(outputs))
    return np.fromiter((random.permutation(x.ravel()).reshape(x.shape) for x in outputs), object)


def _bootstrap(figures: _Figures, count: int, resamples: int = _RESAMPLES) -> list[Estimate]:
    """Percentile intervals for each model and for the change, from resampling the same samples."""
    random = np.random.default_rng(0)
    choices = (random.integers(count, size=count) for _ in range(resamples * (count > 1)))
    drawn = np.array([figures(np.arange(count)), *map(figures, choices)])
    return list(map(_estimate, (*drawn.T, drawn[:, 1] - drawn[:, 0])))


def _estimate(figures: Array) -> Estimate:
    """The first figure, with the middle 95% of the others."""
    others = figures[1:][~np.isnan(figures[1:])]
    ends = np.quantile(others, [0.025, 0.975], method="nearest") if others.size else [math.nan] * 2
    return Estimate(float(figures[0]), *map(float, ends))


def _proportions(is_right: Array) -> list[Estimate]:
    """Wilson's interval for each model, and Agresti and Min's (2005) for the paired change.

    Unlike a bootstrap, these do not claim certainty when no sample is wrong or none changes.
    """
    count, estimates = len(is_right), []
    for share in is_right.mean(axis=0).tolist():
        weight = 1 + _Z**2 / count
        centre = (share + _Z**2 / (2 * count)) / weight
        radius = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2) / weight
        estimates.append(Estimate(share, max(centre - radius, 0), min(centre + radius, 1)))
    before, after = is_right.T
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    centre = (gained - lost) / (count + 2)
    radius = _Z * math.sqrt(gained + lost + 1 - (gained - lost) * centre) / (count + 2)
    change = Estimate((gained - lost) / count, max(centre - radius, -1), min(centre + radius, 1))
    return [*estimates, change]
