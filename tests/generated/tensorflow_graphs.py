"""Random GraphDefs. TensorFlow runs each op as it is added, which gives the expected values."""

import numpy as np
import tensorflow as tf

from tests.generated.grower import Grower, Misfit, Tensor


def ints(values):
    return np.array(values, np.int32)


class TensorFlowGrower(Grower):
    def __init__(self, seed):
        super().__init__(seed)
        self.graph = tf.Graph()
        with self.graph.as_default():
            for x in self.inputs:
                shape = [None if axis in self.open_axes else n for axis, n in enumerate(x.shape)]
                tf.compat.v1.placeholder(x.array.dtype, shape, x.name)

    def add_node(self, op, operands, outputs, attrs):
        def call(read):
            made = op(
                *[read(x) if isinstance(x, Tensor) else tf.constant(x) for x in operands], **attrs
            )
            return tf.nest.flatten(made)[:outputs]

        try:
            arrays = [np.asarray(y) for y in call(lambda x: tf.constant(x.array))]
            with self.graph.as_default():
                made = call(
                    lambda x: self.graph.get_tensor_by_name(
                        x.name if ":" in x.name else f"{x.name}:0"
                    )
                )
        except (tf.errors.OpError, ValueError, TypeError):
            raise Misfit from None
        return zip([y.name.removesuffix(":0") for y in made], arrays)

    def model(self):
        return self.graph.as_graph_def().SerializeToString(deterministic=True)

    def window(self, x):
        self.need(2 < x.rank < 6)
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
        weights = self.data([*kernel, x.shape[-1], self.between(1, 4)]) / 3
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
        weights, shape = self.data([*kernel, 2, x.shape[-1]]) / 3, [x.shape[0], *sizes, 2]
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
        return self.op(divide, x, np.array(self.pick([2, -2, 3]), x.array.dtype))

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
        axis, other = self.axis(x), self.partner(x, lambda y: y.shape == x.shape)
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
