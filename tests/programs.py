"""Writes random Python programs, and compares their traced runs with plain ones.

A program is a function `main`, and a few changes to outside state that are made between its calls.
Each side gets its own world of globals and arguments, which is described after every call.

`python tests/programs.py FIRST COUNT [BACKEND]` runs that many seeds under `compile`.
"""

import ast
import collections
import dataclasses
import random
import re
import sys

import torch
import treetrace

WORLD = """
import collections, contextlib, dataclasses, functools, itertools, operator, torch

class Oops(Exception):
    pass

class Box:
    shared = 3
    def __init__(self, n, items):
        self.n, self.items = n, items
    def bump(self, k=1):
        self.n += k
        return self.n
    @property
    def twice(self):
        return self.n * 2
    @twice.setter
    def twice(self, value):
        self.n = value // 2
    @classmethod
    def count(cls):
        cls.shared += 1
        return cls.shared
    def __add__(self, other):
        return type(self)(self.n + other.n, other.items)
    def __iter__(self):
        yield from self.items[:3]

class Crate(Box):
    def bump(self, k=2):
        return super().bump(k) + self.shared
    def __getattr__(self, name):
        if name == "extra":
            return self.n - 1
        raise AttributeError(name)
    def __bool__(self):
        return self.n > 1

class Slotted:
    __slots__ = "n", "items"
    def __init__(self, n, items):
        self.n, self.items = n, items

class Guard:
    def __init__(self, swallow):
        self.swallow = swallow
    def __enter__(self):
        LOG.append("enter")
        return len(LOG) % 3
    def __exit__(self, kind, error, traceback):
        LOG.append(kind and kind.__name__)
        return self.swallow

@contextlib.contextmanager
def shifted(k):
    global G
    G += k
    try:
        yield G
    finally:
        G -= k

def checked(k):
    if k % 3 == 0:
        raise Oops(k)
    return k

def remember(k, seen=[], *, step=1):
    seen.append(k)
    return k + step

def gather(first=0, *rest, scale=1, **named):
    LOG.append(sorted(named))
    return first + sum(rest) * scale + sum(named.values())

def options(k):
    return {"scale": k, "extra": G}

def scoped(k):
    global G
    G += k
    try:
        yield from range(3)
    finally:
        G -= k
        LOG.append("closed")

def lookup(table, k):
    return table[..., torch.tensor([k, 0, 1])]

def make_counter():
    total = 0
    def counter(k):
        nonlocal total
        total += k
        return total
    return counter

Pair = collections.namedtuple("Pair", "left right")
counter, act = make_counter(), abs
G, RATE, NAME, LOG, ITEMS, TABLE, SEEN = 2, 0.5, "a", [], [4, 1], {"a": 1, "z": 2}, {1, 2}
BOX, SLOTTED, QUEUE = Box(1, [7]), Slotted(2, [3]), collections.deque([1], 3)
W = torch.tensor([1.0, -2.0, 3.0])
a, b, d, e, o, p = [1, 2, 3], [5], {"a": 3, "b": 4}, {}, Box(2, [1, 2]), Crate(3, [])
x, y, n, r, flag = torch.arange(6.0).view(2, 3), torch.ones(3), 3, 1.5, True
"""
ARGUMENTS = "a, b, d, e, o, p, x, y, n, r, flag"
STATE = f"{ARGUMENTS}, G, RATE, NAME, LOG, ITEMS, TABLE, SEEN, BOX, SLOTTED, QUEUE, W".split(", ")

# In a template, `<kind>` is an expression of that kind, `<$kind>` a variable, and `<a|b>` a choice.
NAMES = {
    "int": ["n", "G", "i", "j"],
    "float": ["r", "RATE"],
    "bool": ["flag"],
    "str": ["NAME", "s"],
    "list": ["a", "b", "ITEMS", "m"],
    "dict": ["d", "e", "TABLE"],
    "set": ["SEEN", "u"],
    "box": ["o", "p", "BOX"],
    "tensor": ["x", "y", "W", "z"],
    "iterator": ["it"],
    "function": ["act", "counter", "remember", "checked"],
}
LITERALS = {
    "int": "<0|1|2|3|-1|5|7>",
    "float": "<0.5|-0.0|2.0|-1.25>",
    "bool": "<True|False>",
    "str": "<'a'|'b'|'c'|'z'>",
    "list": "<[]|[1]|[3, 1, 2]>",
    "dict": "<{}|{'a': 1}|{'c': 2, 'b': 0}>",
    "set": "<set()|{1}|{0, 2, 3}>",
    "tensor": "<torch.ones(3)|torch.arange(3.0)|torch.tensor([2.0, 0.0, -1.0])>",
}


