"""Random straight-line modules in which every gradient depends on the data that was there at the time.

After each call come random passes: from any results, in any order, of second order, with hooks and writes.

`python tests/gradient_programs.py FIRST COUNT [BACKEND]` runs that many seeds.
"""

import os
import random
import sys
import textwrap
import warnings
from unittest import mock

import oracle
import torch
import treetrace
from torch.utils.checkpoint import checkpoint
from treetrace.core.tiers import units

READ = "a", "b", "x", "y", "self.p", "self.q", "self.m", "self.n", "self.plain", "view"
WRITTEN = "a", "b", "x", "self.m", "self.n", "self.plain", "view"
VALUES = [
    "{0} * {1}",
    "({0} + {1}) * {2}",
    "({0} - {1}).sin()",
    "{0} / ({1} * {1} + 1)",
    "{0}.clone() * {1}",
    "{0}.detach() * {1}",
    "{0}.flip(0).cos() * {1}",
    "{0}.sum() * {1}",
    "torch.where({0} > {1}, {2}, {0} * 2)",
    "checkpoint(mix, {0}, {1}, use_reentrant=False)",
    "Product.apply({0}, {1})",
    "torch.vmap(mix)({0}, {1})",
    "mix({0}, {1}) if {2}.sum() > 1.234 else {1} * {2}",
    "self.block({0}, {1})",
    "self.block(self.block(self.block({0}, {1}), {1}), {1})",
    "({0} * {1}).relu_() * {2}",
    "{0}[[2, 0, 0]] * {1}",
    "torch.stack([{0}, {1}]).mul_({2}).sum(0)",
    "torch.batch_norm(torch.stack([{0}, {1} + 1]), self.q, None, self.m, self.n, True, 0.5, 1.0, False)[0]",
    "torch.func.grad(lambda z: mix(z, {1}).sum())({0})",
    "torch.func.jvp(lambda z: mix(z, {1}), ({0} * 1,), ({2} * 1,))[1]",
    "torch.autograd.grad((self.p * {0} * {1}).sin().sum(), self.p, create_graph=True)[0]",
    "checkpoint(self.block, {0}, {1}, use_reentrant=False)",
    "{0} * {1}.sum().item()",
    "torch.nn.functional.dropout({0} * {1}, 0.5)",
    "({0} * {1}).tanh().var() * {2}",
    *["((batch + 1) * {0}).sin() * {1}"] * 2,
]
WRITES = [
    "{w}.add_(1)",
    "{w}.mul_(0.5)",
    "{w}.copy_({0}.detach() * 0.5 + 1)",
    "{w}.lerp_({0}.detach(), 0.25)",
    "{w}[0] += 1",
    "{w}[1:].zero_()",
    "{w}.data.add_(1)",
    "{w}.detach().sub_(2)",
    "{w}.add_({0} * 1)",
    "torch._foreach_add_([{w}], 1)",
    "torch.add({w}.detach(), 1, out={w}.detach())",
    "with torch.no_grad(): {w}.add_({0} * 1)",
    "with torch.no_grad(): self.q.mul_(0.5)",
    "view = {w}.view(3)",
    "self.n = {0}.detach() + 1",
    "self.m, self.n = self.n, self.m",
    "self.plain = {w}.detach()",
    "{w}.clamp_(max=1)",
    "{w}[{0} > 0.51] = 2",
    "{w}.index_add_(0, torch.tensor([1, 1, 0]), {0}.detach() * 1)",
    "if {0}.sum() > 1.234: {w}.mul_(2)",
    "while a.abs().sum() > 9.87: a = a / 3",
    "a.register_hook(lambda gradient: gradient * self.m)",
    "(self.p * {0}.detach()).sum().backward()",
    "self.zero_grad()",
    "os.getpid()",
]
RESULTS = [
    "a * b, b, a",
    "a * self.q, b.sin(), (a * b).sum()",
    "a.sin() + b, x * 2, b.exp().clone()",
    "(c := (a * b).tanh()), c.square().mean(), c[1:]",
    "a.cos() * y, self.q.exp().sum(), b * b",
    "(c := a.view(3, 1)), (c * b).sin().sum(), (a + b).sigmoid()",
]
WRITTEN_AFTER = "x", "batch", "model.m", "model.n", "model.plain"
# What the caller does with the results.
STEPS = [
    *["({0}.sum() + {1}.square().sum() + model.p.sum()).backward(retain_graph=True)"] * 3,
    "({0}.sum() + model.p.sum()).backward(retain_graph=True)",
    "({0}.sum() + model.p.sum()).backward()",
    "found += torch.autograd.grad({0}.sum() + y.sum(), [y, model.p, model.q], None, True, allow_unused=True)",
    "if {1}.requires_grad:"
    " found += torch.autograd.grad({0}.sum() + y.sum(), {1}, None, True, allow_unused=True)",
    "(g,) = torch.autograd.grad({0}.square().sum() + y.square().sum(), y, create_graph=True);"
    " found.append(g); (g.square().sum() + {1}.sum()).backward(retain_graph=True)",
    "if {0}.requires_grad: {0}.register_hook(lambda g: None if g is None else g * 2)",
    "if {0}.requires_grad: {0}.retain_grad();"
    " ({1}.sum() + y.sum()).backward(None, True); found.append({0}.grad)",
    "with torch.no_grad(): {w}.add_(1)",
    "batch.numpy()[:] = 2",  # Not `x`: plain autograd may have saved that, and would itself go wrong.
    "later.append({0})",
    "(sum(part.sum() for part in later) + model.p.sum()).backward(retain_graph=True)",
]
AUTOGRADS_ERRORS = (
    "modified by an inplace",
    "a second time",
    "modified inplace",
    "in-place operation",
    "not differentiable with respect to",
)
WARNED, ERRORS = [], []


