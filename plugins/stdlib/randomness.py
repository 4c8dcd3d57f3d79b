"""Models of `random`. Each draw is a graph node, so it happens in every call and in the program's order."""

from __future__ import annotations

import random
from typing import Any

from ...core.errors import UnsupportedCall
from ...core.model_tables import ModelTable
from ...core.protocol import numbers
from ...core.recording import opaque_input
from ...core.tensors.operands import call_node
from ...core.tracer import Tracer
from ...variables import ObjectVariable, Variable

table = ModelTable()


def _refusal() -> UnsupportedCall:
    reason = (
        "A number is drawn with `random`, which needs the eager backend and a plain generator from outside."
    )
    return UnsupportedCall(reason, "Draw it with torch.")


def _add_draw(name: str, cls: type) -> None:
    method: Any = getattr(random.Random, name)

    @table.model(method)
    def model(t: Tracer, self: ObjectVariable, /, *args: Variable) -> Variable:
        if self.source is None or self.cls is not random.Random:
            raise _refusal()
        node = call_node(t, method, opaque_input(t, self), *args)
        node.random, node.standalone_form = True, _refusal()
        return numbers.computed(t, node, cls)


for _name in "random", "uniform", "gauss", "normalvariate":
    _add_draw(_name, float)
for _name in "randint", "randrange", "getrandbits", "_randbelow":
    _add_draw(_name, int)
