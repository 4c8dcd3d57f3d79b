"""`explain`: capturing a call, and describing that capture."""

from __future__ import annotations

import collections
import keyword
import operator
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch.fx.graph import magic_methods

from ._findings import Findings, Fold, Step, Watched
from ._report_html import framed, page
from ._report_text import capture_text, refusal_text
from .core import _torch, tracing
from .core.breaks.break_records import Break
from .core.breaks.later_breaks import find_breaks
from .core.cache import Settings, trace_as_dynamically_as_possible
from .core.capture import Capture
from .core.errors import ConstraintViolation, TraceError, Unsupported
from .core.ir import guards, modes
from .core.ir.graph import Graph, Node
from .core.ir.metadata import TensorMeta
from .core.locations import Location, is_library
from .core.lower.fx import identifier
from .core.options import Options
from .core.protocol import exceptions
from .core.signatures import underlying
from .core.sizes import constraints, shape_specs
from .core.sizes.policy import ShapePolicy
from .variables import Source, sources

_GUARD_KINDS = "argument", "size", "callable", "global", "mode", "class", "library"
_ON_VALUES = guards.EQUALS, guards.SAME_BITS, guards.ALIKE, guards.HOLDS, guards.LENGTH, guards.KEYS
_CALL_FORMS = sources.ARGUMENTS, sources.KEYWORDS


@attrs.frozen(eq=False, repr=False)
class Report:
    """What one call is captured as, or why it is refused. Print it, or save `to_html()` as a page."""

    capture: Capture | None
    """What `trace` would make of the call. None if it is refused."""

    refusal: TraceError | None
    """The error that `trace` would raise. None if the call is captured."""

    _findings: Findings

    @property
    def breaks(self) -> list[Break]:
        """Where `compile` would break the graph: at the refusal, and at those that are found after it."""
        return self._findings.breaks

    def to_html(self) -> str:
        """The report as one HTML page, which needs no other file and no network."""
        return page(self._findings, self.refusal, str(self))

    def _repr_html_(self) -> str:
        return framed(self.to_html())

    def __str__(self) -> str:
        found, refusal = self._findings, self.refusal
        lines = capture_text(found) if refusal is None else refusal_text(found, refusal)
        # Names and source lines must not steer the terminal.
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: ascii(c[0])[1:-1], "\n".join(lines))

    __repr__ = __str__


def report(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings, met: list[Break] | None
) -> Report:
    """Build a Report by capturing as a traced function's first call would, without compiling or running.

    `met` lists the breaks that a compiled function has already met. It is None for any other callable.
    """
    policy = ShapePolicy(settings.dynamic, shape_specs.declare(fn, args, kwargs, settings.dynamic_shapes))
    options = Options(settings.plugins(), policy, directed=met is not None)
    found = Findings(_title(fn))

    def finish(traced: tracing.Traced) -> Capture:
        nonlocal found
        constraints.enforce(traced.tracer, fn, args, kwargs, settings.dynamic_shapes, strict=False)
        capture = Capture(fn, traced)
        capture._first_values = None
        found = _describe(found.title, capture, traced)
        return capture

    try:
        capture = trace_as_dynamically_as_possible(fn, args, kwargs, options, finish)
    except (Unsupported, ConstraintViolation) as refusal:
        breaks = [*(met or ()), *find_breaks(fn, args, kwargs, options, refusal)]
        found.breaks.extend({(known.file, known.line): known for known in breaks}.values())
        return Report(None, _without_frames(refusal), found)
    options.plugins.manager.hook.treetrace_captured(capture=capture)
    return Report(capture, None, found)


def _without_frames(refusal: TraceError) -> TraceError:
    """Strip the tracebacks from `refusal` and its causes, whose frames keep the call's tensors alive."""
    link: BaseException | None = refusal
    while link is not None:
        link.__traceback__ = link.__context__ = None
        link = link.__cause__
    return refusal


def _title(fn: Any) -> str:
    function = None if isinstance(fn, torch.nn.Module) else underlying(fn)[0]
    return sources.show(function or (fn if isinstance(fn, type) else type(fn)))


def _describe(title: str, capture: Capture, traced: tracing.Traced) -> Findings:
    t = traced.tracer
    writer = _GraphWriter(t.shapes)
    writer.names.update({node: str(source) for node, source, _ in t.recording.inputs})
    writer.taken.update(writer.names.values())
    graph = writer.items(t.recording.root, 0)
    if traced.raised:
        graph[-1] = Step("", f"raise {exceptions.describe(traced.result)}")  # type: ignore[arg-type]
    return Findings(
        title,
        graph,
        [
            (str(source), writer.value(node.value), _origin(source, real))
            for node, source, real in t.recording.inputs
        ],
        _group_guards(capture.guards),
        [str(effect) for effect in capture.effects],
        list(writer.sizes()),
        list(capture._plugins),
        dict(capture.stats.seconds),
    )


