"""The command line. torch is imported late, so that help and usage errors are quick."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import importlib
import importlib.util
import inspect
import math
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from . import __version__

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130
_EXAMPLE_SIZE = 4
_KEYS_OF_WEIGHTS = "state_dict", "model_state_dict", "model"

_DTYPES = (
    "float64 float32 float16 bfloat16 complex128 complex64 int64 int32 int16 int8 uint8 bool "
    "double float half long int short"
).split()
_TENSOR = re.compile(r"(?:torch\.)?(\w+)\[([^\[\]]*)\]")
_AXIS = re.compile(r"([0-9]+)|([a-z_][a-z0-9_]*)(?:=([0-9]+))?(?::([0-9]*)\.\.([0-9]*))?")
_KEYWORD = re.compile(r"\s*([^\W\d]\w*)\s*=(.*)", re.DOTALL)

_EPILOG = """\
examples:
  treetrace explain model.py:Net --input 'float32[2,3]' --html report.html
  treetrace export package.module:net --input 'int64[batch,length=128]' -o net.pt2

exit codes:
  0 done, 1 the program is refused or fails, 2 the command is wrong, 130 interrupted
"""


class _Misuse(Exception):
    """A usage error: the command names a missing file or object, or its options do not fit the program."""


@attrs.frozen
class _Axis:
    """An axis of a tensor on the command line. It has a name, a size, or both."""

    name: str | None
    size: int | None
    min: int | None
    max: int | None


@attrs.frozen
class _Input:
    """A tensor argument, as one `--input` describes it."""

    keyword: str | None
    dtype: str
    axes: tuple[_Axis, ...]


@attrs.frozen
class _Target:
    place: str
    name: str
    is_factory: bool = False

    @property
    def is_file(self) -> bool:
        return self.place.endswith(".py")


def _input(text: str) -> _Input:
    keyword, text = named.groups() if (named := _KEYWORD.fullmatch(text)) else (None, text)
    # A space between two sizes stays, so that `[2 3]` is a mistake and not `[23]`.
    head, bracket, rest = text.lower().partition("[")
    tensor = _TENSOR.fullmatch(
        "".join(head.split()) + bracket + re.sub(r"\s*([],=:]|\.\.)\s*", r"\1", rest.strip())
    )
    if tensor is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a dtype and a shape, such as 'float32[2,3]'")
    dtype, shape = tensor.groups()
    if dtype not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{dtype!r} is not a dtype; choose from {', '.join(_DTYPES)}")
    axes = []
    for part in shape.removesuffix(",").split(",") if shape else ():
        axis = _AXIS.fullmatch(part)
        if axis is None:
            raise argparse.ArgumentTypeError(
                f"{part!r} in {text!r} is not a size, or a name as in n, n=8 or n:1..64"
            )
        numbers = axis[1] or axis[3], axis[4], axis[5]
        axes.append(_Axis(axis[2], *[int(number) if number else None for number in numbers]))
    return _Input(keyword, dtype, tuple(axes))


def _target(text: str) -> _Target:
    target = _Target(*text.removesuffix("()").rpartition(":")[::2], text.endswith("()"))
    dotted = [target.name] if target.is_file else [target.name, target.place]
    if not all(part.isidentifier() for name in dotted for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not FILE.py:NAME or package.module:NAME")
    if target.is_file and not os.path.isfile(target.place):
        raise argparse.ArgumentTypeError(f"there is no file {target.place!r}")
    return target


def _existing(text: str) -> Path:
    if not os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return Path(text)


def _output(text: str) -> Path:
    if os.path.isdir(text or "."):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder")
    if not os.path.isdir(Path(text).parent):
        raise argparse.ArgumentTypeError(f"there is no folder {str(Path(text).parent)!r}")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": _EPILOG, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(
        "treetrace", description="Capture a PyTorch program as a graph.", **style
    )
    parser.add_argument("--version", action="version", version=f"treetrace {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[argparse.Namespace], int], name: str, text: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", **style)
        made.set_defaults(run=run)
        return made

    explain = command(_explain, "explain", "show what a program is captured as, or why it is refused")
    export = command(_export, "export", "save a program as a torch.export archive, or as ONNX")
    run = command(_run, "run", "run a script with treetrace.compile in the place of torch.compile")
    run.add_argument("-m", action="store_true", dest="is_module", help="run a module, as python -m does")
    run.add_argument("--backend", metavar="NAME", help="use this backend, whichever the script asks for")
    run.add_argument("--wait", action="store_true", help="make each call wait for its compiled code")
    # As two arguments, a `--` between them would be dropped.
    run.add_argument(
        "words", nargs=argparse.PARSER, metavar="SCRIPT", help="the script or module, and its arguments"
    )
    command(_list_plugins, "plugins", "list the plugins in force and their hooks")
    for made in explain, export:
        made.add_argument(
            "target",
            type=_target,
            metavar="FILE.py:NAME",
            help="a function, a module, a class that takes no arguments, or NAME() for a function that "
            "makes one; package.module:NAME works too",
        )
        made.add_argument(
            "--weights", type=_existing, metavar="FILE", help="a state dict to load into the module"
        )
        made.add_argument(
            "-i",
            "--input",
            type=_input,
            action="append",
            default=[],
            metavar="DTYPE[SHAPE]",
            help="one for each argument, such as 'float32[2,3]'; a name, as in 'float32[batch,3]', "
            f"is a size that may vary, traced at {_EXAMPLE_SIZE} unless given as batch=16; "
            "batch:1..64 bounds it, and 'mask=bool[2]' is given by keyword",
        )
    explain.add_argument("--html", type=_output, metavar="PAGE", help="also save the report as a web page")
    export.add_argument(
        "-o", "--output", type=_output, required=True, metavar="FILE", help="FILE.pt2 or FILE.onnx"
    )
    return parser


def _progress(label: str) -> contextlib.AbstractContextManager[None]:
    from .core.process import progress

    return progress.shown(label)


def _save(path: Path, write: Callable[[Any], object]) -> None:
    """Save a file atomically: `write` fills a temporary file beside `path`, which is then renamed."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        with path.open("wb") as file:
            write(file)
        return
    real = path.resolve()
    partial = real.with_name(f".treetrace-{os.getpid()}.partial")
    try:
        with _progress(f"Writing {path}"), partial.open("wb") as file:
            write(file)
        partial.replace(real)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    print(f"Wrote {path}", file=sys.stderr)


