"""The ops and forms that PyTorch's op database, run by scripts/torch_op_cases.py, leaves out."""

import math

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # It registers the ops of quantized_decomposed.
from torch import nn
from torch.nn import functional as F

import moco_nb as mn
from tests.pytorch.programs import Call, assert_like_pytorch, expected, tensors
from tests.support import assert_close, op_names, partitions, run_tflite

aten, quantized = torch.ops.aten, torch.ops.quantized_decomposed
IDS = torch.tensor([[3, 0, -1], [1, 1, 2]])
ROWS_HIDDEN = torch.tensor([[True, False, True], [False, False, False], [True, True, False]])
WITH_NAN = torch.tensor([[1, math.nan, -math.inf], [2, math.inf, 0]])


def rotary(x, angles):
    turned = torch.view_as_complex(x.reshape(2, 3, 2, 2)) * torch.polar(angles.abs(), angles)
    return torch.view_as_real(turned.transpose(0, 1)[1:]).flatten(2)


def spectrogram(x):
    return torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True).abs() ** 2


def in_int8(x):
    rounded = quantized.quantize_per_tensor(x, 0.02, 3, -100, 127, torch.int8)
    return quantized.dequantize_per_tensor(rounded, 0.02, 3, -100, 127, torch.int8)


def pool_gradient(x):
    y, at = aten.max_pool2d_with_indices(x, [3, 2], [2, 1], [1, 0])
    return aten.max_pool2d_with_indices_backward(y, x, [3, 2], [2, 1], [1, 0], [1, 1], False, at)


def layer_norm_gradient(x, g, w):
    _, mean, spread = aten.native_layer_norm(x, [4], w, w, 1e-5)
    return aten.native_layer_norm_backward(g, x, [4], mean, spread, w, w, [True] * 3)


def group_norm_gradient(x, g, w):
    _, mean, spread = aten.native_group_norm(x, w, w, 2, 6, 5, 3, 1e-5)
    return aten.native_group_norm_backward(g, x, mean, spread, w, 2, 6, 5, 3, [True] * 3)


def conv_gradient(transposed):
    def gradient(x, w):
        how = [2, 1], [1, 0], [1, 2], transposed, [int(transposed), 0], 2
        y = aten.convolution(x, w, None, *how)
        return aten.convolution_backward(y, x, w, [y.shape[1]], *how, [True] * 3)

    return gradient


CASES = {
    "scalars promote": (lambda i, x: (i / 2, i * 0.5, i + x[0], i > 1.5, i.int() // 2), IDS, (2,)),
    "bools": (lambda m: (m + m, m * m, ~m ^ m, m.sum(), m.cumsum(0), m.amax(1)), ROWS_HIDDEN),
    "integers": (lambda i: (i % 3, i.clamp(0, 2), i**2, i & 6, i << 1, i.max(1), -i // 2), IDS),
    "NaN is the extreme": (lambda x: (x.argmax(1), x.argmin(1), x.amax(1).isnan()), WITH_NAN),
    "tangent beside a pole": (torch.tan, torch.tensor([1.5707, -4.71254, 7.8539, 0, 5000])),
    "indices apart": (lambda x, i: x[:, i, :, i[0]], (2, 4, 3, 5), IDS),
    "neighbouring indices": (lambda x, i: x[:, i, i[:1]], (2, 4, 5, 3), IDS),
    "mask as index": (lambda x, m: x[:, m], (2, 3, 3, 2), ROWS_HIDDEN),
    "one hot": (lambda i: F.one_hot(i.abs(), 5), IDS),
    "bincount": (lambda i: i.abs().flatten().bincount(minlength=6), IDS),
    "einsum with a unit axis": (lambda x, y: torch.einsum("ij,jk->ik", x, y), (2, 1), (3, 4)),
    "rows that see no key": (
        lambda x, m: F.scaled_dot_product_attention(x, x, x, m), (2, 2, 3, 4), ROWS_HIDDEN,
    ),
    "grouped causal attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        (2, 4, 3, 8), (2, 2, 5, 8),
    ),
    "attention at rank 3": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.3),
        (2, 3, 8), (1, 5, 8),
    ),
    "attention with one key for the batch": (
        lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m),
        (2, 2, 3, 4), (1, 2, 5, 4), (3, 5),
    ),
    "complex rotation": (rotary, (2, 3, 4), (3, 2)),
    "spectrogram": (spectrogram, (2, 40)),
    "odd scale": (lambda x: F.interpolate(x, scale_factor=1.3, mode="bilinear"), (1, 2, 5, 7)),
    "affine grid": (lambda t: F.affine_grid(t, [2, 1, 3, 4], align_corners=False), (2, 2, 3)),
    "fractional pool": (
        lambda x, u: aten.fractional_max_pool2d(x, [2, 3], [3, 4], u.sigmoid()),
        (1, 2, 7, 9), (1, 2, 2),
    ),
    "fractional pool in 3-D": (
        lambda x, u: aten.fractional_max_pool3d(x, [2, 2, 3], [2, 3, 4], u.sigmoid()),
        (1, 2, 5, 7, 9), (1, 2, 3),
    ),
    "fractional pool with negative draws": (
        lambda x, u: aten.fractional_max_pool2d(x, [2, 3], [3, 4], -u.sigmoid() / 9),
        (1, 2, 7, 9), (1, 2, 2),
    ),
    "infinity norm of a NaN": (lambda x: x.norm(math.inf, 1), WITH_NAN),
    "variance of nothing": (lambda x: torch.var_mean(x, 1, correction=0), (2, 0)),
    "static nonzero of nothing": (lambda x: x.nonzero_static(size=2), (2, 0)),
    "bits of floats": (lambda x: x.view(torch.int32), (2, 3)),
    "fake quantisation": (
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.3, 2, 0, 15), (4, 5),
    ),
    "quantised pair": (in_int8, (4, 5)),
    "average pool's gradient": (
        lambda g, x: aten.avg_pool2d_backward(g, x, [3, 2], [2, 2], [1, 0], True, False, None),
        (1, 2, 4, 4), (1, 2, 6, 7),
    ),
    "adaptive pool's gradient": (aten._adaptive_avg_pool2d_backward, (1, 2, 4, 3), (1, 2, 6, 7)),
    "max pool's gradient": (pool_gradient, (1, 2, 6, 5)),
    "embedding's gradient": (
        lambda g, i: aten.embedding_dense_backward(g, i.abs(), 5, 0, True), (2, 3, 4), IDS,
    ),
    "layer norm's gradient": (layer_norm_gradient, (2, 3, 4), (2, 3, 4), (4,)),
    "group norm's gradient": (group_norm_gradient, (2, 6, 5), (2, 6, 5), (6,)),
    "convolution's gradient": (conv_gradient(False), (2, 4, 6, 7), (6, 2, 3, 2)),
    "transposed convolution's gradient": (conv_gradient(True), (2, 4, 3, 4), (4, 3, 3, 2)),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_op(case):
    assert_like_pytorch(*CASES[case])


