"""Starting the worker process that compiles, sending it requests, and reading its answers.

No thread is used: answers are read when compiled code is next wanted.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from .. import _torch
from ..process import isolation
from . import disk_cache
from .building import Answer, Packed, Parcel

_SECONDS_BETWEEN_LOOKS = 0.01
_MOST_DEATHS = 2


class Worker:
    def __init__(self) -> None:
        self.pending: dict[int, tuple[str, bytes, Callable[[Answer], None]]] = {}
        self._numbers = itertools.count()
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Any = None
        self._next_look = 0.0
        self._deaths = 0
        self._last_words = ""

    def submit(self, request: Packed, receive: Callable[..., None], *args: Any) -> None:
        """Send a compile request to the worker, or answer it at once from the disk cache.

        The method `receive` is called with `args` and the answer, if its object is still alive.
        """
        if request.path and (kept := disk_cache.read(request.path)):
            return receive(*args, kept)
        method = weakref.WeakMethod(receive)

        def deliver(answer: Answer) -> None:
            if request.path and isinstance(answer, Parcel):
                disk_cache.write(request.path, answer)
            if (alive := method()) is not None:
                alive(*args, answer)

        with isolation.lock:
            number = next(self._numbers)
            self.pending[number] = _torch.cache_folder(), request.data, deliver
            self._start() if self._process is None else self._send(number)

    def look(self) -> None:
        """Deliver the answers that the worker has sent, without blocking. Polls at most every 10 ms."""
        if self.pending and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            self._deliver()

    def wait(self, timeout: float | None) -> bool:
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        self._deliver()
        while self.pending and time.monotonic() < end:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            self._deliver()
        return not self.pending

    def _deliver(self) -> None:
        if not isolation.lock.acquire(blocking=False):
            return
        try:
            if self._process is None and self.pending:
                self._start()
            while self._process is not None and self._connection.poll():
                try:
                    number, answer = self._connection.recv()
                except (EOFError, OSError):
                    return self._bury()
                except BaseException:  # Such as Ctrl-C. Half of a message may have been read.
                    self.stop()
                    raise
                self.pending[number][2](answer)
                del self.pending[number]
        finally:
            isolation.lock.release()

    def _start(self) -> None:
        from multiprocessing import Pipe

        if self._deaths >= _MOST_DEATHS:
            return self._fail_all()
        self._connection, theirs = Pipe()
        program = os.path.join(os.path.dirname(__file__), "worker_main.py")
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", program, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # Ctrl-C is for the job.
                    env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"},
                )
        except Exception as error:
            self._deaths, self._last_words = _MOST_DEATHS, f"its process cannot be started: {error}"
            return self._fail_all()
        with contextlib.suppress(OSError):
            self._connection.send([os.path.abspath(folder) for folder in sys.path])
        for number in list(self.pending):
            self._send(number)

    def _send(self, number: int) -> None:
        with contextlib.suppress(OSError):  # It has ended, as the next look finds.
            self._connection.send((number, *self.pending[number][:2]))

    def _bury(self) -> None:
        """Clean up after the worker exits, and fail the pending requests if it crashed.

        If it only ran out of work, `look` starts it again when needed.
        """
        if status := self.stop():
            self._deaths, self._last_words = self._deaths + 1, f"its process ended with status {status}"
            self._fail_all()

    def _fail_all(self) -> None:
        while self.pending:
            self.pending.pop(next(iter(self.pending)))[2](self._last_words)

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGTERM)
        self._connection.close()
        return process.wait()

    def leave_to_the_parent(self) -> None:
        """After a fork, forget the parent's worker. The child starts its own if it needs one."""
        if self._process is not None:
            self._connection.close()
            self._process.returncode, self._process = 0, None


worker = Worker()
atexit.register(worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=worker.leave_to_the_parent)
