"""Every opcode of the running Python is handled or deliberately refused, and its newer syntax traces."""

import dis
import opcode
import subprocess
import sys
import typing

import pytest
import torch
import treetrace
from treetrace.core import tracing  # noqa: F401  (It registers the handlers.)
from treetrace.core.bytecode import code_flow, decoder, versions

REAL = {name for name, number in opcode.opmap.items() if number < 256 and not name.startswith("INSTRUMENTED")}
INTRINSICS = {*getattr(opcode, "_intrinsic_1_descs", ()), *getattr(opcode, "_intrinsic_2_descs", ())}


def test_every_opcode_is_handled_or_refused():
    known = {*versions.RULES, *versions.JUMPS, *versions.SKIPPED, *versions.REFUSED, "EXTENDED_ARG"}
    assert {name for name in REAL | INTRINSICS if not name.endswith("INVALID")} - known == set()


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from code_objects(constant)


@pytest.mark.parametrize("module", ["dataclasses", "contextlib", "asyncio.tasks", "traceback"])
def test_real_code_decodes_to_steps_that_have_handlers(module):
    path = __import__(module, fromlist=["_"]).__file__
    with open(path, encoding="utf-8") as file:
        top = compile(file.read(), path, "exec")
    for code in code_objects(top):
        decoded = decoder.Code(code)
        assert {step.name for step in code_flow.Flow(decoded).order} <= {*decoder.HANDLERS, *decoder.INLINE}
        for row in dis.Bytecode(code).exception_entries:
            handler = decoded.handler_at(row.start)
            assert (handler.target, handler.depth, handler.pushes_offset) == (
                row.target,
                row.depth,
                row.lasti,
            )


