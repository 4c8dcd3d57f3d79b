"""Places in the traced program. They are cheap to record and only formatted when shown."""

from __future__ import annotations

import linecache
import os
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any

import attrs

_OUR_FOLDERS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), name, "")
    for name in ("core", "plugins", "pytree")
)
_LIBRARY_FOLDERS = (*_OUR_FOLDERS, *(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<frozen")


@attrs.define(eq=False)
class Location:
    """An instruction of a frame, and the chain of calls that led to it."""

    code: CodeType
    offset: int
    caller: Location | None
    owner: Any = None  # A plugin's label for the frame: the module whose call it is.

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def line(self) -> int:
        for start, end, line in self.code.co_lines():
            if start <= self.offset < end and line is not None:
                return line
        return self.code.co_firstlineno

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def outward(self) -> Iterator[Location]:
        """This place, then each caller."""
        place: Location | None = self
        while place is not None:
            yield place
            place = place.caller

    def in_program(self) -> list[Location]:
        """The chain, innermost first, without the frames of our own polyfills."""
        return [place for place in self.outward() if not place.file.startswith(_OUR_FOLDERS)] or [self]

    def in_user_code(self) -> Location:
        """The innermost place outside any installed library."""
        places = self.in_program()
        return next((place for place in places if not place.file.startswith(_LIBRARY_FOLDERS)), places[0])

    def describe(self) -> list[str]:
        """The user's own line, then the library line beneath it if that is where it happened."""
        user, innermost = self.in_user_code(), self.in_program()[0]
        return [f"  {user}"] if user is innermost else [f"  {user}", f"  which reaches {innermost}"]

    def stack_trace(self) -> str:
        return "".join(
            f'  File "{place.file}", line {place.line}, in {place.code.co_name}\n    {place.text}\n'
            for place in reversed(self.in_program())
        )

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, in {self.code.co_name}:    {self.text}".rstrip(": ")
