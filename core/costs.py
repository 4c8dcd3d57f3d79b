"""The cost model by which `compile` ends a graph, captures again, or leaves code to CPython.

Work is counted and not timed, so that each run of a program, and each of its ranks, decides alike. The unit
is CPython's time for one instruction, about 20 ns. The prices are rough, and are those of a CPU.
"""

from __future__ import annotations

import attrs

STEP = 15  # The cost of one instruction in a frame that has breaks.
_CALL_OF_A_CAPTURE, _GUARDS_FOR_A_UNIT = 300, 4
_TRACING_AN_INSTRUCTION, _TRACING_A_NODE, _INFERRING_AN_OPERATION = 100, 2_500, 50_000
_OPERATION, _BYTES_FOR_A_UNIT = 200, 16  # What a compiler may save on a tensor operation, hopefully reckoned.

_SHARE_FOR_TRYING = 0.1  # Of the work that is left to CPython: how much may be spent on trying again.
_FREE_CAPTURES = 3  # Of each stretch: one with its sizes, one with symbols, and one more.
_FREE_RECAPTURES = 8  # Beyond those, for the whole program.
_MOST_LOSS = 500_000  # That the breaks of one function may cost.
_MOST_CALLS_WITHOUT_A_GRAPH = 3
_CHEAP_TRACE = 1_000  # In instructions.

MOST_VALUES = 4  # How many further values of one guarded thing get captures specialised on them.
MOST_BRANCHES = 64  # On data, in one graph.
_MOST_ALIKE_ROUNDS, _MOST_REPEATED_NODES = 3, 500
_LONGEST_PYTHON_LOOP = 50_000  # In instructions.


def why_to_end_a_loop(alike_rounds: int, repeated_nodes: int, idle_instructions: int) -> str | None:
    """The reason to stop unrolling a Python loop and break the graph, or None to go on.

    Rounds are alike if they use the same weights, as in decoding. Idle instructions compute no tensor.
    """
    if alike_rounds >= _MOST_ALIKE_ROUNDS and repeated_nodes > _MOST_REPEATED_NODES:
        return "The rounds of this loop are long and alike, so they share their graphs."
    if idle_instructions > _LONGEST_PYTHON_LOOP:
        return "This loop is long and computes no tensor, so it is faster as plain Python."
    return None


@attrs.frozen
class Worth:
    """What one capture cost to make, and what it gains in each call."""

    instructions: int
    operations: int
    cost: int  # Of making it.
    plain: int  # Of a call in plain Python, as far as a compiler could save it.
    gain: int  # Of a call through it. It may be below zero.

    @classmethod
    def of(cls, instructions: int, guards: int, inferences: int, result_bytes: list[int]) -> Worth:
        count = len(result_bytes)
        cost = (instructions + guards) * _TRACING_AN_INSTRUCTION + count * _TRACING_A_NODE
        plain = instructions + count * _OPERATION + sum(result_bytes) // _BYTES_FOR_A_UNIT
        gain = plain - _CALL_OF_A_CAPTURE - guards // _GUARDS_FOR_A_UNIT
        return cls(instructions, count, cost + inferences * _INFERRING_AN_OPERATION, plain, gain)


@attrs.define
class Account:
    """The budget for recaptures of one compiled program. What its captures gain pays for further ones."""

    gained: int = 0
    operations: int = 0  # That have run in graphs.
    _spent: float = 0
    _free: int = _FREE_RECAPTURES

    def why_not_to_capture(self, count: int, latest: Worth, has_operations: bool) -> str | None:
        """The reason not to add to the `count` captures of a stretch, or None, which books the cost."""
        if not has_operations:
            is_cheap = count < _FREE_CAPTURES and latest.instructions < _CHEAP_TRACE
            return None if is_cheap else "computes no tensor"
        if count < _FREE_CAPTURES:
            return None
        if self._free:
            self._free -= 1
        elif self.gained - self._spent >= latest.cost:
            self._spent += latest.cost
        else:
            self._spent -= latest.plain * _SHARE_FOR_TRYING
            return "needs new captures faster than they pay"
        return None


@attrs.define
class Driving:
    """Tracks whether running one function with graph breaks pays, and when to run it as plain Python."""

    balance: int = _MOST_LOSS
    calls_to_skip: int = 0
    is_for_loss: bool = False  # Calls are skipped for their cost, although graphs would run in them.
    _idle_calls: int = 0
    _patience: int = 1

    def note_call(self, gain: int, steps: int, operations: int) -> None:
        """Book one call, and set `calls_to_skip` if breaks have stopped paying or no graph runs.

        `gain` is that of the captures which ran in the call, and `steps` are the instructions between them.
        """
        self.balance = min(self.balance + gain - steps * STEP, _MOST_LOSS)
        self._idle_calls = 0 if operations else self._idle_calls + 1
        if self.balance < 0 or self._idle_calls >= _MOST_CALLS_WITHOUT_A_GRAPH:
            # It is tried again, ever less often.
            self.is_for_loss, self._patience = bool(operations), 2 * self._patience
            self.calls_to_skip = self._patience * (int(STEP / _SHARE_FOR_TRYING) if self.balance < 0 else 1)
            self.balance = max(self.balance, _MOST_LOSS // 8)
