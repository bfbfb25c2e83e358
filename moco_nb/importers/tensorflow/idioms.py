"""Groups of nodes that mean more together than a lowering of each one could see."""

from __future__ import annotations

from collections.abc import Mapping

from moco_nb.importers.tensorflow.definitions import Definition, Tensor

_ADDS = ("Add", "AddV2")
_NOISE = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_INDICES_AT = {
    "TensorArrayGatherV3": 1,
    "TensorArrayScatterV3": 1,
    "TensorListGather": 1,
    "TensorListScatterIntoExistingList": 2,
}


class Idioms:
    def __init__(self, definitions: Mapping[str, Definition]) -> None:
        self._definitions = definitions

    def recognise(self) -> None:
        for node in self._definitions.values():
            if node.op in _INDICES_AT:
                self._mark_range(node)
            elif node.op == "GreaterEqual":
                self._mark_dropout(node, *node.inputs, keeps_all_at=0)
            elif node.op == "Floor" and (total := self._producer(node.inputs[0], *_ADDS)):
                self._mark_dropout(node, *total.inputs[::-1], keeps_all_at=1)

    def _producer(self, tensor: Tensor, *ops: str) -> Definition | None:
        node = self._definitions[tensor[0]]
        return node if node.op in ops else None

    def _is(self, tensor: Tensor, number: int) -> bool:
        constant = self._producer(tensor, "Const")
        value = constant.attrs["value"] if constant else None
        return value is not None and value.size == 1 and value.numpy().item() == number

    def _is_one(self, tensor: Tensor) -> bool:
        if difference := self._producer(tensor, "Sub"):
            return self._is(difference.inputs[0], 1) and self._is(difference.inputs[1], 0)
        return self._is(tensor, 1)

    def _mark_range(self, node: Definition) -> None:
        """Indices 0, 1, 2... need no gather or scatter, even where their count is open."""
        indices = self._producer(node.inputs[_INDICES_AT[node.op]], "Range")
        if indices and self._is(indices.inputs[0], 0) and self._is(indices.inputs[2], 1):
            node.attrs = {**node.attrs, "is_range": True}

    def _mark_dropout(self, node: Definition, *operands: Tensor, keeps_all_at: int) -> None:
        """A mask made from noise in [0, 1) is all ones when dropout is off, whatever the noise."""
        noise, level = operands
        if (shifted := self._producer(noise, *_ADDS)) and self._is(shifted.inputs[1], 0):
            noise = shifted.inputs[0]
        if (scaled := self._producer(noise, "Mul")) and self._is_one(scaled.inputs[1]):
            noise = scaled.inputs[0]
        if source := self._producer(noise, *_NOISE):
            node.op, node.inputs = "_DropoutMask", [source.inputs[0], level]
            node.attrs = {"keeps_all_at": keeps_all_at}
