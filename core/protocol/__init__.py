"""Python's object protocol on Variables: attributes, calls, operators, containers and classes."""

from __future__ import annotations
