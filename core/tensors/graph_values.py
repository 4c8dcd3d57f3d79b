"""Calls that only the running graph can make, and their results before the trace has said what those are."""

from __future__ import annotations

import operator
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

if TYPE_CHECKING:
    from ..tracer import Tracer

_NO_FORM = TensorMeta((), (), torch.uint8, torch.device("cpu"), False, True)


@attrs.frozen(eq=False)
class GraphValue:
    """A value that only the running graph has. Pass it to further calls, or say what it is with `as_...`.

    This is for objects that compute but are not plain tensors, such as another library's arrays. A *memory*
    is a Variable that stands for such an object's data, so that writes keep their order. A tensor is its own.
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
        writes: Sequence[Variable] = (),
        refusal: Unsupported | None = None,
    ) -> GraphValue:
        """Add a call. A string names a method of the first argument.

        A `pure` one is dropped if its result is unused. `writes` are the memories that it changes.
        With a `refusal`, no backend gets the call, and `capture` and `export` raise that.
        """
        node = call_node(t, function, *args, kwargs=kwargs, pure=pure)
        node.standalone_form, node.writes = refusal, tuple(node.inputs) if writes else ()
        if t.recording.own_filters and not pure:
            warning_filters.apply_to(t, node)
        for memory in writes:
            assert isinstance(memory, TensorVariable)
            memory.storage.constant = False
            note_write(t, memory)
        return cls(t, node)

    @classmethod
    def of(cls, t: Tracer, value: Variable) -> GraphValue:
        """An outside object itself, or what `as_object` has given."""
        if isinstance(value, ObjectVariable) and value.source is not None:
            return cls(t, opaque_input(t, value))
        if type(value) is not OpaqueVariable:
            raise UnsupportedValue(f"The graph cannot take a {value.cls.__name__} that the call has made.")
        return cls(t, value.node)

    def item(self, place: int) -> GraphValue:
        return GraphValue(self._t, emit(self._t, operator.getitem, self._node, place, pure=True))

    def as_number(self, cls: type) -> Variable:
        """It is a bool, an int or a float."""
        return numbers.computed(self._t, self._node, cls)

    def as_object(self, cls: type) -> Variable:
        """It is of a class that only models know, and which they can take up again with `of`."""
        self._node.value = cls
        return OpaqueVariable(cls, self._node)

    def as_tensor(self, like: torch.Tensor, memory: Variable | None = None) -> Variable:
        """It is a tensor with the metadata of `like`. Sharing `memory` makes it no view for autograd."""
        tensor = new_tensor(self._node, metadata.intern_static(metadata.fields_of(like)))
        if isinstance(memory, TensorVariable):
            tensor.node.storage = tensor.storage = memory.storage
            memory.storage.has_views, memory.storage.constant = True, False
        return tensor

    def new_memory(self) -> Variable:
        """The memory of an object that has data of its own."""
        return _memory(self._node, Storage())

    @staticmethod
    def outside_memory() -> Variable:
        """The memory of an outside object, which any input may share."""
        return _memory(None, Storage(born=0))


def _memory(node: Any, storage: Storage) -> TensorVariable:
    memory = TensorVariable(torch.Tensor, node, _NO_FORM, storage, ambiguous=not storage.born)
    memory.born = storage.born
    return memory


def check_in_graph(t: Tracer, check: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Have the eager tier call `check`, which tests an assumption with `holds`. Other targets drop it."""
    call_node(t, check, *args, kwargs=kwargs).standalone_form = left_out
