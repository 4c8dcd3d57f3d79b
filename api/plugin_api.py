"""All that a plugin needs, and the stable surface for writing one. See docs/plugins.md."""

from __future__ import annotations

from .core.plugin_api import *  # noqa: F403
from .core.plugin_api import __all__ as __all__
