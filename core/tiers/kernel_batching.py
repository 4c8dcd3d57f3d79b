"""Building many of Inductor's CPU kernels from one C++ file.

Inductor starts the C++ compiler once for each kernel, and most of that time goes on torch's headers. The
kernels, their bindings and the compiler's flags stay Inductor's own. In its disk cache, a symlink leads from
each kernel's name to the library that has it, so a kernel is found whichever batch built it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from .. import _torch

_KERNELS_FOR_A_THREAD = 12  # About as many as take the time of the headers.
_HEADER = re.compile(r"^ *#(?:include .*|define PY_SSIZE_T_CLEAN)$", re.MULTILINE)
_ENTRY = re.compile(r'extern "C"(?=\s+void\s+kernel\()')
# A template brings macros and helpers, which might meet those of another.
_PLAIN = re.compile(rf"(?:\s*#include .*\n)*\s*{_ENTRY.pattern}(?:[^#]|#pragma )*+")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def folder_of_links() -> str:
    """The cache folder of kernel symlinks for the present C++ flags. Finding the flags takes a second."""
    return folder_named(_digest(_torch.kernel_build_command()))


def folder_named(name: str) -> str:
    return os.path.join(_torch.cache_folder(), "treetrace", name)


@attrs.define(eq=False)
class _Kernel:
    """A stand-in for a kernel in the globals of Inductor's wrapper, until the kernel has been loaded."""

    argtypes: list[str]
    source: str
    name: str = attrs.field(init=False)
    function: Callable[..., Any] | None = None

    @name.default
    def _name(self) -> str:
        return "kernel_" + _digest(f"{self.argtypes}{self.source}")

    def __call__(self, *args: Any) -> Any:
        """Run the kernel. Builds it first if it is needed early, as in autotuning, or its build stopped."""
        if self.function is None and _open.build is not None:
            _open.build.finish()
        if self.function is None:
            self.function = _torch.KernelCache.load_pybinding(self.argtypes, self.source)
        return self.function(*args)

    def with_binding(self) -> str:
        """The C++ source that Inductor would build for this kernel, as an extension module named `name`."""
        texts = []
        load = staticmethod(lambda text, *args, **kwargs: texts.append(text))
        recorder: Any = type("Recorder", (_torch.KernelCache,), {"load_async": load})
        recorder.load_pybinding_async(self.argtypes, self.source)
        return str(texts[0]).replace("PyInit_kernel", f"PyInit_{self.name}")

    @property
    def loader(self) -> Any:
        return type("Loader", (_torch.KernelCache,), {"entry_function": self.name})


