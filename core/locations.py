"""Source locations in the traced program. They are cheap to record and only formatted when shown."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any

import attrs

_ROOT = os.path.dirname(os.path.dirname(__file__))
# Installed, the first holds the others. In a checkout it is `api`, and they stand beside it.
_OUR_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (
        *sys.modules[__name__.partition(".")[0]].__path__,
        *(os.path.join(_ROOT, name) for name in ("core", "plugins", "pytree", "variables")),
    )
)
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


def is_library(file: str) -> bool:
    """Whether a file is ours, Python's or an installed package's, so that the user would not edit it."""
    return file.startswith((*_OUR_FOLDERS, _STANDARD_LIBRARY, "<frozen")) or bool(_PACKAGES.match(file))


def is_ours(file: str) -> bool:
    return file.startswith(_OUR_FOLDERS)


def is_standard(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) and not _PACKAGES.match(file)


def short_path(file: str) -> str:
    """A path to show: a library's file from its package down, the user's relative to the current folder."""
    if packages := _PACKAGES.match(file):
        return file[packages.end() :]
    with contextlib.suppress(OSError):  # The current folder may be gone.
        if not is_library(file):
            return file.removeprefix(os.path.join(os.getcwd(), ""))
    return file.removeprefix(_STANDARD_LIBRARY)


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

    @property
    def callee(self) -> str | None:
        """The name that the source text calls at this instruction, such as `os.path.abspath`, or None."""
        positions = next(itertools.islice(self.code.co_positions(), max(self.offset, 0) // 2, None))
        text = linecache.getline(self.file, positions[0] or 0).encode()[positions[2] or 0 :].decode()
        found = re.match(r"([\w.]+)\(", text)
        return found[1] if found else None

    def outward(self) -> Iterator[Location]:
        """This location, then that of each caller."""
        place: Location | None = self
        while place is not None:
            yield place
            place = place.caller

    def in_program(self) -> list[Location]:
        """The call stack, innermost first, without treetrace's own frames, such as those of polyfills."""
        return [place for place in self.outward() if not place.file.startswith(_OUR_FOLDERS)] or [self]

    def in_user_code(self) -> Location:
        """The innermost location on the stack outside libraries and generated code, such as a dataclass's."""
        places = self.in_program()
        own = [place for place in places if not is_library(place.file)]
        return next((place for place in own if place.text), (own or places)[0])

    def stack_trace(self) -> str:
        return "".join(
            f'  File "{place.file}", line {place.line}, in {place.code.co_name}\n    {place.text}\n'
            for place in reversed(self.in_program())
        )

    def __str__(self) -> str:
        file = short_path(self.file) if is_library(self.file) else self.file
        return f"{file}:{self.line}, in {self.code.co_name}"

    def __reduce__(self) -> tuple[Any, ...]:
        # Code objects do not pickle, so only what is shown travels.
        return _restore, ([(place.file, place.line, place.code.co_name) for place in self.outward()],)


@functools.lru_cache(maxsize=1024)
def operand_names(code: CodeType, offset: int, count: int) -> list[str]:
    """The source text of each of the `count` values on the stack before an instruction, bottom first."""
    names, depth = ["<a value>"] * count, count
    unnamed = count
    for inst in reversed([inst for inst in dis.get_instructions(code) if inst.offset < offset]):
        effect = dis.stack_effect(inst.opcode, inst.arg, jump=False)
        if 0 < depth <= unnamed and not inst.opname.startswith(("STORE", "POP", "JUMP", "NOP")):
            unnamed, (line, last, start, end) = depth - 1, inst.positions or (None,) * 4
            text = linecache.getline(code.co_filename, line or 0).encode()[
                start : end if last == line else None
            ]
            names[unnamed] = text.decode(errors="replace").strip() or names[unnamed]
        if (depth := depth - effect) <= 0:
            break
    return names


def _restore(chain: list[tuple[str, int, str]]) -> Location | None:
    blank, place = compile("", "", "exec"), None
    for file, line, name in reversed(chain):
        place = Location(blank.replace(co_filename=file, co_firstlineno=line, co_name=name), -1, place)
    return place
