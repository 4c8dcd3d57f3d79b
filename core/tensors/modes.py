"""torch's thread-wide modes: as they are when a call starts, and as the trace changes them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch.utils._device import DeviceContext

from ..errors import Unsupported
from . import executor
from .graph import Node, emit

if TYPE_CHECKING:
    from ..tracer import Tracer

_C: Any = torch._C
_AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"

set_grad = _C._set_grad_enabled
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast  # type: ignore[attr-defined]
enter_inference, exit_inference = (
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)


class AttentionKernels:
    """An entered `sdpa_kernel` region."""

    def __init__(self, backends: Any, set_priority: bool) -> None:
        from torch.nn.attention import sdpa_kernel

        self.stack = contextlib.ExitStack()
        self.stack.enter_context(sdpa_kernel(list(backends), set_priority))

    def leave(self) -> None:
        self.stack.close()


SWITCHES: tuple[Any, ...] = set_grad, enter_autocast, exit_autocast, enter_inference, exit_inference
SWITCHES += AttentionKernels, AttentionKernels.leave


def _autocast_state() -> tuple[tuple[str, bool, torch.dtype], ...]:
    return tuple(
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in _AUTOCAST_DEVICES
    )


def _function_modes() -> tuple[Any, ...]:
    stack = [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]
    return tuple(mode.device if type(mode) is DeviceContext else type(mode) for mode in stack)


def torch_modes() -> tuple[Any, ...]:
    """All that can change what a tensor operation gives.

    It runs before every call, so the usual case is quick.
    """
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _C.get_default_dtype(),
        _C._is_any_autocast_enabled() and _autocast_state(),
        _C._len_torch_function_stack() and _function_modes(),
        _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active() or _C._is_tracing(),
    )


@attrs.frozen(eq=False)
class Modes:
    """Interned, so that identity is equality."""

    ambient: tuple[Any, ...]
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype, bool, bool], ...] = ()  # The regions that the trace has entered.
    attention: tuple[Any, ...] = ()

    def changed(self, **changes: Any) -> Modes:
        return _intern(*attrs.astuple(attrs.evolve(self, **changes), recurse=False))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            if self.attention:
                stack.callback(AttentionKernels(*self.attention).leave)
            for device, dtype, enabled, _ in self.autocast:
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            yield


_intern = functools.lru_cache(maxsize=1024)(Modes)


def current_modes() -> Modes:
    ambient = torch_modes()
    for mode in ambient[4] or ():
        if not isinstance(mode, torch.device):
            raise Unsupported(
                f"The call is made under the TorchFunctionMode {mode.__name__}.",
                "Enter it inside the traced function.",
            )
    if ambient[5]:
        raise Unsupported(
            "The call is made under a dispatch mode, a torch.func transform or a JIT trace.",
            "Call the plain function there.",
        )
    return _intern(ambient, ambient[0], ambient[1], (), ())


def switch_grad(t: Tracer, enabled: bool) -> None:
    if enabled != t.modes.grad:
        t.switched_modes = True
        emit(t, set_grad, enabled)
        t.modes = t.modes.changed(grad=enabled)


def enter_region(t: Tracer, enter: Any, *args: Any) -> tuple[Node, Modes]:
    before, t.switched_modes = t.modes, True
    node = emit(t, enter, *args)
    if enter is enter_autocast:
        t.modes = before.changed(autocast=(*before.autocast, args))
    elif enter is AttentionKernels:
        t.modes = before.changed(attention=args)
    else:
        t.modes = before.changed(inference=args[0], grad=not args[0])
    t.regions.append(node)
    return node, before


def exit_region(t: Tracer, node: Node, before: Modes) -> None:
    if not t.regions or t.regions.pop() is not node or node.graph is not t.graph:
        raise Unsupported("Autocast or inference regions are left in another order than they were entered.")
    if node.target is enter_autocast:
        emit(t, exit_autocast, node)
        t.modes = t.modes.changed(autocast=before.autocast)
    elif node.target is AttentionKernels:
        emit(t, AttentionKernels.leave, node)
        t.modes = t.modes.changed(attention=before.attention)
    else:
        emit(t, exit_inference, node)
        t.modes = t.modes.changed(inference=before.inference, grad=before.grad)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


@contextlib.contextmanager
def restored_on_error() -> Iterator[None]:
    """A graph switches modes with plain calls, so an error in the middle would leave them switched."""
    grad, autocast, cache, depth = (
        torch.is_grad_enabled(),
        _autocast_state(),
        torch.is_autocast_cache_enabled(),
        _autocast_depth(),
    )
    try:
        yield
    except BaseException as error:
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
    """Only the objects that entered them can, and the frames of the failed graph still hold those."""
    entered, traceback = [], error.__traceback__
    while traceback is not None:
        frame = traceback.tb_frame
        if frame.f_code.co_filename.startswith(("<treetrace", "<eval_with_key", executor.__file__)):
            held = frame.f_locals.get("values", frame.f_locals)
            entered += [
                value for value in held.values() if type(value) in (_C._InferenceMode, AttentionKernels)
            ]
        traceback = traceback.tb_next
    for region in reversed(entered):
        region.leave() if type(region) is AttentionKernels else exit_inference(region)
