"""Further runs of the trials in the interpreter. They take long, so each is made on demand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from moco_nb.ir import Array, Graph
from moco_nb.verify.clipping import Unsaturated
from moco_nb.verify.criteria import Grids, Precision, precision_of
from moco_nb.verify.ends import Ends, real
from moco_nb.verify.jobs import RunFailed
from moco_nb.verify.models import Feed, Model
from moco_nb.verify.rounding import Simulation, simulate
from moco_nb.verify.streams import Trial

Pair = tuple[Array, Array]
"""One output as it should be and as it came, as real numbers in one layout."""
Runs = dict[int, Pair]
"""The pairs of one output, by the number of the trial."""

_FLOAT_BITS = 24


class Replays:
    def __init__(
        self,
        reference: Model,
        candidate: Model,
        ends: Ends,
        trials: Sequence[Trial],
        grids: Grids | None,
        is_drawn: bool,
        quantized: Graph | None,
    ) -> None:
        """`quantized` is that stage of the candidate's conversion, if it is known."""
        self._quantized = quantized
        self._reference, self._candidate, self._ends = reference, candidate, ends
        self._trials, self._grids, self.is_drawn = trials, grids, is_drawn

    def rounded(self, output: int) -> Runs:
        """The source, without and with the rounding that the models have."""
        return self._runs(self._rounded, output)

    def with_rounded_weights(self, output: int) -> Runs:
        """The source, without and with the rounding of weights alone."""
        return self._runs(self._with_rounded_weights, output)

    def unsaturated(self, output: int) -> Runs:
        """The source, and the result as it would be if no activation were clipped."""
        return self._against_source(self._unsaturated, output)

    def with_exact_activations(self, output: int) -> Runs:
        """The source, and the result as it would be if only its weights were quantised."""
        return self._against_source(self._with_exact_activations, output)

    def interpreted(self, output: int) -> Runs:
        """The source, and the result as the interpreter runs it."""
        return self._against_source(self._interpreted, output)

    def as_quantized(self, output: int) -> Runs:
        """The source, and the result as the quantiser left it, before it was made a file."""
        if self._quantized is None:
            return {}
        return self._against_source(self._as_quantized, output, self._stage_ends)

    def _against_source(
        self, results: list[list[Array]], output: int, ends: Ends | None = None
    ) -> Runs:
        runs = zip(self._trials, results)
        pairs = ((ends or self._ends).outputs(trial.want, got)[output] for trial, got in runs)
        return {
            trial: (want, got)
            for trial, (want, got) in enumerate(pairs)
            if got is not None and got.shape == want.shape
        }

    def loudness(self, trial: int) -> float:
        """The largest magnitude among a trial's float inputs."""
        floats = (array for array in self._trials[trial].feed if array.dtype.kind == "f")
        return max((float(np.abs(array).max(initial=0)) for array in floats), default=0)

    def _runs(self, simulation: Simulation, output: int) -> Runs:
        value = self._reference.graph.outputs[output]
        return {
            number: (real(exact[output], value), real(rounded[output], value))
            for number, (trial, (exact, rounded)) in enumerate(zip(self._trials, simulation))
            if trial.want[output].shape == np.shape(exact[output]) == np.shape(rounded[output])
        }

    @cached_property
    def _rounded(self) -> Simulation:
        return simulate(self._reference, self._trials, self._grids, self.is_drawn)

    @cached_property
    def _with_rounded_weights(self) -> Simulation:
        grids = self._grids and self._grids._replace(activation_bits=_FLOAT_BITS)
        return simulate(self._reference, self._trials, grids, self.is_drawn)

    @cached_property
    def _unsaturated(self) -> list[list[Array]]:
        return self._widened(rounds=True)

    @cached_property
    def _with_exact_activations(self) -> list[list[Array]]:
        return self._widened(rounds=False)

    def _widened(self, rounds: bool) -> list[list[Array]]:
        """Nothing unless the result alone has calibrated ranges."""
        is_calibrated = self._grids and self._grids.is_calibrated
        if not is_calibrated or precision_of(self._reference.graph) == Precision.QUANTIZED:
            return []
        return self._results(Unsaturated(self._candidate, rounds).outputs)

    @cached_property
    def _interpreted(self) -> list[list[Array]]:
        return self._results(self._candidate.interpret)

    @cached_property
    def _stage_ends(self) -> Ends:
        assert self._quantized
        return Ends(self._reference.graph, self._quantized)

    @cached_property
    def _as_quantized(self) -> list[list[Array]]:
        assert self._quantized
        return self._results(Model(self._quantized).interpret, self._stage_ends)

    def _results(
        self, run: Callable[[Feed], list[Array]], ends: Ends | None = None
    ) -> list[list[Array]]:
        trials = self._trials[: len(self._rounded)]
        try:
            return [run((ends or self._ends).forward(trial.feed)) for trial in trials]
        except RunFailed:
            return []
