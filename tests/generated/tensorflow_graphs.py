"""Random GraphDefs. TensorFlow runs each op as it is added, which gives the expected values."""

import numpy as np
import tensorflow as tf

from tests.generated.grower import FEEDS, FLOAT16_TOLERANCE, Grower, Misfit, Tensor


def ints(values):
    return np.array(values, np.int32)


class TensorFlowGrower(Grower):
    def __init__(self, seed):
        super().__init__(seed)
        self.graph, self.constants = tf.Graph(), {}
        with self.graph.as_default():
            for x in self.inputs:
                shape = [None if axis in x.open_axes else n for axis, n in enumerate(x.shape)]
                tf.compat.v1.placeholder(x.dtype, shape, x.name)

    def _in_graph(self, x):
        """One Const node for each array, however many nodes read it."""
        if isinstance(x, Tensor):
            return self.graph.get_tensor_by_name(x.name if ":" in x.name else f"{x.name}:0")
        if id(x) not in self.constants:
            self.constants[id(x)] = x, tf.constant(x)
        return self.constants[id(x)][1]

    def add_node(self, op, operands, outputs, attrs):
        def call(read):
            return tf.nest.flatten(op(*map(read, operands), **attrs))[:outputs]

        def run(feed):
            made = call(lambda x: tf.constant(x.arrays[feed] if isinstance(x, Tensor) else x))
            return list(map(np.asarray, made))

        try:
            runs = list(map(run, range(FEEDS)))
            with self.graph.as_default():
                made = call(self._in_graph)
        except (tf.errors.OpError, ValueError, TypeError):
            raise Misfit from None
        return zip([y.name.removesuffix(":0") for y in made], zip(*runs))

    def model(self):
        return self.graph.as_graph_def().SerializeToString(deterministic=True)

    def window(self, x):
        self.need(2 < x.rank < 6 and x.rank - 1 not in x.open_axes)
        kernel = [self.between(1, min(3, size)) for size in x.shape[1:-1]]
        return kernel, [self.pick([1, 1, 2, 3]) for _ in kernel], self.pick(["SAME", "VALID"])

    def on_float_conv(self, x):
        kernel, strides, padding = self.window(x)
        dilations = [
            self.between(1, 2) if max(strides) == 1 and padding == "SAME" else 1 for _ in kernel
        ]
        if x.rank == 4 and self.rng.random() < 0.3:
            weights = self.data([*kernel, x.shape[-1], self.between(1, 2)])
            strides = [1, strides[0], strides[0], 1]
            return self.op(
                tf.nn.depthwise_conv2d,
                x,
                weights,
                strides=strides,
                padding=padding,
                dilations=dilations,
            )
        weights = self.weights([*kernel, x.shape[-1], self.between(1, 4)])
        return self.op(
            tf.nn.convolution, x, weights, strides=strides, padding=padding, dilations=dilations
        )

    on_float_conv_again = on_float_conv

    def on_float_deconv(self, x):
        kernel, strides, padding = self.window(x)
        axes = zip(x.shape[1:], kernel, strides)
        sizes = [
            (n - 1) * s + (1 if padding == "SAME" else k) + self.between(0, s - 1)
            for n, k, s in axes
        ]
        weights, shape = self.weights([*kernel, 2, x.shape[-1]]), [x.shape[0], *sizes, 2]
        return self.op(
            tf.nn.conv_transpose, x, weights, output_shape=shape, strides=strides, padding=padding
        )

    def on_float_pool(self, x):
        kernel, strides, padding = self.window(x)
        pool = self.pick([tf.nn.max_pool, tf.nn.avg_pool])
        return self.op(pool, x, ksize=[1, *kernel, 1], strides=[1, *strides, 1], padding=padding)

    def on_float_norm(self, x):
        scale, offset, mean = (self.data(x.shape[-1:]) for _ in range(3))
        if x.rank == 4 and self.flip():
            fused = tf.compat.v1.nn.fused_batch_norm
            return self.op(fused, x, scale, offset, mean, np.abs(mean) + 0.5, is_training=False)
        if self.flip():
            return self.op(tf.nn.bias_add, x, offset)
        moments = self.op(tf.nn.moments, x, axes=self.axes(x), keepdims=True, outputs=2)
        return self.op(tf.nn.batch_normalization, x, *moments, offset, scale, variance_epsilon=0.1)

    def on_float_resize(self, x):
        self.need(x.rank == 4)
        resize = self.pick(
            [tf.compat.v1.image.resize_bilinear, tf.compat.v1.image.resize_nearest_neighbor]
        )
        flags = self.pick([{}, {"align_corners": True}, {"half_pixel_centers": True}])
        return self.op(resize, x, ints([self.between(1, 9), self.between(1, 9)]), **flags)

    def on_float_resize_to_an_input(self, x):
        self.need(x.rank == 4)
        method = self.pick(["bilinear", "nearest", "bicubic", "area"])
        return self.op(
            lambda x, y: tf.image.resize(x, tf.shape(y)[1:3], method), x, self.other_input(x)
        )

    def on_float_clip_by_norm(self, x):
        """A row of zeros passes through infinity, and comes out as zeros."""
        inverse_root = self.pick([tf.math.rsqrt, lambda x: 1 / tf.sqrt(x)])
        total = self.op(lambda x, axis: tf.reduce_sum(x * x, axis, True), x, axis=self.axis(x))
        return self.op(lambda x, total: x * tf.minimum(inverse_root(total), 1), x, total)

    def on_float_in_float16(self, x):
        """Raw samples are scaled down before a layer, whose own weights are small too."""

        def layer(x, weights):
            samples = tf.cast(tf.tanh(x) * 8000, "float16")
            return tf.cast(tf.matmul(samples / 32768, weights), "float32") * 200

        self.need(x.rank > 1 and x.shape[-1] < 8)
        weights = self.data([x.shape[-1], 3], "float16", -0.01, 0.01)
        return self.leaf(self.op(layer, x, weights), FLOAT16_TOLERANCE)

    def on_float_shared_layer(self, x):
        """Each use of the weights is followed by a scale of its own."""
        weights = self.weights([x.shape[-1]] * 2)
        for _ in range(self.between(2, 3)):
            x = self.op(lambda x, w, scale: tf.tanh(x @ w * scale), x, weights, self.data([]))
        return x

    def on_float_growing_loop(self, x):
        """As in decoding: the loop appends to a prompt, and then the prompt is cut off."""

        def decode(x, turns):
            prompt = x[-2:]
            _, grown = tf.while_loop(
                lambda i, _: i < turns,
                lambda i, so_far: [i + 1, tf.concat([so_far, tf.cos(so_far[-1:])], 0)],
                [0, prompt],
                [tf.TensorShape([]), tf.TensorShape([None, *prompt.shape[1:]])],
            )
            return grown[tf.shape(prompt)[0] :], tf.shape(grown) - tf.shape(prompt)

        new, added = self.op(decode, x, turns=self.between(1, 3), outputs=2)
        self.leaf(added)
        return new

    def on_any_size_arithmetic(self, x):
        """The rate is so large that small sizes overflow int32, as long recordings would."""
        rate = np.int64(self.between(2**29, 2**31 - 1))
        return self.leaf(self.op(lambda x, rate: tf.shape(x, "int64") * rate // 16000, x, rate))

    def on_float_blocks(self, x):
        self.need(x.rank == 4)
        return self.op(
            self.pick([tf.nn.depth_to_space, tf.nn.space_to_depth]), x, block_size=2, exact=True
        )

    def on_float_activation(self, x):
        names = "relu relu relu6 tanh sigmoid leaky_relu elu selu softplus softsign gelu silu"
        others = [tf.abs, tf.negative, tf.square, tf.math.erf, tf.cos, tf.stop_gradient]
        return self.op(self.pick([getattr(tf.nn, name) for name in names.split()] + others), x)

    on_float_activation_again = on_float_activation

    def on_float_arithmetic(self, x):
        if self.rng.random() < 0.15:
            return self.op(tf.divide, x, self.broadcasting(x, 0.5))
        ops = [tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum, tf.math.squared_difference]
        return self.op(self.pick(ops), *self.operands(x))

    on_float_arithmetic_again = on_float_arithmetic_once_more = on_float_arithmetic

    def on_float_matmul(self, x):
        weights = self.data([x.shape[-1], self.between(1, 4)])
        if self.flip():
            return self.op(tf.tensordot, x, weights, axes=1)
        if self.flip():
            return self.op(lambda a, b: tf.einsum("...ab,bc->...ca", a, b), x, weights)
        return self.op(
            tf.matmul, x, self.partner(x), transpose_a=self.flip(), transpose_b=self.flip()
        )

    def on_float_softmax(self, x):
        return self.op(self.pick([tf.nn.softmax, tf.nn.log_softmax]), x, axis=self.axis(x))

    def on_float_reduce(self, x):
        reduce = self.pick([tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min])
        return self.op(reduce, x, axis=self.axes(x), keepdims=self.flip())

    on_int_reduce = on_float_reduce

    def on_float_step(self, x):
        if self.flip():
            return self.op(
                self.pick([tf.floor, tf.math.ceil, tf.round, tf.sign]), x, exact="needed"
            )
        return self.op(self.pick([tf.argmax, tf.argmin]), x, axis=self.axis(x), exact="needed")

    def on_float_cumsum(self, x):
        return self.op(tf.cumsum, x, axis=self.axis(x), exclusive=self.flip(), reverse=self.flip())

    def on_int_arithmetic(self, x):
        if self.flip():
            return self.op(
                self.pick([tf.add, tf.subtract, tf.multiply, tf.maximum]), *self.operands(x)
            )
        divide = self.pick([tf.math.floordiv, tf.math.floormod, tf.truncatediv, tf.truncatemod])
        return self.op(divide, x, np.array(self.pick([2, -2, 3]), x.dtype))

    def on_bool_logic(self, x):
        if self.flip():
            return self.op(self.pick([tf.logical_and, tf.logical_or]), *self.operands(x))
        return self.op(tf.where, x, self.inputs[0], np.float32(0.25), exact=True)

    def on_any_compare(self, x):
        return self.op(
            self.pick([tf.less, tf.equal, tf.greater_equal]), *self.operands(x), exact="needed"
        )

    def on_any_cast(self, x):
        return self.op(
            tf.cast,
            x,
            dtype=self.pick(["float32", "float32", "int32", "int64", "bool"]),
            exact="needed",
        )

    def on_any_transpose(self, x):
        return self.op(tf.transpose, x, perm=self.rng.sample(range(x.rank), x.rank), exact=True)

    def on_any_reshape(self, x):
        if self.flip():
            return self.op(tf.reshape, x, ints(self.new_shape(x)), exact=True)
        if self.flip():
            return self.op(lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), x, exact=True)
        return self.op(self.pick([tf.squeeze, tf.expand_dims]), x, axis=self.axis(x), exact=True)

    def on_any_slice(self, x):
        def entry():
            ends = (self.pick([None, None, self.between(-4, 4)]) for _ in range(2))
            return self.pick(
                [slice(*ends, self.pick([1, 1, 2, -1, -2]))] * 3 + [None, self.between(-1, 0)]
            )

        index = [entry() for _ in range(self.between(1, x.rank))]
        index.insert(self.between(0, len(index)), ...)
        return self.op(lambda x: x[tuple(index)], x, exact=True)

    def on_any_pad(self, x):
        pads = [[min(self.pick([0, 0, 1, 2]), size - 1) for _ in range(2)] for size in x.shape]
        mode = self.pick(["CONSTANT", "CONSTANT", "REFLECT", "SYMMETRIC"])
        return self.op(tf.pad, x, ints(pads), mode=mode, exact=True)

    def on_any_join(self, x):
        axis, other = self.axis(x), self.partner(x, lambda y: y.shapes == x.shapes)
        if self.rng.random() < 0.3:
            return self.op(
                tf.split,
                x,
                num_or_size_splits=self.pick([2, [1, -1]]),
                axis=axis,
                outputs=2,
                exact=True,
            )
        join = self.pick([tf.concat, tf.concat, tf.stack])
        return self.op(lambda *parts: join(parts, axis), x, other, exact=True)

    def on_any_gather(self, x):
        axis = self.axis(x)
        indices = self.data(self.pick([[], [3], [2, 2]]), "int32", 0, x.shape[axis] - 1)
        return self.op(tf.gather, x, indices, axis=axis, exact=True)

    def on_any_repeat(self, x):
        if self.flip():
            return self.op(tf.reverse, x, ints(self.axes(x)), exact=True)
        return self.op(tf.tile, x, ints([self.pick([1, 1, 2]) for _ in x.shape]), exact=True)
