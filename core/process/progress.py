"""Progress messages on stderr for slow work."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS = 1.0  # Work that ends sooner is not announced.
_SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def shown(label: str) -> Iterator[None]:
    """Show `label` and the elapsed seconds on stderr: in place on a terminal, else a line now and then."""
    done, started, stream = threading.Event(), time.monotonic(), sys.stderr
    in_place = stream.isatty()

    def tick() -> None:
        shown = ""
        while not done.wait(_SECONDS_BETWEEN_LINES if shown and not in_place else _QUIET_SECONDS):
            shown = f"{label}... {time.monotonic() - started:.0f} s"
            print(shown, end="\r" if in_place else "\n", file=stream, flush=True)
        if shown and in_place:
            print(" " * len(shown), end="\r", file=stream, flush=True)

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def on_a_terminal(label: str) -> contextlib.AbstractContextManager[None]:
    return shown(label) if sys.stderr is not None and sys.stderr.isatty() else contextlib.nullcontext()