def _rows(text):
    return [row.strip() for line in text.strip().splitlines() for row in line.split(" ¦ ")]


EXPRESSIONS = {
    "int": _rows("""
        (<int> <+|-|&|^> <int>) ¦ (<int> + <int>) ¦ (<int> * <int> % 11) ¦ (<int> <//|%> <2|3|-2>)
        (<int> // <int>) ¦ (-<int>) ¦ (<int> if <bool> else <int>) ¦ (<int> <and|or> <int>)
        len(<list>) ¦ len(<dict>) ¦ len(<set>) ¦ len(<str>) ¦ len(QUEUE) ¦ sum(<list>) ¦ sum(<box>)
        (<list> or [0])[<0|-1>] ¦ <$list>[<0|-1|1>] ¦ <dict>.get(<str>, <int>) ¦ <$dict>['a']
        <$dict>.pop(<str>, <int>) ¦ <$dict>.setdefault(<str>, <int>) ¦ (<$list> or [1]).pop()
        <box>.<n|twice|shared> ¦ <box>.bump(<|k=3|1>) ¦ getattr(<box>, 'extra', <int>) ¦ SLOTTED.n
        <Box|Crate|o>.count() ¦ <function>(<int>) ¦ <function>(<int>) ¦ <min|max>(<int>, <int>)
        max(<list>, default=<int>) ¦ next(<iterator>, <int>) ¦ <int|round>(<float>) ¦ int(<bool>)
        <tensor>.<shape[0]|numel()|dim()|size(-1)> ¦ <list>.count(<int>) ¦ Pair(<int>, <int>).right
        functools.reduce(operator.add, <list>, <int>) ¦ divmod(<int>, 3)[<0|1>] ¦ abs(<int>)
        gather(*<list>[:3]) ¦ gather(<int>, **<dict>) ¦ gather(<int>, *<list>[:2], **options(<int>))
        gather(**<dict>, **options(<int>)) ¦ gather(*<list>[:1], *<list>[:1], scale=<int>, **<$dict>)
    """),
    "float": _rows("""
        (<float> <+|-> <float>) ¦ (<float> * <0.5|-1|0>) ¦ (<int> / <2|4>) ¦ float(<int>)
        <min|max>(<float>, <float>) ¦ (<float> <%|//> 2) ¦ abs(<float>) ¦ round(<float>, 1)
    """),
    "bool": _rows("""
        (<int> <==|!=|≺|≻=> <int>) ¦ (<int> ≺ <int> ≺= <int>) ¦ (<float> ≻ <float>) ¦ (not <bool>)
        (<bool> <and|or> <bool>) ¦ (<int> in <list>) ¦ (<str> <in|not in> <dict>) ¦ (<int> in <set>)
        (<$list> <is|is not|==> <list>) ¦ (<$dict> <is|==> <dict>) ¦ (<$box> is <box>)
        (<$tensor> is <tensor>) ¦ bool(<list>) ¦ bool(<dict>) ¦ bool(<box>) ¦ isinstance(<box>, Crate)
        hasattr(<box>, 'extra') ¦ <any|all>(v ≻ <int> for v in <$list>[:4]) ¦ (<set> ≺= <set>)
        (<str> == <str>) ¦ <tensor>.is_contiguous() ¦ (<tensor>.dtype == torch.float32)
    """),
    "str": _rows("""
        str(<int>) ¦ (<str> + <str>)[:4] ¦ <str>.upper() ¦ f"{<$int>}{<$str>!r:.3}" ¦ f"{<$float>:.1f}"
        repr(<list>)[:9] ¦ ''.join(<dict>)[:4] ¦ type(<box>).__name__ ¦ next(iter(<dict>), 'b')
    """),
    "list": _rows("""
        [<int>, <int>] ¦ [*<list>, <int>][:6] ¦ (<list> + <list>)[-5:] ¦ <list>[<1:|:2|::-1|::2>]
        [v + <int> for v in <$list>[:4]] ¦ [v for v in range(3) if <bool>] ¦ <box>.items ¦ SLOTTED.items
        sorted(<list>, reverse=<bool>) ¦ sorted(<$list>[:3], key=<function>) ¦ sorted(<set>)
        list(<dict>.values()) ¦ list(itertools.islice(<iterator>, 3)) ¦ list(QUEUE) ¦ <list>.copy()
        (<list> if <bool> else <list>) ¦ (<list> or <list>) ¦ list(<tensor>.shape)
    """),
    "dict": _rows("""
        {<str>: <int>, <str>: <int>} ¦ {**<dict>, <str>: <int>} ¦ (<dict> ¡ <dict>) ¦ <dict>.copy()
        {k: v + 1 for k, v in <$dict>.items()} ¦ dict(zip('abc', <list>)) ¦ (<dict> or <dict>)
        collections.<OrderedDict|Counter>(<dict>) ¦ collections.defaultdict(int, <dict>)
    """),
    "set": _rows("{<int>, <int>} ¦ set(<list>) ¦ (<set> <&|-|^|¡> <set>) ¦ {v % 3 for v in <$list>}"),
    "box": _rows("<Box|Crate>(<int>, <list>) ¦ (<box> + <box>) ¦ (<box> if <bool> else <box>)"),
    "tensor": _rows("""
        (<tensor> <+|-> <tensor>) ¦ (<tensor> * <float>) ¦ (<tensor> + <int>) ¦ (<int> - <tensor>)
        <tensor>.<relu|neg|abs|clone|contiguous|detach|float|double>() ¦ <tensor>.view(-1, 3)[0]
        <tensor>.reshape(-1, 3).sum(0) ¦ torch.where(<tensor> ≻ 0, <tensor>, <tensor>) ¦ <tensor>[...]
        <tensor>.flip(-1) ¦ (<tensor> if <bool> else <tensor>) ¦ torch.full((3,), <float>)
        (<tensor> + torch.rand(3)) ¦ <tensor>.clamp(max=<int>) ¦ torch.stack([W, W]).mean(0)
        lookup(<tensor>, <0|1|2|-1|1|5>) ¦ <$tensor>.add_(1)
    """),
    "iterator": _rows("""
        iter(<list>) ¦ reversed(<list>) ¦ iter(<dict>.values()) ¦ iter(<box>) ¦ map(<function>, <list>)
        (v + <int> for v in <$list>[:4]) ¦ filter(None, <list>) ¦ iter(range(<int> % 4))
        itertools.chain(<list>, <list>) ¦ (v - w for v, w in zip(<$list>, <$list>))
    """),
    "function": _rows("(lambda k: k + <int>) ¦ <box>.bump ¦ functools.partial(max, <int>)"),
}
STATEMENTS = _rows("""
    <$int> = <int> ¦ <$int> <+|->= <int> ¦ <$float> = <float> ¦ <$str> = <str> ¦ <$bool> = <bool>
    <$list> = <list> ¦ <$dict> = <dict> ¦ <$set> = <set> ¦ <$box> = <box> ¦ <$tensor> = <tensor>
    <$tensor> = <tensor> ¦ it = <iterator> ¦ i, j = <int>, <int> ¦ i, *m = [<int>, *<list>] ¦ a, b = b, a
    <$list>.append(<int>) ¦ <list>.append(<int>) ¦ <$list>.extend(<list>[:2]) ¦ <$list> += <list>[:2]
    <$list>.insert(<int>, <int>) ¦ <$list>.<sort|reverse|clear>() ¦ <$list>[<0|-1>] = <int>
    <$list>[<1:|:1|1:2>] = <list>[:3] ¦ del <$list>[<:1|-1:|::2>] ¦ <$list>.remove(<int>)
    <$dict>[<str>] = <int> ¦ <$dict>[<str>] = <int> ¦ <$dict>['a'] += <int> ¦ del <$dict>[<str>]
    <$dict>.update(<dict>) ¦ <$dict>.pop(<str>, None) ¦ <$dict>.<clear|popitem>() ¦ <$dict> ¡= <dict>
    <$set>.<add|discard>(<int>) ¦ <$set> <¡|&|->= <set> ¦ QUEUE.<append|appendleft|rotate>(<int>)
    <$box>.<n|twice|extra|shared> = <int> ¦ <$box>.n += <int> ¦ <$box>.items = <list>
    vars(<$box>).pop('<extra|shared>', None) ¦ <Box|Crate>.shared = <int> ¦ SLOTTED.n += <int>
    SLOTTED.items = <list> ¦ <$box>.held = <any> ¦ LOG.append(<any>) ¦ out.append(<any>)
    out.append(<any>) ¦ out.append(<any>) ¦ <$tensor>.<add_|mul_>(<1|-1|2>) ¦ <$tensor> += <float>
    <$tensor>[..., <0|-1>] = <float> ¦ <function>(<int>) ¦ assert <bool> or <bool>, <str>
""")
CHANGES = _rows("""
    pass ¦ pass ¦ n = <0|1|2|4|-3> ¦ n += 1 ¦ G += 1 ¦ r = <0.0|-0.0|2.5|-1.0> ¦ RATE *= 0.5 ¦ n = True
    flag = not flag ¦ NAME = <'b'|'z'|''> ¦ <a|b|ITEMS|o.items>.<append(6)|clear()|reverse()>
    <a|b|ITEMS|o.items|BOX.items|SLOTTED.items> = <a|b|ITEMS|p.items|[2, 9]|[]>
    <d|e|TABLE> = <d|e|TABLE|dict(reversed(d.items()))|collections.OrderedDict(d)>
    <d|e|TABLE>[<'a'|'b'|'c'>] = <0|8> ¦ <d|e|TABLE>.pop(<'a'|'b'>, None) ¦ SEEN ^= {<0|1|3>}
    <o|p|BOX> = <o|p|BOX|Box(2, a)|Crate(0, [1])> ¦ <o|p|BOX|SLOTTED>.n = <0|6>
    <o|p|BOX|Box|Crate>.<extra|shared> = <0|9> ¦ <o|p>.__class__ = <Box|Crate> ¦ o.bump = lambda k=0: k
    Box.bump = lambda self, k=0: k - 1 ¦ act = <operator.neg|checked|counter|BOX.bump> ¦ counter(2)
    remember.__kwdefaults__['step'] += 1 ¦ len = lambda sized: 1 ¦ QUEUE.append(4) ¦ LOG.clear()
    x = torch.arange(<3|9|12>.0).view(-1, 3) ¦ x = <x.double()|x.clone()|y|W> ¦ y = <W|x.view(-1, 3)[0]>
    W = <W + 1|y> ¦ <x|y|W>.add_(1)
""")
ERRORS = "<Oops|Exception|LookupError|(KeyError, Oops)|ArithmeticError|ValueError|IndexError>"
_HOLE = re.compile(r"<([^<>]*)>")
_SYMBOLS = str.maketrans("≺≻¡", "<>|")  # Templates have their own use for these three.
_LOCALS = "i, j, s, m, u, z, it, out = 1, n, 'b', [2, 0], {3}, y, iter([1, 2, 3]), []"


