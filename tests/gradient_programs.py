"""Random straight-line modules in which every gradient depends on the data that was there at the time.

`python tests/gradient_programs.py FIRST COUNT [BACKEND]` runs that many seeds.
"""

import os
import random
import re
import sys
import textwrap

import oracle
import torch
import treetrace
from torch.utils.checkpoint import checkpoint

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
    lines.append(f"return {chance.choice(['a * b, b', 'a * self.q, b', 'a.sin() + b, x * 2'])}")
    source = "def forward(self, x, y):\n" + textwrap.indent("\n".join(lines), "    ")
    # docs/export.md says what a write does to the backward of an earlier graph.
    is_unnoticed = ".data" in source or "batch_norm" in source
    together, may_break = (chance.random() < share and not is_unnoticed for share in (0.3, 0.5))
    return source, together, treetrace.compile if may_break else treetrace.trace


def run(source, together, wrap):
    """Two calls, with a backward pass after each or one for them `together`."""
    torch.manual_seed(0)
    exec(source, scope := globals() | {"checkpoint": checkpoint, "os": os})
    model = type("Model", (torch.nn.Module,), {"forward": scope["forward"]})()
    model.p, model.q = (torch.nn.Parameter(torch.rand(3)) for _ in "pq")
    model.m, model.n = (torch.nn.Buffer(torch.rand(3)) for _ in "mn")
    model.plain, model.block = torch.rand(3), Block()
    fn, seen, loss = wrap(model), [], 0
    for is_last in False, True:
        x, y = torch.rand(3), torch.rand(3, requires_grad=True)
        first, second = fn(x, y)
        loss = loss + first.sum() + second.sum()
        if is_last or not together:
            loss.backward()
            loss = 0
        tensors = [first, second, x, y.grad, model.plain, *model.state_dict().values()]
        tensors += [parameter.grad for parameter in model.parameters()]
        seen.append([tensor if tensor is None else tensor.detach().clone() for tensor in tensors])
    return seen


def check(seed, backend="aot_eager"):
    """Whether it was compared. A difference is an AssertionError."""
    source, together, capture = write(seed)
    try:
        want = run(source, together, lambda model: model)
    except RuntimeError:
        return False  # Autograd complains of a write.
    try:
        oracle.assert_same(want, run(source, together, lambda model: capture(model, backend=backend)))
    except treetrace.Unsupported:
        return False
    except Exception as error:
        if "modified by an inplace" in str(error) and (together or capture is treetrace.compile):
            return False  # An earlier graph has kept what is written.
        if "a second time" in str(error) and re.search(r"\.add_\(\S+ \* 1\)", source):
            return False  # A buffer has the history of the first call, whose one backward has run.
        error.add_note(f"Seed {seed} under {capture.__name__}, together {together}:\n{source}")
        raise
    return True


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:3])
    compared = different = 0
    for seed in range(first, first + count):
        try:
            compared += check(seed, *sys.argv[3:])
        except Exception as error:
            different += 1
            print(f"{type(error).__name__}: {str(error)[:300]}", *error.__notes__, sep="\n", flush=True)
    print(f"Of {count} programs, {compared} were the same and {different} different.")
    sys.exit(bool(different))
