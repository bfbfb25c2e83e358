import numpy as np
import onnx
import pytest

import moco_nb as mn
from tests.support import assert_close, run_onnx, sample

TWO_CHAINS = """<ir_version: 8, opset_import: ["": 17]>
chains (float[n, 4] a, float[n, 4] b) => (float[n, 4] y, float[n, 4] z) {
    p = Tanh(a)  q = Sin(p)  y = Cos(q)
    r = Abs(b)  s = Sin(r)  z = Cos(s)
}"""


@pytest.mark.parametrize("rows", [(1, 3), (3, 1)])
def test_sizes_that_only_share_a_label_do_not_share_memory(rows):
    a, b = (sample([count, 4]) for count in rows)
    file = bytes(mn.convert(onnx.parser.parse_model(TWO_CHAINS), to="onnx"))
    assert_close(run_onnx(file, [a, b]), [np.cos(np.sin(np.tanh(a))), np.cos(np.sin(abs(b)))])
