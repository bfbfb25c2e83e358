import csv
import io

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples, notebook
from moco_nb.ir import Value
from moco_nb.ir.dtypes import numpy_dtype
from tests.notebook import graphs
from tests.notebook.reading import texts

COLUMNS = "name op dialect inputs shape dtype type_from parameters bytes multiply_adds sources"


@pytest.fixture(scope="module")
def result():
    return mn.convert(examples.digits())


def zeros(b, *shape):
    return b.const(np.zeros(shape, "float32"))


def test_rows_of_an_imported_graph():
    table = mn.load(examples.digits(), inputs={"images": [2, 8, 8, 1]}).table()
    assert list(table)[:11] == COLUMNS.split()
    rows = table.set_index("name")
    assert rows.loc["images"].op == "Placeholder"
    assert rows.loc["conv1/weights", ["op", "shape", "bytes"]].tolist() == [
        "Const",
        (3, 3, 1, 24),
        864,
    ]
    assert rows.loc["conv1/Conv2D", COLUMNS.split()[1:]].tolist() == [
        "Conv2D", "tf", ("images", "conv1/weights"), (2, 8, 8, 24), "float32", "inferred",
        216, 2 * 8 * 8 * 24 * 4, 2 * 8 * 8 * 216, ("conv1/Conv2D",),
    ]  # fmt: skip
    weights = table.query("op == 'Const' and dtype == 'float32'")
    assert table.parameters.sum() == weights.bytes.sum() // 4


@pytest.mark.parametrize(
    ("shape", "layer", "expected"),
    [
        ([2, 7, 5, 6], lambda b, x: b.conv(x, zeros(b, 4, 3, 2, 3), groups=2), 2 * 5 * 4 * 4 * 18),
        ([2, 6, 7, 5], lambda b, x: b.conv(x, zeros(b, 4, 6, 3, 2), channels_last=False), 5760),
        ([1, 7, 5, 6], lambda b, x: b.conv(x, zeros(b, 4, 3, 2, 6), transposed=True), 35 * 144),
        (["batch", 3, 5], lambda b, x: b.dense(x, zeros(b, 7, 5)), 3 * 5 * 7),
        ([2, 5, 3], lambda b, x: b.matmul(x, zeros(b, 5, 7), transpose_x=True), 2 * 3 * 5 * 7),
        ([2, 5], lambda b, x: b.mul(x, zeros(b, 5)), 0),
    ],
)
def test_multiply_adds(shape, layer, expected):
    b = mn.Builder()
    graph = b.graph(layer(b, b.input("x", "float32", shape)))
    assert graph.table().multiply_adds.sum() == expected


@pytest.mark.parametrize("to", ["tflite", "circle", "onnx"])
def test_every_stage_of_every_target_costs_the_same(to):
    for graph in mn.convert(examples.digits(), to=to).stages.values():
        summary = graph.summary()
        assert summary.multiply_adds.sum() == 2 * 13_824 + 36_864 + 165_888 + 1_920
        assert summary.query("family == 'convolution'").nodes.sum() == 4


def test_where_types_come_from():
    graph = graphs.opaque()
    assert graph.table().type_from.tolist() == ["declared", "unknown", "unknown"]
    assert graph.table().note[1] == "unsupported: there is no lowering for this op"
    hinted = mn.load(graph, hints={"mystery": mn.TensorType("float32", [None, "n"])}).table()
    assert hinted.type_from.tolist() == ["declared", "hint", "inferred"]
    assert hinted["shape"][2] == (None, "n")


def test_regions_have_rows():
    table = graphs.loop().table()
    assert table.query("op == 'Dense'").region.tolist() == ["loop/body"]
    assert table.parameters.sum() == 4


def test_a_remaining_transpose_gives_its_reason():
    b = mn.Builder()
    x = b.input("x", "float32", [1, 3, 5, 7])
    graph = b.graph({"y": b.conv(x, zeros(b, 4, 3, 2, 2), channels_last=False)})
    final = mn.convert(graph).graph
    notes = final.table().query("op == 'TRANSPOSE'").note.tolist()
    assert len(notes) == 2 and all(notes) and notes[0] in notebook.table_text(final)


