"""`GraphValue`: adding calls whose results are not inferred, and then declaring what those results are."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch

from ...variables import ObjectVariable, OpaqueVariable, TensorVariable, Variable
from ..errors import Unsupported, UnsupportedValue
from ..ir import metadata
from ..ir.graph import Node, left_out
from ..ir.metadata import Storage, TensorMeta
from ..protocol import numbers
from ..recording import emit, opaque_input
from . import warning_filters
from .inputs import new_tensor
from .operands import call_node
from .operations import note_write
from .plugin_result_checks import hold_to_description

if TYPE_CHECKING:
    from ..tracer import Tracer

_NO_FORM = TensorMeta((), (), torch.uint8, torch.device("cpu"), False, True)


@attrs.frozen(eq=False)
class GraphValue:
    """A value that exists only when the graph runs. Pass it to calls, or declare its type with `as_...`.

    This is for objects that compute but are not plain tensors, such as another library's arrays. A *memory*
    is a Variable that stands for such an object's data, so that writes keep their order. A tensor is its own
    memory.
    """

    _t: Tracer
    _node: Node

    @classmethod
    def of_call(
        cls,
        t: Tracer,
        function: Callable[..., Any] | str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        pure: bool = False,
        repeatable: bool = False,
        writes: Sequence[Variable] = (),
        refusal: Unsupported | None = None,
    ) -> GraphValue:
        """Add a node that calls `function`. A string names a method of the first argument.

        A `pure` call is dropped if its result is unused. One that is neither that nor `repeatable` is made
        exactly once, and no backend gets it. `writes` are the memories that it mutates. With a `refusal`, no
        backend gets the call, and `capture` and `export` raise that error.
        """
        node = call_node(t, function, *args, kwargs=kwargs, pure=pure)
        node.standalone_form, node.writes = refusal, tuple(node.inputs) if writes else ()
        node.opaque = node.only_eager = not (pure or repeatable)
        if t.recording.own_filters and not pure:
            warning_filters.apply_to(t, node)
        for memory in writes:
            assert isinstance(memory, TensorVariable)
            memory.storage.constant = False
            note_write(t, memory)
        return cls(t, node)

    @classmethod
    def of(cls, t: Tracer, value: Variable) -> GraphValue:
        """The GraphValue of an outside object, which becomes a graph input, or of a result of `as_object`.

        The graph sees an outside object as it was before the call. Ask `has_changes` if that matters.
        """
        if isinstance(value, ObjectVariable) and value.source is not None:
            return cls(t, opaque_input(t, value))
        if type(value) is not OpaqueVariable:
            raise UnsupportedValue(f"The graph cannot take a {value.cls.__name__} that the call has made.")
        return cls(t, value.node)

    def item(self, place: int) -> GraphValue:
        return GraphValue(self._t, emit(self._t, operator.getitem, self._node, place, pure=True))

    def as_number(self, cls: type) -> Variable:
        """Declare this value a `cls`, which is bool, int or float, and give its Variable."""
        number = numbers.computed(self._t, self._node, cls)
        hold_to_description(self._node, (), sys._getframe(1))
        return number

    def as_object(self, cls: type) -> Variable:
        """Give a Variable for this value, as an instance of `cls` that the trace cannot look into.

        A model that is later passed the Variable gets the value back with `GraphValue.of`.
        """
        if cls.__module__ == "builtins":
            raise TypeError(f"as_object is not for a built-in class such as {cls.__name__}.")
        self._node.value = cls
        return OpaqueVariable(cls, self._node)

    def as_tensor(self, like: torch.Tensor, memory: Variable | None = None) -> Variable:
        """Declare this value a tensor with the metadata of `like`, and give its Variable.

        With `memory`, the tensor aliases that memory, but is not a view for autograd.
        """
        tensor = new_tensor(self._node, metadata.intern_static(metadata.fields_of(like)))
        if isinstance(memory, TensorVariable):
            tensor.node.storage = tensor.storage = memory.storage
            memory.storage.has_views, memory.storage.constant = True, False
        hold_to_description(self._node, (), sys._getframe(1))
        return tensor

    def new_memory(self) -> Variable:
        """A Variable that stands for this value's data, which aliases nothing older."""
        return _memory(self._node, Storage())

    @staticmethod
    def outside_memory() -> Variable:
        """A Variable that stands for an outside object's data, which may alias any input."""
        return _memory(None, Storage(born=0))


def _memory(node: Any, storage: Storage) -> TensorVariable:
    memory = TensorVariable(torch.Tensor, node, _NO_FORM, storage, ambiguous=not storage.born)
    memory.born = storage.born
    return memory


def check_in_graph(t: Tracer, check: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Add a call of `check`, which asserts an assumption with `holds`. Only the eager graph runs it."""
    call_node(t, check, *args, kwargs=kwargs).standalone_form = left_out
