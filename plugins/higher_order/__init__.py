"""One plugin for each higher-order op. They use nothing of ours but `plugin_api`, and `_torch` for names."""

from __future__ import annotations
