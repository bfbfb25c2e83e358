"""Edits model files with LiteRT's own schema classes, which share nothing with our reader."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite

CODES = tflite.BuiltinOperator


def unpacked(file):
    return tflite.ModelT.InitFromPackedBuf(bytearray(file), 0)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def make(kind, **fields):
    table = getattr(tflite, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(table, name)
        setattr(table, name, value)
    return table


class File:
    """A model written operator by operator."""

    def __init__(self):
        self.model = make(
            "Model", version=3, operatorCodes=[], subgraphs=[], buffers=[make("Buffer")]
        )
        self.subgraph()

    def subgraph(self):
        self.current = make("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.model.subgraphs.append(self.current)

    def buffer(self, data):
        self.model.buffers.append(make("Buffer", data=np.frombuffer(data, np.uint8)))
        return len(self.model.buffers) - 1

    def tensor(self, name, shape=(), dtype="float32", **fields):
        type_ = getattr(tflite.TensorType, dtype.upper())
        self.current.tensors.append(
            make("Tensor", name=name, shape=list(shape), type=type_, **fields)
        )
        return len(self.current.tensors) - 1

    def input(self, *declaration, **fields):
        self.current.inputs.append(self.tensor(*declaration, **fields))
        return self.current.inputs[-1]

    def output(self, *declaration, **fields):
        self.current.outputs.append(self.tensor(*declaration, **fields))
        return self.current.outputs[-1]

    def constant(self, name, array):
        return self.tensor(name, array.shape, array.dtype.name, buffer=self.buffer(array.tobytes()))

    def operator(self, name, inputs, outputs, options=None, custom=None, **fields):
        code = getattr(CODES, name)
        self.model.operatorCodes.append(
            make(
                "OperatorCode",
                builtinCode=code,
                deprecatedBuiltinCode=min(code, 127),
                customCode=custom,
            )
        )
        operator = make(
            "Operator",
            opcodeIndex=len(self.model.operatorCodes) - 1,
            inputs=inputs,
            outputs=outputs,
        )
        if options:
            operator.builtinOptionsType = getattr(tflite.BuiltinOptions, options)
            operator.builtinOptions = make(options, **fields)
        self.current.operators.append(operator)
        return operator

    def signature(self, key, inputs, outputs):
        def maps(names, indices):
            return [make("TensorMap", name=n, tensorIndex=i) for n, i in zip(names, indices)]

        signature = make(
            "SignatureDef",
            signatureKey=key,
            subgraphIndex=len(self.model.subgraphs) - 1,
            inputs=maps(inputs, self.current.inputs),
            outputs=maps(outputs, self.current.outputs),
        )
        self.model.signatureDefs = [*(self.model.signatureDefs or ()), signature]

    def __bytes__(self):
        return packed(self.model)


def two_signatures():
    f = File()
    for key, op in (("encode", "EXP"), ("decode", "NEG")):
        x = f.input(f"{key}_x:0", [1, 3], shapeSignature=[-1, 3])
        f.operator(op, [x], [f.output("Call:0", [1, 3])])
        f.signature(key, ["x"], ["y"])
        if key == "encode":
            f.subgraph()
    return f


def loop():
    """Doubles x while i < 3, and then, if x[0] is positive, negates it."""
    f = File()

    def state():
        return [f.input("i", [], "int32"), f.input("x", [2])]

    start = state()
    end = [f.tensor("count", [], "int32"), f.tensor("doubled", [2])]
    f.operator("WHILE", start, end, "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)
    branches = {"thenSubgraphIndex": 3, "elseSubgraphIndex": 4}
    f.operator(
        "IF", [f.input("flag", [], "bool"), end[1]], [f.output("y", [2])], "IfOptions", **branches
    )
    f.subgraph()
    f.operator(
        "LESS",
        [state()[0], f.constant("limit", np.array(3, "int32"))],
        [f.output("go", [], "bool")],
    )
    f.subgraph()
    i, x = state()
    f.operator("ADD", [i, f.constant("one", np.array(1, "int32"))], [f.output("j", [], "int32")])
    f.operator("ADD", [x, x], [f.output("twice", [2])])
    for op in ("NEG", "ABS"):
        f.subgraph()
        f.operator(op, [f.input("x", [2])], [f.output("y", [2])])
    return f


SPARSE = np.array([[0, 0, 1, 2], [0, 0, 0, 0], [3, 4, 5, 0]], np.float32)


def sparse():
    """Compressed rows of 1 x 2 blocks."""

    def dense(size):
        return make("DimensionMetadata", denseSize=size)

    compressed = make(
        "DimensionMetadata",
        format=1,
        arraySegmentsType=3,
        arraySegments=make("Uint8Vector", values=[0, 1, 1, 3]),
        arrayIndicesType=1,
        arrayIndices=make("Int32Vector", values=[1, 0, 1]),
    )
    levels = [dense(3), compressed, dense(2)]
    sparsity = make(
        "SparsityParameters", traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels
    )
    f = File()
    values = f.buffer(np.float32([1, 2, 3, 4, 5, 0]).tobytes())
    weights = f.tensor("dense", [3, 4])
    f.operator("DENSIFY", [f.tensor("w", [3, 4], buffer=values, sparsity=sparsity)], [weights])
    f.operator("MUL", [f.input("x", [3, 4]), weights], [f.output("y", [3, 4])])
    return f


def variable(accumulates):
    """y = x + total, where total starts from [1, 2], and may then become y."""
    f = File()

    def handle():
        resource = f.tensor("handle", [], "resource")
        f.operator("VAR_HANDLE", [], [resource], "VarHandleOptions", sharedName="total")
        return resource

    f.operator("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)
    resource, total, y = handle(), f.tensor("read", [2]), f.output("y", [2])
    f.operator("READ_VARIABLE", [resource], [total])
    f.operator("ADD", [f.input("x", [2]), total], [y])
    if accumulates:
        f.operator("ASSIGN_VARIABLE", [resource, y], [])
    f.subgraph()
    f.operator("ASSIGN_VARIABLE", [handle(), f.constant("start", np.float32([1, 2]))], [])
    return f


def custom():
    f = File()
    inner = f.tensor("inner", [2, 3])
    operator = f.operator("CUSTOM", [f.input("x", [2, 3])], [inner], custom="Mystery")
    operator.customOptions = list(b"\x01\x02\xff")
    f.operator("RELU", [inner], [f.output("y", [2, 3])])
    return f