def _import(target: _Target) -> ModuleType:
    if not target.is_file:
        sys.path.insert(0, os.getcwd())  # As `python -m` does.
        try:
            return importlib.import_module(target.place)
        except ModuleNotFoundError as error:
            if not f"{target.place}.".startswith(f"{error.name}."):
                raise
            raise _Misuse(f"there is no module {target.place!r}") from None
    path = Path(target.place).resolve()
    sys.path.insert(0, str(path.parent))  # As `python FILE.py` does.
    name = path.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load(target: _Target, for_inference: bool) -> Any:
    import torch

    found: Any = _import(target)
    for name in target.name.split("."):
        if not hasattr(found, name):
            near = "".join(f"; did you mean {n!r}?" for n in difflib.get_close_matches(name, dir(found), 1))
            raise _Misuse(f"{target.place} has no {target.name!r}{near}")
        found = getattr(found, name)
    if isinstance(found, type) or (target.is_factory and callable(found)):
        if problem := _mismatch(found, (), {}):
            raise _Misuse(f"{target.name} needs arguments ({problem}); name what it makes instead")
        found = found()
        if for_inference and isinstance(found, torch.nn.Module):
            found.eval()
    if not callable(found):
        raise _Misuse(f"{target.name} is a {type(found).__name__}, which cannot be called")
    return found


