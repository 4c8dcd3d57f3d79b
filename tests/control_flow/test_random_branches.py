"""Random programs whose branches and loops on data change Python state: right or refused.

Set TREETRACE_PROGRAMS to try more of them.
"""

import collections
import contextlib
import io
import os
import random
import re
import types

import oracle
import torch
import treetrace

VALUES = [1.0, 2.0, 0.5], [-1.0, -2.0, 0.25], [9.0, -3.0, 20.0], [0.0, 0.0, 0.0], [-7.0, 13.0, -11.0]
PRINTED = io.StringIO()
START = """def program(x, s):
    a, b, i, j, u, v, c = x + 1, x * 2, 0, 1, None, 'v', 0
    l, m, d, e, o, p = [0], [], {'a': 0}, {}, Box(0), Box(1)
    it, g = iter([1, 2, 3]), (n for n in (3, 2, 1))
    def bump(n):
        nonlocal c
        c += n
"""
END = "return a, b, i, j, u, v, c, l, m, d, e, vars(o), vars(p), list(it), list(g)"

# Each `$name` is replaced by one of its alternatives, which `|` separates.
GRAMMAR = {
    "digit": "0|1|2|3",
    "t": "a|b",
    "n": "i|j",
    "u": "u|v",
    "list": "l|l|m|s.log|s.items",
    "dict": "d|d|e|s.table",
    "key": "'a'|'b'|'z'",
    "object": "o|p|s",
    "tensor": "$t|x|$t + $digit|$t * 0.5|x - $t|$t + $n|s.t + x",
    "int": "$digit|$n|$n + 1|s.n|len($list)|len($dict)|i - j|c|$n % 2",
    "any": "$int|$int|$tensor|None|$key|$u|($int, $tensor)|[$digit]|1.5|True",
    "data": "x.sum() > 0|x[0] > $digit|x[1] < $digit|$t.sum() > $digit|$t.max() > 5",
    "python": "$u is None|$key in $dict|$list|i == j|l is m|isinstance($u, int)|$n < 2",
    "test": "$data|$data|$data|$python|$data and $python|$data or $python",
    "rounds": "range(2)|tuple($list)|range((x > 0).sum().item())|x[x > 0]",
    "handler": "finally|except (LookupError, AttributeError, ValueError)",
    "leave": "return $any, i, l|raise ValueError($digit)",
    "jump": "$leave|break|continue",
}
STATEMENTS = [
    "$t = $tensor|a, b = b, a|$t = $tensor if $test else $tensor",
    "$n = $int|$n += 1|s.n += $int|$n = $int if $test else $int",
    "$u = $any|u, v = v, u|$u = $any if $test else $any|v = f'{$n}'",
    "$list.append($any)|$list and $list.pop()|$list.insert(0, $int)|$list.clear()|$u = $list[-1]",
    "$dict[$key] = $any|$dict.pop($key, None)|$u = $dict.get($key)|$u = list($dict)|$u = $dict[$key]",
    "$object.v = $any|$object.w = $int|$u = getattr($object, 'w', None)|del $object.w|s.t = $tensor",
    "print($key, $int)|print(len($list), $n)",
    "bump($int)|c = $int|$n = c",
    "$n = next(it, 9)|$n = next(g, 8)|it = iter([4, 5])",
    "s.members.add($digit)|$n = len(s.members)|s.queue.append($int)|$u = s.queue[0]",
    "l = m|d = e|o = p|o = Box($int)|assert $test",
]


class Box:
    def __init__(self, v):
        self.v = v


class Writer:
    """Each program has only a few kinds of statement, so that they meet."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.statements = "|".join(self.random.sample(STATEMENTS, self.random.randint(2, 4)))

    def expand(self, alternatives):
        chosen = self.random.choice(alternatives.split("|"))
        return re.sub(r"\$([a-z]+)", lambda name: self.expand(GRAMMAR[name[1]]), chosen)

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            is_simple = self.random.random() > (0.7, 0.35, 0.15, 0)[depth]
            lines += [self.expand(self.statements)] if is_simple else self.compound(depth, in_loop)
        return ["    " + line for line in lines]

    def compound(self, depth, in_loop):
        def clause(head, loops=False):
            return [self.expand(head) + ":", *self.block(depth + 1, in_loop or loops)]

        match self.random.choice(["if", "if", "if", "else", "else", "exit", "exit", "for", "while", "try"]):
            case "if":
                return clause("if $test")
            case "else":
                return clause("if $test") + clause("else")
            case "exit":
                return [self.expand("if $test: $jump" if in_loop else "if $test: $leave")]
            case "for":
                return clause("for _ in $rounds", loops=True)
            case "while":
                head, *body = clause(f"while w{depth} > 2", loops=True)
                return [f"w{depth} = x.abs().sum()", head, f"    w{depth} = w{depth} / 3", *body]
        return clause("try") + clause("$handler")


def outcome(fn, values):
    state = types.SimpleNamespace(
        n=0,
        log=[],
        items=[1, 2],
        table={"a": 1},
        members={1},
        queue=collections.deque([1], 3),
        t=torch.ones(3),
    )
    PRINTED.seek(0), PRINTED.truncate()
    with contextlib.redirect_stdout(PRINTED):
        try:
            result = fn(torch.tensor(values), state)
        except (AssertionError, AttributeError, LookupError, ValueError) as error:
            result = error
    return result, vars(state), PRINTED.getvalue()


def test_random_programs_are_right_or_refused(monkeypatch):
    monkeypatch.setattr(treetrace.limits, "branches", 200)
    count, captured = int(os.environ.get("TREETRACE_PROGRAMS", 150)), 0
    for seed in range(count):
        source = START + "\n".join([*Writer(seed).block(0, False), "    " + END])
        namespace = {"Box": Box, "__name__": __name__}
        exec(source, namespace)
        program = namespace["program"]
        traced = treetrace.trace(program)
        try:
            for values in VALUES:
                oracle.assert_same(outcome(program, values), outcome(traced, values))
        except Exception as error:
            if oracle.is_refusal(error):
                continue
            error.add_note(f"Seed {seed}:\n{source}")
            raise
        captured += 1
    assert captured > 0.7 * count