@attrs.define(eq=False)
class _Group:
    """A batch of kernels to build with the same compiler flags."""

    folder: str
    config: dict[str, Any]
    missing: dict[str, _Kernel] = attrs.Factory(dict)
    started: list[tuple[list[_Kernel], Callable[[], Any]]] = attrs.Factory(list)
    places: list[tuple[dict[str, Any], str]] = attrs.Factory(list)

    def link_of(self, kernel: _Kernel) -> str:
        return os.path.join(self.folder, f"{kernel.name}.so")

    def start(self, threads: int = 1, submit: Callable[..., Any] | None = None) -> None:
        kernels, self.missing = list(self.missing.values()), {}
        count = min(threads, -(-len(kernels) // _KERNELS_FOR_A_THREAD))
        for batch in (kernels[start::count] for start in range(count)):
            self.started.append((batch, batch[0].loader.load_async(_joined(batch), submit_fn=submit)))

    def finish(self) -> None:
        with _torch.inductor_config.patch(self.config):
            self.start()
            for batch, load in self.started:
                # If a kernel is at fault, it fails again below, with Inductor's own error.
                with contextlib.suppress(_torch.CppCompileError):
                    for kernel in batch:
                        _link(self.link_of(kernel), load().__file__)
            for scope, name in self.places:
                scope[name].function = scope[name] = self._loaded(scope[name])

    def _loaded(self, kernel: _Kernel) -> Any:
        if not _is_whole(link := self.link_of(kernel)):
            return _torch.KernelCache.load_pybinding(kernel.argtypes, kernel.source)
        return _torch.load_extension(kernel.loader, link, os.path.basename(self.folder)).kernel


def _link(link: str, library: str) -> None:
    os.makedirs(folder := os.path.dirname(link), exist_ok=True)
    draft = Path(f"{link}.{os.getpid()}")
    draft.write_text(str(os.path.getsize(library)))
    draft.replace(f"{link}.size")
    draft.symlink_to(os.path.relpath(library, folder))
    draft.replace(link)


def _is_whole(link: str) -> bool:
    """Whether the library at `link` exists and has its recorded size. A truncated one is deleted.

    Loading that would crash the process, so it is built anew.
    """
    if not os.path.exists(link):
        return False
    with contextlib.suppress(OSError):
        if Path(f"{link}.size").read_text() == str(os.path.getsize(link)):
            return True
    Path(link).resolve().unlink(missing_ok=True)
    return False


def _joined(kernels: list[_Kernel]) -> str:
    texts = [kernel.with_binding() for kernel in kernels]
    parts = list(dict.fromkeys(line.strip() for text in texts for line in _HEADER.findall(text)))
    for place, text in enumerate(texts):
        parts.append(f"namespace batched{place} {{\n{_ENTRY.sub('static', _HEADER.sub('', text))}\n}}")
    return "\n".join(parts)


@attrs.define(eq=False)
class _Build:
    folder: str | None
    groups: dict[str, _Group] = attrs.Factory(dict)

    def add(self, scope: dict[str, Any], submit: Callable[..., Any]) -> None:
        names = [name for name, value in scope.items() if type(value) is _Kernel]
        if not names:
            return
        folder = self.folder or folder_of_links()
        if (group := self.groups.get(folder)) is None:
            group = self.groups[folder] = _Group(folder, _torch.changed_settings(_torch.inductor_config))
        for name in names:
            group.places.append((scope, name))
            if not _is_whole(group.link_of(scope[name])):
                group.missing[scope[name].name] = scope[name]
        if (threads := _torch.compile_threads()) > 1:
            group.start(threads, submit)

    def finish(self) -> None:
        while self.groups:
            self.groups.popitem()[1].finish()


class _Open(threading.local):
    build: _Build | None = None


_open = _Open()


@contextlib.contextmanager
def building(folder: str | None = None) -> Iterator[None]:
    """Batch Inductor's CPU kernels, and build them by the end of the outermost such block.

    `folder` holds their symlinks, and defaults to `folder_of_links()`.
    """
    if _open.build is not None:
        yield
        return
    _intercept()
    _torch.renew_compile_pool()
    build = _open.build = _Build(folder)
    try:
        yield
    finally:
        _open.build = None
    build.finish()


@functools.cache
def _intercept() -> None:
    """Patch Inductor, once, to batch its C++ kernels. A thread outside `building` is not affected."""
    compiler = _torch.AsyncCompile
    build_alone, wait = compiler.cpp_pybinding, compiler.wait

    def cpp_pybinding(self: Any, argtypes: list[str], source_code: str) -> Any:
        if _open.build is None or not _PLAIN.fullmatch(source_code):
            return build_alone(self, argtypes, source_code)
        return _Kernel(argtypes, source_code)

    def start_and_wait(self: Any, scope: dict[str, Any]) -> None:
        if _open.build is not None:
            _open.build.add(scope, self.submit)
        wait(self, scope)

    def load_wrapper(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a `cpp_wrapper` library through its symlink, which saves finding the compiler's flags."""
        if _open.build is None:
            return load_alone(*args, **kwargs)
        name = _digest(f"{args}{kwargs}")
        link = os.path.join(_open.build.folder or folder_of_links(), f"wrapper_{name}.so")
        if _is_whole(link):
            return getattr(_torch.load_extension(cls, os.path.realpath(link), name), cls.entry_function)
        function = load_alone(*args, **kwargs)
        _link(link, function.__self__.__file__)
        return function

    load_alone = _torch.WrapperCache.load_pybinding
    compiler.cpp_pybinding, compiler.wait = cpp_pybinding, start_and_wait
    _torch.WrapperCache.load_pybinding = classmethod(load_wrapper)
