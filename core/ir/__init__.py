"""What a capture is made of, as plain data: nodes, guards, effects and the rules of operations."""

from __future__ import annotations
