"""The program of the process that compiles. It is run by its path, so the user's script is never imported."""

from __future__ import annotations

import itertools
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

_MOST_IDLE_SECONDS = 60  # Then it gives its memory back. The job starts another when it needs one.


def _receive(connection: Connection[Any, Any], requests: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            requests.put(connection.recv())
    except (EOFError, OSError):
        os.killpg(0, signal.SIGTERM)  # The job has ended.


def _send(connection: Connection[Any, Any], replies: queue.SimpleQueue[Any]) -> None:
    """Send replies from a thread of their own, and exit the process at a None.

    The parent reads only during its calls, and compiling the next piece need not wait for that.
    """
    while (reply := replies.get()) is not None:
        connection.send(reply)
    os._exit(0)


def main() -> None:
    connection: Connection[Any, Any] = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    requests, replies = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
    threading.Thread(target=_receive, args=(connection, requests), daemon=True).start()
    sender = threading.Thread(target=_send, args=(connection, replies), daemon=True)
    sender.start()
    os.nice(19)
    sys.path[:] = requests.get()
    from treetrace.core import _torch
    from treetrace.core.tiers import building

    _torch.build_under_another_name()
    waiting: list[Any] = []
    while True:
        try:
            while not (waiting and requests.empty()):
                waiting.append(requests.get(timeout=_MOST_IDLE_SECONDS))
        except queue.Empty:
            replies.put(None)
            return sender.join()
        folder = os.environ["TORCHINDUCTOR_CACHE_DIR"] = waiting[0][1]
        alike = itertools.takewhile(lambda request: request[1] == folder, waiting)  # noqa: B023
        for answer in building.build_for_another_process([data for _, _, data in alike]):
            replies.put((waiting.pop(0)[0], answer))


if __name__ == "__main__":
    main()
