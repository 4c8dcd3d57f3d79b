"""torch's thread-wide modes, and the calls with which a graph switches them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import torch

from .. import _torch
from .guards import EQUALS

_AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"

_patched_operations = _torch.patches.patched_operations
set_grad = _torch.set_grad_enabled
enter_autocast, exit_autocast = _torch.enter_autocast, _torch.exit_autocast
enter_inference, exit_inference = (
    _torch.enter_inference_mode,
    _torch.exit_inference_mode,
)


class AttentionKernels:
    """An entered `sdpa_kernel` region."""

    def __init__(self, backends: Any, set_priority: bool) -> None:
        from torch.nn.attention import sdpa_kernel

        self.stack = contextlib.ExitStack()
        self.stack.enter_context(sdpa_kernel(list(backends), set_priority))

    def leave(self) -> None:
        self.stack.close()


def enter_dual_level() -> int:
    return int(torch.autograd.forward_ad.enter_dual_level())


def exit_dual_level(level: int) -> None:
    """Leave a level of forward-mode AD, unless a failure has left it already."""
    if _torch.has_dual_level():
        torch.autograd.forward_ad.exit_dual_level(level=level)


SWITCHES: tuple[Any, ...] = set_grad, enter_autocast, exit_autocast, enter_inference, exit_inference
SWITCHES += AttentionKernels, AttentionKernels.leave


def autocast_state() -> tuple[tuple[str, bool, torch.dtype], ...]:
    return tuple(
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in _AUTOCAST_DEVICES
    )


def _function_modes() -> tuple[Any, ...]:
    stack = [_torch.get_function_stack_at(index) for index in range(_torch.len_torch_function_stack())]
    if _torch.is_torch_function_all_disabled():  # They are on the stack, but see nothing.
        return (_torch.DisableTorchFunction,)
    return tuple(mode.device if type(mode) is _torch.DeviceContext else type(mode) for mode in stack)


class Ambient(NamedTuple):
    """The caller's torch settings that can change what a tensor operation gives, such as grad mode."""

    grad: bool
    inference: bool
    default_dtype: torch.dtype
    autocast: Any
    function_modes: Any
    intercepted: Any  # By a dispatch mode, a transform or a JIT trace.
    forward_ad: bool
    cuda_device: int
    kernels: tuple[bool, ...]  # Which kernels are enabled. Strides and errors depend on that.
    patched: tuple[str, ...]  # The operations that the program has replaced.

    def adopt(self) -> None:
        """Apply the process-wide settings among these: the default dtype, and which kernels are enabled."""
        torch.set_default_dtype(self.default_dtype)
        for name, is_on in zip(_KERNEL_SWITCHES, self.kernels):
            getattr(_torch.C, name)(is_on)


def torch_modes() -> tuple[Any, ...]:
    """torch's current settings, as the fields of Ambient. It runs before every call, so it must be quick."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        _torch.is_any_autocast_enabled() and autocast_state(),
        _torch.len_torch_function_stack() and _function_modes(),
        _torch.len_torch_dispatch_stack() or _torch.are_functorch_transforms_active() or _torch.is_tracing(),
        _torch.has_dual_level(),
        _torch.current_cuda_device(),
        (
            _torch.uses_cudnn(),
            _torch.uses_mkldnn(),
            _torch.uses_flash_attention(),
            _torch.uses_efficient_attention(),
            _torch.uses_math_attention(),
            _torch.uses_cudnn_attention(),
        ),
        _patched_operations(),
    )


_KERNEL_SWITCHES = "_set_cudnn_enabled", "_set_mkldnn_enabled", "_set_sdp_use_flash"
_KERNEL_SWITCHES += "_set_sdp_use_mem_efficient", "_set_sdp_use_math", "_set_sdp_use_cudnn"  # type: ignore[assignment]
_KERNELS = "cuDNN", "MKLDNN", "flash attention", "efficient attention", "math attention", "cuDNN attention"


def _in_words(source: object, fields: tuple[Any, ...]) -> dict[str, str]:
    now, switch = Ambient(*fields), ("off", "on")
    casts = [f"{dtype} on {device}" for device, is_on, dtype in now.autocast or () if is_on]
    modes = [getattr(mode, "__name__", None) or f"device {mode}" for mode in now.function_modes or ()]
    return {
        "grad mode": switch[now.grad],
        "inference mode": switch[now.inference],
        "the default dtype": str(now.default_dtype),
        "autocast": " and ".join(casts) or "off",
        "the torch function mode": " and ".join(modes) or "none",
        "a dispatch mode or transform": switch[bool(now.intercepted)],
        "forward-mode AD": switch[now.forward_ad],
        "the current CUDA device": str(now.cuda_device),
        "the set of disabled kernels": " and ".join(
            name for name, is_on in zip(_KERNELS, now.kernels) if not is_on
        )
        or "empty",
        "the set of patched operations": " and ".join(now.patched) or "empty",
    }


SAME_MODES = attrs.evolve(EQUALS, facets=_in_words)


def is_intercepted() -> bool:
    """Whether a mode, transform, JIT trace or Tensor patch would see operations, so that no graph may run."""
    if _torch.len_torch_dispatch_stack() or _torch.are_functorch_transforms_active() or _torch.is_tracing():
        return True
    if (patched := _patched_operations()) and _torch.patches.of_tensors(patched):
        return True
    return bool(_torch.len_torch_function_stack()) and any(
        isinstance(mode, type) for mode in _function_modes()
    )


@attrs.frozen(eq=False)
class Modes:
    """torch's modes at one node, such as grad mode and autocast. Interned, so that identity is equality."""

    ambient: Ambient
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype, bool, bool], ...] = ()  # The regions that the trace has entered.
    attention: tuple[Any, ...] = ()

    @property
    def are_ambient(self) -> bool:
        return (self.grad, self.inference) == self.ambient[:2] and not (self.autocast or self.attention)

    @property
    def are_plain(self) -> bool:
        """Whether no autocast, `sdpa_kernel` or torch function mode is active, as in a new thread."""
        return not (self.autocast or self.attention or self.ambient.autocast or self.ambient.function_modes)

    def changed(self, **changes: Any) -> Modes:
        return intern_modes(*attrs.astuple(attrs.evolve(self, **changes), recurse=False))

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

    @contextlib.contextmanager
    def reproduced(self) -> Iterator[None]:
        """Enter these modes, and the captured call's own autocast and default device too.

        Use it in place of `applied` when the thread's modes may differ from those of that call.
        """
        with contextlib.ExitStack() as stack:
            wanted = {device: (is_on, dtype) for device, is_on, dtype in self.ambient.autocast or ()}
            for device, was_on, before in (
                autocast_state() if wanted or _torch.is_any_autocast_enabled() else ()
            ):
                is_on, dtype = wanted.get(device, (False, before))
                stack.callback(_set_autocast, device, was_on, before)
                _set_autocast(device, is_on, dtype)
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            for device in self.ambient.function_modes or ():
                stack.enter_context(device)
            stack.enter_context(self.applied())
            yield


def _set_autocast(device: str, is_on: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(device, is_on)
    torch.set_autocast_dtype(device, dtype)


intern_modes = functools.lru_cache(maxsize=1024)(Modes)
