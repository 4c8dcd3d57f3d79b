"""Detecting whether a weight's data has been mutated.

A tensor's version misses writes through `.data`, NumPy and the storage. So memory that torch has allocated is
marked copy-on-write, which costs no copy, and which torch undoes when anything asks for a writable pointer. A
private mapping of a file, as safetensors makes, cannot be marked. There Linux says which pages are written.
Any other weight is compared with a copy.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import attrs
import torch

from .. import _torch
from ..ir.metadata import span_of

_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20  # In the last byte of a page's entry.
_CLEAN = bytes(x for x in range(256) if x & _OF_A_FILE or not x & (_PRESENT | _SWAPPED))
storage_of = torch.Tensor.untyped_storage

Test: TypeAlias = Callable[[torch.Tensor], bool]


def can_be_marked(weight: torch.Tensor) -> bool:
    """Whether a copy-on-write mark on `weight` would be safe, and would catch every write.

    Memory that NumPy shares is not resizable, and memory that DLPack shares has another owner.
    """
    is_own = storage_of(weight).resizable() and _torch.is_sole_owner(weight) and not weight.is_inference()
    return is_own and (
        weight.requires_grad or _torch.can_resize_when_marked()
    )  # One that learns cannot grow.


def by_mark(weight: torch.Tensor) -> Test:
    """A test that `weight` still has its copy-on-write mark and its present version.

    The version catches a write that another thread began before the mark was set.
    """
    version, is_marked = _torch.version_of(weight), _torch.is_copy_on_write
    return lambda tensor: is_marked(tensor) and _torch.version_of(tensor) == version


def without_a_mark(weight: torch.Tensor, trusts_versions: bool) -> Test:
    if (pages := _FilePages.of(storage_of(weight))) is not None:
        return pages.are_clean
    if trusts_versions and not weight.is_inference():
        version = _torch.version_of(weight)
        return lambda tensor: _torch.version_of(tensor) == version
    kept = bytearray(_memory_of(weight))
    return lambda tensor: kept == _memory_of(tensor)


def _memory_of(weight: torch.Tensor) -> Any:
    """A ctypes view of a weight's bytes, from its first element to its last or to the storage's end."""
    storage, width = storage_of(weight), weight.element_size()
    start = int(weight.storage_offset()) * width
    count = max(0, min(span_of(weight) * width, storage.nbytes() - start))
    return (ctypes.c_char * count).from_address(storage.data_ptr() + start)


@attrs.frozen
class _FilePages:
    """Detects writes to a storage that is a private mapping of a file, through Linux's page map.

    A write gives the process its own copy of a page. Until then the page follows the file, so that is watched
    too.
    """

    address: int
    first: int
    count: int
    path: str
    stamp: Hashable

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> _FilePages | None:
        with contextlib.suppress(OSError):
            return None if storage.resizable() or not storage.nbytes() else cls._found(storage)
        return None

    @classmethod
    def _found(cls, storage: torch.UntypedStorage) -> _FilePages | None:
        start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        with open("/proc/self/maps", errors="surrogateescape") as lines:
            for line in lines:
                span, access, _, _, inode, *name = line.rstrip("\n").split(maxsplit=5)
                low, high = (int(end, 16) for end in span.split("-"))
                if low <= start < stop <= high:
                    break
            else:
                return None
        if not (access.endswith("p") and name and os.stat(name[0]).st_ino == int(inode)):
            return None
        first = start // mmap.PAGESIZE
        pages = cls(start, first, (stop - 1) // mmap.PAGESIZE + 1 - first, name[0], _stamp_of(name[0]))
        # A sandbox may report nothing. A true report shows the page that has just been read.
        is_reported = storage[0] >= 0 and pages._flags()[0] & _OF_A_FILE
        return pages if is_reported and not pages._flags().translate(None, _CLEAN) else None

    def _flags(self) -> bytes:
        return os.pread(_page_map(os.getpid()), 8 * self.count, 8 * self.first)[7::8]

    def are_clean(self, weight: torch.Tensor) -> bool:
        try:
            return (
                storage_of(weight).data_ptr() == self.address
                and not self._flags().translate(None, _CLEAN)
                and _stamp_of(self.path) == self.stamp
            )
        except OSError:
            return False


def _stamp_of(path: str) -> Hashable:
    found = os.stat(path)
    return found.st_ino, found.st_size, found.st_ctime_ns


@functools.cache
def _page_map(process: int) -> int:
    return os.open("/proc/self/pagemap", os.O_RDONLY)
