import numpy as np
import onnx

from moco_nb.formats.onnx import DTYPES, NEWEST_OPSET
from moco_nb.ir.dtypes import dtype_name
from scripts import make_onnx_schema


def test_the_messages_are_current():
    for path, content in make_onnx_schema.files().items():
        assert path.read_bytes() == content


def test_the_tables_are_current():
    assert onnx.defs.onnx_opset_version() == NEWEST_OPSET
    codes = filter(None, onnx.TensorProto.DataType.values())
    to_numpy = onnx.helper.tensor_dtype_to_np_dtype
    assert {code: dtype_name(np.dtype(to_numpy(code))) for code in codes} == DTYPES
