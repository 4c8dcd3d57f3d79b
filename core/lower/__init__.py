"""Making a finished trace fit for what will run it."""

from __future__ import annotations