@dataclasses.dataclass
class Program:
    source: str
    changes: list[str]
    dynamic: bool | None

    def __str__(self):
        return f"{self.source}\n# dynamic={self.dynamic}; between calls: {self.changes}"


class Writer:
    def __init__(self, seed, may_break):
        self.random = random.Random(seed)
        self.compound = self.COMPOUND + [Writer._abandoned] * may_break  # `trace` refuses it.
        self.names = {kind: list(names) for kind, names in NAMES.items()}
        self.made = 0

    def fill(self, template, depth=2):
        return _HOLE.sub(lambda hole: self._hole(hole[1], depth), template)

    def _hole(self, kind, depth):
        choose = self.random.choice
        if "|" in kind:
            return choose(kind.split("|"))
        if kind == "any":
            kind = choose("int int float bool str list dict set box tensor tensor".split())
        if kind.startswith("$"):
            return choose(self.names[kind[1:]])
        if depth and self.random.random() < 0.6:
            return self.fill(choose(EXPRESSIONS[kind]), depth - 1)
        if kind in LITERALS and self.random.random() < 0.3:
            return self.fill(LITERALS[kind])
        return choose(self.names[kind])

    def fresh(self, prefix):
        self.made += 1
        return f"{prefix}{self.made}"

    def block(self, depth, exits, most=3):
        """Indented lines. `exits` are the statements that may leave the block."""
        lines = []
        for _ in range(self.random.randint(1, most)):
            if depth and self.random.random() < 0.4:
                lines += self.random.choice(self.compound)(self, depth - 1, exits)
            elif self.random.random() < 0.1:
                lines.append(self.fill(f"if <bool>: {self.random.choice(exits)}"))
            else:
                lines.append(self.fill(self.random.choice(STATEMENTS)))
        return ["    " + line for line in lines]

    def _maybe(self, header, depth, exits):
        return [self.fill(header), *self.block(depth, exits, 2)] if self.random.random() < 0.4 else []

    def _if(self, depth, exits):
        return [self.fill("if <bool>:"), *self.block(depth, exits), *self._maybe("else:", depth, exits)]

    def _loop(self, depth, exits):
        headers = ["for i in <list>:", "for s, j in <dict>.items():", "for j in <iterator>:", "while <bool>:"]
        fuel = self.fresh("fuel")
        return [
            f"{fuel} = 3",
            self.fill(self.random.choice(headers)),
            f"    if ({fuel} := {fuel} - 1) ≺ 0: break",
            *self.block(depth, [*exits, "break", "continue"]),
            *self._maybe("else:", depth, exits),
        ]

    def _abandoned(self, depth, exits):
        """A loop that leaves a generator suspended in a `try`."""
        sources = "j in scoped(<int>)", "i, j in enumerate(scoped(<int>))", "i, j in zip(<list>, scoped(1))"
        return [
            self.fill(f"for {self.random.choice(sources)}:"),
            *self.block(depth, [*exits, "break"], 2),
            self.fill("    if j <==|≻=> <0|1|2>: break"),
        ]

    def _try(self, depth, exits):
        error = self.fresh("error")
        return [
            "try:",
            *self.block(depth, [*exits, "raise Oops(<int>)", "raise KeyError(<str>)"]),
            self.fill(f"except {ERRORS} as {error}:"),
            self.fill(f"    out.append(<{error}|type({error})|{error}.__context__>)"),
            *self.block(depth, [*exits, f"raise ValueError(<int>) from <{error}|None>"], 2),
            *self._maybe("else:", depth, exits),
            *self._maybe("finally:", depth, exits[:1]),
        ]

    def _with(self, depth, exits):
        managers = ["Guard(<bool>) as i", "shifted(<int>) as j", f"contextlib.suppress({ERRORS})"]
        header = f"with {self.random.choice([*managers, 'torch.no_grad()'])}:"
        return [self.fill(header), *self.block(depth, exits)]

    def _match(self, depth, exits):
        patterns = _rows("""
            [] ¦ [i, *m] ¦ [_, j] ¦ {'a': j} ¦ {'b': i, **e} ¦ Crate(n=i) ¦ Box(n=2, items=m) ¦ 0 ¡ 1
            int(j) if <bool> ¦ str() as s ¦ True ¦ torch.Tensor(ndim=1)
        """)
        lines = [self.fill("match <any>:")]
        for pattern in self.random.sample(patterns, 3):
            lines += ["    " + line for line in [self.fill(f"case {pattern}:"), *self.block(0, exits, 1)]]
        return lines

    def _body(self, depth, exits):
        shared = f"    nonlocal {ARGUMENTS}, i, j, s, m, u, z, it"
        return [shared, self.GLOBALS, *self.block(depth, exits)]

    def _function(self, depth, exits):
        name = self.fresh("f")
        lines = [self.fill(f"def {name}(k, step=<int>):"), *self._body(depth, ["return <int>"])]
        return [*lines, self.fill("    return k + step - <int>"), self.fill(f"i = {name}(<int>)")] + [
            self.fill(f"out.append(list(map({name}, <list>[:2])))")
        ] * self.random.randint(0, 1)

    def _generator(self, depth, exits):
        name = self.fresh("g")
        steps = ["j = (yield <int>) or 0", "yield from <list>[:2]", "yield <int>", "return <int>"]
        uses = _rows(f"""
            out.append(list({name})) ¦ out.append(next({name}, 0)) ¦ out.append({name}.send(<int>))
            {name}.throw(Oops(1)) ¦ m = [*{name}] ¦ LOG.append(<any>) ¦ <$int> = <int>
        """)
        lines = [f"def {name}():", *self._body(depth, steps[::-1]), self.fill("    yield <int>")]
        return [
            *lines,
            *self.block(depth, steps[::-1], 1),
            f"with contextlib.closing({name}()) as {name}, contextlib.suppress(StopIteration):",
            f"    next({name})",
            *[self.fill("    " + use) for use in self.random.sample(uses, 2)],
        ]

    def _class(self, depth, exits):
        name = self.fresh("Local")
        return [
            self.fill(f"class {name}(<Box|Crate>):"),
            self.fill("    shared = <$int>"),
            "    def bump(self, k=1):",
            self.fill("        return super().bump(k) + <$int> + len(<$list>)"),
            self.fill(f"out.append({name}(<int>, <list>).<bump()|twice|count()>)"),
        ]

    COMPOUND = [_if, _if, _loop, _loop, _try, _try, _with, _match, _function, _generator, _class]
    GLOBALS = "    global G, RATE, NAME, ITEMS, TABLE, SEEN, BOX, W"

    def program(self):
        lines = [
            f"def main({ARGUMENTS}):",
            self.GLOBALS,
            f"    {_LOCALS}",
            *self.block(2, ["return out, <any>", "raise Oops(<any>)"], 7),
            self.fill("    return out, i, j, <any>, <any>"),
        ]
        changes = [
            "; ".join(self.fill(change) for change in self.random.sample(CHANGES, self.random.randint(1, 3)))
            for _ in range(3)
        ]
        dynamic = self.random.choice([None, None, None, True, False])
        return Program("\n".join(lines).translate(_SYMBOLS), changes, dynamic)


