"""ONNX and TFLite files with low-bit weights, made without the product's own code."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnx.parser

from tests.tflite_import.files import File, make


class Weights(NamedTuple):
    """A matrix whose rows are quantised in blocks."""

    dtype: str
    integers: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None
    block: int

    @property
    def bits(self):
        return int(self.dtype[-1])

    @property
    def reals(self):
        middle = 2 ** (self.bits - 1) * self.dtype.startswith("u")
        zeros = np.full(self.scales.shape, middle) if self.zeros is None else self.zeros
        columns = np.arange(self.integers.shape[1]) // self.block
        return np.float32((self.integers - zeros[:, columns]) * self.scales[:, columns])

    @property
    def nbytes(self):
        zeros = 0 if self.zeros is None else self.zeros.size * self.bits // 8
        is_float = self.zeros is not None and self.zeros.dtype.kind == "f"
        zeros = self.zeros.nbytes if is_float else zeros
        return self.integers.size * self.bits // 8 + self.scales.nbytes + zeros


def weights(dtype, shape=(96, 512), block=32, zeros=None, scales="float32", signs=(1,)):
    """`zeros` is None for the middle of the range, "int" or "float"."""
    rng, bits = np.random.default_rng(0), int(dtype[-1])
    low = 0 if dtype.startswith("u") else -(2 ** (bits - 1))
    blocks = shape[0], -(-shape[1] // block)
    sizes = (rng.uniform(0.2, 1, blocks) * rng.choice(signs, blocks) / 2**bits).astype(scales)
    points = zeros and rng.integers(low, low + 2**bits, blocks)
    if zeros == "float":
        points = np.float32(points + rng.uniform(-0.5, 0.5, blocks))
    return Weights(dtype, rng.integers(low, low + 2**bits, shape), sizes, points, block)


def pack(integers, bits):
    """Each row as bytes, the first element in the lowest bits."""
    codes = np.unpackbits(integers.astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(codes.reshape(len(codes), -1), -1, "little")


def typed(integers, dtype):
    return np.asarray(integers).astype(getattr(ml_dtypes, dtype, dtype))


def onnx_file(text, opset=21, **initializers):
    header = f'<ir_version: 13, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    for name, array in initializers.items():
        if array is not None:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model.SerializeToString()


def packed_operands(w):
    """The initializers w, s and z as onnxruntime's own ops take them."""
    padded = np.pad(w.integers, [(0, 0), (0, -w.integers.shape[1] % w.block)])
    is_packed = w.zeros is not None and w.zeros.dtype.kind == "i"
    zeros = pack(w.zeros, w.bits) if is_packed else w.zeros
    return {"w": pack(padded, w.bits).reshape(*w.scales.shape, -1), "s": w.scales, "z": zeros}


def matmul_n_bits_node(w, x="x", bias="", level=0):
    (rows, length), z = w.integers.shape, '""' if w.zeros is None else "z"
    attrs = f"K={length}, N={rows}, bits={w.bits}, block_size={w.block}, accuracy_level={level}"
    return f'com.microsoft.MatMulNBits<{attrs}>({x}, w, s, {z}, "", {bias or chr(34) * 2})'


def matmul_n_bits(w, bias=None, level=0):
    real = "float16" if w.scales.dtype == np.float16 else "float"
    node = matmul_n_bits_node(w, bias="" if bias is None else "b", level=level)
    text = f"({real}[2, n, {w.integers.shape[1]}] x) => ({real}[2, n, {len(w.scales)}] y)"
    return onnx_file(f"{text} {{ y = {node} }}", b=bias, **packed_operands(w))


def blocked_qdq(w, body, inputs):
    """`body` computes y from the dequantised matrix v."""
    zeros = np.full(w.scales.shape, 2 ** (w.bits - 1) * w.dtype.startswith("u"))
    node = f"DequantizeLinear<axis=1, block_size={w.block}>(w, s, z)"
    return onnx_file(
        f"({inputs}) => (y) {{ v = {node} {body} }}",
        25 if w.bits == 2 else 21,
        w=typed(w.integers, w.dtype),
        s=w.scales,
        z=typed(zeros if w.zeros is None else w.zeros, w.dtype),
    )


def affine(scales, axis=0):
    scales = np.atleast_1d(scales).tolist()
    fields = {"scale": scales, "zeroPoint": [0] * len(scales), "quantizedDimension": axis}
    return {"quantization": make("QuantizationParameters", **fields)}


def tflite_tensor(f, w, shape=None):
    """A matrix with one block to a row is quantised per channel."""
    fields = affine(w.scales.ravel())
    if w.scales.shape[1] > 1:
        zeros = -1 if w.zeros is None else f.constant("zeros", np.int32(w.zeros))
        scales = f.constant("scales", w.scales)
        details = make("BlockwiseQuantization", scales=scales, zeroPoints=zeros, blockSize=w.block)
        fields = {"quantization": make("QuantizationParameters", detailsType=2, details=details)}
    data = f.buffer(pack(w.integers.reshape(1, -1), w.bits).tobytes())
    return f.tensor("w", shape or w.integers.shape, w.dtype, buffer=data, **fields)


def fully_connected(w):
    f, (rows, length) = File(), w.integers.shape
    inputs = [f.input("x", [3, length]), tflite_tensor(f, w), -1]
    f.operator("FULLY_CONNECTED", inputs, [f.output("y", [3, rows])], "FullyConnectedOptions")
    return f


def embedding_lookup(w):
    f = File()
    inputs = [f.input("x", [4], "int32"), tflite_tensor(f, w)]
    f.operator("EMBEDDING_LOOKUP", inputs, [f.output("y", [4, w.integers.shape[1]])])
    return f
