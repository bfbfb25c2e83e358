"""JAX's programs, exported by themselves and inside TensorFlow graphs, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import export, lax, nn
from jax.experimental import jax2tf

import moco_nb as mn
from tests.support import RUN, assert_close, op_names, sample

X, Y, IMAGE, CUBE = (
    sample(s, seed=i) for i, s in enumerate([(5, 4), (5, 4), (5, 7, 6, 4), (5, 3, 4)])
)
WHOLE, OTHER = (sample((5, 4), "int32", -9, 9, seed) for seed in (0, 1))
PLACES = np.int32([3, 0, -1, 7, 2])
KERNEL, DEPTHWISE = sample((3, 2, 4, 6)), sample((3, 3, 1, 8))
RESIZES = "linear", "nearest"
NHWC = "NHWC", "HWIO", "NHWC"


def conv(x, kernel=KERNEL, strides=(1, 1), padding="SAME", **how):
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=NHWC, **how)


def window(x, start, combine, size=(1, 3, 2, 1), strides=(1, 2, 2, 1), padding="SAME", **how):
    return lax.reduce_window(x, start, combine, size, strides, padding, **how)


def each(*functions):
    return lambda *xs: [function(*xs) for function in functions]


def scan(x):
    return lax.scan(lambda h, row: (jnp.tanh(h + row), h * x[0]), x[1], x)


OPEN = {
    "functions": (each(
        jnp.abs, jnp.negative, jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.cbrt,
        jnp.exp, jnp.expm1, jnp.tanh, jnp.sin, jnp.cos, jnp.arctan, jnp.sinh, jnp.arcsinh, lax.erf,
        lax.erfc, jnp.isfinite, jnp.isnan, lambda x: x**3,
    ), X),
    "of positives": (each(jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, lax.lgamma), np.abs(X) + 0.1),
    "activations": (each(
        nn.relu, nn.relu6, nn.sigmoid, nn.silu, nn.gelu, nn.elu, nn.softplus, nn.leaky_relu,
        nn.hard_swish, nn.softmax, nn.log_softmax, nn.standardize, lambda x: nn.gelu(x, False),
    ), X),
    "pairs": (lambda x: each(
        jnp.add, jnp.subtract, jnp.divide, jnp.maximum, jnp.arctan2, jnp.mod, jnp.fmod, jnp.less,
        jnp.logaddexp, lambda x, y: jnp.clip(x, -1, jnp.abs(y)), lambda x, y: jnp.abs(x) ** y,
    )(x, x[:, ::-1] + 0.3), X),
    "integers": (lambda x: each(
        jnp.floor_divide, jnp.mod, lax.div, jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor,
        lambda x, y: ~x, lambda x, y: (x > 0) ^ (y > 3), lambda x, y: x.astype(bool),
    )(x, x[:, ::-1] * 2 + 1), WHOLE),
    "shifts": (lambda x: each(
        lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical
    )(x, x[:, ::-1] * 4), WHOLE),
    "casts": (each(lambda x: x.astype("int32"), lambda x: x.astype("float16") * Y[0]), X),
    "moves": (each(
        jnp.transpose, jnp.ravel, jnp.flip, lambda x: x[1:, ::2], lambda x: jnp.stack([x, -x], 1),
        lambda x: jnp.tile(x, (2, 1, 2)), lambda x: jnp.roll(x, 1, 2), lambda x: x[:, -1],
        lambda x: jnp.pad(x, [(0, 0), (1, 2), (2, 1)], "reflect"), lambda x: jnp.repeat(x, 2, 1),
        lambda x: lax.pad(x, 7.0, [(1, 0, 0), (-1, 2, 1), (2, -1, 2)]), jnp.triu,
    ), CUBE),
    "reductions": (each(
        jnp.sum, jnp.prod, jnp.var, lambda x: x.max(0), lambda x: x.min((0, 2)),
        lambda x: (x > 0).any(1), lambda x: (x > -2).all(2), lambda x: jnp.round(x).argmax(1),
        lambda x: jnp.round(x).argmin(0), lambda x: x.sum(1, initial=5.0),
    ), CUBE),
    "running": (each(
        lambda x: x.cumsum(0), lambda x: x.cumprod(1), lambda x: lax.cummax(x, 0, reverse=True)
    ), X),
    "order": (each(
        jnp.sort, lambda x: jnp.argsort(x, 0), lambda x: lax.top_k(x, 2),
        lambda x: jnp.argsort(x, descending=True), lambda x: jnp.lexsort((x[:, 0], x[:, 1])),
    ), np.round(X)),
    "products": (each(
        lambda x: x @ KERNEL[0, 0], lambda x: jnp.einsum("bik,bjk->bji", x, x),
        lambda x: jnp.einsum("bij,bik->kj", x, x), lambda x: jnp.outer(x[0, 0], x[:, 0, 0]),
    ), CUBE),
    "convolutions": (each(
        conv, lambda x: conv(x, strides=(2, 3)), lambda x: conv(x, padding=[(-1, 2), (0, 1)]),
        lambda x: conv(x, rhs_dilation=(2, 1)), lambda x: conv(x, DEPTHWISE, feature_group_count=4),
        lambda x: lax.conv_transpose(x, KERNEL, (2, 3), "SAME"),
        lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "VALID", rhs_dilation=(2, 1)),
        lambda x: conv(
            x, KERNEL[:, :, :2], (1, 1), [(2, 1), (1, 1)], lhs_dilation=(2, 2),
            feature_group_count=2,
        ),
        lambda x: conv(x, strides=(2, 1), padding=[(4, 0), (0, 0)], lhs_dilation=(2, 2)),
        lambda x: lax.conv(x[..., 0], sample((2, 7, 3)), (1,), "VALID"),
    ), IMAGE),
    "windows": (each(
        lambda x: window(x, -np.inf, lax.max), lambda x: window(x, 0.0, lax.add),
        lambda x: window(x, np.inf, lax.min), lambda x: window(x, 0.0, lax.add, (1, 2, 2, 2)),
        lambda x: window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
        lambda x: window(x, -np.inf, lax.max, window_dilation=(1, 2, 1, 1)),
        lambda x: window(x, 0.0, lax.add, padding="VALID", base_dilation=(1, 2, 1, 1)),
    ), IMAGE),
    "gathers": (lambda x, i: [
        x[i], x[:, i], x[i, :, i], x.at[i].get(mode="fill", fill_value=9),
        jnp.take(x, i, 2, mode="clip"),
        jnp.take_along_axis(x, jnp.abs(i)[:, None, None] % 3, 1), nn.one_hot(i, 4),
        jax.vmap(lambda row, at: lax.dynamic_slice(row, (at, 1), (2, 2)))(x, i),
        lax.dynamic_slice(x, (i[0], i[3], 0), (1, 2, 3)),
    ], CUBE, PLACES),
    "scatters": (lambda x, i: [
        x.at[i].add(1.0), x.at[:, i].max(0.5), x.at[i, :, i].multiply(2.0), x.at[1:3, 0].set(7.0),
        x.at[i[:2]].set(x[:2]), lax.dynamic_update_slice(x, -x[:1, :2], (i[0], i[3], 0)),
        jax.vmap(lambda row, at: row.at[at].min(0.0))(x, i), jax.ops.segment_sum(x, i, 4),
    ], CUBE, PLACES),
    "control": (lambda x, i: [
        lax.cond(i[0] > 0, lambda: x + 1, lambda: -x), scan(x),
        lax.switch(i[3], [jnp.sin, jnp.cos, lambda y: y * x], x),
        lax.while_loop(lambda y: jnp.abs(y).sum() < 500, lambda y: y * 2 + x, x),
    ], X, PLACES),
    "spectra": (each(
        lambda x: jnp.abs(jnp.fft.rfft(x)), lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2),
        lambda x: jnp.fft.fft2(x)[:, 1:].imag,
    ), CUBE),
}  # fmt: skip
FIXED = {
    "resize": (lambda x: [jax.image.resize(x, (5, 9, 4, 4), how) for how in RESIZES], IMAGE),
    "own reducer": (lambda x: lax.reduce(x, 0.0, lambda a, c: a + c + a * c, [0]), X / 4),
    "bfloat16": (lambda x: x + jnp.asarray(Y, jnp.bfloat16), X),
    "bools": (lambda x: jnp.where(Y > 0, x, 0), X),
    "a key's numbers": (lambda seed: jax.random.normal(jax.random.key(seed[0]), (7,)), PLACES),
    "gradient": (jax.grad(lambda x: jnp.tanh(conv(x, strides=(2, 2))).sum()), IMAGE / 9),
}  # fmt: skip


def exported(function, inputs, is_open=False, **how):
    (batch,) = export.symbolic_shape("n", constraints=["n >= 3"])
    shapes = [(batch, *x.shape[1:]) if is_open else x.shape for x in inputs]
    specs = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, inputs)]
    return export.export(jax.jit(function), **how)(*specs)


def assert_like_jax(source, function, inputs):
    want = jax.tree_util.tree_leaves(jax.jit(function)(*inputs))
    graph = mn.load(source)
    for to in ("tflite", "onnx"):
        assert_close(RUN[to](bytes(mn.convert(graph, to=to)), inputs), want)


@pytest.mark.parametrize(
    ("name", "is_open"),
    [*[(n, o) for n in OPEN for o in (False, True)], *[(n, False) for n in FIXED]],
)
def test_ops(name, is_open):
    function, *inputs = (OPEN | FIXED)[name]
    assert_like_jax(exported(function, inputs, is_open), function, inputs)


def weights(*shape):
    return sample(shape, low=-0.4, high=0.4, seed=sum(shape))


def convolutional(x):
    x = nn.relu(conv(x, strides=(2, 2)) + weights(6))
    return nn.softmax(window(x, -np.inf, lax.max).mean((1, 2)) @ weights(6, 3) + weights(3))


def transformer(ids):
    x = jnp.asarray(weights(20, 8))[ids]
    y = nn.standardize(x) * weights(8)
    query, key, value = (jnp.einsum("btd,dhk->bthk", y, weights(8, 2, 4) * n) for n in (1, 2, 3))
    y = nn.dot_product_attention(query, key, value, is_causal=True)
    x = x + jnp.einsum("bthk,hkd->btd", y, weights(2, 4, 8))
    return x + nn.gelu(x @ weights(8, 16)) @ weights(16, 8)


NETWORKS = {"convolutional": (convolutional, IMAGE), "transformer": (transformer, np.abs(WHOLE))}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_saved_model_from_jax2tf(name, tmp_path):
    function, x = NETWORKS[name]
    call = jax2tf.convert(
        function, with_gradient=False, polymorphic_shapes=["b, ..."],
        native_serialization_platforms=["cuda", "cpu"],
    )  # fmt: skip
    module, spec = tf.Module(), tf.TensorSpec([None, *x.shape[1:]], x.dtype)
    module.f = tf.function(call, input_signature=[spec], autograph=False)
    tf.saved_model.save(module, tmp_path)
    for rows in x, x[:1]:
        assert_like_jax(tmp_path, function, [rows])


def test_layers_become_their_kernels():
    names = op_names(mn.convert(exported(convolutional, [IMAGE])).graph)
    assert names == ["CONV_2D", "MAX_POOL_2D", "MEAN", "FULLY_CONNECTED", "SOFTMAX"]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("function", "names"),
    [
        (nn.sigmoid, ["LOGISTIC"]),
        (nn.log_softmax, ["LOG_SOFTMAX"]),
        (lambda x: nn.gelu(x, approximate=False), ["GELU"]),
        (lambda x: 1 / (2 + jnp.exp(-x)), ["NEG", "EXP", "ADD", "DIV"]),
    ],
)
def test_a_function_that_is_spelt_out_has_its_kernel(function, names, is_open):
    assert op_names(mn.convert(exported(function, [X], is_open)).graph) == names


def test_names_unused_inputs_and_verify():
    def function(unused, batch, *, scale):
        return {"sum": batch["x"] * scale + batch["y"], "pair": (batch["x"] * 2, -batch["y"])}

    program = export.export(jax.jit(function))(X, {"x": X, "y": Y}, scale=np.float32(2))
    result = mn.convert(program, to="onnx")
    assert result.graph.input_names == ("input_0", "x", "y", "scale")
    assert result.graph.output_names == ("pair", "pair_1", "sum")
    report = result.verify()
    assert (report.verdict, report.reference) == ("match", "JAX")


def test_bytecode_and_text():
    program = exported(convolutional, [IMAGE])
    for data in program.mlir_module_serialized, program.mlir_module().encode():
        assert_like_jax(data, convolutional, [IMAGE])
        with pytest.raises(mn.InvalidModel, match="cannot be parsed"):
            mn.load(data[: len(data) // 2])


def test_a_call_into_lapack_is_refused():
    with pytest.raises(mn.Unsupported, match=r"lapack_\w+ at node"):
        mn.convert(exported(jnp.linalg.inv, [X[:4]]))


def test_variables_that_are_assigned_their_own_values_are_no_state(tmp_path):
    """This is how Keras on JAX exports its statistics, under two signatures."""
    module, spec = tf.Module(), [tf.TensorSpec(X.shape, name="x")]
    module.mean = tf.Variable(Y[0])
    step = jax2tf.convert(lambda mean, x: (x - mean, mean), with_gradient=False)

    def serve(x):
        y, mean = step(module.mean, x)
        module.mean.assign(mean)
        return y

    functions = {
        key: tf.function(serve, spec, autograph=False) for key in ("serve", "serving_default")
    }
    tf.saved_model.save(module, tmp_path, functions)
    assert_like_jax(tmp_path, lambda x: x - Y[0], [X])
    functions["reset"] = tf.function(module.mean.assign, [tf.TensorSpec([4])], autograph=False)
    tf.saved_model.save(module, tmp_path, functions)
    assert len(mn.load(tmp_path).state) == 1