def with_native_calls(program, seed):
    """The program with calls that cannot be traced, as statements and around numbers."""
    chance, tree = random.Random(seed), ast.parse(program.source)

    class Inserter(ast.NodeTransformer):
        def visit_Constant(self, node):
            is_chosen = type(node.value) is int and chance.random() < 0.04
            return ast.parse(f"native({node.value})", mode="eval").body if is_chosen else node

        def visit_match_case(self, node):
            return node

        def visit(self, node):
            node = super().visit(node)
            if isinstance(node, ast.stmt) and not isinstance(node, ast.Global | ast.Nonlocal):
                return [ast.parse("native(0)").body[0]] * (chance.random() < 0.12) + [node]
            return node

    native = "import marshal\nnative = lambda value: marshal.loads(marshal.dumps(value))"
    return dataclasses.replace(program, source=f"{native}\n{ast.unparse(Inserter().visit(tree))}")


def write(seed, may_break=False):
    return Writer(seed, may_break).program()


def stepping(fn, share=1.0, seed=0, **options):
    """`compile`, with that share of the instructions of every function run by `breaks/native_steps.py`."""
    compiled, chance = treetrace.compile(fn, **{"backend": "eager"} | options), random.Random(seed)
    entry = compiled._treetrace
    marks_of = entry.program.marks_of

    def marked(code):
        is_new = id(code) not in entry.program._marks
        marks = marks_of(code)
        marks.update(at for at in range(0, len(code.co_code), 2) if is_new and chance.random() < share)
        return marks

    entry.program.marks_of, entry.is_closed = marked, True
    return compiled


