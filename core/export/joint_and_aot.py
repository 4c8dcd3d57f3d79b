"""Having torch turn an exported program into a joint forward-backward graph or an AOTInductor package."""

from __future__ import annotations

import os
import tempfile

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .. import _torch
from ..errors import Unsupported

OWN_BACKWARDS = "treetrace_own_backwards"  # In a graph module's `meta`: the names of its autograd.Functions.


def joint_graph(program: ExportedProgram) -> torch.fx.GraphModule:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"joint_graph needs the ExportedProgram that `export` returns, not a {type(program).__name__}."
        )
    for name in program.graph_module.meta.get(OWN_BACKWARDS, ()):
        raise Unsupported(f"The program lacks the backward of {name}.", "Write it with `detach` instead.")
    loss = program.graph.output_node().args[0][0]
    value = loss.meta["val"] if isinstance(loss, torch.fx.Node) else loss
    if not isinstance(value, torch.Tensor) or value.shape != ():
        raise ValueError(
            "The first result of the program must be a scalar loss, but it has the "
            f"shape {list(getattr(value, 'shape', ()))}."
        )
    with torch.enable_grad():
        joint = _torch.export_forward_backward(program)
    module: torch.fx.GraphModule = joint.graph_module
    graph = module.graph
    for node, spec in zip(graph.find_nodes(op="placeholder"), joint.graph_signature.input_specs):
        if spec.kind is InputKind.CONSTANT_TENSOR:  # The caller has no way to pass these.
            module.register_buffer(node.name, joint.constants[spec.target])
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                node.replace_all_uses_with(graph.get_attr(node.name), propagate_meta=True)
            graph.erase_node(node)
    module.recompile()
    return module


def check_package_path(path: str) -> None:
    if not path.endswith(".pt2"):
        raise ValueError(f"`path` must end in .pt2, but it is {path!r}.")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise FileNotFoundError(f"The folder of `path` does not exist: {os.path.dirname(path)!r}")


def package(program: ExportedProgram, path: str) -> str:
    # Built next to `path` and then moved there, so that a failure leaves no half-written file.
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path) or ".") as folder:
        os.replace(
            _torch.aoti_compile_and_package(
                program, package_path=os.path.join(folder, os.path.basename(path))
            ),
            path,
        )
    return path
