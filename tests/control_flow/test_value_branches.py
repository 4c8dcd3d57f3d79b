"""Python that branches, loops and checks on the data in tensors: one capture, and what plain Python gives."""

import sys
import textwrap
import tracemalloc

import oracle
import pytest
import torch
import torch.nn.functional as F
import treetrace
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

COND, WHILE_LOOP = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
VALUES = [1.0, 2.0, 0.5], [-1.0, -2.0, 0.25], [9.0, -3.0, 20.0], [0.0, 0.0, 0.0]


def outcome(fn, values):
    """The result and the gradients, or the exception."""
    torch.manual_seed(0)
    x, w = torch.tensor(values, requires_grad=True), torch.tensor([1.5, 2.0, 2.5], requires_grad=True)
    try:
        result = fn(x, w)
    except (AssertionError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    learning = [
        leaf for leaf in treetrace.pytree.tree_leaves(result) if getattr(leaf, "requires_grad", False)
    ]
    if learning and torch.is_grad_enabled():
        sum(leaf.sum() for leaf in learning).backward()
    return result, x.grad, w.grad


def assert_same(traced, fn):
    for values in VALUES:
        ours, plain = outcome(traced, values), outcome(fn, values)
        if isinstance(ours, str) or isinstance(plain, str):
            assert ours == plain
        else:
            assert_close(ours, plain, equal_nan=True)


def targets(fn):
    x = torch.ones(3)
    module = treetrace.capture(fn, (x, x + 1)).graph_module
    return [node.target for part in module.modules() for node in part.graph.nodes]


def if_else(x, w):
    if x.sum() > 0:
        y = x * w
    else:
        y = x - w
    return y.sin()


def if_alone(x, w):
    if x.sum() > 0:
        x = x * w
    return x


def elif_chain(x, w):
    if x.sum() > 10:
        y, z = x * w, w
    elif x.sum() > 0:
        y, z = x + w, x
    else:
        y, z = x / w, x.cos()
    return y + z


def expression(x, w):
    return 2 * (x * w if x.max() > 1 else x + w)


def and_or_not(x, w):
    if (x.sum() > 0 and not x.min() < 0) or x.max() > 10:
        return x * w
    return x - w


def and_as_a_value(x, w):
    return x.sum() and (x * w).sum()


def early_return(x, w):
    if x.sum() < 0:
        return {"y": x, "z": w.sin()}
    x = x * w
    return {"y": x + 1, "z": x}


def nested(x, w):
    if x[0] > 0:
        if x[1] > 0:
            return x * w
        x = x.cos()
    return x + w


def in_a_callee_in_a_for(x, w):
    for scale in 1, 2, 3:
        x = expression(x, w) * 0.1 * scale
    return x


def for_with_break(x, w):
    for _ in range(3):
        if x.sum() > 6:
            break
        x = x * w
    return x


def for_with_continue(x, w):
    total = w
    for element in x:
        if element < 0:
            continue
        total = total * element
    return total


def in_a_comprehension(x, w):
    return [element * w if element > 0 else element - w for element in x]


def one_sided_gradient(x, w):
    return x * w if x.sum() > 0 else x * 2


def dropout_in_a_branch(x, w):
    return F.dropout(x * w, 0.5) if x.sum() > 0 else x + w


def write_in_a_branch(x, w):
    y = x * 1
    if x.sum() > 0:
        y.add_(w)
    return y


def different_sizes(x, w):
    return x[:2] * w[0] if x.sum() > 0 else x * w


def choosing_integers(x, w):
    y, index, mask = (x * w, x.argmax(), x > 0) if x.sum() > 0 else (x + w, -x.argmin(), x < 0)
    return y * mask, index


def on_an_item(x, w):
    return x * w if x.sum().item() > 0 else x - w


def while_loop(x, w):
    while x.abs().sum() + w.sum() > 7:
        x = x / w
    return x


def while_after_a_step(x, w):
    return while_loop(x * w, w)


def while_with_a_counter(x, w):
    count = 0
    while x.abs().sum() > 1:
        x, count = x / w, count + 1
    return x * count


def counting_after_a_step(x, w):
    return while_with_a_counter(x * w, w)


def while_true_with_break(x, w):
    while True:
        x = x / w
        if x.abs().max() < 0.3:
            break
    return x


def while_with_a_branch(x, w):
    while x.abs().max() > 1:
        if x.sum() > 0:
            x = x / w
        else:
            x = x / (2 * w)
    return x


def while_with_a_limit(x, w):
    count = 0
    while x.abs().max() > 0.5 and count < 3:
        x, count = x / w, count + 1
    return x


def nested_whiles(x, w):
    while x.abs().max() > 1:
        y = w
        while y.max() > 0.8:
            y = y / 2
        x = x * y
    return x


def carry_that_gains_a_gradient(x, w):
    power = torch.ones(3)
    while power.sum() < x.sum():
        power = power * w
    return power + x


def defined(*lines):
    namespace = {}
    exec("def program(x, w):\n" + textwrap.indent("\n".join(lines), "    "), namespace)
    return namespace["program"]


# pytest would rewrite an `assert` that is written in this file.
asserting = defined('assert x.sum() >= 0, "the sum is negative"', "return x * w")


def raising(x, w):
    if x.max() > 10:
        raise ValueError("too large")
    return x * w


def raising_with_the_value(x, w):
    if x.max() > 10:
        raise ValueError(f"{x.max().item():.1f} is too large")
    return x * w


def raising_in_a_branch(x, w):
    if x[0] > 0:
        if x[1] < 0:
            raise ValueError("mixed signs")
        return x * w
    return x + w


def item(x, w):
    return x * w * x[0].item()


def int_and_float(x, w):
    return w * int(x[2].detach()) + float(x[1].detach())


def tolist(x, w):
    return w * sum(x.long().tolist())


def mask(x, w):
    return x[x > 0] * w[0]


def nonzero(x, w):
    found = x.nonzero()
    return w[found[:, 0]], torch.ones(found.shape[0], 2)


def unique(x, w):
    return x.detach().sign().unique() * w[0]


def branch_on_a_size(x, w):
    kept = x[x > 0]
    return kept.sum() * w if len(kept) > 1 else w * x


def checked(x, w):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= 3)
    return (x * w).narrow(0, 0, count)