class World:
    """The globals and arguments of one side. Mutable objects are numbered, so identities compare too."""

    _CODE = compile(WORLD, "<world>", "exec")

    def __init__(self, code):
        self.names = {"__name__": "world"}
        exec(self._CODE, self.names)
        exec(code, self.names)
        self.numbers = {}

    def describe(self, value, seen):
        if value is None or isinstance(value, int | float | str | type):
            return value.__name__ if isinstance(value, type) else repr(value)
        if isinstance(value, tuple):
            return type(value).__name__, [self.describe(item, seen) for item in value]
        label = type(value).__name__, self.numbers.setdefault(id(value), (len(self.numbers), value))[0]
        if id(value) in seen:
            return label
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            return label, str(value.dtype), value.stride(), repr(value.tolist())
        if isinstance(value, set):
            return label, sorted(map(repr, value))
        if isinstance(value, BaseException):
            parts = value.args, value.__cause__, value.__context__, value.__suppress_context__
        elif isinstance(value, dict):
            parts = value.items()
        elif isinstance(value, list | collections.deque):
            parts = value
        else:
            parts = vars(value).items() if hasattr(value, "__dict__") else (value.n, value.items)
        return label, [self.describe(part, seen) for part in parts]

    def state(self, outcome=None):
        names, seen = self.names, set()
        parts = {"outcome": outcome, **{name: names[name] for name in STATE}}
        parts["classes"] = names["Box"].shared, vars(names["Crate"]).get("shared")
        parts["hidden"] = names["counter"](0), names["remember"].__defaults__, torch.is_grad_enabled()
        return {name: self.describe(part, seen) for name, part in parts.items()}

    def call(self, function):
        torch.default_generator.manual_seed(0)
        try:
            outcome = "returned", function(*[self.names[name] for name in ARGUMENTS.split(", ")])
        except treetrace.Unsupported:
            raise
        except Exception as error:
            outcome = "raised", error
        return self.state((*outcome, torch.rand(()).item())), outcome[1]


