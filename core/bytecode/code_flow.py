"""Control-flow analysis of a code object: its loops, where branches rejoin, and which locals are live."""

from __future__ import annotations

import functools
from collections import defaultdict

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
        self.loops = self._find_loops()
        self.meeting_point = functools.cache(self._meeting_point)

    def _find_post_dominators(self) -> dict[Instruction, int]:
        """For each instruction, the bit set of those that every path from it to a return goes through.

        Bits are numbered by `self.order`. Paths that raise do not count.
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

    def _find_loops(self) -> dict[Instruction, set[Instruction]]:
        """Map the head of each loop to the loop's instructions, with the smallest loop first."""
        comes_from = defaultdict(list)
        for inst, successors in self.successors.items():
            for successor in filter(None, [*successors, self.handler.get(inst)]):
                comes_from[successor].append(inst)
        loops: dict[Instruction, set[Instruction]] = {}
        for back in (inst for inst in self.order if inst.name == "LOOP"):
            head, pending = back.next, [back]
            body = {head}
            while pending:
                if (inst := pending.pop()) not in body:
                    body.add(inst)
                    pending += comes_from[inst]
            # A jump back from a handler at the end of the code can be reached without passing its target.
            if head is self.code.entry or self.code.entry not in body:
                loops.setdefault(head, set()).update(body)
        return dict(sorted(loops.items(), key=lambda loop: len(loop[1])))

    def heads_around(self, inst: Instruction) -> list[Instruction]:
        """The heads of the loops that hold `inst`, innermost first."""
        return [head for head, body in self.loops.items() if inst in body]

    def exits_of(self, head: Instruction) -> list[Instruction]:
        """The branch instructions that can leave the loop at `head` without an exception."""
        body = self.loops[head]
        return [
            inst
            for inst in body
            if any(after not in body and not self.only_raises(after) for after in self.successors[inst])
        ]

    def only_raises(self, start: Instruction) -> bool:
        return self._post_dominators[start] == -1 and not any(
            inst.name == "LOOP" for inst in self._reachable(start)
        )

    def _meeting_point(self, branch: Instruction) -> Instruction | None:
        """The first instruction that both sides of a branch reach, or None if each returns on its own."""
        later = self._post_dominators[branch] & ~(1 << self.order.index(branch))
        return next((inst for inst in self.order if later > 0 and self._post_dominators[inst] == later), None)

    def live_at(self, inst: Instruction) -> int:
        return self._live[inst]

    def _reachable(self, start: Instruction) -> set[Instruction]:
        seen, pending = set(), [start]
        while pending:
            inst = pending.pop()
            if inst not in seen:
                seen.add(inst)
                pending += self.successors[inst]
        return seen


def flow_of(code: Code) -> Flow:
    if code.flow is None:
        code.flow = Flow(code)
    return code.flow  # type: ignore[no-any-return]
