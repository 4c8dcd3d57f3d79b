"""One plugin for each higher-order op. They use nothing of ours but `plugin_api`, `pytree` and `_torch`."""

from __future__ import annotations
