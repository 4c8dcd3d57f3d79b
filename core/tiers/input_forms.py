"""The forms and fake inputs that a core is compiled for, and the test of whether real inputs fit the code."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from .. import _torch
from ..ir import metadata
from ..ir.metadata import TensorMeta, Wrapped, hint_of
from ..sizes.fakes import make_fake
from .cores import Core


@attrs.frozen
class Form:
    """One input that a core is compiled for: its metadata or number, and which sizes and strides vary."""

    example: TensorMeta | int | float | torch.Tensor  # A wrapper subclass stands for itself.
    varying: tuple[bool, ...]  # For each size and then each stride, or for the number itself.
    has_static_address: bool = False
    is_unbacked: bool = False  # Its sizes that vary are never to be fixed, even at 0 or 1.


def _extents(value: Any) -> tuple[Any, ...]:
    return (*value.shape, *value.strides) if type(value) is TensorMeta else (value,)


def _is_marked(size: Any) -> bool:
    return type(size) is torch.SymInt and bool(
        size.node.expr.free_symbols & size.node.shape_env.marked_unbacked
    )


def is_on_the_cpu(form: Form) -> bool:
    return type(form.example) is TensorMeta and form.example.device.type == "cpu"


def varies(core: Core, place: int) -> bool:
    value = core.graph.inputs[place].value
    return place in core.uncertain or (
        value is not float and type(value) is not Wrapped and any(type(n) is not int for n in _extents(value))
    )


def forms_of(core: Core, inputs: Sequence[Any] | None = None) -> list[Form] | None:
    """The forms of a core's real inputs, or else of the traced call. None if the trace does not know them."""
    forms = []
    for place, node in enumerate(core.graph.inputs):
        value: Any = node.value
        if value is float:
            forms.append(Form(0.5, ()))
            continue
        if type(value) is Wrapped:
            if inputs is None:
                return None
            forms.append(Form(inputs[place], ()))
            continue
        varying = tuple(type(n) is not int for n in _extents(value))
        if inputs is not None:
            real = inputs[place]
            example = TensorMeta(*metadata.fields_of(real)) if type(value) is TensorMeta else real
        else:
            hints: list[Any] = list(map(hint_of, _extents(value)))
            if place in core.uncertain or None in hints:
                return None
            shape, strides = tuple(hints[: len(hints) // 2]), tuple(hints[len(hints) // 2 :])
            is_tensor = type(value) is TensorMeta
            example = (
                attrs.evolve(value, shape=shape, strides=strides, symbolic=False) if is_tensor else hints[0]
            )
        if type(example) is TensorMeta:
            needs_grad = example.requires_grad and core.uses_autograd
            example = attrs.evolve(
                example, requires_grad=needs_grad, is_leaf=not (needs_grad and place in core.written)
            )
            if place in core.uncertain and any(varying):
                varying = varying[: len(example.shape)] + (True,) * len(example.shape)
        forms.append(Form(example, varying, node.has_static_address, any(map(_is_marked, _extents(value)))))
    return forms


@attrs.frozen(slots=False)
class Fit:
    """The guards of compiled code and the formulas of its symbols, as Python source over the inputs `x`.

    Compiled code takes the values of `symbols` as arguments before the inputs.
    """

    symbols: dict[str, str]
    numbers: dict[str, str]  # The symbols that are inputs already.
    conditions: list[str]

    @functools.cached_property
    def _test(self) -> Any:
        names = self.symbols | self.numbers
        holds = " and ".join(f"({text})" for text in self.conditions) or "True"
        inner = f"lambda {', '.join(names)}: [{', '.join(self.symbols)}] if {holds} else None"
        return eval(f"lambda x: ({inner})({', '.join(names.values())})", {"math": math, "torch": torch})

    def symbols_for(self, inputs: Sequence[Any]) -> list[int] | None:
        """The values of the code's symbols for these inputs. None if the inputs do not fit the code."""
        return self._test(inputs)  # type: ignore[no-any-return]


class Fakes:
    """A core's fake inputs, in a ShapeEnv of their own, so that a compiler's guards bind only its code."""

    def __init__(self, forms: Sequence[Form], minds_grad: bool) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.env = ShapeEnv(duck_shape=False)
        self.mode = _torch.FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True, static_shapes=True)
        _torch.keep_scalar_inputs_unread(self.mode)
        self.sizes: list[Any] = []
        self._symbols: dict[Any, str] = {}
        self._numbers: dict[Any, str] = {}
        self._conditions: list[str] = []
        self._minds_grad = minds_grad
        self.inputs = [self._fake(f"x[{place}]", form) for place, form in enumerate(forms)]

    def _symbol(self, hint: int, text: str, is_size: bool = True, is_unbacked: bool = False) -> Any:
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = _torch.ConstantSource(f"size{len(self._symbols) + len(self._numbers)}")
        options: Any = (
            {} if is_size and not is_unbacked else {"positive": None, "do_not_specialize_zero_one": True}
        )
        symbol = self.env.create_symbol(hint, source, DimDynamic.DYNAMIC, **options)
        if is_unbacked:
            self.env.constrain_symbol_range(symbol, 0, _torch.int_oo)
        (self._symbols if is_size else self._numbers)[symbol] = text
        made = self.env.create_symintnode(symbol, hint=hint)
        self.sizes += [made] * is_size
        return made

    def _fake(self, name: str, form: Form) -> Any:
        meta: Any = form.example
        if isinstance(meta, torch.Tensor):  # The capture's guards have fixed its form.
            return self.mode.from_tensor(meta)
        if type(meta) is float:
            return make_fake(self.mode, TensorMeta((), (), torch.float64, torch.device("cpu"), False, True))
        if type(meta) is not TensorMeta:
            self._conditions += [f"{name} == {meta}"] * (not form.varying[0])
            return self._symbol(int(meta), name, is_size=False) if form.varying[0] else meta
        shape = [
            self._symbol(size, f"{name}.size({axis})", is_unbacked=form.is_unbacked)
            if form.varying[axis] and size > 1
            else size
            for axis, size in enumerate(meta.shape)
        ]
        strides: list[Any] = list(meta.strides)
        # From the innermost axis out: a stride that is the product of those within follows their sizes.
        step: Any = 1
        step_now = 1
        for axis in sorted(range(len(shape)), key=lambda axis: (meta.strides[axis], -axis)):
            if form.varying[len(shape) + axis] and meta.strides[axis] == step_now:
                strides[axis] = step
            elif form.varying[len(shape) + axis] and meta.strides[axis] > 1 and meta.shape[axis] > 1:
                strides[axis] = self._symbol(meta.strides[axis], f"{name}.stride({axis})")
            if meta.strides[axis] and meta.shape[axis] > 1:
                step, step_now = strides[axis] * shape[axis], meta.strides[axis] * meta.shape[axis]
        self._conditions.append(f"{name}.shape == ({''.join(f'{size},' for size in shape)})")
        self._conditions += [
            f"{name}.stride({axis}) == {stride}"
            for axis, stride in enumerate(strides)
            if meta.shape[axis] > 1
        ]
        self._conditions += [f"{name}.requires_grad is {meta.requires_grad}"] * self._minds_grad
        meta = attrs.evolve(meta, shape=tuple(shape), strides=tuple(strides), symbolic=True)
        return make_fake(self.mode, meta, faithful=not meta.is_leaf)

    def fit(self) -> Fit:
        """The `Fit` of code compiled on these fakes, including the guards that the compiler has added."""
        known, conditions = self._symbols | self._numbers, []
        for symbol in known:
            bounds = self.env.var_to_range[symbol]
            conditions += [f"{symbol} >= {bounds.lower}"] * bool(bounds.lower.is_Integer)
            conditions += [f"{symbol} <= {bounds.upper}"] * bool(bounds.upper.is_Integer)
        facts = [guard.expr for guard in self.env.guards if guard.expr.free_symbols <= known.keys()]
        conditions += map(_torch.PythonPrinter().doprint, facts)
        symbols, numbers = (
            {str(key): text for key, text in x.items()} for x in (self._symbols, self._numbers)
        )
        return Fit(symbols, numbers, [*self._conditions, *conditions])