LAYERS = {
    "lstm": lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, dropout=0.5),
    "lstm with projection": lambda: nn.LSTM(4, 5, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(4, 5, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(4, 5, nonlinearity="relu", batch_first=True),
    "encoder layer": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 2)),
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layer", LAYERS)
def test_layer_with_an_open_batch(layer):
    torch.manual_seed(0)
    is_time_first = layer in ("gru", "lstm with projection")
    shape, other = ([2, "n", 4], (2, 1, 4)) if is_time_first else (["n", 3, 4], (5, 3, 4))
    name = "src" if layer == "encoder layer" else "input"
    assert_like_pytorch(LAYERS[layer](), (2, 3, 4), inputs={name: shape}, others=[[other]])


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cell(cell):
    torch.manual_seed(0)
    assert_like_pytorch(cell(4, 5), (2, 4))


def test_the_core_aten_form_converts_alike():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.GELU()
    module = nn.Sequential(*layers, nn.Flatten(2), LAYERS["encoder layer"]()).eval()
    example = tensors((2, 3, 6, 6))
    program = torch.export.export(module, example).run_decompositions()
    assert "native_group_norm" in op_names(mn.load(program))
    got = run_tflite(bytes(mn.convert(program)), [example[0].numpy()])
    assert_close(got, expected(module, example), 1e-4)


def test_the_core_aten_forms_with_effects_or_private_ops():
    module = Call(lambda m, x, w: (torch.linalg.inv(m), F.bilinear(x, m, w)))
    example = tensors((3, 3), (3, 2), (4, 2, 3))
    result = mn.convert(torch.export.export(module, example).run_decompositions())
    inputs = [x.numpy() for x in example]
    assert_close(run_tflite(bytes(result), inputs), expected(module, example), 1e-4)
    report = result.verify([inputs])
    assert (report.ok, report.reference) == (True, "PyTorch")


def test_a_maximum_after_a_layer_has_no_check_for_nan():
    layer = nn.Linear(64, 64)
    module = Call(lambda x: module.layer(x).relu().amax(1))
    module.layer = layer
    assert partitions(bytes(mn.convert(module, example=tensors((4, 64))))) == (1, [])


def test_half_floats_keep_a_small_number_in_float32():
    x = torch.tensor([100, 2000], dtype=torch.float16)
    model = bytes(mn.convert(Call(lambda x: (x * 1e-8).float()), example=x))
    np.testing.assert_array_equal(run_tflite(model, [x.numpy()])[0], (x * 1e-8).float())


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: F.dropout(x, 0.5, training=True), r"call model.eval\(\) first"),
        (lambda x: x + torch.poisson(x.abs()), "poisson at node"),
        (lambda x: torch.linalg.svd(x).U, "signs"),
        (lambda x: x.to(torch.complex32, copy=True).abs(), "a dtype that no target has"),
        (torch.empty_like, "torch.empty, and nothing writes to it"),
        (lambda x: torch.fft.fft(x).sin().real, "complex numbers"),
        (lambda x: x[1:].as_strided([2], [1], 0), "memory outside its operand"),
    ],
)
def test_refusal(function, complaint):
    with pytest.raises(mn.Unsupported, match=complaint):
        mn.convert(Call(function), example=tensors((3, 3)))