PROGRAMS = {
    "extended_arguments": (
        (3, 11),
        "def fn(x):\n" + "".join(f"    v{n} = {n}\n" for n in range(300)) + "    return x + v299",
    ),
    "coroutines": (
        (3, 11),
        "async def double(x):\n    return x * 2\nasync def main(x):\n    return await double(x) + 1\n"
        "def fn(x):\n    try:\n        main(x).send(None)\n    except "
        "StopIteration as stop:\n        return stop.value",
    ),
    "comprehension_cells": (
        (3, 11),
        "def fn(x):\n    i = 5\n    return [(lambda: i * x)() for i in range(3)], i",
    ),
    "annotations": (
        (3, 11),
        "def fn(x):\n    def g(a: int) -> list[int]: ...\n    return x, "
        "g.__annotations__ == {'a': int, 'return': list[int]}",
    ),
    "generic_function": (
        (3, 12),
        "def fn(x):\n    def same[T: int](a: T) -> T:\n        return a\n    "
        "return same(x), len(same.__type_params__)",
    ),
    "generic_class": (
        (3, 12),
        "def fn(x):\n    class Box[T]:\n        def __init__(self, a: T):\n     "
        "       self.a = a\n    return Box(x).a + 1",
    ),
    "variadic_class": ((3, 12), "def fn(x):\n    class A[*Ts, **P]: ...\n    return A.__orig_bases__"),
    "bound_that_is_text": (
        (3, 12),
        "def fn(x):\n    def g[T: 'Later'](): ...\n    return g.__type_params__[0].__bound__",
    ),
    "parameters_with_defaults": (
        (3, 13),
        "def fn(x):\n    def g[T: int = bool, U: (int, str) = int](): ...\n"
        "    return [(p.__bound__, p.__constraints__, p.__default__) for p in g.__type_params__]",
    ),
    "bound_in_a_class": (
        (3, 12),
        "import torch\nfrom torch import nn\ndef fn(x):\n    class A:\n"
        "        def same[T: torch.nn.Module](self, a): return a\n    return nn.functional.relu(A().same(x))",
    ),
    "sum_of_products": ((3, 12), "import math\ndef fn(x):\n    return math.sumprod([x, 2], [3, x])"),
    "locals_twice": (
        (3, 11),
        "def fn(x):\n    a = 1\n    first = locals()\n    a = 2\n    return first is locals(), first['a']",
    ),
    "annotations_replace_their_function": (
        (3, 14),
        "def fn(x):\n    def g(a: int): ...\n    g.__annotations__ = {}\n    return g.__annotate__",
    ),
    "import_errors": (
        (3, 11),
        "def fn(x):\n    try:\n        import no_such_module\n    except ImportError as error:\n"
        "        return error, error.path, ImportError('a'), ImportError('a', name='b')",
    ),
    "truth_of_not_implemented": (
        (3, 14),
        "def fn(x):\n    try:\n        return 1 if NotImplemented else 0\n"
        "    except TypeError:\n        return x",
    ),
    "nested_f_strings": ((3, 12), "def fn(x):\n    return x, f'{f'{x.ndim!r:>{3}}'}{x.ndim=}'"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_syntax(name):
    since, text = PROGRAMS[name]
    if sys.version_info < since:
        pytest.skip("this Python does not have the syntax")
    names = {"__name__": "program"}
    exec(text, names)
    assert repr(treetrace.trace(names["fn"])(torch.ones(2))) == repr(names["fn"](torch.ones(2)))


@pytest.mark.skipif(sys.version_info < (3, 12), reason="this Python does not have the syntax")
@pytest.mark.parametrize(
    "body",
    [
        "class G[T: G]: ...",
        "def G[T: Missing](): ...",
        "def G[T: log.append(1)](): ...",
        "B = int\n    def G[T: B](): ...\n    B = str",
        "global B\n    B = int\n    def G[T: B](): ...\n    B = str",
    ],
)
def test_a_bound_that_must_wait_is_refused(body):
    names = {"__name__": "program", "log": []}
    exec(f"def fn(x):\n    {body}\n    return x + len(G.__type_params__)", names)
    with pytest.raises(treetrace.Unsupported, match="bound of a type parameter"):
        treetrace.trace(names["fn"])(torch.ones(()))
    assert treetrace.compile(names["fn"], backend="eager")(torch.ones(())) == 2 and not names["log"]


def test_a_generic_class_of_the_call_is_subscripted():
    parameter = typing.TypeVar("parameter")

    def fn(x):
        class Box(typing.Generic[parameter]):
            size = 2

        return x * Box[int]().size

    assert treetrace.compile(fn, backend="eager")(torch.ones(())) == 2


LAZY_PROGRAMS = {
    "lazy from package import FLAG": "x + 1 if FLAG else x - 1",
    "lazy from package import twice": "twice(x)",
    "lazy import package": "x * getattr(package, 'SCALE', 1)",
    "lazy import package.first\nlazy import package.second": "x + package.first.N * package.second.N",
    "import package": "x + (package.NOTHING is None)",
    "lazy from package import missing": "missing is None",
}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="this Python does not have the syntax")
@pytest.mark.parametrize("imports", LAZY_PROGRAMS)
def test_lazy_imports(imports, tmp_path, monkeypatch):
    def outcomes(name, wrap):
        name = f"{name}_{tmp_path.name}"
        (folder := tmp_path / name).mkdir()
        own = "lazy from .values import NOTHING\nFLAG, SCALE, twice = False, 3, lambda x: x * 2"
        for file, text in (
            ("__init__", own),
            ("values", "NOTHING = None"),
            ("first", "N=2"),
            ("second", "N=5"),
        ):
            (folder / f"{file}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        names = {"__name__": "program"}
        exec(f"{imports}\ndef fn(x): return {LAZY_PROGRAMS[imports]}".replace("package", name), names)
        wrapped = wrap(names["fn"])
        try:
            return [wrapped(torch.ones(())) for _ in range(3)]
        except (ImportError, treetrace.Unsupported) as error:
            return type(error)

    plain = outcomes("plain", lambda fn: fn)
    assert outcomes("compiled", lambda fn: treetrace.compile(fn, backend="eager")) == plain
    assert outcomes("traced", treetrace.trace) == (treetrace.Unsupported if plain is ImportError else plain)


def test_an_unsupported_python_gets_one_clear_message():
    script = "import sys; sys.version_info = (3, 10, 0); import treetrace"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith(
        "ImportError: treetrace reads the bytecode of CPython 3.11"
    )
