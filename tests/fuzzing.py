"""Random programs for where differences have been found, and their comparison with plain Python.

`python tests/fuzzing.py FIRST COUNT` runs that many seeds under every target.
"""

import collections
import contextlib
import gc
import io
import math
import operator
import random
import re
import sys
import warnings

import oracle
import torch
import torch.nn.functional as F
import treetrace

TARGETS = "eager", "aot_eager", "export"
START = """def forward(self, x, at, n, rate):
    a, b, i, f = x + self.w, x * 2, 1, 0.5
    v = a
"""
END = "    return a, b, v, i, f"

# Each `$name` is replaced by one of its alternatives, which `|` separates. `a` and `b` have the shape of `x`.
GRAMMAR = {
    "digit": "0|1|2|3",
    "t": "a|b",
    "tensor": "$t|$t + $digit|$t * self.u|x - $t|$t.sin()|$t + self.total|$t.detach()",
    "data": "x.sum() > 0|x[0, 0] > $digit|$t.max() > 4|at[0] > 0",
    "view": "$t|$t[0]|$t[:, 1:]|$t.t()|$t.t().contiguous()|$t.reshape(-1)|$t.t().reshape(-1)|$t.detach()"
    "|$t[at[0] % 2]|self.total|$t.flip(0).t()|$t.t().roll(1, 0)|$t.t().softmax(0).contiguous()|v[..., :2]"
    "|x|x[-1]|F.batch_norm($t[None].mT, torch.zeros(3), torch.ones(3)).view(-1)",
    "small": "-3|-2|2|3|5",
    "int": "n|len(x)|i|x.numel()|(n - $digit)|(len(x) - $digit)|($whole // $small)|($whole % $small)|-$whole",
    "whole": "n|len(x)|i|(n - len(x))|(n // $small)|(len(x) * $small)",
    "float": "rate|f|(rate * $whole)|($whole / $small)|abs(rate - 1)|math.log(len(x))|max(rate, 0.25)",
    "risky": "$t[at]|$t.index_select(0, at)|torch.linalg.cholesky(x[:1, :1].abs() * x[0, 0].sign() - 0.1)",
    "caught": "except (IndexError, RuntimeError, AssertionError)|except AssertionError|finally",
    "region": "torch.no_grad()|torch.no_grad()|torch.enable_grad()",
}
PLAIN = "$t = $tensor|$t = $tensor|a, b = b, a|v = $tensor"
EFFECTS = "self.log.append(i)|self.count += 1|self.table['k'] = i|print(i)|self.total = self.total + 1|i += 1"
# For each kind of program: its statements, and the compound ones around them.
KINDS = {
    "branches": ([PLAIN, EFFECTS, "$t = $tensor if $data else $tensor"], "if|if|else|while|return"),
    "failures": (
        [PLAIN, EFFECTS, "$t = $t + $risky.sum()|v = $risky|assert $data", "self.total.add_(1)|$t.mul_(2)"],
        "try|try|try|with|if",
    ),
    "views": (
        [
            PLAIN,
            "v = $view|v = $view|v = $view if $data else $view",
            "v.add_(1)|v.mul_(2)|$t[0] = 5|$t += x|$t[:, 1].zero_()|self.total.add_(1)|v.copy_(v.flip(0))",
            "i = v.is_contiguous() + (v is a)|i = v.stride(-1)|i = int(v.requires_grad)|$t.detach_()",
        ],
        "with|none|none",
    ),
    "numbers": (
        [
            "i = $int|i = $int + $whole|i = max($int, $whole)|f = $float|f = $float * $float|i = int($float)",
            "$t = $t * $float|$t = $t + $int|v = torch.zeros($int % 4)|v = $t[: $int]",
            "$t = $t.add(x, alpha=$float)|v = $t.roll($int, 0)",
            "v = torch.arange(-1, $float % 3)|v = F.leaky_relu($t, $float)|i = at[0].item() // $small",
        ],
        "test|none|none",
    ),
    "state": (
        [
            PLAIN,
            EFFECTS,
            "$t = $t * self.scale|$t = $t + self.table.get('shift', 0)|$t = self.inner($t)",
            "i = len(self.log) % 3|i = self.count",
            "$t = $t + self.cache if self.cache is not None else $t|self.cache = x.sum(0).detach()",
            "$t = $t * (2 if self.training else 3)|$t = $t + getattr(self.inner, 'bonus', 0)",
        ],
        "with|none|none",
    ),
}
CHANGES = [
    "self.scale = 3",
    "self.scale = 3.0",
    "self.table.clear()",
    "self.table.update(shift=2)",
    "self.inner = torch.nn.Tanh()",
    "self.inner.bonus = 4",
    "self.inner.register_forward_hook(lambda module, args, out: out + 1)",
    "self.cache = None",
    "self.cache = torch.full((3,), 7.0)",
    "self.train(not self.training)",
    "self.log.append(0)",
    "self.u = torch.nn.Parameter(torch.full((3,), 1.5))",
    "self.u.requires_grad_(False)",
    "self.total = torch.full((3,), 2.0)",
]
ROWS = [[1.0, 2.0, 0.5], [-1.0, -2.0, 0.25], [6.0, -3.0, 2.0], [-7.0, 1.0, -2.0], [0.5, 0.5, 4.0]]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.u = (torch.nn.Parameter(torch.tensor(row)) for row in ROWS[:2])
        self.register_buffer("total", torch.ones(3))
        self.inner, self.scale, self.cache = torch.nn.ReLU(), 2, None
        self.log, self.count, self.table = [], 0, {}


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kind = list(KINDS)[seed % len(KINDS)]
        self.learns = self.random.random() < 0.5
        self.source = START + "\n".join([*self.block(0), END])
        names = {"torch": torch, "F": F, "math": math, "__name__": __name__}
        exec(self.source, names)
        self.cls = type("Model", (Model,), {"forward": names["forward"]})
        self.calls = [self.call(index) for index in range(9 if self.kind == "state" else 4)]

    def expand(self, alternatives):
        chosen = self.random.choice(alternatives.split("|"))
        return re.sub(r"\$([a-z]+)", lambda name: self.expand(GRAMMAR[name[1]]), chosen)

    def block(self, depth):
        statements, compounds = KINDS[self.kind]
        lines = []
        for _ in range(self.random.randint(1, 2) + (not depth) * (1 + 2 * ("none" in compounds))):
            is_simple = self.random.random() > (0.45, 0.15, 0)[depth]
            form = "none" if is_simple else self.expand(compounds)
            lines += self.compound(form, depth) or [self.expand(self.random.choice(statements))]
        return ["    " + line for line in lines]

    def compound(self, form, depth):
        def clause(head):
            return [self.expand(head) + ":", *self.block(depth + 1)]

        match form:
            case "if":
                return clause("if $data")
            case "else":
                return clause("if $data") + clause("else")
            case "test":
                return clause("if $int > $whole|if $float < 0.5")
            case "return":
                return [self.expand("if $data: return $tensor, b, a, i, f")]
            case "while":
                head, *body = clause(f"while w{depth} > 3")
                return [f"w{depth} = x.detach().abs().sum()", head, f"    w{depth} = w{depth} / 4", *body]
            case "try":
                return clause("try") + clause("$caught")
            case "with":
                return clause("with $region")
        return None

    def call(self, index):
        """The arguments of one call, and the change that comes before it."""
        pick, varies = self.random.choice, self.kind == "numbers"
        rows = self.random.sample(ROWS, pick([2, 3, 5]) if varies else 2)
        at = pick([0, 1, 1, 9] if self.kind == "failures" and index else [0, 1, -1] if varies else [0, 1])
        numbers = (pick([-4, 0, 1, 7]), pick([0.0, 0.125, 1.0, -2.5, 3.0])) if varies else (2, 0.5)
        change = pick(CHANGES) if self.kind == "state" and index in (5, 7) else None
        return rows, at, numbers, change, self.random.sample(range(3), self.random.randint(1, 3))

    def run(self, target):
        """What each call shows. An exported program is for one state, and for its example's numbers."""
        model, seen = self.cls(), []
        fn = model if target in ("plain", "plain export") else None
        for rows, at, numbers, change, used in self.calls:
            if "export" in target:
                numbers, change = self.calls[0][2], None
            exec(change or "", {"self": model, "torch": torch})
            args = torch.tensor(rows), torch.tensor([at]), *numbers
            with torch.set_grad_enabled(self.learns):
                try:
                    fn = fn or self.captured(model, args, target)
                    seen.append(observe(fn, fn if target == "export" else model, args, used))
                except treetrace.InternalError:
                    raise
                except treetrace.TraceError:
                    break
        return seen

    def captured(self, model, args, target):
        if target != "export":
            return treetrace.trace(model, backend=target)
        shapes = ({0: treetrace.Dim.DYNAMIC}, None, None, None) if self.kind == "numbers" else None
        return treetrace.export(model, (args[0].clone(), *args[1:]), dynamic_shapes=shapes).module()


