"""Measures of quality on a task. Each scores one sample's output against its label."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from moco_nb.errors import UsageError
from moco_nb.ir import Array
from moco_nb.measures import is_float
from moco_nb.verify.judging.class_scores import log_softmax

_LEAST_PROBABILITY = 1 / 512
"""What a probability of exactly zero is taken for, as an 8-bit softmax rounds it down."""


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


def _scores_and_classes(
    label: Array, output: Array, are_probabilities: bool
) -> tuple[Array, Array]:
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
    return scores[classes >= 0], classes[classes >= 0].astype(int)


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
        return np.asarray(-np.log(np.where(own == 0, _LEAST_PROBABILITY, own)))
    return np.asarray(-log_softmax(scores)[np.arange(len(classes)), classes])


def _error(power: int, label: Array, output: Array, _: bool) -> Array:
    if label.dtype.kind not in "biuf":
        raise UsageError(f"the labels must be numbers, not {label.dtype}")
    if label.squeeze().shape != output.squeeze().shape:
        raise _misfit(label, output)
    return np.asarray(np.abs(output.squeeze().astype(float) - label.squeeze()) ** power)


METRICS = {
    "accuracy": Metric(partial(_is_among_top, 1), higher_is_better=True),
    "top5": Metric(partial(_is_among_top, 5), higher_is_better=True),
    "cross_entropy": Metric(_cross_entropy, higher_is_better=False),
    "perplexity": Metric(_cross_entropy, higher_is_better=False, finish=np.exp),
    "mse": Metric(partial(_error, 2), higher_is_better=False),
    "rmse": Metric(partial(_error, 2), higher_is_better=False, finish=np.sqrt),
    "mae": Metric(partial(_error, 1), higher_is_better=False),
}
SYNONYMS = {"top1": "accuracy", "mean_squared_error": "mse", "mean_absolute_error": "mae"}


def default_metric(labels: list[Array], output: Array) -> str:
    """Accuracy where the labels can be classes of this output, else the mean squared error."""
    if not is_float(output) or labels[0].size != output.size:
        return "accuracy"
    is_binary = all(np.isin(label, (0, 1)).all() for label in labels)
    is_one_hot = is_binary and all((x.sum(axis=-1) == 1).all() for x in labels if x.ndim)
    return "accuracy" if is_one_hot or (is_binary and output.size == 1) else "mse"
