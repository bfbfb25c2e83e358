"""A neural-network converter that you can see into."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moco_nb import collector, displays
from moco_nb.errors import InvalidModel, LimitExceeded, MocoError, Unsupported, UsageError
from moco_nb.version import __version__ as __version__

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from moco_nb.canonical import Builder, infer, ops
    from moco_nb.extensions import dialect, lowering, remove_rule, rule
    from moco_nb.ir import Graph, Model, Quantization, TensorType
    from moco_nb.loading import load
    from moco_nb.notebook.graph_diff import diff
    from moco_nb.notebook.profile_view import profile
    from moco_nb.notebook.tables import check
    from moco_nb.pipeline import convert
    from moco_nb.result import Result
    from moco_nb.verify import compare

__all__ = [
    "Builder",
    "Graph",
    "InvalidModel",
    "LimitExceeded",
    "MocoError",
    "Model",
    "Quantization",
    "Result",
    "TensorType",
    "Unsupported",
    "UsageError",
    "check",
    "compare",
    "convert",
    "dialect",
    "diff",
    "infer",
    "load",
    "lowering",
    "ops",
    "profile",
    "remove_rule",
    "rule",
]

# Each name is imported on first use, so that a program pays only for what it does.
_HOMES = {
    "Builder": "canonical",
    "infer": "canonical",
    "ops": "canonical",
    "Graph": "ir",
    "Model": "ir",
    "Quantization": "ir",
    "TensorType": "ir",
    "convert": "pipeline",
    "load": "loading",
    "Result": "result",
    "compare": "verify",
    "check": "notebook.tables",
    "diff": "notebook.graph_diff",
    "profile": "notebook.profile_view",
    "dialect": "extensions",
    "lowering": "extensions",
    "rule": "extensions",
    "remove_rule": "extensions",
}
displays.attach(lambda: import_module("moco_nb.notebook"))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moco_nb' has no attribute {name!r}")
    return getattr(collector.imported(f"moco_nb.{_HOMES[name]}"), name)


def load_ipython_extension(shell: InteractiveShell) -> None:
    import_module("moco_nb.notebook.ipython_extension").load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    import_module("moco_nb.notebook.ipython_extension").unload(shell)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
