"""`treetrace run`: a script with our `compile` in the place of torch's."""

from __future__ import annotations

import os
import runpy
import sys
import traceback

from ._compiled import replacing_torch_compile
from .core.breaks.records import totals
from .core.locations import is_ours, is_standard


def run_script(script: str, is_module: bool, arguments: list[str]) -> int:
    """Gives the exit code, unless the script raises SystemExit with its own."""
    sys.argv = [script, *arguments]
    sys.path[:1] = [os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))]
    try:
        with replacing_torch_compile():
            if is_module:
                runpy.run_module(script, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(script, run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and (is_ours(file := frames.tb_frame.f_code.co_filename) or is_standard(file)):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        print(_summary(), file=sys.stderr)
    return 0


def _summary() -> str:
    graphs, breaks = totals.graphs, len(totals.breaks)
    counts = f"{graphs} graph{'s' * (graphs != 1)}, {breaks} break{'s' * (breaks != 1)}"
    lines = [f"  {found}" for found in totals.breaks.values()]
    return "\n".join([f"treetrace: {counts}, {totals.seconds:.1f} seconds compiling", *lines])
