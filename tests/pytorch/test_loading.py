"""Archives and live objects: their names, their faults, and how they are shown and verified."""

import collections
import io
import json
import pickle
import random
import subprocess
import sys
import zipfile

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import moco_nb as mn
from moco_nb.notebook.outline import Outline
from tests.pytorch.programs import Call, expected, saved, tensors
from tests.support import assert_close, run_tflite

Pair = collections.namedtuple("Pair", "low high")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="moco_tests.Pair")


class Block(nn.Module):
    def __init__(self, last=torch.tanh):
        super().__init__()
        self.attn, self.last = nn.Sequential(*[nn.Linear(4, 4) for _ in range(6)]), last

    def forward(self, x):
        return self.last(self.attn(x) + x)


def network(last=torch.tanh):
    torch.manual_seed(0)
    layers = nn.Sequential(*[Block() for _ in range(5)], Block(last))
    return nn.Sequential(collections.OrderedDict(layers=layers, head=nn.Linear(4, 2))).eval()


EXAMPLE = tensors((2, 4))


@pytest.fixture(scope="module")
def archive():
    return saved(network(), EXAMPLE)


def repacked(archive, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(archive)) as old:
        with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new:
            for name in old.namelist():
                new.writestr(name, change(name, old.read(name)))
        return file.getvalue()


def test_an_archive_converts_without_torch(archive, tmp_path):
    (tmp_path / "net.pt2").write_bytes(archive)
    code = "import sys; sys.modules['torch'] = None; from moco_nb.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "convert", "net.pt2", "-o", "net.tflite"]
    subprocess.run(command, cwd=tmp_path, check=True)
    got = run_tflite((tmp_path / "net.tflite").read_bytes(), [EXAMPLE[0].numpy()])
    assert_close(got, expected(network(), EXAMPLE))


def test_an_archive_that_was_zipped_again_gives_the_same_file(archive):
    again = repacked(archive, compression=zipfile.ZIP_DEFLATED)
    assert bytes(mn.convert(again)) == bytes(mn.convert(archive))


def test_weights_that_are_strided_views():
    module = Call(lambda x: x @ module.turned + module.row)
    module.turned = nn.Parameter(tensors((5, 4))[0].T[:, 1:])
    module.row = tensors((3, 8))[0][2, ::2]
    got = run_tflite(bytes(mn.convert(module, example=EXAMPLE)), [EXAMPLE[0].numpy()])
    assert_close(got, expected(module, EXAMPLE))


class Named(nn.Module):
    def forward(self, X, extras, flag, *, scale):
        y = X * scale + extras["bias"][0]
        return {"logits": y, "none": None, "range": Pair(y.min(), y.max()), "rest": [y + flag, X]}


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_inputs_and_outputs_keep_their_names(to):
    x, args = torch.ones(2), (torch.ones(2), {"bias": [torch.ones(2)]}, 3)
    program = torch.export.export(Named(), args, {"scale": x})
    source = program if to == "onnx" else saved(Named(), args, kwargs={"scale": x})
    graph = mn.load(mn.convert(source, to))
    assert graph.input_names == ("X", "extras_bias_0", "scale")
    assert graph.output_names == ("logits", "range_low", "range_high", "rest_0", "rest_1")


def test_the_results_of_an_op_keep_their_fields():
    graph = mn.load(Call(lambda x: x.topk(2)), example=EXAMPLE)
    assert graph.output_names == ("values", "indices")


def test_forms_of_example():
    x = EXAMPLE[0]
    for example in (x, [x], {"input": x}, x.numpy()):
        graph = mn.load(nn.ReLU(), example=example)
        assert (graph.name, graph.input_names, graph.output_names) == (
            "ReLU",
            ("input",),
            ("output",),
        )


@pytest.mark.parametrize(
    ("source", "keywords", "complaint"),
    [
        (nn.ReLU(), {}, "needs example="),
        (nn.ReLU(), {"example": EXAMPLE * 2}, "does not fit the module's forward"),
        (nn.ReLU(), {"example": EXAMPLE, "inputs": {"input": ["n"]}}, "does not fit the"),
        (nn.ReLU(), {"example": EXAMPLE, "inputs": {"inptu": ["n", 4]}}, "Did you mean 'input'"),
        (EXAMPLE[0], {}, "Cannot load a Tensor"),
        (b"bytes", {"example": EXAMPLE}, "is for a PyTorch module"),
    ],
)
def test_wrong_arguments(source, keywords, complaint):
    with pytest.raises(mn.UsageError, match=complaint):
        mn.load(source, **keywords)


def test_an_onnx_program_is_read_as_its_onnx_model():
    program = torch.onnx.export(nn.ReLU().eval(), EXAMPLE, input_names=["a"], verbose=False)
    graph = mn.load(program)
    assert (graph.dialect, graph.input_names) == ("onnx", ("a",))


def test_programs_of_one_archive_are_signatures():
    modules = {"up": nn.ReLU(), "down": nn.Tanh()}
    programs = {key: torch.export.export(module, EXAMPLE) for key, module in modules.items()}
    package_pt2(file := io.BytesIO(), exported_programs=programs)
    result = mn.convert(file.getvalue(), signature="*")
    assert list(result.signatures) == ["up", "down"] and result.verify().ok


