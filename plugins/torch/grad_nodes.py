"""A `grad_fn`. It only exists once the graph runs, so the program can hook it or name it, and no more."""

from __future__ import annotations

from typing import Any

import torch

from ...core.errors import UnsupportedValue, refuse
from ...core.heap.writes import Note
from ...core.ir import assertions
from ...core.tables import ModelTable
from ...core.tensors.inputs import meta_of
from ...core.tensors.operands import runtime_text
from ...core.tracer import Tracer
from ...variables import ConstantVariable, TensorVariable, TupleVariable, UnknownVariable, Variable
from . import hooks

table = ModelTable()
_UNKNOWN = "A `grad_fn` is looked into, which only exists once the graph runs."
_HINT = "Only test it against None, give it a hook or ask for its name."
_OWNER: Note[Any] = Note(None)  # The tensor of a `grad_fn`, and the number of writes when that was taken.


class _Closed:
    def __call__(self, *args: Any) -> Any:
        refuse(_UNKNOWN)

    __eq__ = __ne__ = __hash__ = __repr__ = __setattr__ = __call__


class _SomeNode(_Closed):
    def __getattribute__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            return lambda hook, /: _hook(self, name, hook)
        if name == "name":
            return lambda: _text(self, "name")
        return _class_of(self) if name == "__class__" else refuse(_UNKNOWN)

    def __repr__(self) -> Any:
        return _text(self, "repr")


class _SomeClass(_Closed):
    def __getattribute__(self, name: str) -> Any:
        return _text(self, "class") if name == "__name__" else refuse(_UNKNOWN)


def _stand_in(t: Tracer, cls: type, owner: Variable) -> Variable:
    unknown = UnknownVariable(cls, UnsupportedValue(_UNKNOWN, _HINT))
    _OWNER.set(t, owner, unknown)
    return unknown


def node_of(t: Tracer, tensor: TensorVariable) -> Variable:
    """For a tensor that is no leaf."""
    return _stand_in(t, _SomeNode, TupleVariable(tuple, (tensor, ConstantVariable(len(t.recording.writes)))))


def _class_of(node: Any) -> Any:
    """Only its model runs."""


def _hook(node: Any, method: str, hook: Any) -> Any:
    """Only its model runs."""


def _text(node: Any, form: str) -> Any:
    """Only its model runs."""


table.add(_class_of, lambda t, node: _stand_in(t, _SomeClass, _OWNER.get(t, node)))


@table.model(_hook)
def _hook_on_node(t: Tracer, node: Any, method: Any, hook: Variable) -> Variable:
    tensor, since = _OWNER.get(t, node).items
    return hooks.register_on_node(t, tensor, since.value, method.value, hook)


@table.model(_text)
def _text_of_node(t: Tracer, node: Any, form: Variable) -> Variable:
    tensor, since = _OWNER.get(t, node).items
    meta = meta_of(t, tensor)
    if t.recording.writes[since.value :] or meta.is_leaf or not meta.requires_grad:
        raise UnsupportedValue(
            "A `grad_fn` is named after its tensor may have got another.", "Name it at once."
        )
    text = runtime_text(t, name_of_grad_fn, tensor, form)
    text.node.elsewhere = UnsupportedValue("A compiled graph has other `grad_fn`s.", 'Use backend="eager".')
    return text


def name_of_grad_fn(tensor: torch.Tensor, form: str) -> str:
    node: Any = tensor.grad_fn
    assertions.holds(node is not None, "A tensor has lost its `grad_fn`.")
    return type(node).__name__ if form == "class" else repr(node) if form == "repr" else str(node.name())
