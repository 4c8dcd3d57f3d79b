"""Tracing the program's switches of grad mode, autocast and torch's other thread-local modes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import torch

from ..errors import SideEffect, Unsupported
from ..ir.graph import Node
from ..ir.modes import (
    Ambient,
    AttentionKernels,
    Modes,
    enter_autocast,
    enter_dual_level,
    exit_autocast,
    exit_dual_level,
    exit_inference,
    intern_modes,
    set_grad,
    torch_modes,
)
from ..recording import eager_only, emit

if TYPE_CHECKING:
    from ..tracer import Tracer


def current_modes() -> Modes:
    ambient = Ambient(*torch_modes())
    for mode in ambient.function_modes or ():
        if not isinstance(mode, torch.device):
            raise Unsupported(
                f"The call is made under the TorchFunctionMode {mode.__name__}.",
                "Enter it inside the traced function.",
            )
    if ambient.intercepted:
        raise Unsupported(
            "The call is made under a dispatch mode, a torch.func transform or a JIT trace.",
            "Call the plain function there.",
        )
    return intern_modes(ambient, ambient.grad, ambient.inference, (), ())


def switch_grad(t: Tracer, enabled: bool) -> None:
    if enabled != t.recording.modes.grad:
        t.recording.switched_modes = True
        emit(t, set_grad, enabled)
        t.recording.modes = t.recording.modes.changed(grad=enabled)


@attrs.frozen(eq=False)
class Region:
    """An autocast, `inference_mode` or `sdpa_kernel` block that the trace has entered."""

    node: Node
    before: Modes


def enter_region(t: Tracer, enter: Any, *args: Any) -> Region:
    before, t.recording.switched_modes = t.recording.modes, True
    node = emit(t, enter, *args)
    if enter is enter_autocast:
        t.recording.modes = before.changed(autocast=(*before.autocast, args))
    elif enter is AttentionKernels:
        t.recording.modes = before.changed(attention=args)
    else:
        t.recording.modes = before.changed(inference=args[0], grad=not args[0])
    t.recording.regions += (node,)
    return Region(node, before)


def exit_region(t: Tracer, region: Region) -> None:
    node, before = region.node, region.before
    if t.recording.regions[-1:] != (node,):
        raise Unsupported("Autocast or inference regions are left in another order than they were entered.")
    if node.graph is not t.recording.graph:
        hint = "Use `treetrace.trace`, or branch after the `with` block."
        eager_only(
            t, SideEffect("An autocast or inference region is left under a branch on a tensor's value.", hint)
        )
    t.recording.regions = t.recording.regions[:-1]
    if node.target is enter_autocast:
        emit(t, exit_autocast, node)
        t.recording.modes = t.recording.modes.changed(autocast=before.autocast)
    elif node.target is AttentionKernels:
        emit(t, AttentionKernels.leave, node)
        t.recording.modes = t.recording.modes.changed(attention=before.attention)
    else:
        emit(t, exit_inference, node)
        t.recording.modes = t.recording.modes.changed(inference=before.inference, grad=before.grad)


def is_in_dual_level(t: Tracer) -> bool:
    """Whether the trace itself has entered a level of forward-mode AD."""
    return any(node.target is enter_dual_level for node in t.recording.regions)


def begin_dual_level(t: Tracer, hint: str) -> None:
    if t.recording.modes.ambient.forward_ad or is_in_dual_level(t) or t.recording.in_subgraph:
        raise Unsupported("A dual level is entered inside another, a branch or the body of an op.", hint)
    node = emit(t, enter_dual_level)
    node.differentiates = node.random = t.recording.switched_modes = True  # Its tangents end with it.
    t.recording.regions += (node,)


def end_dual_level(t: Tracer, hint: str) -> None:
    if [node.target for node in t.recording.regions[-1:]] != [enter_dual_level] or t.recording.in_subgraph:
        raise Unsupported("A dual level is left in another place than it was entered.", hint)
    emit(t, exit_dual_level, 0)
    t.recording.regions = t.recording.regions[:-1]


def end_of_dual_level(t: Tracer, serial: int) -> int:
    """The serial of the node that exits the forward-AD level open at `serial`, or else the node count."""
    ends = [node.serial for node in t.recording.root.nodes if node.target is exit_dual_level]
    return min([end for end in ends if end > serial], default=t.recording.node_count)
