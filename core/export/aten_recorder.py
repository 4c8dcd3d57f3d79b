"""Recording the ATen operators that one operation dispatches to, at a fifth of the cost of `make_fx`.

It covers the ordinary case, in which the operators use only the operands and each other's results.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, PythonKeyTracer
from torch.fx.node import map_aggregate

from .. import _torch
from ..ir import metadata

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_IDLE_TRACER = PythonKeyTracer()


class _NotOrdinary(BaseException):
    pass


@attrs.frozen
class Expected:
    """A guess that an operation dispatches to just the ATen operator `name`, and gives the fake `result`.

    It holds for most operations, and saves inferring the result again.
    """

    name: str
    result: torch.Tensor

    def is_of(self, func: Any) -> bool:
        kinds = [str(result.type) for result in _torch.schema_of(func).returns]
        return bool(func.overloadpacket.__name__ == self.name and kinds == ["Tensor"])


class _Recorder(ProxyTorchDispatchMode):
    """A dispatch mode that records ATen calls into an fx graph, above autograd and decompositions.

    Only torch's own kinds of mode may sit there, so it subclasses the proxy mode.
    """

    def __init__(self, is_symbolic: bool, expected: Expected | None) -> None:
        super().__init__(_IDLE_TRACER, "real", pre_dispatch=True)
        # Python's forms of the operators keep symbols, and are far slower.
        self.beneath = contextlib.nullcontext if is_symbolic else _torch.no_python_dispatcher
        self.expected = expected
        self.graph = fx.Graph()
        self.grad = torch.is_grad_enabled()
        self.known: dict[Any, tuple[fx.Node, Any]] = {}

    def note(self, value: Any, node: fx.Node) -> None:
        self.known[str(value) if isinstance(value, _SYMBOLS) else id(value)] = node, value

    def note_if_made(self, result: Any) -> None:
        """Map `result` to the latest node, if that is the factory operator which made its storage.

        A factory such as `arange` returns another tensor object than its ATen operator does.
        """
        last: Any = next(iter(reversed(self.graph.nodes)), None)
        made: Any = last and last.meta.get("val")
        if id(result) not in self.known and torch.is_tensor(result) and torch.is_tensor(made):
            is_same = str(metadata.fields_of(made)) == str(metadata.fields_of(result))
            if (
                is_same
                and "pin_memory" in last.kwargs
                and _torch.storage_id(made) == _torch.storage_id(result)
            ):
                self.note(result, last)

    def node_for(self, value: Any) -> Any:
        if not isinstance(value, (torch.Tensor, *_SYMBOLS)):
            return value
        found = self.known.get(str(value) if isinstance(value, _SYMBOLS) else id(value))
        if found is None:
            raise _NotOrdinary
        return found[0]

    def add(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        node = self.graph.create_node("call_function", target, args, kwargs)
        node.meta["val"] = result
        if isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self.add(operator.getitem, (node, index), {}, part)
        elif isinstance(result, torch.Tensor):
            self.note(result, node)
        elif result is not None:
            raise _NotOrdinary

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        if (
            func.namespace != "aten"
            or torch.Tag.inplace_view in func.tags
            or torch.is_grad_enabled() != self.grad
        ):
            raise _NotOrdinary
        operands: Any = map_aggregate((args, kwargs or {}), self.node_for)
        if self.expected is None:
            with self.beneath():
                result = func(*args, **(kwargs or {}))
        elif self.expected.is_of(func) and id(self.expected.result) not in self.known:
            result = self.expected.result
        else:
            raise _NotOrdinary
        self.add(func, operands[0], dict(operands[1]), result)
        return result

    def __sym_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


def record(
    operation: Callable[..., Any], examples: list[Any], is_symbolic: bool, expected: Expected | None = None
) -> fx.Graph | None:
    """An fx graph of the ATen calls in `operation(*examples)`, or None if that takes `make_fx`.

    With `expected`, no operator really runs, and any other than the expected one gives None.
    """
    recorder = _Recorder(is_symbolic, expected)
    for index, example in enumerate(examples):
        recorder.note(example, recorder.graph.placeholder(f"operand{index}"))
    try:
        with _torch.enable_python_dispatcher(), _torch.enable_pre_dispatch(), recorder:
            result = operation(*examples)
        recorder.note_if_made(result)
        if expected is not None and result is not expected.result:
            raise _NotOrdinary
        recorder.graph.output(map_aggregate(result, recorder.node_for))
    except _NotOrdinary:
        return None
    return recorder.graph
