"""Every opcode of the running Python is handled or deliberately refused, and its newer syntax traces."""

import dis
import opcode
import subprocess
import sys

import pytest
import torch
import treetrace
from treetrace.core import tracing  # noqa: F401  (It registers the handlers.)
from treetrace.core.bytecode import decoder, flow, versions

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
        assert {step.name for step in flow.Flow(decoded).order} <= {*decoder.HANDLERS, *decoder.INLINE}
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


def test_an_unsupported_python_gets_one_clear_message():
    script = "import sys; sys.version_info = (3, 10, 0); import treetrace"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith(
        "ImportError: treetrace reads the bytecode of CPython 3.11"
    )