def test_modules_that_share_weights_store_them_once():
    layer = nn.Linear(128, 128)
    examples = {"one": tensors((1, 128)), "many": tensors((8, 128))}
    result = mn.convert(dict.fromkeys(examples, layer), example=examples)
    assert len(bytes(result)) < 1.1 * layer.weight.nbytes and result.verify().ok


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_nothing_in_an_archive_is_unpickled(archive, tmp_path):
    trap = pickle.dumps(Trap(str(tmp_path / "sprung")))
    samples = repacked(archive, lambda name, data: trap if "sample_inputs" in name else data)
    assert mn.convert(samples).verify().ok

    def as_pickled(name, data):
        is_index = name.endswith("weights_config.json")
        data = data.replace(b'"use_pickle": false', b'"use_pickle": true') if is_index else data
        return trap if name.endswith("weight_0") else data

    with pytest.raises(mn.Unsupported, match=r"is pickled.*save the model again"):
        mn.load(repacked(archive, as_pickled))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorchs_other_files_are_called_what_they_are():
    torch.save(nn.Linear(2, 2).state_dict(), weights := io.BytesIO())
    torch.jit.save(torch.jit.trace(nn.Linear(4, 2), EXAMPLE), script := io.BytesIO())
    for file, kind in (weights, "a pickle from torch.save"), (script, "TorchScript"):
        with pytest.raises(mn.Unsupported, match=f"it is {kind}.*torch.export.save"):
            mn.load(file.getvalue())


def test_damaged_archives_are_refused_cleanly(archive):
    def short(name, data):
        return data[:-4] if name.endswith("weight_0") else data

    for data in (archive[:100], archive[:-30], repacked(archive, short)):
        with pytest.raises(mn.InvalidModel, match=r"not a valid \.pt2 archive"):
            mn.load(data)


def test_a_program_with_any_part_changed_raises_only_our_errors():
    layers = nn.Conv1d(2, 2, 2), nn.LayerNorm(3), nn.MaxPool1d(2), nn.Flatten(), nn.Softmax(1)
    archive, draw = saved(nn.Sequential(*layers), tensors((1, 2, 4))), random.Random(0)

    def places(tree):
        for key in range(len(tree)) if isinstance(tree, list) else tree:
            yield tree, key
            if isinstance(tree[key], list | dict) and key != "metadata":
                yield from places(tree[key])

    def changed(name, data):
        if not name.endswith("models/model.json"):
            return data
        program = json.loads(data)
        owner, key = draw.choice(list(places(program)))
        owner[key] = draw.choice([None, -7, 0, "x", [], {}, 2.5, {"as_int": 3}, {"as_none": True}])
        return json.dumps(program)

    refused = 0
    for _ in range(400):
        try:
            mn.convert(repacked(archive, changed))
        except mn.MocoError:
            refused += 1
    assert refused > 100


def test_an_error_names_the_module_and_the_line():
    with pytest.raises(mn.Unsupported) as raised:
        mn.convert(network(torch.poisson), example=EXAMPLE)
    assert "poisson at node 'layers.5.poisson'" in str(raised.value)
    assert "test_loading.py:" in str(raised.value) and "self.last(" in str(raised.value)


def test_the_picture_groups_by_module(archive):
    graph = mn.load(archive)
    groups = [item.name for item in Outline(graph).top.items if item.kind == "group"]
    assert groups == [f"layers.{i}" for i in range(6)]
    assert "linear_18" in graph.show(inside="layers.3.attn")._repr_svg_()


def test_a_program_draws_itself():
    shell = InteractiveShell.instance()
    mn.load_ipython_extension(shell)
    try:
        shown, _ = shell.display_formatter.format(torch.export.export(network(), EXAMPLE))
    finally:
        mn.unload_ipython_extension(shell)
    assert "PyTorch" in shown["text/plain"] and "text/html" in shown


def test_verify_runs_pytorch_and_finds_the_node(archive):
    report = mn.convert(archive).verify(per_node=True)
    assert report.ok and "the source in PyTorch" in str(report)
    tanh = mn.dialect("aten")["tanh"]
    right = tanh.lowering
    mn.lowering("aten", "tanh")(lambda b, x: b.tanh(x) * 1.01)
    try:
        report = mn.convert(archive).verify()
    finally:
        tanh.lowering = right
    assert not report.ok and "'layers.0.tanh'" in str(report)


@torch.library.custom_op("moco_tests::shifted", mutates_args=[])
def shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by


shifted.register_fake(lambda x, by: torch.empty_like(x))


def test_a_custom_op_takes_a_lowering():
    module = Call(lambda x: shifted(x, 2.0))
    with pytest.raises(mn.Unsupported, match=r"moco_tests\.shifted at node"):
        mn.convert(module, example=EXAMPLE)
    mn.lowering("aten", "moco_tests.shifted")(lambda b, x, *, by: x + by)
    report = mn.convert(module, example=EXAMPLE).verify()
    assert report.ok and "the source in PyTorch" in str(report)


def test_a_later_change_to_the_module_changes_nothing():
    module = network()
    result = mn.convert(module, example=EXAMPLE)
    module.head.weight.data.zero_()
    assert result.verify().ok
