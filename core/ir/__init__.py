"""What a capture is made of, as plain data: nodes, guards, effects and segments."""

from __future__ import annotations
