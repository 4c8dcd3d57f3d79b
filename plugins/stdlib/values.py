"""Immutable values of the standard library, JSON text, and `operator`'s getters when made outside."""

from __future__ import annotations

import datetime
import json
import operator
from typing import Any

from ...core.errors import Unsupported
from ...core.heap import reads
from ...core.protocol import calls, folding, iteration
from ...core.tables import ModelTable, VariableKind
from ...core.tracer import Tracer
from ...variables import BoxedVariable, Source, Variable
from ...variables.sources import called
from ..python.constants import fold_functions, fold_methods

table = ModelTable()

table.represent(VariableKind(constant=True), datetime.timedelta)
fold_functions(table, datetime.timedelta)
fold_methods(table, datetime.timedelta)


def _add_json(function: Any) -> None:
    @table.model(function)
    def model(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
        bridge = folding.Bridge(t, proxies=False)
        options = {name: bridge.over(value) for name, value in kwargs.items()}
        if any(map(callable, options.values())):
            raise Unsupported(f"`json.{function.__name__}` is given a class or a hook.")
        return bridge.back(bridge.run(function, *map(bridge.over, args), **options))


_add_json(json.dumps)
_add_json(json.loads)


def _arguments(getter: Any) -> Any:
    return getter.__reduce__()[1]


def _read_getter(t: Tracer, value: Any, source: Source) -> Variable:
    arguments = reads.read(t, _arguments(value), called(_arguments, source))
    made = calls.call_real(t, type(value), *iteration.unpack(t, arguments))
    assert isinstance(made, BoxedVariable)
    return made


table.represent(VariableKind(read=_read_getter), operator.itemgetter, operator.attrgetter)
