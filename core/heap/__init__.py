"""Outside state and its changes: guarded reads, and the journal of writes."""

from __future__ import annotations
