"""The fused optimizers' kernels as plain operations. torch cannot compile those, and fuses these."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def wide(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def update(form: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    with torch.no_grad():
        form(*args, **kwargs)


def _store(tensor: Any, value: Any, found_inf: Any) -> None:
    tensor.copy_(value if found_inf is None else torch.where(found_inf.reshape(()) == 1, tensor, value))


def _gradient(grad: Any, maximize: bool, grad_scale: Any, found_inf: Any) -> Any:
    value = wide(grad)
    if grad_scale is not None:
        value = value / grad_scale.reshape(())
        _store(grad, value, found_inf)
    return -value if maximize else value


def _decayed(grad: Any, param: Any, weight_decay: Any) -> Any:
    return grad + wide(param) * weight_decay if weight_decay else grad


def _count(step: Any) -> Any:
    """In float32, one less a power of 0.999 would have only four digits."""
    return step if step.device.type == "mps" else step.double()


def _number(rate: Any) -> Any:
    return rate.reshape(()) if isinstance(rate, torch.Tensor) else rate


def _sgd(
    params: Any,
    grads: Any,
    buffers: Any,
    *,
    weight_decay: Any,
    momentum: Any,
    lr: Any,
    dampening: Any,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    for index, param in enumerate(params):
        grad = _decayed(_gradient(grads[index], maximize, grad_scale, found_inf), param, weight_decay)
        if momentum:
            speed = grad if is_first_step else wide(buffers[index]) * momentum + grad * (1 - dampening)
            _store(buffers[index], speed, found_inf)
            grad = grad + speed * momentum if nesterov else speed
        _store(param, wide(param) - grad * _number(lr), found_inf)


def _adam(
    is_decoupled: bool,
    params: Any,
    grads: Any,
    means: Any,
    squares: Any,
    peaks: Any,
    steps: Any,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    weight_decay: Any,
    eps: Any,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    for index, param in enumerate(params):
        grad, value = _gradient(grads[index], maximize, grad_scale, found_inf), wide(param)
        if not is_decoupled:
            grad = _decayed(grad, param, weight_decay)
        elif weight_decay:
            value = value * (1 - _number(lr) * weight_decay)
        mean = wide(means[index]).lerp(grad, 1 - beta1)
        square = wide(squares[index]) * beta2 + grad * grad * (1 - beta2)
        _store(means[index], mean, found_inf)
        _store(squares[index], square, found_inf)
        if amsgrad:
            square = torch.maximum(wide(peaks[index]), square)
            _store(peaks[index], square, found_inf)
        step = _count(steps[index])
        spread = square.sqrt() / (1 - beta2**step).sqrt().to(value.dtype) + eps
        rate = (_number(lr) / (1 - beta1**step)).to(value.dtype)
        _store(param, value - rate * mean / spread, found_inf)


def _adagrad(
    params: Any,
    grads: Any,
    sums: Any,
    steps: Any,
    *,
    lr: Any,
    lr_decay: Any,
    weight_decay: Any,
    eps: Any,
    maximize: bool,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> None:
    for index, param in enumerate(params):
        grad = _decayed(_gradient(grads[index], maximize, grad_scale, found_inf), param, weight_decay)
        total = wide(sums[index]) + grad * grad
        _store(sums[index], total, found_inf)
        rate = (_number(lr) / (1 + (_count(steps[index]) - 1) * lr_decay)).to(grad.dtype)
        _store(param, wide(param) - rate * grad / (total.sqrt() + eps), found_inf)


FORMS: dict[str, Callable[..., None]] = {
    "_fused_sgd_": _sgd,
    "_fused_adam_": functools.partial(_adam, False),
    "_fused_adamw_": functools.partial(_adam, True),
    "_fused_adagrad_": _adagrad,
}