def mix(first, second):
    return (first + second).sin() * second


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second):
        ctx.save_for_backward(first + 1, second + 1)
        return (first + 1) * (second + 1)

    @staticmethod
    def backward(ctx, gradient):
        first, second = ctx.saved_tensors
        return gradient * second, gradient * first


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = torch.nn.Buffer(torch.zeros(3))
        self.scale = torch.nn.Parameter(torch.rand(3))

    def forward(self, first, second):
        self.calls += 1
        return (first + self.calls).cos() * self.scale + second


def write(seed):
    chance, lines = random.Random(seed), ["a, b, view = x + self.p, y * 2, self.m.view(3)"]
    for _ in range(chance.randint(3, 8)):
        names = chance.choices(READ, k=3)
        if chance.random() < 0.45:
            lines.append(chance.choice(WRITES).format(*names, w=chance.choice(WRITTEN)))
        else:
            target = chance.choice("ab")
            lines.append(f"{target} = {target} + ({chance.choice(VALUES).format(*names)})")
    if chance.random() < 0.15:
        lines += ["(a * b).sum().backward()", "a, b = a.detach() * self.p, (self.m + self.n) * self.q"]
    lines.append(f"return {chance.choice(RESULTS)}")
    source = "def forward(self, x, y, batch):\n" + textwrap.indent("\n".join(lines), "    ")
    calls = [[fill(chance, step) for step in chance.choices(STEPS, k=chance.randint(1, 3))] for _ in range(3)]
    return source, calls


def fill(chance, step):
    return step.format(*[f"results[{chance.randrange(3)}]" for _ in range(2)], w=chance.choice(WRITTEN_AFTER))


def run(source, calls, wrap, before_call=lambda index: None):
    """What shows after each call and its steps. An error of autograd's ends the run, and shows too."""
    torch.manual_seed(0)
    exec(source, scope := globals() | {"checkpoint": checkpoint, "os": os})
    model = type("Model", (torch.nn.Module,), {"forward": scope["forward"]})()
    model.p, model.q = (torch.nn.Parameter(torch.rand(3)) for _ in "pq")
    model.m, model.n = (torch.nn.Buffer(torch.rand(3)) for _ in "mn")
    model.plain, model.block = torch.rand(3), Block()
    fn, seen, names = wrap(model), [], {"torch": torch, "model": model, "later": []}
    for index, steps in enumerate(calls):
        before_call(index)
        x, y, batch, found = torch.rand(3), torch.rand(3, requires_grad=True), torch.rand(3), []
        try:
            results = fn(x, y, batch)
            names |= {"x": x, "y": y, "batch": batch, "results": results, "found": found}
            for step in steps:
                exec(step, names)
        except RuntimeError as error:
            if not any(words in str(error) for words in AUTOGRADS_ERRORS):
                raise
            ERRORS.append(str(error)[:200])
            return [*seen, "autograd raises"]
        tensors = [*results, *found, x, y.grad, model.plain, *model.state_dict().values()]
        tensors += [parameter.grad for parameter in model.parameters()]
        seen.append([tensor if tensor is None else tensor.detach().clone() for tensor in tensors])
    return seen


def check(seed, backend="aot_eager"):
    """Whether compiled code has run. A difference is an AssertionError.

    Inductor's code comes in force at a random call, though it be slower.
    """
    source, calls = write(seed)
    compiled, ERRORS[:] = [], []

    def wrap(model):
        compiled.append(treetrace.compile(model, backend=backend))
        return compiled[0]

    try:
        with (
            warnings.catch_warnings(record=True) as warned,
            mock.patch.object(units, "is_slower", lambda *_: False),
        ):
            warnings.simplefilter("always")
            want = run(source, calls, lambda model: model)
            got = run(source, calls, wrap, lambda index: index > seed % 2 and treetrace.wait())
        oracle.assert_same(want, got)
    except Exception as error:
        error.add_note(f"Seed {seed}:\n{source}\n{calls}\n{ERRORS}")
        raise
    WARNED.extend(f"Seed {seed}: {found.message}" for found in warned if "treetrace" in str(found.message))
    return any(capture.tier == "compiled" for capture in compiled[0].captures)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:3])
    ran_compiled = different = 0
    for seed in range(first, first + count):
        try:
            ran_compiled += check(seed, *sys.argv[3:])
        except Exception as error:
            different += 1
            print(f"{type(error).__name__}: {str(error)[:300]}", *error.__notes__, sep="\n", flush=True)
    print(*WARNED, sep="\n")
    print(f"Of {count} programs, {ran_compiled} ran compiled code and {different} were different.")
    sys.exit(bool(different))
