"""Runs a job in a forked process, so that nothing it does or caches reaches the next job."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch


class ChildFailed(Exception):
    """The job raised, its process died, or its time ran out."""


def forked(job: Callable[[], Any], *, seconds: float = 600, quiet: bool = False) -> Any:
    """The result of `job()`, which must pickle. With `quiet`, what the job prints is dropped."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    sys.stderr.flush()
    pid = os.fork()
    if pid == 0:
        try:
            # torch rebuilds its thread pool after a fork, without a lock. Left to the autograd threads
            # of a CUDA build, which start together, that can abort the process.
            torch.set_num_threads(torch.get_num_threads())
            if quiet:
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            writer.send((job(), None))
        except BaseException:
            writer.send((None, traceback.format_exc()))
        finally:
            os._exit(0)
    writer.close()
    try:
        result, failure = reader.recv() if reader.poll(seconds) else (None, f"no answer in {seconds:g} s")
    except EOFError:
        result, failure = None, "the process died"
    finally:
        reader.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if failure:
        raise ChildFailed(failure)
    return result