def _require_equal(want, got, program, when):
    for name in want:
        if want[name] != got[name]:
            raise AssertionError(
                f"`{name}` differs {when}:\n plain: {want[name]}\ntraced: {got[name]}\n{program}"
            )


def compare(program, wrap=treetrace.trace):
    """Raise AssertionError if tracing changes anything. Returns the refusal, if there was one."""
    code = compile(program.source, "<program>", "exec")
    plain, traced = World(code), World(code)
    function = wrap(traced.names["main"], dynamic=program.dynamic)
    for index, change in enumerate(["pass", *program.changes]):
        exec(change, plain.names)
        exec(change, traced.names)
        before = plain.state()
        traced.state()
        try:
            got, result = traced.call(function)
        except treetrace.InternalError:
            raise
        except treetrace.GraphFailed as refusal:  # The graph has run in part.
            return refusal
        except treetrace.Unsupported as refusal:
            _require_equal(before, traced.state(), program, f"after call {index} was refused")
            return refusal
        try:
            _require_equal(plain.call(plain.names["main"])[0], got, program, f"after call {index}")
        except AssertionError as error:
            raise error from (result if isinstance(result, BaseException) else None)
    return None


def compare_compiled(seed, backend="eager"):
    """One program under `compile`. A third of them are also stepped at random instructions."""
    program, share = with_native_calls(write(seed, may_break=True), seed), (0, 0, 0.1)[seed % 3]
    compiled = []

    def wrap(fn, dynamic):
        options = {"backend": backend, "dynamic": dynamic, "background": False}
        compiled.append(stepping(fn, share, seed, **options) if share else treetrace.compile(fn, **options))
        return compiled[0]

    refusal = compare(program, wrap)
    assert refusal is None, f"{refusal}\n{program}"
    return compiled[0]


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:3])
    different = 0
    for seed in range(first, first + count):
        try:
            compare_compiled(seed, *sys.argv[3:])
        except Exception as error:
            different += 1
            print(f"Seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"Of {count} programs, {different} were different.")
    sys.exit(bool(different))
