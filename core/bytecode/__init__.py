"""Decoding and running CPython bytecode.

The handlers here move values on the stack. `protocol` implements the operations on those values.
"""

from __future__ import annotations
