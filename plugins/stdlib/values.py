"""Models of `timedelta`, `json`, `pickle.dumps`, and outside `itemgetter` and `attrgetter` objects."""

from __future__ import annotations

import datetime
import json
import operator
import pickle
from typing import Any

from ... import pytree
from ...core.errors import Unsupported, UnsupportedCall
from ...core.heap import reads
from ...core.model_tables import ModelTable, VariableKind
from ...core.protocol import calls, folding, iteration
from ...core.tracer import Tracer
from ...variables import BoxedVariable, Source, Variable
from ...variables.sources import called
from ..python.scalars import fold_functions, fold_methods

table = ModelTable()
_PLAIN_DATA = type(None), bool, int, float, str, bytes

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


@table.model(pickle.dumps)
def _dumps(t: Tracer, /, *args: Variable, **kwargs: Variable) -> Variable:
    """Constant-fold `pickle.dumps`, for plain data only, as when a program builds a cache key."""
    given = [folding.to_python(t, arg) for arg in args]
    named = {name: folding.to_python(t, arg) for name, arg in kwargs.items()}
    if not all(type(leaf) in _PLAIN_DATA for leaf in pytree.tree_leaves((given, named))):
        raise UnsupportedCall("`pickle.dumps` is given more than plain data.")
    return folding.fold_constants(t, lambda: pickle.dumps(*given, **named))
