"""`treetrace run` puts this folder on the PYTHONPATH of the processes that a script starts."""

import contextlib
import importlib
import os
import sys

sys.path.remove(os.path.dirname(__file__))
with contextlib.suppress(ImportError, KeyError):  # It may be another Python, which lacks treetrace.
    importlib.import_module("treetrace._running").replace_in_a_worker()

# The module of this name that the folder has hidden. If there is none, `site` ignores the error.
del sys.modules[__name__]
importlib.import_module(__name__)
