"""A damaged file gives a graph or a MocoError. MOCO_MUTATIONS sets how many are tried."""

import io
import os
import random
import zipfile

import pytest

import moco_nb as mn
from tests.tflite_import import files
from tests.tflite_import.cases import FLOAT_CASES, QUANTIZED_CASES
from tests.tflite_import.files import File

MUTATIONS = int(os.environ.get("MOCO_MUTATIONS", "1500"))


def mutated(file, rng):
    data = bytearray(file)
    if rng.random() < 0.05:
        return bytes(data[: rng.randrange(8, len(data))])
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(8, len(data) - 4)
        if rng.random() < 0.3:
            number = rng.choice([0, 1, 2, 5, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**32 - 2])
            data[at & ~3 : (at & ~3) + 4] = number.to_bytes(4, "little")
        else:
            data[at] = rng.choice([rng.randrange(256), rng.randrange(8), (data[at] + 4) % 256])
    return bytes(data)


def test_mutated_files():
    made = (
        files.two_signatures(),
        files.loop(),
        files.sparse(),
        files.variable(True),
        files.custom(),
    )
    cases = [case for case in (*FLOAT_CASES, *QUANTIZED_CASES) if len(case.operands) > 1]
    originals = [*map(bytes, made)] * 8 + [
        case.file(("tflite", "circle")[i % 2]) for i, case in enumerate(cases)
    ]
    loaded = 0
    for seed in range(MUTATIONS):
        rng = random.Random(seed)
        try:
            mn.load(mutated(rng.choice(originals), rng))
            loaded += 1
        except mn.MocoError:
            pass
    assert MUTATIONS / 10 < loaded < MUTATIONS * 9 / 10


def test_a_subgraph_that_calls_itself():
    f = files.loop()
    f.model.subgraphs[0].operators[0].builtinOptions.bodySubgraphIndex = 0
    with pytest.raises(mn.InvalidModel, match="calls itself"):
        mn.load(bytes(f))


def test_subgraphs_that_double_at_every_level():
    f = File()
    for level in range(1, 30):
        flag = f.input("flag", [], "bool")
        branches = {"thenSubgraphIndex": level, "elseSubgraphIndex": level}
        f.operator("IF", [flag, flag], [f.output("y", [], "bool")], "IfOptions", **branches)
        f.subgraph()
    f.operator("LOGICAL_NOT", [f.input("x", [], "bool")], [f.output("y", [], "bool")])
    with pytest.raises(mn.LimitExceeded, match="nodes"):
        mn.load(bytes(f))


def test_a_huge_tensor_with_little_data():
    f = files.sparse()
    f.current.tensors[1].shape = [2**30, 2**30]
    with pytest.raises(mn.LimitExceeded):
        mn.load(bytes(f))
    f.current.tensors[1].sparsity = None
    with pytest.raises(mn.InvalidModel, match="data of tensor 'w'"):
        mn.load(bytes(f))


def test_an_operator_from_a_newer_schema_loads_and_is_refused():
    f = files.custom()
    f.model.operatorCodes[1].builtinCode = 9999
    assert mn.load(bytes(f)).nodes[1].op.name == "BUILTIN_9999"
    with pytest.raises(mn.Unsupported, match="BUILTIN_9999"):
        mn.convert(bytes(f))


def test_a_damaged_appended_file():
    file = io.BytesIO(bytes(files.two_signatures()))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", "cat dog " * 9)
    whole, refused = file.getvalue(), 0
    for at in range(whole.index(b"PK\x03\x04"), len(whole)):
        try:
            bytes(mn.convert(whole[:at] + bytes([whole[at] ^ 0x49]) + whole[at + 1 :]))
        except mn.MocoError:
            refused += 1
    assert refused > 20


def test_a_quantize_without_a_scale():
    f = File()
    f.operator("QUANTIZE", [f.input("x", [2])], [f.output("y", [2], "int8")])
    with pytest.raises(mn.Unsupported, match="no scale"):
        mn.convert(bytes(f), to="circle")


def test_a_missing_operand():
    f = File()
    f.operator("MUL", [f.input("x", [2])], [f.output("y", [2])])
    with pytest.raises(mn.InvalidModel, match="MUL"):
        mn.load(bytes(f))


def test_a_tensor_that_nothing_makes():
    f = File()
    f.operator("NEG", [f.tensor("ghost", [2])], [f.output("y", [2])])
    with pytest.raises(mn.InvalidModel, match="'ghost' has no data"):
        mn.load(bytes(f))
