"""Checking thousands of objects for changes at once, by reading their fields straight from memory.

That is far quicker than a call for each. Only words inside objects that the snapshot holds are read, and each
must at first equal what Python itself reports. It needs CPython 3.11 with NumPy loaded. Elsewhere the
snapshot takes over no check, and the caller uses ordinary calls.
"""

from __future__ import annotations

import ctypes
import sys
import types
from collections import OrderedDict
from typing import Any

_WORD = 8
_TYPE, _LENGTH, _VERSION, _NAMESPACE = 1, 2, 3, -3  # In words from an object's address.
_HAS_MANAGED_DICT = 1 << 4
_IS_KNOWN_LAYOUT = (
    sys.implementation.name == "cpython" and sys.version_info[:2] == (3, 11) and object.__basicsize__ == 16
)
_FEWEST = 64  # Below this, asking each object is as quick.


class Snapshot:
    """The expected memory words of many objects (dict version, type, length, `__dict__`), to compare at once.

    Each `note_` method returns whether it has taken over that check. If not, the caller must make it.
    """

    def __init__(self, size: int) -> None:
        self._numpy = sys.modules.get("numpy") if _IS_KNOWN_LAYOUT and size >= _FEWEST else None
        self._held: list[Any] = []
        self._expected: dict[int, int] = {}

    def _note(self, obj: Any, offset: int, expected: int, *referents: Any) -> bool:
        place = id(obj) // _WORD + offset
        if self._numpy is None or ctypes.c_uint64.from_address(place * _WORD).value != expected:
            return False
        self._held += obj, *referents  # While they live, no other object can have their addresses.
        self._expected[place] = expected
        return True

    def note_version(self, mapping: dict[Any, Any], version: int) -> bool:
        return issubclass(type(mapping), dict) and self._note(mapping, _VERSION, version)

    def note_type(self, obj: Any, cls: type) -> bool:
        return self._note(obj, _TYPE, id(cls), cls)

    def note_empty(self, container: Any) -> bool:
        return type(container) in (dict, OrderedDict) and self._note(container, _LENGTH, 0)

    def note_namespace(self, obj: Any, namespace: Any) -> bool:
        is_managed = type(obj).__flags__ & _HAS_MANAGED_DICT
        return bool(is_managed) and self._note(obj, _NAMESPACE, id(namespace), namespace)

    def seal(self) -> bool:
        """Build the arrays that `differs` compares, after the last `note_` call. False if none succeeded."""
        if self._numpy is None or not self._expected:
            return False
        numpy, places = self._numpy, sorted(self._expected)
        # The array spans all that lies between them, but `take` touches only the places.
        span = {
            "data": (places[0] * _WORD, True),
            "shape": (places[-1] - places[0] + 1,),
            "typestr": numpy.dtype(numpy.uint64).str,
            "version": 3,
        }
        self._take = numpy.asarray(types.SimpleNamespace(__array_interface__=span)).take
        self._offsets = numpy.array(places, dtype=numpy.intp) - places[0]
        self._words = numpy.array([self._expected[place] for place in places], dtype=numpy.uint64).tobytes()
        return True

    def differs(self) -> bool:
        return bool(self._take(self._offsets).tobytes() != self._words)
