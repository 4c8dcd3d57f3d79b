"""A disk cache of the worker's compiled code, so that a restarted job needs no worker or C++ compiler.

torch's own cache is keyed by the compiler's version, which it runs the compiler to find.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from .. import _torch
from .kernel_batching import folder_named

_SETTINGS = "TORCHINDUCTOR_", "TORCH_COMPILE_", "ATEN_"
_OF_NO_EFFECT = "TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS"


def path_for(request: bytes) -> Path:
    settings = [
        x for x in sorted(os.environ.items()) if x[0].startswith(_SETTINGS) and x[0] not in _OF_NO_EFFECT
    ]
    digest = hashlib.sha256(request + _installation() + repr(settings).encode()).hexdigest()
    return Path(folder_named("answers"), digest)


@functools.cache
def _installation() -> bytes:
    """A hash of the Python and torch versions, treetrace's sources and the CPU features that kernels use."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256(f"{sys.version_info[:2]}{torch.__version__}{platform.machine()}".encode())
    digest.update(repr(sorted(_torch.cpu_features().items())).encode())
    for file in sorted([*root.glob("core/**/*.py"), *root.glob("plugins/**/*.py")]):
        digest.update(file.read_bytes())
    return digest.digest()


def read(path: Path) -> Any:
    """The worker's answer that is stored at `path`. None if it is missing or damaged."""
    with contextlib.suppress(Exception):
        return pickle.loads(path.read_bytes())
    return None


def write(path: Path, answer: object) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(answer))
        draft.replace(path)
