"""Runs an exported program in PyTorch, one op after another.

`torch.export.load` is not used, as it unpickles and evaluates text from the file. Only the ops that
have a lowering are called, so a file cannot name any other function.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moco_nb import extensions
from moco_nb.dialects.aten.reader import CHECKS, functional_name
from moco_nb.formats import pt2
from moco_nb.formats.pt2_interface import Interface
from moco_nb.ir import Array
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.verify.running.process import Arrays, CannotRun, Job, Run

_MEMORY_FORMATS = None, "contiguous_format", "channels_last", "channels_last_3d", "preserve_format"
_OWNERS = {"operator": operator, "math": math, "": torch}


def _tensor(array: Array) -> Any:
    """A copy with the same order in memory. PyTorch takes none of numpy's extra dtypes."""
    bits = np.array(array).view(
        f"i{min(array.itemsize, 8)}" if array.dtype.isbuiltin != 1 else array.dtype
    )
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def _array(result: Any) -> Array:
    if not isinstance(result, torch.Tensor):
        return np.asarray(result)
    result, name = result.detach().resolve_conj().resolve_neg(), str(result.dtype).partition(".")[2]
    if numpy_dtype(name).isbuiltin != 1:
        return np.array(result.float().numpy(), numpy_dtype(name))
    return np.array(result.numpy())


def _argument(argument: pt2.Json, values: dict[Any, Any]) -> Any:
    """Every tensor is made on the CPU."""
    kind, content = next(iter(argument)), pt2.decoded(argument, values.__getitem__)
    if kind == "as_scalar_type":
        return getattr(torch, content)
    if kind == "as_memory_format":
        return getattr(torch, _MEMORY_FORMATS[content] or "preserve_format")
    return {"as_device": torch.device("cpu"), "as_layout": torch.strided}.get(kind, content)


def _flattened(results: Any) -> Iterator[Any]:
    if isinstance(results, tuple | list):
        for each in results:
            yield from _flattened(each)
    else:
        yield results


def _function(target: str) -> Any:
    name = pt2.op_name(target)
    if not extensions.dialect("aten")[functional_name(name)].lowering:
        return None
    if not target.startswith("torch.ops."):
        owner, _, own = name.rpartition(".")
        return getattr(_OWNERS[owner], own)
    space, op, overload = target.split(".")[2:]
    packet = getattr(getattr(torch.ops, space), op)
    return getattr(packet, overload) if overload in packet.overloads() else None


class _Run:
    """One call of a program, which keeps the results that are wanted."""

    def __init__(self, wanted: set[str], draws: Arrays) -> None:
        self._wanted, self._draws, self.seen = wanted, draws, Arrays()

    def graph(self, graph: pt2.Json, inputs: Any) -> list[Any]:
        """Gives the graph's outputs. A node that nothing needs may be one that cannot be run."""
        values = dict(zip(pt2.result_names(graph["inputs"]), inputs, strict=True))
        for node in pt2.nodes_of(graph):
            if (name := pt2.op_name(node["target"])).startswith(CHECKS):
                continue
            try:
                arguments = [(each, _argument(each["arg"], values)) for each in node["inputs"]]
            except KeyError:
                continue
            args = [x for each, x in arguments if each["kind"] != pt2.KEYWORD]
            keywords = {each["name"]: x for each, x in arguments if each["kind"] == pt2.KEYWORD}
            if "higher_order" in node["target"]:
                results = self._control(name, args)
            elif function := _function(node["target"]):
                results = function(*args, **keywords)
            else:
                continue
            for own, result in zip(pt2.result_names(node["outputs"]), _flattened(results)):
                full = own and pt2.qualified(pt2.module_of(node), own)
                values[own] = (
                    result.copy_(_tensor(self._draws[full])) if full in self._draws else result
                )
                if full in self._wanted:
                    self.seen.setdefault(full, _array(result))
        return [pt2.decoded(output, values.__getitem__) for output in pt2.outputs_of(graph)]

    def _control(self, name: str, args: list[Any]) -> Any:
        if name in pt2.SCOPES:
            block, *operands = args[pt2.SCOPES[name] :]
            return self.graph(block["graph"], operands)
        if name == "cond":
            return self.graph(args[1 if args[0] else 2]["graph"], args[3])
        if name == "while_loop":
            condition, body, state, others = args
            while self.graph(condition["graph"], [*state, *others])[0]:
                state = self.graph(body["graph"], [*state, *others])
            return state
        if name not in ("scan", "map_impl"):
            raise CannotRun(f"{name} is not run here")
        body, (state, rows, others) = args[0], args[1:] if name == "scan" else [[], *args[1:]]
        steps = []
        for row in zip(*rows):
            results = self.graph(body["graph"], [*state, *row, *others])
            state = results[: len(state)]
            steps.append(results[len(state) :])
        return [*state, *map(torch.stack, zip(*steps))]


def open_pt2(job: Job) -> Run:
    archive, key = pt2.Archive(memoryview(Path(job.path).read_bytes())), job.selection.signature
    program, stored = archive.program(key or "model"), archive.weights(key or "model")
    interface, graph = Interface(program), program["graph_module"]["graph"]
    names = interface.weights | interface.inputs
    weights = {path: _tensor(stored[path]) for path in interface.weights.values()}

    def run(feeds: Arrays, continues: bool) -> Arrays:
        if unknown := feeds.keys() - {*names.values(), *job.draws}:
            raise CannotRun(f"it cannot feed {min(unknown)!r}")
        given = weights | {name: _tensor(array) for name, array in feeds.items()}
        for placeholder, name in interface.inputs.items():
            if name not in given:
                raise CannotRun(f"it needs the input {name!r}")
            given[name] = (
                given[name] if placeholder in graph["tensor_values"] else feeds[name].item()
            )
        call = _Run(set(job.wanted), {name: feeds[name] for name in job.draws})
        with torch.no_grad():
            results = call.graph(
                graph, [given.get(names.get(p, "")) for p in interface.placeholders]
            )
        given |= {names[written]: results[i] for i, written in interface.writes.items()}
        found = {name: results[i] for i, name in interface.outputs.items()}
        found |= {after: given[before] for before, after in job.state.items()}
        return call.seen | {name: _array(found[name]) for name in job.wanted if name in found}

    return run
