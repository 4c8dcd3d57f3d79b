"""Holding signals back until a capture is at a point where their handlers may raise.

An exception that appears inside torch's C++, or during a clean-up, can abort the process or be lost.
"""

from __future__ import annotations

import _signal
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import attrs

_NUMBERS = sorted(_signal.valid_signals())


class _State(threading.local):
    """Whether signals are held back, and which is pending. It changes only in the main thread."""

    def __init__(self) -> None:
        self.holding = False
        self.pending: list[tuple[_Holder, int]] = []


_state = _State()


@attrs.frozen
class _Holder:
    handler: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _state.holding and not _state.pending:
            _state.pending.append((self, number))
        else:  # A second one does not wait, so that a capture which is stuck can still be stopped.
            self.handler(number, frame)


def deliver() -> None:
    if _state.pending:
        holder, number = _state.pending.pop()
        holder.handler(number, sys._getframe())


@contextlib.contextmanager
def holding(hold: bool) -> Iterator[None]:
    before, _state.holding = _state.holding, hold
    try:
        yield
    finally:
        _state.holding = before


def stop_holding() -> None:
    for number in _NUMBERS:
        if type(holder := _signal.getsignal(number)) is _Holder:
            _signal.signal(number, holder.handler)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    if _state.holding or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        with holding(True):
            for number in _NUMBERS:
                if callable(handler := _signal.getsignal(number)) and type(handler) is not _Holder:
                    _signal.signal(number, _Holder(handler))
            yield
    finally:
        try:
            stop_holding()
        finally:
            deliver()
