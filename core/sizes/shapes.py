"""Symbolic sizes. torch's ShapeEnv does the algebra; this ties its symbols to Sources and nodes."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch

from ...variables import Source
from ...variables.sources import FORMULA, Form
from .. import _torch
from ..ir import metadata
from ..ir.graph import Node
from ..ir.guards import HOLDS
from ..ir.metadata import TensorMeta, intern_static
from ..locations import Location
from ..recording import emit
from .assumptions import Assumptions
from .dims import AUTOMATIC, Bounded, Dim, Hint, hint_of
from .fakes import observing_mode
from .policy import Varying

if TYPE_CHECKING:
    from ..tracer import Tracer

SIZE = Form("torch.Tensor.size({0}, {1})", "{0}.size({1})")
STRIDE = Form("torch.Tensor.stride({0}, {1})", "{0}.stride({1})")


class Restart(BaseException):
    """Raised to abandon a trace and start again under another `ShapePolicy`."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy


@attrs.frozen
class Axis:
    """A symbolic size of an input, or an int argument that `dynamic_shapes` declares, with its Dim."""

    source: Source
    dim: Dim | Hint
    expression: Any
    size: int


def of(t: Tracer) -> Shapes:
    if t.shapes is None:
        t.shapes = Shapes(t)
    return t.shapes


def fixed_if_backed(size: Any) -> Any:
    return size if type(size) is int or not size.node.has_hint() else int(size)


@functools.cache
def _environment() -> Any:
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    class Environment(ShapeEnv):
        """A ShapeEnv that adds no guard when an operation asks whether a size is 1 just to choose strides.

        Such a guard would split a declared range. With `branch_on_sizes`, this also answers for the current
        side of the branch.
        """

        marked_unbacked: set[Any]
        thin: set[Any]  # The symbols of sizes that may be 0 or 1.
        may_be_one: frozenset[Any] = frozenset()  # The same, while an operation is inferred.
        keeps_symbols = False
        assumptions: Assumptions | None = None
        taken_for_more: set[Any] | None = (
            None  # If a set, it collects the other sizes that are assumed not to be 1.
        )

        def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
            if self.keeps_symbols and orig_expr.is_integer and self.replace(orig_expr).free_symbols:
                raise NotImplementedError("It would fix a symbolic size.")
            if isinstance(orig_expr, sympy.Eq | sympy.Ne) and self._only_chooses_strides(orig_expr):
                return sympy.true if isinstance(orig_expr, sympy.Ne) else sympy.false
            if self.assumptions is not None and self.assumptions.bear_on(self.replace(orig_expr)):
                return self._in_this_side(self.assumptions, self.replace(orig_expr))
            return super().evaluate_expr(orig_expr, *args, **kwargs)

        def _get_user_frame(self) -> None:
            """Skip torch's search for the user's frame, which imports much of Inductor. We note the line."""

        def _log_create_unbacked_symbol(self, *args: Any, **kwargs: Any) -> None:
            """Skip torch's log line, which would import much of Inductor."""

        def _only_chooses_strides(self, test: Any) -> bool:
            """Whether the equality `test` can hold only where some size is 1 or 0."""
            test = test.reversed if test.lhs.is_number else test
            factor, size = test.lhs.as_coeff_Mul()
            if test.rhs == factor and set(sympy.Mul.make_args(size)) <= self.may_be_one:
                return True
            known, sizes = self.assumptions, self.taken_for_more
            if known is None or sizes is None or not known.is_backed(test) or not known.leave_open(test):
                return False
            if test.rhs == factor or (test.rhs == 0 and size.is_Mul):
                sizes.add(size)
            others = [n > 1 for n in sizes | self.may_be_one if n.free_symbols & test.free_symbols]
            return not known.allow(sympy.And(sympy.Eq(test.lhs, test.rhs), *others))

        def _in_this_side(self, assumptions: Assumptions, expression: Any) -> Any:
            if (known := _torch.static_value(self, expression)) is not None:
                return known
            value, guard = assumptions.answer(expression)
            _torch.add_guard(self, guard)
            return value

    if _torch.releases.RELEASE < (2, 11):
        Environment.backed_var_to_val = property(lambda env: env.var_to_val)  # type: ignore[assignment]
    return Environment


