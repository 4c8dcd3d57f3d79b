"""Static facts about a code object: where two paths meet again, and which locals are still needed there."""

from __future__ import annotations

from collections.abc import Iterable

from .decoder import Code, Instruction

_RAISES = {"RAISE_VARARGS", "RERAISE", "REFUSE"}
_READS = {"LOAD_FAST", "DELETE_FAST", "LOAD_FAST_AND_CLEAR", "MAKE_CELL"}


class Flow:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.successors: dict[Instruction, list[Instruction]] = {}
        self.handler: dict[Instruction, Instruction] = {}
        pending = [code.entry]
        while pending:
            inst = code.decode(pending.pop())
            if inst not in self.successors:
                targets = [inst.arg] if type(inst.arg) is Instruction else []
                falls_through = inst.name not in _RAISES and inst.name not in ("RETURN_VALUE", "JUMP")
                self.successors[inst] = [inst.next] * falls_through + targets
                pending += self.successors[inst]
                if row := code.handler_at(inst.offset):
                    pending.append(self.handler.setdefault(inst, code.at(row.target)))
        self.order = sorted(self.successors, key=lambda inst: -inst.offset)
        self._post_dominators = self._find_post_dominators()
        self._live = self._find_live_locals()

    def _find_post_dominators(self) -> dict[Instruction, int]:
        """For each instruction, a bit for each that every path to a return goes through.

        Raising paths do not count.
        """
        found = dict.fromkeys(self.order, -1)
        changed = True
        while changed:
            changed = False
            for index, inst in enumerate(self.order):
                common = 0 if inst.name == "RETURN_VALUE" else -1
                for successor in self.successors[inst]:
                    common &= found[successor]
                common |= 1 << index
                changed, found[inst] = changed or common != found[inst], common
        return found

    def _find_live_locals(self) -> dict[Instruction, int]:
        live = dict.fromkeys(self.order, 0)
        changed = True
        while changed:
            changed = False
            for inst in self.order:
                needed = 0
                for successor in self.successors[inst]:
                    needed |= live[successor]
                if inst.name == "STORE_FAST":
                    needed &= ~(1 << inst.arg)
                elif inst.name in _READS:
                    needed |= 1 << inst.arg
                needed |= live[self.handler[inst]] if inst in self.handler else 0
                changed, live[inst] = changed or needed != live[inst], needed
        return live

    def only_raises(self, start: Instruction) -> bool:
        return self._post_dominators[start] == -1 and not any(
            inst.name == "LOOP" for inst in self.reachable([start], ())
        )

    def meeting_point(self, branch: Instruction) -> Instruction | None:
        """The first instruction that both sides of a branch reach, or None if each returns on its own."""
        later = self._post_dominators[branch] & ~(1 << self.order.index(branch))
        return next((inst for inst in self.order if later > 0 and self._post_dominators[inst] == later), None)

    def live_at(self, inst: Instruction) -> int:
        return self._live[inst]

    def reachable(
        self, starts: Iterable[Instruction], walls: Iterable[Instruction | None]
    ) -> set[Instruction]:
        """Every instruction on a path from `starts`. A wall is reached, but not passed."""
        blocked, seen, pending = set(walls), set(), list(starts)
        while pending:
            inst = pending.pop()
            if inst not in seen:
                seen.add(inst)
                pending += [] if inst in blocked else self.successors[inst]
        return seen

    def enclosing_for_loops(self, inst: Instruction) -> list[Instruction]:
        loops = [other for other in self.order if other.name == "FOR_ITER"]
        return [loop for loop in loops if inst in self.reachable([loop.next], [loop, loop.arg])]


def flow_of(code: Code) -> Flow:
    if code.flow is None:
        code.flow = Flow(code)
    return code.flow  # type: ignore[no-any-return]
