"""The trace's changes to torch's thread-wide modes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..errors import SideEffect, Unsupported
from ..ir.graph import Node
from ..ir.modes import (
    Ambient,
    AttentionKernels,
    Modes,
    enter_autocast,
    exit_autocast,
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


def enter_region(t: Tracer, enter: Any, *args: Any) -> tuple[Node, Modes]:
    before, t.recording.switched_modes = t.recording.modes, True
    node = emit(t, enter, *args)
    if enter is enter_autocast:
        t.recording.modes = before.changed(autocast=(*before.autocast, args))
    elif enter is AttentionKernels:
        t.recording.modes = before.changed(attention=args)
    else:
        t.recording.modes = before.changed(inference=args[0], grad=not args[0])
    t.recording.regions += (node,)
    return node, before


def exit_region(t: Tracer, node: Node, before: Modes) -> None:
    if t.recording.regions[-1:] != (node,):
        raise Unsupported("Autocast or inference regions are left in another order than they were entered.")
    if node.graph is not t.recording.graph:
        hint = 'Use backend="eager", or branch after the `with` block.'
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
