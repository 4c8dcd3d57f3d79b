"""Stand-ins for a tensor's `grad_fn`, which only exists once the graph runs.

The program can test one against None, register a hook on it or ask for its name, and no more.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core import plugin_api as api
from ...core.tensors.inputs import meta_of
from ...variables import ConstantVariable, TensorVariable, TupleVariable, UnknownVariable, Variable
from . import hooks

table = api.ModelTable()
_UNKNOWN = "A `grad_fn` is looked into, which only exists once the graph runs."
_HINT = "Only test it against None, give it a hook or ask for its name."
_OWNER: api.Note[Any] = api.Note(
    None
)  # The tensor of a `grad_fn`, and the number of writes when that was taken.


class _Closed:
    def __call__(self, *args: Any) -> Any:
        api.refuse(_UNKNOWN)

    __eq__ = __ne__ = __hash__ = __repr__ = __setattr__ = __call__


class _SomeNode(_Closed):
    def __getattribute__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            return lambda hook, /: _hook(self, name, hook)
        if name == "name":
            return lambda: _text(self, "name")
        return _class_of(self) if name == "__class__" else api.refuse(_UNKNOWN)

    def __repr__(self) -> Any:
        return _text(self, "repr")


class _SomeClass(_Closed):
    def __getattribute__(self, name: str) -> Any:
        return _text(self, "class") if name == "__name__" else api.refuse(_UNKNOWN)


def _stand_in(t: api.Tracer, cls: type, owner: Variable) -> Variable:
    unknown = UnknownVariable(cls, api.UnsupportedValue(_UNKNOWN, _HINT))
    _OWNER.set(t, owner, unknown)
    return unknown


def node_of(t: api.Tracer, tensor: TensorVariable) -> Variable:
    """The Variable for the `grad_fn` of a tensor that is no leaf."""
    return _stand_in(t, _SomeNode, TupleVariable(tuple, (tensor, ConstantVariable(len(t.recording.writes)))))


def _class_of(node: Any) -> Any:
    """The class of a `grad_fn`. A stub for polyfills, whose model gives a `_SomeClass` stand-in."""


def _hook(node: Any, method: str, hook: Any) -> Any:
    """Register a hook on a `grad_fn`. A stub for polyfills, modelled by `_hook_on_node`."""


def _text(node: Any, form: str) -> Any:
    """The name, repr or class name of a `grad_fn`. A stub for polyfills, modelled by `_text_of_node`."""


table.add(_class_of, lambda t, node: _stand_in(t, _SomeClass, _OWNER.get(t, node)))


@table.model(_hook)
def _hook_on_node(t: api.Tracer, node: Any, method: Any, hook: Variable) -> Variable:
    tensor, since = _OWNER.get(t, node).items
    return hooks.register_on_node(t, tensor, since.value, method.value, hook)


@table.model(_text)
def _text_of_node(t: api.Tracer, node: Any, form: Variable) -> Variable:
    tensor, since = _OWNER.get(t, node).items
    meta = meta_of(t, tensor)
    if t.recording.writes[since.value :] or meta.is_leaf or not meta.requires_grad:
        raise api.UnsupportedValue(
            "A `grad_fn` is named after its tensor may have got another.", "Name it at once."
        )
    text = api.runtime_text(t, name_of_grad_fn, tensor, form)
    text.node.standalone_form = api.UnsupportedValue(
        "A compiled graph has other `grad_fn`s.", "Use `treetrace.trace`."
    )
    return text


def name_of_grad_fn(tensor: torch.Tensor, form: str) -> str:
    node: Any = tensor.grad_fn
    api.holds(node is not None, "A tensor has lost its `grad_fn`.")
    return type(node).__name__ if form == "class" else repr(node) if form == "repr" else str(node.name())