BRANCHES = [if_else, if_alone, elif_chain, expression, and_or_not, and_as_a_value, early_return, nested]
BRANCHES += [in_a_callee_in_a_for, for_with_break, for_with_continue, in_a_comprehension, on_an_item]
BRANCHES += [one_sided_gradient, dropout_in_a_branch, write_in_a_branch, different_sizes, choosing_integers]
LOOPS = [while_loop, while_with_a_counter, while_true_with_break, while_with_a_branch, while_with_a_limit]
LOOPS += [nested_whiles, carry_that_gains_a_gradient]
CHECKS = [asserting, raising, raising_with_the_value, raising_in_a_branch]
NUMBERS = [item, int_and_float, tolist, mask, nonzero, unique, branch_on_a_size, checked]


@pytest.mark.parametrize("fn", BRANCHES + LOOPS + CHECKS + NUMBERS)
def test_one_capture_matches_plain_python(fn):
    traced = treetrace.trace(fn)
    assert_same(traced, fn)
    assert len(traced.captures) == 1


@pytest.mark.parametrize(
    "fn", [if_else, choosing_integers, on_an_item, raising, mask, while_after_a_step, counting_after_a_step]
)
def test_aot_eager_matches_plain_python(fn):
    assert_same(treetrace.trace(fn, backend="aot_eager"), fn)


