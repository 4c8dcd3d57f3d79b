"""Branches and loops on data that change Python state, or whose sides cannot be one value of the graph."""

import collections
import contextlib
import functools
import io
import itertools
import logging
import sys
import types
import warnings

import oracle
import pytest
import torch
import treetrace
from torch import nn

VALUES = [1.0, 2.0, 0.5], [-1.0, -2.0, 0.25], [9.0, -3.0, 20.0], [0.0, 0.0, 0.0], [70.0, 3.0, 1.0]
PROGRAMS, COMPILED, COMPILED_WITHOUT_GRADIENTS = [], [], []


def program(*lists):
    """Each is called as `fn(x, w, state)`, with new state."""

    def register(fn):
        for known in PROGRAMS, *lists:
            known.append(fn)
        return fn

    return register


compiles = program(COMPILED, COMPILED_WITHOUT_GRADIENTS)
compiles_without_gradients = program(COMPILED_WITHOUT_GRADIENTS)
eager = program()


def new_state():
    module = nn.Module()
    module.register_buffer("total", torch.zeros(3))
    return types.SimpleNamespace(
        count=0, name="none", table={"a": 1}, log=[], members={1}, queue=collections.deque([1]), module=module
    )


def outcome(fn, values):
    """The result or the exception, the gradients, the state, and what was printed and warned."""
    x, w = torch.tensor(values, requires_grad=True), torch.tensor([1.5, 2.0, 2.5], requires_grad=True)
    state = new_state()
    PRINTED.seek(0), PRINTED.truncate()
    with contextlib.redirect_stdout(PRINTED), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = fn(x, w, state)
        except (ValueError, NameError, LookupError, AttributeError) as error:
            result = error
    leaves = treetrace.pytree.tree_leaves((result, vars(state)))
    learning = [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]
    if learning and torch.is_grad_enabled():
        sum(leaf.sum() for leaf in learning).backward()
    said = [str(warning.message) for warning in warned if warning.filename == __file__]
    return result, x.grad, w.grad, list(vars(state).items()), PRINTED.getvalue(), said


PRINTED = io.StringIO()


def check(fn, **options):
    traced = treetrace.trace(fn, **options)
    for values in VALUES * 2:
        oracle.assert_same(outcome(fn, values), outcome(traced, values))
    assert len(traced.captures) == 1


@compiles
def attributes(x, w, state):
    if x.sum() > 0:
        state.count += 1
        state.name, state.last = "up", x * w
    else:
        del state.queue
        state.last = x + w
    return state.last * state.count


@compiles
def attribute_on_one_side(x, w, state):
    if x.sum() > 0:
        state.flag = True
    state.after = 1
    return x * w * (2 if hasattr(state, "flag") else 3), getattr(state, "flag", None)


@compiles
def dicts(x, w, state):
    own = {"first": 0}
    if x.sum() > 0:
        state.table["b"], own["up"] = 2, 1
        del state.table["a"]
    if x.max() > 5:
        state.table["c"] = own["large"] = "yes"
    own["last"] = len(state.table)
    return x * w, own, list(own), "b" in state.table


@compiles
def keys_in_two_orders(x, w, state):
    if x.sum() > 0:
        state.table["b"], state.table["c"] = 1, 2
    else:
        state.table["c"], state.table["b"] = 3, 4
    return x * w, list(state.table)


@compiles
def lists(x, w, state):
    y, own = x * w, [0]
    for index in range(3):
        if x[index] > 0:
            state.log.append(f"positive {index}")
            own.append(index)
    state.log.append("end")
    return y * len(own), own


@compiles
def other_containers(x, w, state):
    if x.sum() > 0:
        state.members.add(2)
        state.queue.appendleft(0)
    return x * w, 2 in state.members, state.queue[0]


@compiles
def rebound_buffer(x, w, state):
    y = x * w
    if y.sum() > 0:
        state.module.total = state.module.total + y.detach()
    return y + state.module.total


@eager
def buffer_written_in_place(x, w, state):
    if x.sum() > 0:
        state.module.total.add_(x.detach())
    return x * w + state.module.total


