"""Random ONNX models. onnxruntime runs each node as it is added, for the expected values."""

import numpy as np
from onnx import helper, numpy_helper, parser

from tests.generated.grower import FEEDS, FLOAT16_TOLERANCE, Grower, Misfit, Tensor
from tests.support import onnx_runner

_GROWING_BODY = """{name}_body (int64 {name}_turn, bool {name}_go, float[?] {name}_so_far)
    => (bool {name}_again, float[?] {name}_longer) {{
    {name}_again = Identity({name}_go)
    {name}_last = ReduceMax({name}_so_far)
    {name}_new = Cos({name}_last)
    {name}_longer = Concat<axis = 0>({name}_so_far, {name}_new)
}}"""


def _info(x, label="d{}"):
    """An empty label leaves the open sizes unnamed."""
    sizes = enumerate(x.shape)
    shape = [(label.format(axis) or None) if axis in x.open_axes else n for axis, n in sizes]
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def ints(*values):
    return np.array(values, np.int64)


class OnnxGrower(Grower):
    def __init__(self, seed):
        super().__init__(seed)
        self.opset, self.nodes, self.constants = self.pick([13, 17, 18, 21]), [], {}

    def _model(self, nodes, inputs, outputs, weights):
        graph = helper.make_graph(nodes, "generated", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()

    def _constant(self, array):
        """One initializer for each array, however many nodes read it."""
        if id(array) not in self.constants:
            tensor = numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}")
            self.constants[id(array)] = array, tensor
        return self.constants[id(array)][1]

    def add_node(self, op, operands, outputs, attrs):
        name = f"n{len(self.nodes)}"
        given = [x if x is None or isinstance(x, Tensor) else self._constant(x) for x in operands]
        distinct = {x.name: x for x in given if x is not None}.values()
        fed = [x for x in distinct if isinstance(x, Tensor)]
        weights = [x for x in distinct if not isinstance(x, Tensor)]
        names = ["" if x is None else x.name for x in given]
        node = helper.make_node(op, names, [f"{name}_{i}" for i in range(outputs)], name, **attrs)
        results = list(map(helper.make_empty_tensor_value_info, node.output))
        try:
            run = onnx_runner(self._model([node], [_info(x, "") for x in fed], results, weights))
            runs = [run([x.arrays[feed] for x in fed]) for feed in range(FEEDS)]
        except Exception:
            raise Misfit from None
        self.nodes.append(node)
        return zip(node.output, zip(*runs))

    def model(self):
        outputs = [helper.make_empty_tensor_value_info(y.name) for y in self.outputs]
        weights = [tensor for _, tensor in self.constants.values()]
        return self._model(self.nodes, list(map(_info, self.inputs)), outputs, weights)

    def window(self, x):
        self.need(2 < x.rank < 6 and 1 not in x.open_axes)
        count = x.rank - 2
        attrs = {
            "kernel_shape": [self.between(1, min(3, size)) for size in x.shape[2:]],
            "strides": [self.pick([1, 1, 2, 3]) for _ in range(count)],
        }
        if self.rng.random() < 0.3:
            attrs["strides"] = list(map(min, attrs["strides"], attrs["kernel_shape"]))
            return attrs | {"auto_pad": self.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}
        return attrs | {"pads": [self.between(0, k - 1) for k in attrs["kernel_shape"] * 2]}

    def on_float_conv(self, x):
        attrs, channels = self.window(x), x.shape[1]
        groups = self.pick([n for n in (1, 1, 2, channels) if channels % n == 0])
        each = self.between(1, 3)
        if "pads" in attrs and self.flip():
            attrs["dilations"] = [self.between(1, 2) for _ in attrs["strides"]]
        bias = [self.data([groups * each])] * self.flip()
        if self.rng.random() < 0.3:
            if "pads" in attrs:
                attrs["output_padding"] = [self.between(0, s - 1) for s in attrs["strides"]]
            weights = self.weights([channels, each, *attrs["kernel_shape"]])
            return self.op("ConvTranspose", x, weights, *bias, group=groups, **attrs)
        weights = self.weights([groups * each, channels // groups, *attrs["kernel_shape"]])
        return self.op("Conv", x, weights, *bias, group=groups, **attrs)

    on_float_conv_again = on_float_conv_once_more = on_float_conv

    def on_float_pool(self, x):
        attrs = self.window(x)
        if "pads" in attrs:
            attrs["ceil_mode"] = int(self.rng.random() < 0.2)
        if self.flip():
            return self.op("MaxPool", x, exact=True, **attrs)
        return self.op("AveragePool", x, count_include_pad=self.between(0, 1), **attrs)

    def on_float_norm(self, x):
        self.need(x.rank > 2)
        scale, offset, mean = (self.data(x.shape[1:2]) for _ in range(3))
        if self.flip():
            return self.op("BatchNormalization", x, scale, offset, mean, np.abs(mean) + 0.5)
        if self.flip():
            return self.op("InstanceNormalization", x, scale, offset, epsilon=0.1)
        axis = self.axis(x)
        return self.op("LayerNormalization", x, self.data(x.shape[axis:]), axis=axis, epsilon=0.1)

    def _resize(self, x, scales, sizes):
        how = self.pick(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
        mode = "linear" if how == "align_corners" else self.pick(["nearest", "linear"])
        return self.op(
            "Resize", x, None, scales, sizes, mode=mode, coordinate_transformation_mode=how
        )

    def on_float_resize(self, x):
        self.need(x.rank == 4 and min(x.open_axes, default=2) > 1)
        sizes = ints(*x.shape[:2], self.pick([1, 2, 4, 8]), self.pick([2, 4, 8]))
        return self._resize(x, None, sizes)

    def on_float_resize_by_fraction(self, x):
        self.need(x.rank > 1)
        image = x if x.rank == 4 else self.op("Flatten", x, axis=x.rank - 1, exact=True)
        scales = [1] * (image.rank - 2) + [self.pick([1, 1.1, 1.1, 1.5, 0.7]) for _ in range(2)]
        return self._resize(image, np.float32(scales), None)

    def on_float_resize_to_an_input(self, x):
        """As a mask is resized to its image."""
        x = self.pick([x, self.inputs[0]])
        self.need(x.rank in (2, 3, 4))
        own, other = (self.op("Shape", y) for y in (x, self.other_input(x)))
        front = self.op("Slice", own, ints(0), ints(-2))
        back = self.op("Slice", other, ints(-2), ints(x.rank))
        return self._resize(x, None, self.op("Concat", front, back, axis=0))

    def on_float_clip_by_norm(self, x):
        """A row of zeros passes through infinity, and comes out as zeros."""
        total = self.op("ReduceSum", self.op("Mul", x, x), ints(self.axis(x)))
        inverse = self.op("Reciprocal", self.op("Sqrt", total))
        return self.op("Mul", x, self.op("Min", inverse, np.float32(1)))

    def on_float_in_float16(self, x):
        """Raw samples are scaled down before a layer, whose own weights are small too."""
        self.need(x.rank > 1 and x.rank - 1 not in x.open_axes and x.shape[-1] < 8)
        samples = self.op("Cast", self.op("Mul", self.op("Tanh", x), np.float32(8000)), to=10)
        weights = self.data([x.shape[-1], 3], "float16", -0.01, 0.01)
        y = self.op("MatMul", self.op("Div", samples, np.float16(32768)), weights)
        return self.leaf(
            self.op("Mul", self.op("Cast", y, to=1), np.float32(200)), FLOAT16_TOLERANCE
        )

    def on_float_phase(self, x):
        """Most bins of a steady signal hold only rounding noise, so all that can be compared of
        their phase is that it is finite."""
        levels = self.op("Slice", self.op("Reshape", x, ints(-1, 1)), ints(0), ints(3))
        signal = self.op("Add", levels, np.full(25, 0.37, "float32"))
        window = np.hanning(21)[:20].astype("float32")
        spectrum = self.op("STFT", signal, np.int64(5), window, np.int64(20))
        real, imag = (self.op("Gather", spectrum, np.int64(part), axis=3) for part in (0, 1))
        phase = self.op("Atan", self.op("Div", imag, real))
        return self.leaf(self.op("Mul", phase, np.float32(0)))

    def on_float_shared_layer(self, x):
        """Each use of the weights is followed by a scale of its own."""
        weights = self.weights([x.shape[-1]] * 2)
        for _ in range(self.between(2, 3)):
            x = self.op("Tanh", self.op("Mul", self.op("MatMul", x, weights), self.data([])))
        return x

    def on_float_growing_loop(self, x):
        """As in decoding: the loop appends to a prompt, and then the prompt is cut off."""
        prompt = self.op("Slice", self.op("Reshape", x, ints(-1)), ints(-4), ints(2**40))
        body = parser.parse_graph(_GROWING_BODY.format(name=f"n{len(self.nodes)}"))
        grown = self.op("Loop", np.int64(self.between(1, 3)), np.bool_(True), prompt, body=body)
        added = self.op("Sub", self.op("Shape", grown), self.op("Shape", prompt))
        self.leaf(added)
        return self.op("Slice", grown, self.op("Shape", prompt), ints(2**40))

    def on_any_size_arithmetic(self, x):
        """The rates are so large that small sizes overflow int32, as long recordings would."""
        product = self.op("Mul", self.op("Shape", x), ints(self.between(2**29, 2**31 - 1)))
        return self.leaf(self.op(self.pick(["Div", "Div", "Mod"]), product, ints(16000)))

    def on_any_size_difference(self, x):
        x = self.pick([x, self.inputs[0]])
        return self.leaf(self.op("Sub", *(self.op("Shape", y) for y in (x, self.other_input(x)))))

    def on_float_blocks(self, x):
        if self.flip():
            return self.op("SpaceToDepth", x, blocksize=2, exact=True)
        return self.op("DepthToSpace", x, blocksize=2, mode=self.pick(["DCR", "CRD"]), exact=True)

    def on_float_activation(self, x):
        names = "Relu Relu Relu Tanh Sigmoid LeakyRelu Elu Selu Softplus Softsign HardSigmoid"
        return self.op(
            self.pick([*names.split(), "HardSwish", "Erf", "Sin", "Abs", "Neg", "Atan"]), x
        )

    def on_float_clip(self, x):
        bounds = self.pick([(0, 6), (-1, 1), (0.5, 2)])
        return self.op("Clip", x, *map(np.float32, bounds), exact=True)

    def on_float_arithmetic(self, x):
        if self.rng.random() < 0.25:
            return self.op(self.pick(["Div", "PRelu"]), x, self.broadcasting(x, 0.5))
        return self.op(self.pick(["Add", "Sub", "Mul", "Max", "Min"]), *self.operands(x))

    on_float_arithmetic_again = on_float_arithmetic_once_more = on_float_arithmetic

    def on_float_matmul(self, x):
        if x.rank == 2 and self.flip():
            flip = self.between(0, 1)
            weights = self.data([x.shape[1], 3][:: 1 - 2 * flip])
            return self.op("Gemm", x, weights, self.data([3]), transB=flip, alpha=0.5, beta=2.0)
        other = self.partner(x, lambda y: y.shape[-2:][0] == x.shape[-1])
        return self.op(
            "MatMul", x, other if self.flip() else self.data([x.shape[-1], self.between(1, 4)])
        )

    def on_float_softmax(self, x):
        return self.op(self.pick(["Softmax", "LogSoftmax"]), x, axis=self.axis(x))

    def on_float_reduce(self, x):
        name, keep = self.pick(["Sum", "Mean", "Max", "Min", "L1"]), self.between(0, 1)
        if name == "Sum" or self.opset >= 18:
            return self.op(f"Reduce{name}", x, ints(*self.axes(x)), keepdims=keep)
        return self.op(f"Reduce{name}", x, axes=self.axes(x), keepdims=keep)

    def on_float_step(self, x):
        if self.flip():
            return self.op(self.pick(["Floor", "Ceil", "Round", "Sign"]), x, exact="needed")
        name, last = self.pick(["ArgMax", "ArgMin"]), self.between(0, 1)
        return self.op(name, x, axis=self.axis(x), select_last_index=last, exact="needed")

    def on_float_cumsum(self, x):
        flags = {"exclusive": self.between(0, 1), "reverse": self.between(0, 1)}
        return self.op("CumSum", x, np.int64(self.axis(x)), **flags)

    def on_int_arithmetic(self, x):
        if self.flip():
            return self.op(self.pick(["Add", "Sub", "Mul", "Max"]), *self.operands(x))
        return self.op(self.pick(["Div", "Mod"]), x, np.array(self.pick([2, -2, 3]), x.dtype))

    def on_bool_logic(self, x):
        if self.flip():
            return self.op(self.pick(["And", "Or", "Xor"]), *self.operands(x))
        return self.op("Where", x, self.inputs[0], np.float32(0.25), exact=True)

    def on_any_compare(self, x):
        return self.op(
            self.pick(["Less", "Equal", "GreaterOrEqual"]), *self.operands(x), exact="needed"
        )

    def on_any_cast(self, x):
        return self.op("Cast", x, to=self.pick([1, 1, 6, 7, 9]), exact="needed")

    def on_any_transpose(self, x):
        return self.op("Transpose", x, perm=self.rng.sample(range(x.rank), x.rank), exact=True)

    def on_any_reshape(self, x):
        if self.flip():
            return self.op("Reshape", x, ints(*self.new_shape(x)), exact=True)
        if self.flip():
            first = self.op("Gather", self.op("Shape", x), ints(0), exact=True)
            return self.op("Reshape", x, self.op("Concat", first, ints(-1), axis=0), exact=True)
        return self.op(self.pick(["Squeeze", "Unsqueeze"]), x, ints(self.axis(x)), exact=True)

    def on_any_slice(self, x):
        bounds = (
            self.between(-4, 3),
            self.pick([-99, -1, 0, 2, 4, 2**63 - 1]),
            self.axis(x),
            self.pick([1, 1, 2, -1, -2]),
        )
        return self.op("Slice", x, *map(ints, bounds), exact=True)

    def on_any_pad(self, x):
        mode = self.pick(["constant", "constant", "reflect", "edge"])
        pads = [min(self.pick([0, 0, 1, 2]), size - 1) for size in x.shape * 2]
        return self.op("Pad", x, ints(*pads), mode=mode, exact=True)

    def on_any_join(self, x):
        axis = self.axis(x)
        if self.flip() and x.shape[axis] > 1:
            return self.op("Split", x, ints(1, x.shape[axis] - 1), axis=axis, outputs=2, exact=True)
        return self.op(
            "Concat", x, self.partner(x, lambda y: y.shapes == x.shapes), axis=axis, exact=True
        )

    def on_any_gather(self, x):
        axis = self.axis(x)
        name = self.pick(["Gather", "Gather", "GatherElements"])
        shape = self.pick([[], [3], [2, 2]]) if name == "Gather" else x.shape
        indices = self.data(shape, "int64", -x.shape[axis], x.shape[axis] - 1)
        return self.op(name, x, indices, axis=axis, exact=True)

    def on_any_repeat(self, x):
        if self.flip():
            return self.op("Tile", x, ints(*(self.pick([1, 1, 2]) for _ in x.shape)), exact=True)
        return self.op("Expand", x, ints(*(2 if n == 1 else 1 for n in (1, *x.shape))), exact=True)