@pytest.mark.parametrize("fn", [while_loop, while_with_a_counter, carry_that_gains_a_gradient])
def test_loops_under_aot_eager_without_gradients(fn):
    with torch.no_grad():
        assert_same(treetrace.trace(fn, backend="aot_eager"), fn)


@pytest.mark.parametrize("fn", [one_sided_gradient, dropout_in_a_branch])
@pytest.mark.parametrize("values", VALUES)
def test_what_torchs_operators_get_wrong_is_right_under_a_compiler(fn, values):
    oracle.check(lambda wrap: outcome(wrap(fn), values), backend="aot_eager")


@pytest.mark.parametrize("values", VALUES)
def test_a_write_in_a_branch_is_made_under_a_compiler(values):
    with torch.no_grad():
        oracle.check(lambda wrap: outcome(wrap(write_in_a_branch), values), backend="aot_eager")


def test_the_nodes_are_torchs_own():
    assert targets(if_else).count(COND) == 1
    assert targets(while_loop).count(WHILE_LOOP) == 1
    assert COND not in targets(raising)


def test_a_failed_torch_check_raises():
    def small(x):
        torch._check(x.item() < 5, lambda: "not small")
        return x + 1

    traced = treetrace.trace(small)
    assert traced(torch.tensor(1)) == 2
    with pytest.raises(RuntimeError, match="not small"):
        traced(torch.tensor(7))


def test_effects_before_a_failed_check_happen_and_later_ones_do_not():
    log = []

    def logging(x):
        log.append("before")
        if x < 0:
            raise ValueError("negative")
        log.append("after")

    with pytest.raises(ValueError, match="negative"):
        treetrace.trace(logging)(torch.tensor(-1))
    assert log == ["before"]


# From 3.12 each side has its own copy of the `return`, so the refusal names the result.
NAMES_THE_LOCAL = ["`mode`"] if sys.version_info < (3, 12) else []


def different_strings(x):
    if x.sum() > 0:
        mode = "up"
    else:
        mode = "down"
    return x, mode


def different_dtypes(x):
    y = x.long() if x.sum() > 0 else x
    return y + 1


def different_ranks(x):
    if x.sum() > 0:
        x = x.sum()
    return x + 1


def growing(x):
    while x.sum() < 10:
        x = torch.cat([x, x])
    return x


@pytest.mark.parametrize(
    "fn, words",
    [
        (different_strings, [*NAMES_THE_LOCAL, "'up'", "'down'", "if x.sum() > 0"]),
        (different_dtypes, ["int64[3]", "float32[3]"]),
        (different_ranks, ["float32[]", "float32[3]"]),
        (growing, ["a loop", "shapes"]),
    ],
)
def test_what_a_standalone_graph_cannot_join_is_named(fn, words):
    with pytest.raises(treetrace.BranchMismatch) as refusal:
        treetrace.export(fn, (torch.ones(3),))
    assert [word for word in words if word not in str(refusal.value)] == []


def repeated(x, count):
    for _ in range(count):
        x = x.sin() if x.sum() > 0 else x.cos()
    return x


def test_branches_in_a_row_cost_linear_work():
    ten, twenty = (treetrace.capture(repeated, (torch.ones(3), count)).stats for count in (10, 20))
    assert twenty.instructions <= 2 * ten.instructions and twenty.nodes <= 2 * ten.nodes


def handed_through_many_joins(x, w):
    y = x + w
    if x[0] > -1 or y[1] > -1:
        for _ in range(2):
            if w[1] > 0:
                break
    elif w[1] > 1 and x[1] > 0:
        while y.abs().max() > 1:
            z = y / 4
            if w[0] > 1 or y[2] > 0:
                y = x
            elif x[2] > 1:
                return w.sin(), y
            y = z
    if x[1] > 0 and x[0] > 0:
        while y.abs().max() > 1:
            z = y / 4
            if x[0] > 1 and x[2] > 1:
                y = y.sin()
            elif not w[1] > -1:
                raise ValueError(4)
            y = z
    return x, y


