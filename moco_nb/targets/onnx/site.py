from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Op, Value
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.operands import int64, split_constant, transposed

rules = Rules()
NATIVE_FLOATS = "float16", "float32"


def writes(*ops: Op) -> Callable[[Any], Any]:
    def register(writer: Any) -> Any:
        def rule(m: TargetMatch) -> Any:
            return writer(Site(m), *m.inputs, **m.attrs)

        rule.__name__ = writer.__name__
        rules.rule(*ops)(rule)
        return writer

    return register


class Site:
    def __init__(self, m: TargetMatch) -> None:
        self.match, self.op, self.output, self.b, self.opset = m, m.node.op, m.output, m.b, m.opset
        self.become, self.emit, self.emit_all = m.write, m.emit, m.emit_all
        self.split_constant, self.is_dynamic = split_constant, m.options.scheme.is_hybrid
        self.int64 = lambda x: int64(m, x)
        self.transpose = lambda x, perm: transposed(m, x, perm)

    def producer(self, value: Value, op_type: str, sole: bool = False) -> Any:
        return (self.match.sole_producer if sole else self.match.producer)(value, onnx[op_type])
