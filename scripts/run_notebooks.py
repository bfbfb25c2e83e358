"""Executes notebooks in place, so that a file changes only where an output does.

python scripts/run_notebooks.py [PATH...]
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def notebooks_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(p for p in path.rglob("*.ipynb") if ".ipynb_checkpoints" not in p.parts)


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    # With no folders to search, the only kernel is this interpreter's.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    NotebookClient(
        notebook,
        km=manager,
        resources={"metadata": {"path": path.parent}},
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        # As under pytest, what a runtime logs from C++ stays out of the cells.
        extra_arguments=["--IPKernelApp.capture_fd_output=False"],
    ).execute(cleanup_kc=True, env={**os.environ, "TQDM_DISABLE": "1"})

    notebook.metadata = nbformat.from_dict(METADATA)
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
        for output in cell.get("outputs", ()):
            if view := output.get("data", {}).get(WIDGET_VIEW):
                view["model_id"] = cell.id  # a saved id is random, and names nothing
    nbformat.write(notebook, path)


def main() -> int:
    parser = argparse.ArgumentParser(description="Executes notebooks in place.")
    parser.add_argument("paths", nargs="*", type=Path, default=[NOTEBOOKS], metavar="PATH")
    failures = 0
    for path in [found for given in parser.parse_args().paths for found in notebooks_in(given)]:
        try:
            execute(path)
        except CellExecutionError as error:
            failures += 1
            print(f"{path} failed, and is left as it was.\n{error}", file=sys.stderr)
        else:
            print(path, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
