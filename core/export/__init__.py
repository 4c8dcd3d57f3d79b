"""Turning a trace into an `ExportedProgram`, and handing that to torch's own tools."""

from __future__ import annotations