def _origin(source: Source, real: Any) -> str:
    steps = list(source.inward())
    if isinstance(real, torch.nn.Parameter) and steps[0].base not in steps[-1:]:
        return "parameter"
    if any(type(step.key) is str and step.key == "_buffers" for step in steps):
        return "buffer"
    if any(step.form is sources.CELL for step in steps):
        return "closure"
    if steps[-1].form in _CALL_FORMS:
        return "argument"
    return "attribute" if steps[-1].form is sources.ROOT else "global"


class _GraphWriter:
    """Turns a graph into the text of a report: names for nodes and symbols, and Python for each call."""

    def __init__(self, shapes: Any) -> None:
        self.shapes = shapes
        self.names: dict[Node | Graph, str] = {}
        self.taken: set[str] = set()
        self.uses: collections.Counter[str] = collections.Counter()
        self.symbols: dict[str, str] = {}
        if shapes is not None:
            declared = {_torch.own_expression(symbolic): name for name, symbolic in shapes.named.items()}
            self.symbols = {str(s): declared.get(s, f"s{index}") for index, s in enumerate(shapes.sources)}

    def name(self, thing: Node | Graph, wish: str) -> str:
        name = wish = identifier(wish)
        while name in self.taken or keyword.iskeyword(name):
            self.uses[wish] += 1
            name = f"{wish}_{self.uses[wish]}"
        self.taken.add(name)
        return self.names.setdefault(thing, name)

    def items(self, graph: Graph, depth: int) -> list[Step | Fold]:
        """The nodes of `graph` as Steps, grouped in one Fold for each module call and each subgraph.

        The outermost `depth` module calls enclose the whole graph, and have their folds already.
        """
        top: list[Step | Fold] = []
        opened: list[tuple[Location | None, list[Step | Fold]]] = [(None, top)]
        for node in graph.live_nodes():
            calls = _module_calls(node.location)[depth:]
            for level, place in enumerate(calls, 1):
                if level == len(opened) or opened[level][0] is not place.caller:
                    source, cls = place.owner
                    fold = Fold(str(source or cls.__name__), cls.__name__, True)
                    opened[level - 1][1].append(fold)
                    opened[level:] = [(place.caller, fold.items)]
            del opened[len(calls) + 1 :]
            bodies = [self.body(arg, depth + len(calls)) for arg in node.args if type(arg) is Graph]
            wish = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")
            step = Step(self.name(node, wish), self.call(node), self.value(node.value), node.location)
            opened[-1][1].extend([step, *bodies])
        return [*top, Step("", f"return {', '.join(map(self.argument, graph.outputs))}".strip())]

    def body(self, graph: Graph, depth: int) -> Fold:
        self.names.update({inner: self.argument(outer) for outer, inner in graph.captured.items()})
        own = [f"{self.name(node, node.name or 'arg')}: {self.value(node.value)}" for node in graph.inputs]
        return Fold(self.name(graph, graph.name), f"({', '.join(own)})", False, self.items(graph, depth))

    def call(self, node: Node) -> str:
        target, args = node.target, [self.argument(arg) for arg in node.args]
        args += [f"{key}={self.argument(arg)}" for key, arg in (node.kwargs or {}).items()]
        if isinstance(target, str):
            return f"{args[0]}.{target}({', '.join(args[1:])})"
        if target is getattr:
            return f"{args[0]}.{node.args[1]}"
        if target is operator.getitem and type(node.args[1]) is tuple and len(node.args[1]) > 1:
            return f"{args[0]}[{args[1][1:-1]}]"
        name, module = getattr(target, "__name__", "call"), str(getattr(target, "__module__", None) or "")
        if module == "_operator" and name in magic_methods:
            return magic_methods[name].format(*args)
        module = module.replace("torch._ops", "torch.ops").replace("torch._C._nn", "torch.nn.functional")
        return f"{module.lstrip('_')}.{name}({', '.join(args)})".removeprefix("builtins").removeprefix(".")

    def argument(self, arg: Any) -> str:
        kind = type(arg)
        if kind is Node or kind is Graph:
            return self.names.get(arg) or self.name(arg, arg.name or "value")
        if kind is tuple or kind is list:
            inner = ", ".join(map(self.argument, arg))
            return f"[{inner}]" if kind is list else f"({inner}{',' * (len(arg) == 1)})"
        if kind is dict:
            return f"{{{', '.join(f'{sources.show(key)}: {self.argument(arg[key])}' for key in arg)}}}"
        if kind is slice:
            parts = [arg.start, arg.stop, *([] if arg.step is None else [arg.step])]
            return ":".join("" if part is None else self.argument(part) for part in parts)
        return "..." if arg is ... else sources.show(arg)

    def value(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            parts = [self.value(part) or "None" for part in value]
            return (
                f"{len(parts)} x {parts[0]}"
                if parts[1:] and len(set(parts)) == 1
                else f"({', '.join(parts)})"
            )
        if isinstance(value, TensorMeta | torch.SymInt | torch.SymFloat | torch.SymBool):
            text = re.sub(r"\w+", lambda word: self.symbols.get(word[0], word[0]), str(value))
            if isinstance(value, TensorMeta) and value.device.type != "cpu":
                return f"{text} on {value.device}"
            return text
        return "" if value is None else sources.show(value)

    def sizes(self) -> Iterator[tuple[str, str, str]]:
        if self.shapes is None:
            return
        origins = {
            s: f"{source}, here {self.shapes.backed[s].node.hint}"
            for s, source in self.shapes.sources.items()
        }
        for symbol, node in self.shapes.nodes.items():
            if symbol not in origins and symbol.is_Symbol:
                origins[symbol] = f"the data, by {self.call(node)}"
        for symbol, origin in origins.items():
            bounds = self.shapes.env.var_to_range[symbol]
            ends = ("from", bounds.lower), ("to", bounds.upper)
            limits = [f"{word} {n}" for word, n in ends if n.is_Integer and abs(n) < sys.maxsize // 2]
            yield self.symbols.get(str(symbol), str(symbol)), " ".join(limits) or "any value", origin


def _module_calls(location: Location | None) -> list[Location]:
    """The module calls around `location`, outermost first, without that of the traced module itself."""
    calls = [place for place in (location.outward() if location else ()) if place.owner is not None]
    return [place for place in reversed(calls) if getattr(place.owner[0], "form", None) is not sources.ROOT]


def _group_guards(all_guards: Iterable[guards.Guard]) -> list[Watched]:
    rows = [(guard, guard._row if isinstance(guard._row, tuple) else None) for guard in all_guards]
    # Plain values, containers and tensors count as parts of the object that holds them.
    objects = {
        str(row[0])
        for _, row in rows
        if row and row[1] is guards.TYPE and isinstance(row[2], type)
        if row[2].__module__ not in ("builtins", "collections") and not issubclass(row[2], torch.Tensor)
    }
    groups: dict[tuple[str, str], Watched] = {}
    for guard, row in rows:
        key = _watched(guard._source, objects)
        if key not in groups:
            groups[key] = Watched(*key)
        on_value = row is None or row[1] in _ON_VALUES or (row[1] is guards.IS and type(row[2]) is bool)
        (groups[key].on_values if on_value else groups[key].on_structure).append(str(guard))
    return sorted(groups.values(), key=lambda group: _GUARD_KINDS.index(group.kind))


def _watched(source: Source, objects: set[str]) -> tuple[str, str]:
    """The name and kind of the object that a guard on `source` is about."""
    if source.form is sources.FORMULA:
        return "symbolic values", "size"
    steps = list(source.inward())
    root, holder = steps[-1], next((str(step) for step in steps if str(step) in objects), None)
    if root.form in _CALL_FORMS:
        return holder or (str(steps[-2]) if steps[1:] else "the call"), "argument"
    if root.form is sources.ROOT:
        return holder or str(root), "callable"
    if root.form is sources.CALL:
        return "torch's modes" if root.key[0] is modes.torch_modes else "the process", "mode"
    if root.form is sources.GLOBALS:
        return holder or f"globals of {root.key.get('__name__')}", "global" if _is_own(
            root.key
        ) else "library"
    pinned, is_class = root.key, issubclass(type(root.key), type)
    if type(pinned) is not types.ModuleType:
        home = pinned if is_class or type(pinned) is types.FunctionType else type(pinned)
        pinned = sys.modules.get(home.__module__)
    if pinned is not None and not _is_own(vars(pinned)):
        return str(root), "library"
    return str(root), "class" if is_class else "global"


def _is_own(names: dict[str, Any]) -> bool:
    """Whether `names` are the globals of one of the user's modules. A notebook's have no file or spec."""
    file = names.get("__file__")
    if isinstance(file, str):
        return not is_library(file)
    return names.get("__spec__") is None and not str(names.get("__name__")).startswith("torch.")