def _mismatch(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


def _load_weights(fn: Any, path: Path) -> None:
    import torch

    module = getattr(fn, "__self__", fn)
    if not isinstance(module, torch.nn.Module):
        raise _Misuse(f"--weights needs a module, not a {type(module).__name__}")
    try:
        if path.suffix == ".safetensors":
            state = importlib.import_module("safetensors.torch").load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        # A checkpoint often has the optimizer's state too.
        inner = [state[key] for key in _KEYS_OF_WEIGHTS if isinstance(state.get(key), Mapping)]
        from . import trace

        trace(module).load_state_dict([*inner, state][0])  # The wrapper also accepts `_orig_mod.` in keys.
    except Exception as error:
        raise _Misuse(f"{path} does not hold the weights of this module: {error}") from None


def _named_axes(inputs: list[_Input]) -> dict[str | None, _Axis]:
    """Merge the sizes and bounds given for each named axis, and choose an example size within the bounds."""
    said: dict[str | None, dict[str, Any]] = {}
    for axis in (axis for tensor in inputs for axis in tensor.axes if axis.name):
        known = said.setdefault(axis.name, {})
        for field, value in attrs.asdict(axis, filter=lambda _, value: value is not None).items():
            if known.setdefault(field, value) != value:
                raise _Misuse(f"the {field} of {axis.name} is given as both {known[field]} and {value}")
    axes = {}
    for name, known in said.items():
        low, high = known.get("min", 0), known.get("max", math.inf)
        if not low <= (size := known.get("size", min(max(_EXAMPLE_SIZE, low), high))) <= high:
            raise _Misuse(f"{name} cannot be {size}, and from {low} to {high}")
        axes[name] = _Axis(name, size, known.get("min"), known.get("max"))
    return axes


def _call(options: argparse.Namespace, for_inference: bool = False) -> tuple[Any, Any, Any, Any]:
    """Load the target. Gives the callable, its example args and kwargs, and their `dynamic_shapes`."""
    inputs: list[_Input] = options.input
    named, keywords = _named_axes(inputs), [given.keyword for given in inputs if given.keyword]
    if len(set(keywords)) < len(keywords):
        raise _Misuse(f"{max(keywords, key=keywords.count)} is given twice")
    with _progress(f"Loading {options.target.place}"):
        import torch

        from . import Dim
        from .core.signatures import in_order

        fn = _load(options.target, for_inference)
        if options.weights:
            _load_weights(fn, options.weights)
    dims = {name: Dim(name, min=axis.min, max=axis.max) for name, axis in named.items() if name}
    args, kwargs, shapes = [], {}, {}
    for given in inputs:
        shape: Any = [named.get(axis.name, axis).size for axis in given.axes]
        tensor = torch.zeros(shape, dtype=getattr(torch, given.dtype))
        kwargs.update({given.keyword: tensor}) if given.keyword else args.append(tensor)
        shapes[id(tensor)] = {place: dims[axis.name] for place, axis in enumerate(given.axes) if axis.name}
    if problem := _mismatch(fn.forward if isinstance(fn, torch.nn.Module) else fn, tuple(args), kwargs):
        raise _Misuse(f"give one --input for each argument of {options.target.name}: {problem}")
    spec = tuple(shapes[id(tensor)] for tensor in (*args, *in_order(fn, kwargs).values()))
    return fn, tuple(args), kwargs, spec if dims else None


def _explain(options: argparse.Namespace) -> int:
    fn, args, kwargs, shapes = _call(options)
    from . import explain

    with _progress(f"Capturing {options.target.name}"):
        report = explain(fn, args, kwargs, dynamic_shapes=shapes)
    if options.html:
        _save(options.html, lambda file: file.write(report.to_html().encode()))
    print(report, flush=True)
    return 0 if report.refusal is None else _FAILED


def _export(options: argparse.Namespace) -> int:
    path = options.output
    is_onnx = path.name.lower().endswith(".onnx")
    if is_onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise _Misuse(f"writing {path} needs the onnx extra: pip install 'treetrace[onnx]'")
    fn, args, kwargs, shapes = _call(options, for_inference=True)
    import torch

    from . import export

    owner = getattr(fn, "__self__", fn)
    if isinstance(owner, torch.nn.Module) and owner.training:
        print(f"treetrace: {options.target.name} is in training mode, and is exported so", file=sys.stderr)
    with _progress(f"Exporting {options.target.name}"):
        program = export(fn, args, kwargs, dynamic_shapes=shapes)
        model = torch.onnx.export(program, verbose=False) if is_onnx else None
    _save(path, lambda file: _write_onnx(model, path, file) if is_onnx else torch.export.save(program, file))
    return 0


def _write_onnx(model: Any, path: Path, file: Any) -> None:
    """Write an ONNX model to `file`. Weights of over 2 GB go in a second file beside `path`."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        model.save(main := Path(folder, f"{path.stem}.onnx"))
        with main.open("rb") as written:
            shutil.copyfileobj(written, file)
        for weights in set(Path(folder).iterdir()) - {main}:
            weights.replace(path.with_name(weights.name))


def _run(options: argparse.Namespace) -> int:
    script, *arguments = options.words[options.words[0] == "--" :]
    if not options.is_module and not os.path.exists(script):
        raise _Misuse(f"there is no file {script!r}")
    from ._running import run_script

    return run_script(
        script, options.is_module, arguments, backend=options.backend, background=not options.wait
    )


def _list_plugins(options: argparse.Namespace) -> int:
    with _progress("Loading plugins"):
        from ._plugins import current

        plugins = current()
    named = plugins.manager.list_name_plugin()
    width = max(len(name) for name, _ in named)
    for name, plugin in named:
        hooks = ", ".join(sorted(hook.name for hook in plugins.manager.get_hookcallers(plugin) or ()))
        print(f"{name:{width}}  {'installed' if name in plugins.outside else 'built in':9}  {hooks}")
    return 0


def _show(error: Exception) -> None:
    """Print an error: a refusal as its message, any other with its traceback from the user's code on."""
    from .core.errors import TraceError, debugging
    from .core.locations import is_library

    frames = error.__traceback__
    if not debugging():
        while frames is not None and is_library(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        if frames is None or isinstance(error, TraceError):
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            return
    traceback.print_exception(type(error), error, frames)


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """Treat a request to terminate as Ctrl-C, so that a partial file is removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    options = _parser().parse_args(argv)
    try:
        with contextlib.nullcontext() if options.run is _run else _stoppable():
            return int(options.run(options))
    except _Misuse as misuse:
        print(f"treetrace: error: {misuse}", file=sys.stderr)
        return _MISUSED
    except KeyboardInterrupt:
        print("treetrace: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python's last flush would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except Exception as error:
        _show(error)
        return _FAILED
