"""Merging the states that the two sides of a branch end in.

Paths that end at the same instruction become one, value by value:

- two tensors or numbers of one kind become a result of the branch's node;
- two objects that the sides made become one new object, if they are alike and each is used only there;
- an older object gets the join of its two snapshots, or is divided if they have no common form;
- anything else becomes a choice.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ...variables import (
    CellVariable,
    ChoiceVariable,
    ConstantVariable,
    ObjectVariable,
    OpaqueVariable,
    SymNumberVariable,
    TensorVariable,
    TupleVariable,
    Variable,
)
from ...variables.choices import Cases, Condition, is_open, is_undecided
from ...variables.containers import Either
from ...variables.snapshots import Snapshot
from ...variables.values import ABSENT, FALSE, TRUE, UNREAD
from .. import _torch
from ..errors import BranchMismatch, SideEffect
from ..heap import reads, snapshots
from ..heap.identity import make_twins
from ..ir import metadata
from ..protocol import numbers
from ..sizes import shapes
from ..tensors import runtime_lists
from ..tensors.operands import lowered
from . import checks, subgraphs
from .alignment import (
    align,
    are_alike_lists,
    blank_like,
    can_be_merged,
    is_same_constant,
    is_same_snapshot,
    labels_of,
    name_in,
)
from .branch_sides import Side
from .escapes import EscapeSet, stand_in
from .joinable import mismatch
from .path_states import Path, is_live, name_at
from .subgraphs import Subgraph

if TYPE_CHECKING:
    from ..bytecode.frames import Frame
    from ..tracer import Tracer


_WHAT = "The two sides of this branch"


@attrs.define(eq=False)
class Pair:
    """A tensor or number from each side of a branch, and the Variable `joined` that replaces both.

    `joined` gets its node and metadata once the branch's node exists.
    """

    first: Variable
    second: Variable
    joined: Variable
    name: str
    shared: bool = False  # The program may hold another reference to one of the two.


class Join:
    """Merges the two traced sides of a branch into one state, and adds the branch's node.

    Objects born since the time `began` belong to the sides, and those since `forked` to this branch's paths.
    `resolved` are the values that the sides have replaced by their cases.
    """

    def __init__(
        self,
        t: Tracer,
        f: Frame,
        test: SymNumberVariable,
        sides: list[Side],
        began: int,
        forked: int,
        resolved: list[Any],
    ) -> None:
        self.t, self.f, self.test, self.sides, self.began = t, f, test, sides, began
        self.forked = forked
        self.rejoined: dict[tuple[Any, Any], Variable] = {}
        for value in resolved:
            cases = getattr(value, "undecided", None) if type(value) is ChoiceVariable else None
            cases = (
                value.cases
                if type(value) is TupleVariable or (type(value) is TensorVariable and value.meta is not None)
                else cases
            )
            if isinstance(cases, Cases) and cases.test is test:
                self.rejoined[cases.if_true, cases.if_false] = value
        self.apart: set[Variable] = set()  # Objects that may not be merged.
        self.pairs: dict[tuple[Variable, Variable], Pair] = {}
        self.kept: tuple[list[Variable], list[Variable]] = [], []  # What each side alone must give out.
        self.snapshots: tuple[list[Snapshot], list[Snapshot]] = [], []
        self.escape_sets = [EscapeSet(t, side.subgraph, began, []) for side in sides]

    def finish(self, make_node: Callable[[Subgraph, Subgraph], list[Variable]]) -> list[Path]:
        t, ends = self.t, [{path.at: path for path in side.paths} for side in self.sides]
        places = list(ends[0] | ends[1])
        paths = [self._path(*[end.get(at) for end in ends]) for at in places]
        if len(places) > 1:
            conditions = [
                self._condition(*[end.get(at) for end in ends])
                for at in places[: 1 if len(places) == 2 else None]
            ]
            paths = [
                attrs.evolve(path, when=when) for path, when in zip(paths, [*conditions, ~conditions[0]])
            ]
        for index, side in enumerate(self.sides):
            held = [(event.args, [condition.test for condition in event.when]) for event in side.events]
            self._keep(index, held, side.paths[0])
            when = Condition(self.test, not index)
            t.journal.events += [attrs.evolve(event, when=(when, *event.when)) for event in side.events]
        if self.pairs or any(side.subgraph._graph.nodes for side in self.sides):
            self._emit(make_node)
        return paths

    def _keep(self, index: int, roots: Any, path: Path) -> list[Variable]:
        found = self.escape_sets[index].reach([roots], path.snapshots)
        self.kept[index].extend(found)
        return found

    def _path(self, first: Path | None, second: Path | None) -> Path:
        if first is None or second is None:
            path, index = cast(Path, first or second), int(first is None)
            if not self.sides[index].idle:
                self._keep(index, (path.values, *path.snapshots.values()), path)
                self.snapshots[index].extend(path.snapshots.values())
            return attrs.evolve(path, when=None, passed=(*path.passed, Condition(self.test, not index)))
        if first.modes != second.modes:
            raise SideEffect("A branch on a tensor's value leaves grad mode or autocast changed.")
        while True:
            merge = _Merge(self, (first, second))
            path = merge.path()
            clashes = merge.clashes(path)
            if not clashes:
                break
            self.apart |= clashes
        for key, pair in merge.pairs.items():
            self.pairs[key] = pair
            pair.shared |= any(len(merge.uses[leaf]) > 1 for leaf in key)
            if isinstance(pair.joined, SymNumberVariable) or self._is_ambiguous(pair):
                self.t.paths.expect_cases()
                pair.joined.cases = Cases(self.test, *key, mismatch(self.t, _WHAT, pair.name, *key))  # type: ignore[attr-defined]
                for index, side in enumerate((first, second)):
                    self._keep(index, key[index], side)
        for index in 0, 1:
            self.kept[index].extend(merge.kept[index])
            self.snapshots[index].extend(merge.snapshots[index])
        return path

    def _is_ambiguous(self, pair: Pair) -> bool:
        return isinstance(pair.joined, TensorVariable) and (
            pair.shared
            or any(
                (leaf.base or leaf).born < self.began
                or leaf.storage.born < self.began
                or leaf.ambiguous
                or leaf in self.t.heap.identified
                or leaf.dict
                or leaf.slots
                or leaf.cls is not torch.Tensor
                for leaf in cast(list[TensorVariable], [pair.first, pair.second])
            )
        )

    def _condition(self, first: Path | None, second: Path | None) -> Condition:
        """The run-time condition for taking the path that joins `first` and `second`, one from each side."""
        answers: list[Variable] = []
        for path, side in zip((first, second), self.sides):
            if path is None or path.when is None:
                answers.append(FALSE if path is None else TRUE)
            else:
                with subgraphs.extending(self.t, side.subgraph):
                    answers.append(checks.as_bool(self.t, path.when))
        if answers in ([TRUE, FALSE], [FALSE, TRUE]):
            return Condition(self.test, answers[0] is TRUE)
        key = answers[0], answers[1]
        pair = self.pairs.setdefault(key, Pair(*key, SymNumberVariable(bool), "the way out"))
        return Condition(cast(SymNumberVariable, pair.joined))

    def _emit(self, make_node: Callable[[Subgraph, Subgraph], list[Variable]]) -> None:
        t, pairs = self.t, list(self.pairs.values())
        true, false = (side.subgraph for side in self.sides)
        true.outputs, false.outputs = [pair.first for pair in pairs], [pair.second for pair in pairs]
        escape_sets = []
        for index, (own, other) in enumerate([(true, false), (false, true)]):
            escape_sets.append(EscapeSet(t, own, self.began, own.outputs, other.outputs[: len(pairs)]))
            escape_sets[-1].take_out(self.kept[index], self.snapshots[index])
            with subgraphs.extending(t, other):
                other.outputs += [stand_in(t, leaf) for leaf in own.outputs[len(other.outputs) :]]
        true._paths = false._paths = [pair.name for pair in pairs] + ["a value"] * (
            len(true.outputs) - len(pairs)
        )
        results = make_node(true, false)
        sizes: dict[tuple[str, str], Any] = {}
        for pair, result in zip(pairs, results):
            self._fill(pair, result, sizes)
        for escaping in escape_sets:
            escaping.rebind(results)
        for pair in pairs:
            if isinstance(pair.joined, TensorVariable):
                pair.joined.node.storage = pair.joined.node.storage or pair.joined.storage

    def _fill(self, pair: Pair, result: Any, sizes: dict[tuple[str, str], Any]) -> None:
        t, joined, state = self.t, pair.joined, shapes.of(self.t)
        both: list[Any] = [pair.first, pair.second]
        if isinstance(joined, TensorVariable):
            # Sizes that are equal in each side are equal after it.
            shape = list(result.meta.shape)
            for axis, ends in enumerate(zip(*[leaf.meta.shape for leaf in both])):
                if str(shape[axis]) != str(ends[0]) and type(shape[axis]) is not int:
                    self._bound(shape[axis], ends)
                    shape[axis] = sizes.setdefault((str(ends[0]), str(ends[1])), shape[axis])
            joined.node, joined.meta, joined.storage = result.node, result.meta, result.storage
            if str(shape) != str(list(result.meta.shape)):
                changed = shapes.changed(
                    t,
                    result.meta,
                    shape=shape,
                    strides=metadata.contiguous_strides(shape),
                    path_dependent=True,
                )
                joined.meta = joined.node.value = changed
            if joined.cases is not None or result.ambiguous:
                make_twins(joined, both)
            return
        joined.node = lowered(t, result)  # type: ignore[attr-defined]
        if isinstance(joined, SymNumberVariable) and joined.cls is int:
            joined.symbolic = result.symbolic
            if _torch.own_expression(result.symbolic) in state.nodes:
                self._bound(
                    result.symbolic,
                    [leaf.value if isinstance(leaf, ConstantVariable) else leaf.symbolic for leaf in both],
                )

    def _bound(self, symbol: Any, ends: Sequence[Any]) -> None:
        state = shapes.of(self.t)
        lows, highs = zip(*map(state.bounds, ends))
        if _torch.own_expression(symbol).is_Symbol and not symbol.node.has_hint():
            state.restrict(symbol, min(lows), max(highs))
            state.joined[_torch.own_expression(symbol)] = tuple(ends)


class _Merge:
    """One attempt at joining two paths that end at one instruction. It notes where each tensor is used."""

    def __init__(self, join: Join, paths: tuple[Path, Path]) -> None:
        self.join, self.t, self.paths = join, join.t, paths
        self.done: dict[tuple[Any, Any], Any] = {}
        self.pairs: dict[tuple[Variable, Variable], Pair] = {}
        self.uses: dict[Variable, set[object]] = defaultdict(set)
        self.merged: list[Variable] = []
        self.kept: tuple[list[Variable], list[Variable]] = [], []
        self.snapshots: tuple[list[Snapshot], list[Snapshot]] = [], []
        self.names: dict[tuple[Any, Any], str] = {}

    def path(self) -> Path:
        (first, second), f, began = self.paths, self.join.f, self.join.began
        # Newer compilers copy a short `return` into both sides, so a local may be met only as part of that.
        self.names = dict(zip(zip(first.values, second.values), f.code.names))
        values = tuple(
            self.value(a, b, name_at(f, first.at, index)) if a is b or is_live(f, first.at, index) else None
            for index, (a, b) in enumerate(zip(first.values, second.values))
        )
        changed = first.snapshots | second.snapshots
        for obj in changed:
            if obj.born < began:
                changed[obj] = self.contents(obj, first.snapshot_of(obj), second.snapshot_of(obj))
        for index, side in enumerate(self.join.sides):
            for variable in self.join.escape_sets[index].reach(
                [event.args for event in side.events], self.paths[index].snapshots
            ):
                self.uses[variable].add(None)
        return Path(first.at, values, first.modes, changed)

    def clashes(self, joined: Path) -> set[Variable]:
        """The objects that were merged wrongly: merged twice, or still reachable unmerged from `joined`."""
        if not self.merged:
            return set()

        def may_hold(variable: Any) -> bool:
            return (
                getattr(variable, "born", math.inf) >= self.join.forked
                if type(variable) is not ChoiceVariable
                else True
            )

        older = [snapshot for obj, snapshot in joined.snapshots.items() if obj.born < self.join.forked]
        events = [event.args for side in self.join.sides for event in side.events]
        reached = set(snapshots.reachable([joined.values, older, events], may_hold, joined.snapshots))
        return {obj for obj, count in Counter(self.merged).items() if count > 1 or obj in reached}

    def keep(self, first: Any, second: Any) -> None:
        """Leave two values unmerged, each valid in its own case, and have each side output what they hold."""
        self.t.paths.expect_cases()
        for index, (root, path, side) in enumerate(zip((first, second), self.paths, self.join.sides)):
            if not side.idle:
                for variable in self.join.escape_sets[index].reach([root], path.snapshots):
                    self.kept[index].append(variable)
                    self.uses[variable].add(None)
                    self.snapshots[index].extend(filter(None, [path.snapshots.get(variable)]))  # type: ignore[call-overload]

    def value(self, first: Any, second: Any, name: str) -> Any:
        if first is second or is_same_constant(first, second):
            return first
        key = first, second
        if key in self.join.rejoined:
            return self.join.rejoined[key]
        if key not in self.done:
            self.done[key] = self._joined(first, second, self.names.get(key, name))
        return self.done[key]

    def _joined(self, first: Any, second: Any, name: str) -> Any:
        t, key = self.t, (first, second)
        kind = runtime_lists.kind_of(t, first)
        if kind is not None and kind == runtime_lists.kind_of(t, second):
            return self._leaf(first, second, name)
        if first is not None and second is not None and self._is_own(first) and self._is_own(second):
            merged = self._merged(first, second, name) if can_be_merged(first, second) else None
            if merged is not None:
                return merged
        self.keep(first, second)
        return ChoiceVariable(Cases(self.join.test, *key, mismatch(t, _WHAT, name, *key)))

    def _is_own(self, value: Any) -> bool:
        """Whether `value` may be merged: an object that only this branch's paths can hold, or a tuple.

        An older tuple qualifies because the merged tuple remembers it as one of its cases.
        """
        if (
            not issubclass(type(value), ObjectVariable)
            or value in self.join.apart
            or value in self.t.heap.identified
        ):
            return False
        return value.born >= self.join.forked or (type(value) is TupleVariable and value.cls is tuple)

    def _leaf(self, first: Any, second: Any, name: str) -> Variable:
        key = first, second
        if first.cls is bool and [getattr(leaf, "value", None) for leaf in key] == [True, False]:
            self.t.paths.expect_cases()
            return self.join.test
        if (common := self._for_both(first, second)) is not None:
            return common
        pair = self.join.pairs.get(key)
        if pair is None:
            joined: Variable = SymNumberVariable(first.cls)
            if isinstance(first, TensorVariable):
                joined = TensorVariable(first.cls if first.cls is second.cls else torch.Tensor)
            elif isinstance(first, OpaqueVariable):
                joined = type(first)(first.cls, first.node)
            pair = Pair(first, second, joined, name)
        self.pairs[key] = pair
        for leaf in key:
            self.uses[leaf].add(key)
            if base := getattr(leaf, "base", None):
                self.uses[base].add(key)
        return pair.joined

    def _for_both(self, first: Any, second: Any) -> Variable | None:
        """One of the two sides' numbers, if the branch's test makes it correct for both sides. Else None.

        After `if n == 0`, `n` serves for the side that has 0.
        """
        t, test = self.t, self.join.test
        if first.cls not in (int, bool) or not numbers.is_left_to_graph(t, test):
            return None
        if not all(type(n) is ConstantVariable or numbers.is_left_to_graph(t, n) for n in (first, second)):
            return None
        one, other = (n.value if type(n) is ConstantVariable else n.expression for n in (first, second))
        known, condition = shapes.of(t).assumptions, test.expression
        if known.make_equal(condition, one, other):
            return cast(Variable, second)
        return first if known.make_equal(~condition, one, other) else None

    def _merged(self, first: ObjectVariable, second: ObjectVariable, name: str) -> Variable | None:
        t = self.t
        one, other = align(
            t, blank_like(first), self.paths[0].snapshot_of(first), self.paths[1].snapshot_of(second)
        )
        if not _can_be_zipped(one, other) and not are_alike_lists(one, other):
            return None
        merged = self.done[first, second] = blank_like(first)
        for obj in first, second:
            if obj.born >= self.join.forked:
                self.merged.append(obj)
        if isinstance(merged, TupleVariable) and any(
            obj.born < self.join.forked or obj.cases for obj in cast(list[TupleVariable], [first, second])
        ):
            merged.cases = Cases(self.join.test, first, second, mismatch(t, _WHAT, name, first, second))
            self.keep(first, second)
        if first.dict is not None or second.dict is not None:
            namespace = self.value(reads.instance_dict(t, first), reads.instance_dict(t, second), name)
            if is_undecided(namespace):
                self.merged += first, second, first, second  # So that they clash.
            else:
                merged.dict, namespace.holder = (
                    namespace,
                    merged if first.dict and first.dict.holder else None,
                )
        snapshots.restore(t, merged, self._aligned(one, other, name) or one)
        return merged

    def contents(self, obj: ObjectVariable, first: Snapshot, second: Snapshot) -> Snapshot:
        if is_same_snapshot(first, second):
            return first
        name = name_in(self.join.f, obj)
        one, other = align(self.t, obj, first, second)
        joined = self._aligned(one, other, name)
        if joined is not None and not (
            issubclass(type(obj), CellVariable) and any(map(is_open, joined.items))
        ):
            return joined
        self.keep(first, second)
        for index, snapshot in enumerate((first, second)):
            self.snapshots[index].append(snapshot)
        refusal = BranchMismatch(f"{_WHAT} leave `{name}` with contents that cannot be joined.")
        refusal.location = self.t.location()
        return Snapshot(divided=Cases(self.join.test, first, second, refusal))

    def _aligned(self, first: Snapshot, second: Snapshot, name: str) -> Snapshot | None:
        if _can_be_zipped(first, second):
            if any(type(key) not in (str, int) for key in first.entries):
                self.keep(list(first.entries), list(second.entries))
            return first.with_parts(list(map(self.value, first.parts, second.parts, labels_of(first, name))))
        if not are_alike_lists(first, second):
            return None
        start = _common(first.items, second.items)
        end = _common(first.items[start:][::-1], second.items[start:][::-1])
        one, other = (snapshot.items[start : len(snapshot.items) - end] for snapshot in (first, second))
        refusal = BranchMismatch(f"{_WHAT} give `{name}` different lengths.")
        refusal.location = self.t.location()
        self.keep(one, other)
        middle = [Either(self.join.test, one, other, refusal)] * bool(one or other)
        return attrs.evolve(first, items=(*first.items[:start], *middle, *first.items[start + len(one) :]))


def _can_be_zipped(first: Snapshot, second: Snapshot) -> bool:
    """Whether two snapshots can be joined part by part: they are alike, with the same slots filled.

    A slot that is filled on one side only cannot hold a choice.
    """
    return first.is_like(second) and all(
        (a is ABSENT) is (b is ABSENT) and a is not UNREAD is not b
        for a, b in zip(first.slots.values(), second.slots.values())
    )


def _common(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
