"""Rare families of lowerings are imported on demand, so each test needs a new process."""

import subprocess
import sys

import pytest

import moco_nb as mn


def run(code):
    command = [sys.executable, "-c", f"import sys, moco_nb as mn\n{code}"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize(
    ("name", "common"), [("tf", "Conv2D"), ("onnx", "Conv"), ("tfl", "CONV_2D")]
)
def test_a_rare_family_is_imported_only_when_one_of_its_ops_is_looked_up(name, common):
    ours = [
        op
        for op in mn.dialect(name).supported()
        if mn.dialect(name)[op].module.startswith("moco_nb.")
    ]
    code = f"""
from moco_nb.dialects.{name} import lower, {name} as dialect
print(bool(dialect[{common!r}].lowering), any(m in sys.modules for m in dialect.rare_modules))
print(all(dialect[op].lowering for op in {ours}))
"""
    assert run(code) == ["True", "False", "True"]


def test_a_rare_family_never_replaces_a_users_lowering():
    code = """
mine = mn.lowering("tf", "Lgamma")(lambda b, x: x)
tf = mn.dialect("tf")
print(bool(tf["Digamma"].lowering), tf["Lgamma"].module)
"""
    assert run(code) == ["True", "__main__"]