class _NotedGuards(list[Any]):
    """The ShapeEnv's list of guards, which also records the program's line that caused each."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = weakref.ref(shapes)  # torch's caches keep a ShapeEnv alive.

    def append(self, guard: Any) -> None:
        super().append(guard)
        if (shapes := self.shapes()) is not None:
            shapes.guard_locations.append(shapes.t.location() if shapes.t else None)


class Shapes:
    def __init__(self, t: Tracer) -> None:
        self.t = t
        self.env = _environment()(duck_shape=False)
        self.guard_locations: list[Location | None] = []
        self.env.guards = _NotedGuards(self)
        self.mode = observing_mode()(shape_env=self.env, allow_non_fake_inputs=True)
        self.mode.cache_enabled = False  # Behind our memo it would only slow the misses.
        self.sources: dict[
            Any, Source
        ] = {}  # For backed symbols: those whose value is known when a call starts.
        self.backed: dict[Any, Any] = {}
        self.nodes: dict[Any, Node] = {}
        self.input_sizes: dict[Any, tuple[Node, int]] = {}
        self.derived: dict[Any, Any] = {}
        self.named: dict[str, Any] = {}
        self.by_history: dict[tuple[int, ...] | None, Any] = {}
        self.declared_ints: dict[str, Any] = {}  # By the name of its Source.
        self.declared_floor: dict[Any, int] = {}
        self.axes: list[Axis] = []
        self.premises: list[Source] = []
        self.oblivious = self.env.thin = set[Any]()
        self.env.marked_unbacked = set()
        self.checked: set[Any] = set()
        self.joined: dict[Any, tuple[Any, ...]] = {}  # What each size that a branch gives is in its sides.
        self.assumptions = Assumptions(weakref.proxy(self.env))
        self.taken_for_more: set[Any] = set()
        if t.options.branch_on_sizes:
            self.env.assumptions = self.assumptions

    @property
    def has_unbacked(self) -> bool:
        return bool(self.env.unbacked_symint_counter)

    @contextlib.contextmanager
    def inferring(self) -> Iterator[None]:
        self.env.may_be_one = frozenset(self.oblivious)
        self.env.taken_for_more = self.taken_for_more if self.env.assumptions else None
        try:
            with (
                _torch.patches.lifted(),
                (
                    _torch.symbolic_config.patch(backed_size_oblivious=True)
                    if self.oblivious
                    else contextlib.nullcontext()
                ),
            ):
                yield
        finally:
            self.env.may_be_one, self.env.taken_for_more = frozenset(), None
            self.env.pending_fresh_unbacked_symbols.clear()

    def stand_in(self, node: Node) -> Any:
        """The value to pass for a non-tensor node when an operation is run on fake tensors."""
        value = node.value
        if value is float or value is bool:
            return (
                self.env.create_unbacked_symfloat() if value is float else self.env.create_unbacked_symbool()
            )
        return torch.Generator() if isinstance(value, type) and issubclass(value, torch.Generator) else value

    def new_symbol(self, value: int, source: Source, low: int | None = None, high: int | None = None) -> Any:
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        name = _torch.ConstantSource(f"size{len(self.sources)}")
        positive = True if low is not None and low > 0 else None
        symbol = self.env.create_symbol(
            value, name, DimDynamic.DYNAMIC, positive=positive, do_not_specialize_zero_one=low != 2
        )
        if low is not None:
            self.env.constrain_symbol_range(symbol, low, _torch.int_oo if high is None else high)
        self.sources[symbol] = source
        self.backed[symbol] = self.env.create_symintnode(symbol, hint=value)
        return self.backed[symbol]

    def _varying_size(self, source: Source, size: int, axis: Varying) -> Any:
        policy = self.t.options.policy
        if str(source) in policy.fixed_dims:
            return self.new_symbol(size, source, 2) if size > 1 else size
        if (least := min(axis.history or [0 if axis.is_unbacked else size])) < policy.least_size:
            raise Restart(attrs.evolve(policy, least_size=least))
        if axis.history and (known := self.by_history.get(axis.history)) is not None:
            same = "{0} == {1}", source, self.sources[_torch.own_expression(known)]
            self.premises.append(Source(FORMULA, None, same))
            return known
        symbolic = self.by_history[axis.history] = self.new_symbol(size, source, policy.least_size)
        if policy.least_size < 2:
            self.oblivious.add(_torch.own_expression(symbolic))
        self.env.marked_unbacked.update([_torch.own_expression(symbolic)] * axis.is_unbacked)
        return symbolic

    def _size(self, source: Source, size: int, dim: Dim | Hint | Bounded | Varying) -> Any:
        fixed = self.t.options.policy.fixed_dims
        if isinstance(dim, Varying):
            return self._varying_size(source, size, dim)
        if size == 0 or (dim._name if isinstance(dim, Dim) else str(source)) in fixed:
            return size
        if isinstance(dim, Hint):
            root, symbolic = None, self.new_symbol(size, source, 1)
        elif isinstance(dim, Bounded):
            if max(dim.min or 1, 1) == dim.max:
                return size
            root, symbolic = None, self.new_symbol(size, source, dim.min or 1, dim.max)
        elif dim._name in self.named:
            root, symbolic = dim, self.named[dim._name]
            self.premises.append(
                Source(
                    FORMULA,
                    None,
                    (
                        "{0} == {1}",
                        source,
                        self.source_of(_torch.own_expression(symbolic * dim._scale + dim._offset)),
                    ),
                )
            )
        else:
            root, value, path = dim, (size - dim._offset) // dim._scale, source
            if (dim._scale, dim._offset) != (1, 0):
                path = Source(FORMULA, None, (f"(({{0}} - {dim._offset}) // {dim._scale})", source))
                self.premises.append(
                    Source(FORMULA, None, (f"({{0}} - {dim._offset}) % {dim._scale} == 0", source))
                )
            low = max(dim._min or 0, min(1, value), -((dim._offset - 1) // dim._scale))
            if dim._min == 0 and dim._offset >= 0 and self.t.options.branch_on_sizes:
                low = 0
            if low == dim._max:
                return size
            symbolic = self.named[dim._name] = self.new_symbol(value, path, low, dim._max)
            self.declared_floor[_torch.own_expression(symbolic)] = low
        if self.env.var_to_range[_torch.own_expression(symbolic)].lower <= 1:
            self.oblivious.add(_torch.own_expression(symbolic))
        return symbolic if root is None else symbolic * root._scale + root._offset

    def symbolic_meta(
        self, source: Source, meta: TensorMeta, axes: dict[int, Dim | Hint | Bounded | Varying]
    ) -> TensorMeta:
        shape = list(meta.shape)
        for axis, dim in axes.items():
            path = Source(SIZE, source, axis)
            shape[axis] = self._size(path, meta.shape[axis], dim)
            if type(shape[axis]) is not int:
                self._note_axis(path, dim, shape[axis], meta.shape[axis])
        strides: list[Any] = list(meta.strides)
        # From the innermost axis out: a stride that is the product of those within follows their sizes.
        step: Any = 1
        step_now = 1
        for axis in sorted(range(len(shape)), key=lambda axis: (meta.strides[axis], -axis)):
            path = Source(STRIDE, source, axis)
            if meta.strides[axis] == step_now:
                strides[axis] = step
                if type(step) is not int:
                    text = "({0} == {1} or {2} == 1)"
                    self.premises.append(
                        Source(
                            FORMULA,
                            None,
                            (
                                text,
                                path,
                                self.source_of(_torch.own_expression(step)),
                                Source(SIZE, source, axis),
                            ),
                        )
                    )
            elif meta.strides[axis] > 1:
                strides[axis] = self.new_symbol(meta.strides[axis], path, 2)
            if meta.strides[axis]:
                step, step_now = strides[axis] * shape[axis], meta.strides[axis] * meta.shape[axis]
        return changed(self.t, meta, shape=shape, strides=strides)

    def _note_axis(self, source: Source, dim: Any, symbolic: Any, size: int) -> None:
        dim = AUTOMATIC if isinstance(dim, Varying) else dim
        self.axes.append(Axis(source, hint_of(dim) or dim, _torch.own_expression(symbolic), size))

    def new_int(self, value: int, source: Source) -> Any:
        """A new SymInt for the outside int at `source`, within any bounds that are declared for it."""
        symbolic = self.new_symbol(value, source)
        if (entry := self.t.options.policy.declared_for(source)) is not None:
            self._note_axis(source, entry, symbolic, value)
            self.declared_ints[str(source)] = symbolic
        if isinstance(entry, Bounded):
            low, high = entry.min, entry.max
            self.restrict(symbolic, -math.inf if low is None else low, math.inf if high is None else high)
        return symbolic

    def note_sizes(self, node: Node, meta: TensorMeta) -> None:
        for axis, size in enumerate(meta.shape):
            if type(size) is not int:
                self.input_sizes.setdefault(_torch.own_expression(size), (node, axis))

    def require_honest_strides(self, meta: TensorMeta) -> None:
        """Restart the trace, or guard that sizes exceed 1, before Python reads the strides of `meta`.

        Strides are inferred as if no symbolic size were 1, so they may be wrong where one is.
        """
        symbols = {
            symbol
            for size in (*meta.shape, *meta.strides)
            if type(size) is not int
            for symbol in size.node.expr.free_symbols
        }
        for symbol in symbols & self.oblivious:
            if self.backed[symbol] <= 1:
                raise self.restart_without(symbol)
        for size in self.taken_for_more:
            if size.free_symbols & symbols and self.env.create_symintnode(size, hint=None) <= 1:
                raise self.restart_without(*size.free_symbols)

    def may_be_thin(self, meta: TensorMeta, by_data: bool = False) -> bool:
        """Whether a size may be 0 or 1 with no guard to say so. Kernels ignore the stride of such an axis."""
        return any(
            type(size) is not int
            and (not size.node.has_hint() or (bool(self.oblivious) and not by_data))
            and self.bounds(size)[0] <= 1
            for size in meta.shape
        )

    def restart_without(self, *symbols: Any) -> Restart:
        names = {
            axis.dim._name if isinstance(axis.dim, Dim) else str(axis.source)
            for axis in self.axes
            if axis.expression.free_symbols & set(symbols)
        }
        policy = self.t.options.policy
        return Restart(attrs.evolve(policy, fixed_dims=policy.fixed_dims | names))

    def source_of(self, expression: Any) -> Source:
        """A Source that computes an expression of backed symbols."""
        if expression in self.sources:
            return self.sources[expression]

        symbols = sorted(expression.free_symbols, key=str)
        fields = {symbol.name: f"{{{index}}}" for index, symbol in enumerate(symbols)}
        text = re.sub(
            r"\w+", lambda word: fields.get(word[0], word[0]), _torch.PythonPrinter().doprint(expression)
        )
        return Source(
            FORMULA,
            None,
            (
                text if expression.is_Relational else f"({text})",
                *[self.sources[symbol] for symbol in symbols],
            ),
        )

    def unbacked_size(self) -> Any:
        size = self.env.create_unbacked_symint()
        self.env.pending_fresh_unbacked_symbols.clear()
        _torch.mark_as_size(self.env, size.node.expr)
        return size

    def bind_sizes(self, node: Node, meta: TensorMeta, renew: bool = False) -> TensorMeta:
        """Let the graph read each size of `node`'s result that depends on data, by adding a `size` node.

        Gives `meta` in terms of those sizes. With `renew`, each gets a new symbol.
        """
        shape = list(meta.shape)
        for axis, size in enumerate(shape):
            if type(size) is not int and not self.is_bound(size.node.expr):
                if renew or not size.node.expr.is_Symbol:
                    size = shape[axis] = self.unbacked_size()
                self.nodes[size.node.expr] = emit(self.t, "size", node, axis, value=size, pure=True)
        if all(type(stride) is int or self.is_bound(stride.node.expr) for stride in meta.strides):
            return changed(self.t, meta, shape=shape)
        return changed(
            self.t, meta, shape=shape, strides=metadata.contiguous_strides(shape), path_dependent=True
        )

    def is_fixed(self, symbol: Any) -> bool:
        return not self.env.replace(symbol).free_symbols or bool(self.env.var_to_range[symbol].is_singleton())

    def is_bound(self, expression: Any) -> bool:
        """Whether the current graph can compute `expression`."""
        graph, unbacked = self.t.recording.graph, expression.free_symbols - self.sources.keys()
        return all(symbol in self.nodes and graph.sees(self.nodes[symbol]) for symbol in unbacked)

    def bounds(self, number: Any) -> tuple[float, float]:
        """The least and the greatest value that an int or a SymInt is known to have."""
        if type(number) is int:
            return number, number
        known = self.env.bound_sympy(number.node.expr)
        low, high = known.lower, known.upper
        return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf

    def restrict(self, number: Any, low: float, high: float = math.inf) -> None:
        """Narrow the range of a new symbol. For an unbacked one, nothing checks that the bounds hold."""
        if low < high:
            bounds = _torch.ValueRanges(
                -_torch.int_oo if low == -math.inf else low, _torch.int_oo if high == math.inf else high
            )
            self.env.var_to_range[_torch.own_expression(number)] &= bounds

    @contextlib.contextmanager
    def local_knowledge(self) -> Iterator[None]:
        """On exit, forget the facts about sizes that were learnt in the block, as in a side of a branch."""
        checked, facts = set(self.checked), self.assumptions.facts
        try:
            with _torch.forgetting(self.env):
                yield
        finally:
            self.checked = checked
            self.assumptions.change(facts, self.t.recording.node_count)

    def conditions(self) -> list[Any]:
        """The range bounds of the backed symbols and the ShapeEnv's guards, as sympy relations."""
        import sympy

        facts = []
        for symbol in self.sources:
            bounds = self.env.var_to_range[symbol]
            facts += [sympy.Ge(symbol, bounds.lower, evaluate=False)] if bounds.lower.is_Integer else []
            facts += [sympy.Le(symbol, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
        return list(dict.fromkeys([*facts, *[guard.expr for guard in self.env.guards]]))

    def guard_rows(self) -> list[Any]:
        facts = [
            fact
            for fact in self.conditions()
            if fact.free_symbols and fact.free_symbols <= self.sources.keys()
        ]
        return [(source, HOLDS, None) for source in [*self.premises, *map(self.source_of, facts)]]


def _exact(size: Any) -> Any:
    if type(size) is int:
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else size


def intern(t: Tracer, shape: Any, strides: Any, *rest: Any) -> TensorMeta:
    shape, strides = tuple(map(_exact, shape)), tuple(map(_exact, strides))
    if all(type(size) is int for size in (*shape, *strides)):
        return intern_static((shape, strides, *rest))
    key = *[size if type(size) is int else size.node.expr for size in (*shape, *strides)], *rest
    if key not in t.inference.metas:
        t.inference.metas[key] = attrs.evolve(TensorMeta(shape, strides, *rest), symbolic=True)
    return t.inference.metas[key]


def changed(t: Tracer, meta: TensorMeta, **changes: Any) -> TensorMeta:
    return intern(t, *attrs.astuple(attrs.evolve(meta, **changes), recurse=False)[:-1])
