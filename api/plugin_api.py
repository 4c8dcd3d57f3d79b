"""All that a plugin needs, and the stable surface for writing one. See docs/plugins.md."""

from __future__ import annotations

from ._checking import check_model
from .core import plugin_api as _core
from .core.plugin_api import *  # noqa: F403

__all__ = ["check_model"]
__all__ += _core.__all__
