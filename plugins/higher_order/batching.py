"""What the tensor operations and the higher-order ops must both know of `vmap`."""

from __future__ import annotations

import contextvars

batching = contextvars.ContextVar("batching", default=False)  # Whether a body of vmap is being traced.
