"""Replaces `torch.compile` with `treetrace.compile`, in a `with` block or for a script under `treetrace run`.

torch is imported late: it reads settings from the environment, which a script may change first.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import json
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable, Iterator
from importlib import machinery
from typing import Any

import attrs

_FOR_WORKERS = "TREETRACE_RUN"


@contextlib.contextmanager
def replacing_torch_compile(*, backend: str | None = None, background: bool = True) -> Iterator[None]:
    """Within the block, make `torch.compile` and `Module.compile` use `treetrace.compile`.

    What they return keeps working afterwards. A `backend` overrides the one that the program asks for.
    `torch.compiler.save_cache_artifacts` first waits for compiling to finish.
    """
    import torch

    theirs, save = torch.compile, torch.compiler.save_cache_artifacts
    forced: dict[str, Any] = {"backend": backend, "mode": None, "options": None} if backend else {}

    @functools.wraps(save)
    def save_when_built() -> Any:
        from ._status import wait

        wait()
        return save()

    @functools.wraps(theirs)
    def ours(*args: Any, **kwargs: Any) -> Any:
        from ._compiled import compile

        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("torch.") and caller not in ("torch.nn.modules.module", "torch.compiler"):
            return theirs(*args, **kwargs)  # torch's own operators depend on Dynamo.
        return compile(*args, background=background, **kwargs | forced)

    torch.compile, torch.compiler.save_cache_artifacts = ours, save_when_built
    try:
        yield
    finally:
        torch.compile, torch.compiler.save_cache_artifacts = theirs, save


@attrs.frozen(eq=False)
class _AfterTorch:
    """An import finder that calls `action` once torch has been imported. The other finders do the search."""

    action: Callable[[], object]

    def find_spec(self, name: str, *where: Any) -> Any:
        others = [finder for finder in sys.meta_path if finder is not self] if name == "torch" else []
        spec: Any = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._load, spec.loader)
        return spec

    def _load(self, loader: Any, module: types.ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self.action()


def replace_in_a_worker() -> None:
    """In a subprocess of `treetrace run`, have `torch.compile` replaced as soon as torch is imported."""
    replacing = replacing_torch_compile(**json.loads(os.environ[_FOR_WORKERS]))
    sys.meta_path.insert(0, _AfterTorch(replacing.__enter__))
    globals()["_never_left"] = replacing


def run_script(script: str, is_module: bool, arguments: list[str], **options: Any) -> int:
    """Run a script or module with `torch.compile` replaced, and print a summary of its graphs and breaks.

    Gives the exit code, unless the script raises SystemExit with its own.
    """
    folders = os.path.join(os.path.dirname(__file__), "_site"), os.environ.get("PYTHONPATH")
    os.environ.update(
        {_FOR_WORKERS: json.dumps(options), "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    )
    try:
        with contextlib.ExitStack() as stack:
            finder = _AfterTorch(lambda: stack.enter_context(replacing_torch_compile(**options)))
            finder.action() if "torch" in sys.modules else sys.meta_path.insert(0, finder)
            _run_as_main(script, is_module, arguments)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    finally:
        print(_summary(), file=sys.stderr)
    return 0


def _run_as_main(script: str, is_module: bool, arguments: list[str]) -> None:
    """Run a script as the interpreter does. runpy would give it other globals, and clear them afterwards."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {}, __builtins__=builtins)
    sys.argv = ["-m" if is_module else script, *arguments]
    sys.orig_argv = [*sys.orig_argv[:1], *["-m"] * is_module, script, *arguments]
    path = os.getcwd() if script == "." else os.path.join(os.getcwd(), script)
    is_archive = not is_module and pkgutil.get_importer(path) is not None  # Or a folder.
    first = os.getcwd() if is_module else path if is_archive else os.path.dirname(os.path.realpath(script))
    is_safe = sys.flags.safe_path  # Then Python has put nothing in front for us either.
    sys.path[: not is_safe] = [first] if is_archive or not is_safe else []
    if is_module or is_archive:
        runpy._run_module_as_main(script if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    kind = machinery.SourcelessFileLoader if path.endswith(".pyc") else machinery.SourceFileLoader
    loader = kind("__main__", path)
    vars(main).update({"__cached__": None} if sys.version_info < (3, 15) else {}, __file__=path)
    main.__loader__ = loader
    if kind is machinery.SourceFileLoader:  # Its own `get_code` would write a cache.
        code: Any = builtins.compile(loader.get_data(path), path, "exec", dont_inherit=True)
    else:
        code = loader.get_code("__main__")
    exec(code, vars(main))


def _summary() -> str:
    from ._status import status
    from .core.breaks.break_records import totals

    graphs, breaks = totals.graphs, len(totals.breaks)
    counts = f"{graphs} graph{'s' * (graphs != 1)}, {breaks} break{'s' * (breaks != 1)}"
    lines = [f"  {line}" for line in str(status()).splitlines()] if graphs or breaks else []
    return "\n".join([f"treetrace: {counts}, {totals.seconds:.1f} seconds compiling", *lines])