def observe(fn, model, args, used):
    seen = {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = fn(*args)
        except treetrace.TraceError:
            raise
        except Exception as error:
            result, seen["error"] = (), type(error).__name__
            if "input sizes must satisfy" in str(error):
                seen["error"] = "AssertionError"
    tensors = [args[0], model.total, *result[:3]]
    memories = [tensor.untyped_storage().data_ptr() or id(tensor) for tensor in tensors]
    seen |= {
        "result": [part.detach().clone() if torch.is_tensor(part) else part for part in result],
        "requires grad": [tensor.requires_grad for tensor in tensors],
        "written": [tensor.detach().clone() for tensor in tensors[:2]],
        "shared": [memories.index(memory) for memory in memories],
        "state": [printed.getvalue(), *[repr(getattr(model, name, 0)) for name in ("log", "count", "table")]],
    }
    try:
        losses = [result[place].sum() for place in used if result and result[place].requires_grad]
        seen["gradients"] = losses and list(gradients(sum(losses), model))
    except (RuntimeError, AssertionError):
        seen["gradients"] = "fails"
        model.zero_grad()
    model.total = model.total.detach()
    return seen


def gradients(loss, model):
    loss.backward()
    for parameter in model.w, model.u:
        gradient, parameter.grad = parameter.grad, None
        yield gradient


def comparable(want, got, target, source):
    """Leave out what a target does not promise. None if the calls from here on cannot be compared."""
    if target == "eager":
        return want, got
    if want.get("error") in ("IndexError", "RuntimeError", "_LinAlgError") and "error" not in got:
        return None  # The operation that fails is unused.
    if want["gradients"] == "fails":
        return None  # A compiler writes nothing in place, so it still has what the backward needs.
    if target == "export":
        if "error" in got and ("error" in want or got["error"] == "AssertionError" or "except" in source):
            return (
                None  # A program checks its inputs, has its own errors for failed checks, and catches none.
            )
        branches = re.search(r"\b(if|while) (?!.*(self\.(cache|training)))", source)
        if branches:  # docs/export.md says what torch's operators do with gradients.
            got["requires grad"] = list(map(operator.and_, want["requires grad"], got["requires grad"]))
            got["gradients"] = want["gradients"] if got["gradients"] == "fails" else got["gradients"]
        for seen in want, got:
            del seen["shared"], seen["state"]
            if branches:
                parts = seen["gradients"] or [None, None]
                seen["gradients"] = [torch.zeros(3) if part is None else part for part in parts]
    return want, got


def check(seed, targets=TARGETS):
    """Gives the targets that captured every call. A difference is an AssertionError."""
    program, whole = Program(seed), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for target in targets:
            plain = program.run("plain export" if target == "export" else "plain")
            if target == "export" and "error" in plain[0]:
                continue
            try:
                seen = program.run(target)
                for want, got in zip(plain, seen):
                    if (pair := comparable(want, got, target, program.source)) is None:
                        break
                    oracle.assert_same(*pair)
            except Exception as error:
                error.add_note(
                    f"Seed {seed} under {target}, with gradients {program.learns}:\n{program.source}"
                )
                raise
            whole += [target] * (len(seen) == len(plain))
    return whole


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:3])
    counts = collections.Counter()
    for seed in range(first, first + count):
        if seed == first + 10:  # The imports are done, and no collection need walk them again.
            gc.freeze()
        try:
            counts.update(check(seed, sys.argv[3:] or TARGETS))
        except Exception as error:
            counts["different"] += 1
            print(f"{type(error).__name__}: {str(error)[:300]}", *error.__notes__, sep="\n", flush=True)
    print(f"Of {count} programs, captured whole or different: {dict(counts)}")
    sys.exit(bool(counts["different"]))