@compiles
def prints_and_warns(x, w, state):
    print("before")
    if x.sum() > 0:
        print("up")
        if x.max() > 5:
            warnings.warn("large")
    else:
        print("down")
    print("after")
    return x * w


@eager
def prints_a_value(x, w, state):
    if x.sum() > 0:
        print(f"the sum is {x.sum().item():.2f}")
    return x * w


@compiles
def zero_or_one(x, w, state):
    index = 0 if x.sum() > 0 else 1
    return x * w * index + (x * w, x - w)[index], index


@compiles
def two_floats(x, w, state):
    return x * w * (0.5 if x.sum() > 0 else 2.0)


@compiles
def an_axis(x, w, state):
    return torch.outer(x, w).sum(0 if x.sum() > 0 else 1)


@compiles
def two_strings(x, w, state):
    mode = "up" if x.sum() > 0 else "down"
    y = x * w if mode == "up" else x - w
    return y, mode.upper(), f"went {mode}", {"up": 1, "down": 2}[mode]


@compiles
def two_functions(x, w, state):
    act = torch.sin if x.sum() > 0 else functools.partial(torch.mul, other=2)
    return act(x * w)


@compiles
def none_or_a_tensor(x, w, state):
    y = x * w
    bias = None if x.sum() > 0 else y.detach().sin()
    return y + 0 if bias is None else y + bias


@compiles_without_gradients
def rank_of_an_empty_tensor(x, w, state):
    kept = torch.empty(0) if x.sum() > 0 else torch.outer(x, w)
    return kept.sum() + 1, kept.dim(), kept * 2


@compiles_without_gradients
def two_dtypes(x, w, state):
    y = x.long() if x.sum() > 0 else x
    return y + 1


@compiles
def bound_on_one_side(x, w, state):
    y = x * w
    if x.sum() > 0:
        extra = y.sin()
    else:
        y = y.cos()
    return y + extra if x.sum() > 0 else y * 2


@eager
def read_while_unbound(x, w, state):
    if x.sum() > 0:
        extra = x * w
    return extra


@eager
def missing_key_is_caught(x, w, state):
    if x.sum() > 0:
        state.table["b"] = x * w
    try:
        return state.table["b"]
    except KeyError:
        return x - w


@compiles
def objects_of_the_sides(x, w, state):
    if x.sum() > 0:
        made = types.SimpleNamespace(y=x * w, rest=[1])
        both = made, made
    else:
        made = types.SimpleNamespace(y=x - w, rest=[1, 2])
        both = made, None
    made.z = made.y + 1
    return both, both[0] is both[1], len(made.rest)


@compiles
def a_helper_writes_a_nonlocal(x, w, state):
    total = x * w

    def add(amount):
        nonlocal total
        total = total + amount

    if x.sum() > 0:
        add(w)
    return total


@eager
def chosen_tensor_is_itself(x, w, state):
    chosen = x if x.sum() > 0 else w
    chosen.label = "chosen"
    return chosen is x, hasattr(w, "label"), chosen * 2


@eager
def generator_advanced_on_one_side(x, w, state):
    numbers = (n * n for n in range(1, 5))
    if x.sum() > 0:
        next(numbers)
    return x * w * next(numbers), list(numbers)


@compiles_without_gradients
def tokens_until_the_end(x, w, state):
    tokens = []
    for step in range(5):
        x = x * w - 1
        tokens.append(x.argmax())
        if x.abs().max() > 30:
            break
    else:
        state.name = "ran out"
    return torch.stack(tokens), step, x


@compiles
def break_in_enumerate(x, w, state):
    x = x * w
    for index, (name, scale) in enumerate({"a": 2, "b": 3, "c": 4}.items()):
        x = x * scale
        if x.sum() > 20:
            break
    return x, index, name


@compiles
def return_in_nested_fors(x, w, state):
    x = x * w
    for outer in range(2):
        for inner in range(2):
            x = x + w
            if x.sum() > 25:
                return x, (outer, inner)
            if x.sum() < 0:
                break
    return x, None


