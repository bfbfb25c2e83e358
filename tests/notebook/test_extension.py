import subprocess
import sys

import onnx
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import moco_nb as mn
from moco_nb import examples

GRAPHDEF = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "y" op: "Rsqrt" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
"""
ONNX = "g (float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    shell.run_line_magic("load_ext", "moco_nb")
    yield shell
    InteractiveShell.clear_instance()


def formats(shell, thing):
    return shell.display_formatter.format(thing)[0]


def test_loading_imports_nothing_heavy():
    code = (
        "import sys; from unittest.mock import MagicMock; import moco_nb\n"
        "moco_nb.load_ipython_extension(MagicMock())\n"
        "assert not {'numpy', 'pandas', 'tensorflow', 'onnx'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_moco_gives_the_object(shell, tmp_path):
    shell.user_ns["path"] = examples.digits()
    shell.run_cell('result = %moco convert "{path}" -o "my model.tflite" --output conv1/Relu')
    result = shell.user_ns["result"]
    assert result.graph.output_names == ("conv1/Relu",)
    assert (tmp_path / "my model.tflite").read_bytes() == bytes(result)
    assert shell.run_cell("%moco --help").success


@pytest.mark.parametrize(
    ("cell", "op"),
    [
        (f"%%graphdef g\n{GRAPHDEF}", "tf.Rsqrt"),
        (f"%%onnx g\n{ONNX}", "onnx.Relu"),
        (f'%%onnx g\n<ir_version: 8, opset_import: ["": 13]>\n{ONNX}', "onnx.Relu"),
    ],
)
def test_cells(shell, cell, op):
    graph = shell.run_cell(cell).result
    assert graph is shell.user_ns["g"] and str(graph.nodes[0].op) == op
    assert formats(shell, graph).keys() == {"text/plain", "text/html", "image/svg+xml"}


@pytest.mark.parametrize(
    "cell",
    [
        "%moco show missing.pb",
        "%moco show 'unclosed",
        "%moco frobnicate",
        "%%graphdef\nnode { name: ",
        f"%%graphdef two names\n{GRAPHDEF}",
        "%%onnx\ng (float x) => {",
    ],
)
def test_a_mistake_is_a_message_without_a_traceback(shell, capsys, cell):
    assert isinstance(shell.run_cell(cell).error_in_exec, mn.MocoError)
    printed = capsys.readouterr().out
    assert printed and "Traceback" not in printed and "\\n" not in printed


def test_models_draw_themselves_until_it_is_unloaded(shell):
    import tensorflow as tf

    function = tf.function(lambda x: tf.nn.relu(x)).get_concrete_function(tf.TensorSpec([2]))
    models = onnx.load(examples.digits_onnx()), function, function.graph.as_graph_def()
    for model in models:
        shown = formats(shell, model)
        assert "image/svg+xml;base64" in shown["text/html"] and "Relu" in shown["text/plain"]
    assert "cannot be drawn" in formats(shell, onnx.ModelProto())["text/plain"]
    shell.run_line_magic("unload_ext", "moco_nb")
    assert not any("text/html" in formats(shell, model) for model in models)
    assert not shell.find_line_magic("moco") and not shell.find_cell_magic("graphdef")
