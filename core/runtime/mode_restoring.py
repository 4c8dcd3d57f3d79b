"""Restoring torch's modes, such as grad mode and autocast, after a graph has failed with them switched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..ir.modes import AttentionKernels, autocast_state, exit_dual_level, exit_inference, set_grad
from . import executor


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


@contextlib.contextmanager
def restored_on_error() -> Iterator[None]:
    """Restore grad mode, autocast and torch's other modes if the `with` block raises.

    A graph switches modes with plain calls, so an error in the middle would leave them switched.
    """
    grad, autocast, cache, depth = (
        torch.is_grad_enabled(),
        autocast_state(),
        torch.is_autocast_cache_enabled(),
        _autocast_depth(),
    )
    had_dual_level = _torch.has_dual_level()
    try:
        yield
    except BaseException as error:
        if not had_dual_level:
            exit_dual_level(0)
        _leave_regions(error)
        while _autocast_depth() > depth:
            if not torch.autocast_decrement_nesting():
                torch.clear_autocast_cache()
        for device, enabled, dtype in autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(cache)
        set_grad(grad)
        raise


def _leave_regions(error: BaseException) -> None:
    """Exit the inference-mode and attention-kernel contexts that a failed graph has left open.

    Their context managers are found in the frames of the traceback of `error`.
    """
    held, traceback = list[object](), error.__traceback__
    while traceback is not None:
        frame = traceback.tb_frame
        if frame.f_code.co_filename.startswith(("<treetrace", "<eval_with_key", executor.__file__)):
            held += frame.f_locals.get("values", frame.f_locals).values()
        elif frame.f_code is torch.fx.Interpreter.run.__code__:  # A compiler runs a graph this way.
            held += frame.f_locals["self"].env.values()
        traceback = traceback.tb_next
    entered: Any = [value for value in held if type(value) in (_torch.InferenceMode, AttentionKernels)]
    for region in reversed(entered):
        region.leave() if type(region) is AttentionKernels else exit_inference(region)
