"""Replaces `torch.compile` in a script's subprocesses. `treetrace run` puts this folder on PYTHONPATH."""

import contextlib
import importlib
import os
import sys

sys.path.remove(os.path.dirname(__file__))
with contextlib.suppress(ImportError, KeyError):  # It may be another Python, which lacks treetrace.
    importlib.import_module("treetrace._running").replace_in_a_worker()

# Import the `sitecustomize` that this one shadows. If there is none, `site` ignores the error.
del sys.modules[__name__]
importlib.import_module(__name__)