@pytest.mark.slow
def test_a_tensor_that_passes_many_joins_takes_little_memory_to_trace():
    # This also imports what tracing needs, which would count below.
    assert_same(treetrace.trace(handed_through_many_joins), handed_through_many_joins)
    tracemalloc.start()
    try:
        treetrace.capture(handed_through_many_joins, (torch.ones(3), torch.ones(3)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100e6


def test_too_many_branches_are_refused(monkeypatch):
    monkeypatch.setattr(treetrace.limits, "branches", 5)
    with pytest.raises(treetrace.LimitExceeded, match="limits.branches"):
        treetrace.trace(repeated)(torch.ones(3), 6)


names = st.sampled_from(["x", "y", "w"])
terms = st.builds(
    str.format, st.sampled_from(["{}", "{}.sin()", "{} * {}", "{} - {}", "{}.flip(0) + 1"]), names, names
)
comparisons = st.builds("{}[{}] > {}".format, names, st.integers(0, 2), st.sampled_from([-1, 0, 1]))
tests = comparisons | st.builds(
    str.format, st.sampled_from(["not {}", "{} and {}", "{} or {}"]), comparisons, comparisons
)
assigned = st.sampled_from(["x", "y"])
simple = st.one_of(
    st.builds("{} = {}".format, assigned, terms),
    st.builds("{} = {} if {} else {}".format, assigned, terms, tests, terms),
    st.builds("return {}, y".format, terms),
    st.builds("if {}: raise ValueError({})".format, tests, st.integers(0, 9)),
)


def indented(block):
    return textwrap.indent(block, "    ")


def compound(statements):
    block = st.lists(statements, min_size=1, max_size=3).map("\n".join).map(indented)
    return st.one_of(
        st.builds("if {}:\n{}".format, tests, block),
        st.builds("if {}:\n{}\nelse:\n{}".format, tests, block, block),
        st.builds("if {}:\n{}\nelif {}:\n{}".format, tests, block, tests, block),
        st.builds("for _ in range(2):\n{}\n    if {}: break".format, block, tests),
        st.builds("while y.abs().max() > 1:\n    z = y / 4\n{}\n    y = z".format, block),
    )


@pytest.mark.slow
def test_random_nested_branches_are_right_or_refused():
    captured = []

    @settings(max_examples=80, derandomize=True, deadline=None, database=None)
    @given(st.lists(compound(st.recursive(simple, compound, max_leaves=4)), min_size=1, max_size=2))
    def check(statements):
        program = defined("y = x + w", *statements, "return x, y")
        try:
            assert_same(treetrace.trace(program, max_captures=1), program)
            captured.append(True)
        except treetrace.Unsupported:
            captured.append(False)

    check()
    assert sum(captured) > len(captured) / 2


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 5)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(5))

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slots = (choices == index).nonzero(as_tuple=True)
            if rows.numel() == 0:
                continue
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out


def test_a_mixture_of_experts_captures_whole():
    torch.manual_seed(0)
    model, skipped = MixtureOfExperts(), set()
    traced, parameters = treetrace.trace(model), list(model.parameters())
    for x in torch.randn(6, 2, 4) * 5:
        ours, plain = (
            (out := run(x), torch.autograd.grad(out.sum(), parameters, allow_unused=True))
            for run in (traced, model)
        )
        assert_close(ours, plain)
        skipped.add(tuple(gradient is None for gradient in plain[1]))
    assert len(traced.captures) == 1 and len(skipped) > 1


def test_a_literal_tensor_that_a_loop_changes_is_read_in_each_round():
    def fn(x):
        step = torch.tensor(1.0)
        while x.sum() < 100:
            x = x + step.item()
            step.mul_(2)
        return x

    assert torch.equal(treetrace.trace(fn)(torch.zeros(2)), fn(torch.zeros(2)))