def test_passes_hold_times_but_display_none(result):
    passes = result.passes()
    assert (passes.seconds > 0).all()
    assert passes.nodes_before.tolist()[1:] == passes.nodes_after.tolist()[:-1]
    again = mn.convert(examples.digits()).passes()
    assert (repr(again), again._repr_html_()) == (repr(passes), passes._repr_html_())
    assert "seconds" in passes.nlargest(3, "seconds")._repr_html_()


def test_trace_forwards(result):
    trace = result.trace("conv1/Conv2D").query("op != 'Const'")
    last = trace.groupby("stage", sort=False).last()
    assert last.op.tolist() == ["Conv2D", "Conv", "Conv", "Conv", "CONV_2D"]
    assert last.change.tolist() == ["source", "added", "added", "kept", "added"]
    assert last.by["simplified"].startswith("fold_into_layers")


def test_trace_backwards(result):
    sources = result.trace("conv2/Relu:0").query("stage == 'imported'")
    assert sources.op.tolist() == ["Conv2D", "FusedBatchNormV3", "Relu"]


def test_trace_of_a_weight_and_of_a_node_that_goes(result):
    assert result.trace("conv1/gamma").iloc[-1][["stage", "op"]].tolist() == ["tflite", "Const"]
    b = mn.Builder()
    graph = b.graph({"y": b.relu(b.identity(b.input("x", "float32", [2])))})
    end = mn.convert(graph).trace("identity").iloc[-1]
    assert (end.change, end.by) == ("removed", "remove_identities: identity")
    with pytest.raises(mn.UsageError, match="Did you mean 'conv1/Relu'"):
        result.trace("conv1/Rleu")


def test_check():
    assert mn.check(examples.digits(), to="onnx").empty
    (blocker,) = mn.check(graphs.opaque(), to="tflite").itertuples()
    assert (blocker.node, blocker.op) == ("mystery", "Mystery")
    assert "no lowering" in blocker.reason and "outputs=" in blocker.way_out


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "a\x1b[2J\n=1"])
def test_names_stay_text_in_spreadsheets_and_terminals(name):
    graph = graphs.named(name)
    result = mn.convert(graph)
    tables = [graph.table(), result.trace(name), mn.diff(graph, result.graph).table()]
    for table in (*tables, graphs.opaque(name).summary(), mn.check(graphs.opaque(name))):
        cells = [cell for row in csv.reader(io.StringIO(table.to_csv())) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
        assert all(cell.isprintable() for cell in cells)
    for text in (notebook.table_text(graph), repr(graph), repr(result)):
        assert text.replace("\n", "").isprintable()


def test_sizes_past_int64_are_missing_not_wrong():
    b = mn.Builder()
    graph = b.graph(b.relu(b.input("x", "float32", [2**40, 2**40])))
    assert graph.table().bytes.isna().all()


@pytest.mark.parametrize(("dtype", "bits"), [("int4", 4), ("int2", 2)])
def test_blockwise_weights_have_their_stored_size(dtype, bits):
    b, rng = mn.Builder(), np.random.default_rng(0)
    blocks = mn.Quantization(rng.integers(1, 9, [8, 2]) / 8, 0, axis=1, block_size=32)
    weights = Value.constant(rng.integers(-2, 2, [8, 64]).astype(numpy_dtype(dtype)), "w", blocks)
    graph = b.graph(b.dense(b.input("x", "float32", [1, 64]), b.dequantize(weights)))
    assert graph.table().set_index("name").bytes["w"] == 8 * 64 * bits // 8 + 2 * 16
    onnx = mn.convert(graph, to="onnx")
    standard = mn.convert(graph, to="onnx", skip_passes="low_bit_weights")
    for shown in (graph, onnx.graph, mn.load(onnx), standard.graph):
        assert shown.table().parameters.sum() == 8 * 64
    for shown in (graph.show(constants=True), onnx):
        assert {"block size", "32"} <= set(texts(shown))