@eager
def many_conditional_appends(x, w, state):
    kept = [w]
    for index in range(40):
        if (x.sum() * index).sin() > 0:
            kept.append(x * index)
            state.log.append(index)
    return torch.stack(kept).sum(0), len(kept), kept[-1]


@eager
def while_appends(x, w, state):
    steps = []
    while x.abs().sum() > 1:
        x = x / w
        steps.append(x)
        state.log.append({"sum": x.sum().item()})
    return steps, len(steps), torch.stack(steps) if steps else None


@eager
def while_reads_its_list(x, w, state):
    seen = [x]
    while seen[-1].abs().sum() > 1:
        seen.append(torch.stack(seen).mean(0) / w / len(seen))
    return sum(item * w for item in seen), [item.sum() for item in seen]


@compiles
def while_with_continue(x, w, state):
    x, skipped = x * w, 0
    while x.abs().max() > 1:
        x = x / w
        if x.sum() > 3:
            skipped += 1
            continue
        x = x / 2
    return x, skipped


@compiles
def while_with_return(x, w, state):
    x = x * w
    while x.abs().max() > 1:
        x = x / w
        if x.sum() < 0:
            return x * 2, "negative"
    return x, "small"


@compiles
def while_writes_a_nonlocal(x, w, state):
    x = total = x * w

    def add(amount):
        nonlocal total
        total = total + amount

    while x.abs().max() > 1:
        x = x / w
        add(x)
        state.count += 1
    return total


@eager
def while_keeps_the_best(x, w, state):
    best, label = None, "none"
    while x.abs().max() > 0.4:
        x = x / w
        if 1 < x.sum() < 8:
            best, label, state.best = x, "found", x.max()
    return best, label


@eager
def while_prints(x, w, state):
    count = 0
    while x.abs().max() > 1:
        x, count = x / w, count + 1
        if count % 2:
            print("round", count)
    return x


@eager
def while_grows_a_tensor(x, w, state):
    cache = x[None]
    while cache[-1].abs().sum() > 1:
        cache = torch.cat([cache, (cache.mean(0) / w / len(cache))[None]])
    return cache


@(compiles if sys.version_info < (3, 14) else eager)  # From then on, a `while` has its test only once.
def while_remakes_its_state(x, w, state):
    now = {"x": x * w, "pair": (w * x, 0)}
    while now["x"].abs().max() > 1:
        now = {"x": now["x"] / w, "pair": (now["x"], now["pair"][1] + 1)}
    return now


@compiles
def while_indexes_by_its_counter(x, w, state):
    x, layers, index = x * w, [torch.sin, torch.exp, torch.cos], 0
    while index < 3 and x.sum() > 0:
        x, index = layers[index](x), index + 1
    return x, index


@eager
def break_in_a_very_long_range(x, w, state):
    for step in range(3, 10**9, 2):
        x = x / w
        if x.abs().max() < 0.1:
            break
    return x, step


@eager
def break_in_an_endless_count(x, w, state):
    for step in itertools.count(1):
        x = x / w
        if x.abs().max() < 0.1:
            return x, step


@compiles_without_gradients
def index_by_a_run_time_range(x, w, state):
    square, total = torch.outer(x, w), w * 1
    for index in range((x > 0).sum().item()):
        total = total + square[index] * square[..., None, index, :][0] + square[:, index] * x[index]
    return total


@eager
def run_time_range_with_an_else(x, w, state):
    for index in range((x > 0).sum().item()):
        if x[index] > 1:
            break
    else:
        raise ValueError("none is large")
    return x * w * index


@compiles_without_gradients
def range_of_an_item(x, w, state):
    for index in range((x > 0).sum().item()):
        x = x * w + index
    return x


@eager
def range_with_a_step_and_a_break(x, w, state):
    for count, number in enumerate(range(int(x.detach().max()), 0, -2)):
        x = x + w * number
        state.log.append((count, number))
        if count > 5:
            break
    return x, len(range(int(x.detach().min()), 3))


@compiles_without_gradients
def rows_of_run_time_length(x, w, state):
    total = w * 1
    for row in x[x > 0]:
        total = total * row + 1
    return total


