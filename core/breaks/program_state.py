"""What all the functions of one compiled program share: its settings, its captures and its breaks."""

from __future__ import annotations

import types
from typing import Any

import attrs

from .. import _torch, costs, locations
from ..cache import Settings
from ..capture import Capture
from ..control.stretches import Interruption
from ..errors import TooManyCaptures, TraceError, Unsupported, name_the_users_call
from ..ir.graph import Graph
from ..locations import Location
from ..tiers.target import Target
from .break_records import Break, totals


class KeepsChanging(TooManyCaptures):
    """The refusal for a guarded value that keeps changing, so that its instruction runs as plain Python."""

    _is_targets = True


@attrs.frozen(kw_only=True)
class CompileSettings(Settings):
    fullgraph: bool
    arguments: dict[str, Any]  # Those of `compile` that give these settings.

    def limit_that_is_set(self) -> int | None:
        """The user's limit on captures per stretch, from `max_captures` or torch's config, or None."""
        return self.arguments["max_captures"] or _torch.controls.recompile_limit()

    def target(self, graph: Graph) -> Target:
        target = Target.of(
            self.backend, self.arguments["background"], self.share_blocks, not self.fullgraph, graph
        )
        return attrs.evolve(target, plugins=self.plugins(), mode=self.arguments["mode"])


class ProgramState:
    """The settings, captures, breaks and marks of one compiled program. `Program` adds how calls are made."""

    def __init__(self, settings: CompileSettings) -> None:
        self.settings, self.may_break = settings, not settings.fullgraph
        self.reset()

    def reset(self) -> None:
        self.captures: list[Capture] = []
        self.account = costs.Account()
        self.breaks: dict[tuple[str, int], Break] = {}
        self._quiet: set[tuple[str, int]] = set()  # Lines whose breaks only follow from others.
        self._marks: dict[int, tuple[types.CodeType, set[int]]] = {}

    def listen_for_reset(self) -> None:
        raise NotImplementedError

    def driven(self, callee: Any, caller: Any) -> Any:
        """What to call in place of `callee`, so that tracing goes on inside it."""
        raise NotImplementedError

    def marks_of(self, code: types.CodeType) -> set[int]:
        """The mutable set of offsets in `code` whose instructions are marked to run as plain Python."""
        return self._marks.setdefault(id(code), (code, set()))[1]

    def note_capture(self, capture: Capture, title: str, is_whole_call: bool) -> None:
        totals.graphs += capture._computes
        if capture._computes:
            _torch.controls.count_graph()
        capture._title = title
        if capture._computes or is_whole_call:
            self.captures.append(capture)

    def note_refusal(
        self, refusal: Unsupported, above: Location | None, is_certain: bool, is_consequence: bool = False
    ) -> None:
        """Record a refusal as a graph break. One that `is_consequence` of another is not reported.

        If it `is_certain`, the instruction in each frame of its stack is marked to run as plain Python.
        """
        places = list(refusal.location.outward()) if refusal.location else []
        for place in places:
            if is_certain or isinstance(refusal, KeepsChanging):
                self.marks_of(place.code).add(place.offset)
        if places and is_consequence:
            self._quiet.add((places[-1].file, places[-1].line))
        elif places and type(refusal) is not Interruption:
            self.note_break(refusal, places[0], above)

    def note_break(self, refusal: TraceError, place: Location, above: Location | None) -> None:
        places = list(place.outward())
        if (places[-1].file, places[-1].line) in self._quiet and places[0].in_program()[0] is not places[-1]:
            if all(locations.is_library(inner.file) for inner in places[:-1]):
                return
        for inner in reversed(places):
            above = attrs.evolve(inner, caller=above)
        assert above is not None
        refusal.location, user = above, above.in_user_code()
        if (key := (user.file, user.line)) not in self.breaks and key not in self._quiet:
            name_the_users_call(refusal)
            self._list(key, Break(user, refusal.reason))

    def note_decision(self, reason: str, place: Location) -> None:
        """List a decision to give up tracing in `breaks`, beside any break on the same line."""
        user = place.in_user_code()
        self._list((user.file, -user.line), Break(user, reason))

    def _list(self, key: tuple[str, int], found: Break) -> None:
        self.breaks[key] = totals.breaks[key] = found
        _torch.controls.log("graph_breaks", lambda: f"Graph break at {found}")