@eager
def routing_to_python_experts(x, w, state):
    experts = [torch.sin, torch.cos, torch.tanh]
    out = torch.zeros(3)
    for index in (x > 0).nonzero():
        out = out + experts[index](x * w)
    return out


@eager
def routing_by_key(x, w, state):
    by_name, scales = {"f0": torch.sin, "f2": torch.cos, "f1": torch.tanh}, {2: 0.5, 0: 3.0}
    return by_name[f"f{x.argmax()}"](x * w) * scales.get(x.argmin().item(), 1.5)


@eager
def strides_after_a_branch(x, w, state):
    square = torch.outer(x, w)
    y = (square.t() * 2 if x.sum() > 0 else square * 3) + 1
    return y.stride(), y.is_contiguous(), y.as_strided((2,), (y.stride(0),))


@compiles
def return_inside_no_grad(x, w, state):
    y = x * w
    with torch.no_grad():
        if y.sum() > 0:
            return y, y * 2
    return y + 1, y.detach()


@eager
def return_inside_autocast(x, w, state):
    with torch.autocast("cpu", torch.bfloat16):
        if x.sum() > 0:
            return torch.outer(x, w) @ w
    return torch.outer(x, w) @ w


@contextlib.contextmanager
def noted(log):
    log.append("enter")
    try:
        yield
    finally:
        log.append("exit")


@compiles
def return_inside_a_context_manager(x, w, state):
    with noted(state.log):
        if x.sum() > 0:
            return x * w
        state.log.append("went on")
    return x - w


@eager
def effects_before_a_raise_in_a_side(x, w, state):
    if x.sum() > 0:
        state.last = x * w
        if x.max() > 10:
            raise ValueError("large")
        state.count += 1
    return x + w


@pytest.mark.parametrize("fn", PROGRAMS)
def test_one_capture_matches_plain_python(fn):
    check(fn)


@pytest.mark.parametrize("fn", PROGRAMS)
def test_with_the_watch_and_the_compiled_executor(fn, warm):
    check(fn)


SLOW = while_with_continue, while_with_return, while_indexes_by_its_counter, return_in_nested_fors
SLOW += while_remakes_its_state, while_writes_a_nonlocal


@pytest.mark.parametrize("fn", [pytest.param(fn, marks=[pytest.mark.slow] * (fn in SLOW)) for fn in COMPILED])
def test_aot_eager_with_gradients(fn):
    check(fn, backend="aot_eager")


@pytest.mark.parametrize("fn", COMPILED_WITHOUT_GRADIENTS)
@pytest.mark.slow
def test_aot_eager_without_gradients(fn):
    with torch.no_grad():
        check(fn, backend="aot_eager")


@pytest.mark.parametrize("fn", [fn for fn in PROGRAMS if fn not in COMPILED])
@pytest.mark.slow
def test_what_a_compiler_cannot_hold_stays_eager(fn):
    check(fn, backend="aot_eager")


STANDALONE = [*COMPILED_WITHOUT_GRADIENTS, read_while_unbound, routing_to_python_experts]
STANDALONE += [while_remakes_its_state]
STANDALONE += break_in_a_very_long_range, break_in_an_endless_count, run_time_range_with_an_else


@pytest.mark.parametrize("fn", [fn for fn in PROGRAMS if fn not in STANDALONE])
def test_what_a_compiler_cannot_hold_is_refused(fn):
    """In a graph that must stand alone, where nothing can stay eager."""
    x, w, state = torch.tensor(VALUES[0]), torch.tensor(VALUES[1]), new_state()
    with pytest.raises(treetrace.Unsupported):
        treetrace.capture(lambda x, w: fn(x, w, state), (x, w))


def test_a_log_record_is_sent_only_by_the_side_that_runs(caplog):
    def fn(x):
        if x > 0:
            logging.getLogger("sides").warning("up")
        return x + 1

    traced = treetrace.trace(fn)
    for value in -1, 1, -1:
        traced(torch.tensor(value))
    assert caplog.messages == ["up"]
