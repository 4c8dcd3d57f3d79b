"""More scenarios for the kinds of fault that users of whole-graph tracers run into."""

import collections
import copy
import dataclasses
import warnings

import numpy
import torch
import torch.utils._pytree as pytree


def case_warning_is_issued_on_every_call(wrap):
    """A warning in the function reaches the caller on each call, or is refused."""

    def fn(x, legacy):
        if legacy:
            warnings.warn("the legacy layout is going away", FutureWarning)
        return x.flip(0)

    f = wrap(fn)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        out = [f(torch.arange(3.0), True) for _ in range(2)]
    return out, [str(w.message) for w in seen if "legacy layout" in str(w.message)]


def case_formatted_string_shows_the_value_at_that_moment(wrap):
    """An f-string captures an object as it was then, not as it is after a later change."""

    class Phase:
        def __init__(self):
            self.name = "warmup"

        def __str__(self):
            return self.name

    def fn(x, phase):
        before = f"in {phase}"
        phase.name = "decay"
        return x + 1, before, f"in {phase}"

    return wrap(fn)(torch.ones(2), Phase())


def case_property_setter_runs_on_a_module(wrap):
    """Assigning to a property of a module goes through its setter."""

    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self._level = 0.0

        @property
        def level(self):
            return self._level

        @level.setter
        def level(self, value):
            self._level = min(value, 1.0)

        def forward(self, x):
            self.level = 4.0
            return x * self.level

    gate = Gate()
    return wrap(gate)(torch.ones(2)), gate.level


def case_match_statement_destructures_dataclasses(wrap):
    """Class patterns pick the right arm and bind the fields."""

    @dataclasses.dataclass
    class Scale:
        by: float

    @dataclasses.dataclass
    class Blend:
        other: torch.Tensor
        share: float = 0.5

    def fn(x, op):
        match op:
            case Scale(by):
                return x * by
            case Blend(other, share=share) if share > 0:
                return torch.lerp(x, other, share)
            case _:
                return -x

    f, zeros = wrap(fn), torch.zeros(2)
    return [f(torch.ones(2), op) for op in (Scale(3.0), Blend(zeros), Blend(zeros, 0.0), zeros)]


def case_numpy_scalar_arithmetic_stays_a_scalar(wrap):
    """Arithmetic on a NumPy scalar setting gives a NumPy scalar, not an array."""

    def fn(x, hop):
        rate = 16 / hop
        return x * rate, rate

    return wrap(fn)(torch.ones(2), numpy.float64(4))


def case_deep_copy_of_a_state_with_tensors(wrap):
    """A deep copy is independent of the original and keeps shared tensors shared."""

    def fn(state):
        snapshot = copy.deepcopy(state)
        snapshot["online"].add_(1)
        return snapshot

    w = torch.zeros(2)
    state = {"online": w, "tied": w, "steps": [1, 2]}
    return wrap(fn)(state), state


def case_namedtuple_subclass_overrides_arithmetic(wrap):
    """Operators defined on a named tuple win over tuple concatenation and repetition."""

    class Dual(collections.namedtuple("Dual", "value slope")):
        def __add__(self, other):
            return Dual(self.value + other.value, self.slope + other.slope)

        def __mul__(self, k):
            return Dual(self.value * k, self.slope * k)

    def fn(x):
        d = Dual(x, torch.ones_like(x))
        return d * 3 + d

    return wrap(fn)(torch.arange(2.0))


def case_namedtuple_subclass_keeps_an_added_attribute(wrap):
    """An attribute set on a named tuple subclass is still there for the caller."""

    class Span(collections.namedtuple("Span", "low high")):
        pass

    def fn(span):
        span.width = span.high - span.low
        wider = span._replace(high=span.high + 1)
        wider.parent = span
        return wider

    span = Span(torch.zeros(2), torch.ones(2))
    wider = wrap(fn)(span)
    return wider, span.width, wider.parent is span


def case_frozen_dataclass_as_a_dict_key(wrap):
    """Equal frozen dataclasses find the same entry of a dict from outside the function."""

    @dataclasses.dataclass(frozen=True)
    class Tile:
        rows: int
        cols: int

    gains = {Tile(2, 2): 3.0, Tile(1, 4): 5.0}

    def fn(x):
        return x * gains.get(Tile(x.dim(), 2), -1.0)

    f = wrap(fn)
    return f(torch.ones(2, 2)), f(torch.ones(2))


def case_tree_walk_stops_by_object_identity(wrap):
    """is_leaf may use id() and `is` to open one level of a tree only."""

    def fn(tree):
        kids, spec = pytree.tree_flatten(tree, is_leaf=lambda node: id(node) != id(tree))
        new = [kid + 1 if isinstance(kid, torch.Tensor) else kid for kid in kids]
        return pytree.tree_unflatten(new, spec), [a is not b for a, b in zip(new, kids)]

    return wrap(fn)({"bias": torch.zeros(2), "inner": {"w": torch.ones(2)}})


def case_dict_argument_arrives_in_another_order(wrap):
    """Equal keys in another insertion order bind by name and flatten in the new order."""

    def fn(batch):
        return batch["tokens"] - batch["offsets"], torch.cat(pytree.tree_leaves(batch))

    f, a, b = wrap(fn), torch.ones(2), torch.arange(2.0)
    return f({"tokens": a, "offsets": b}), f({"offsets": b, "tokens": a})


def case_unregistered_cache_object_grows_across_calls(wrap):
    """A plain object holding tensors can be passed in, extended and returned."""

    class Memory:
        def __init__(self):
            self.layers = {}

        def extend(self, layer, step):
            if layer in self.layers:
                step = torch.cat([self.layers[layer], step])
            self.layers[layer] = step
            return step

    def fn(step, memory):
        return sum(memory.extend(i, step * (i + 1)).mean(0) for i in range(2)), memory

    f, memory, out = wrap(fn), Memory(), []
    for t in range(5):
        y, returned = f(torch.full((1, 2), float(t)), memory)
        out.append((y, returned is memory))
    return out, memory


def case_cond_branch_passes_its_operand_through(wrap):
    """A cond branch may return its operand untouched."""

    def fn(g):
        return torch.cond(g.norm() > 1, lambda t: t / t.norm(), lambda t: t, (g,))

    f = wrap(fn)
    with torch.no_grad():
        return f(torch.full((2,), 3.0)), f(torch.full((2,), 0.1))


def case_cond_branches_are_torch_functions_and_modules(wrap):
    """A torch function and a module can be cond branches without a lambda around them."""
    head = torch.nn.Linear(2, 2)

    def fn(x):
        return torch.cond(x.mean() > 0, torch.sigmoid, head, (x,))

    f = wrap(fn)
    with torch.no_grad():
        return f(torch.ones(2)), f(-torch.ones(2))


def case_cond_branches_follow_their_closures(wrap):
    """Tensors and numbers that branches close over are read afresh on every call."""

    def fn(x, floor, gain):
        lifted = floor + 1
        return torch.cond(x.min() < 0, lambda: torch.maximum(x, lifted), lambda: x * gain)

    f = wrap(fn)
    return [
        f(torch.tensor([sign, 2.0]), torch.full((2,), floor), gain)
        for sign, floor, gain in ((-1.0, 0.0, 2), (1.0, 0.0, 3), (-1.0, 5.0, 3), (1.0, 5.0, 4))
    ]


def case_cond_branches_return_different_lengths(wrap):
    """The two branches of a cond may give tensors of different sizes."""

    def fn(x):
        kept = torch.cond(x[0] > 0, lambda t: t[:2] * 2, lambda t: t.repeat(2), (x,))
        return kept, kept.sum()

    f = wrap(fn)
    return f(torch.ones(3)), f(-torch.ones(3))


def case_while_loop_starts_from_a_tensor_it_also_closes_over(wrap):
    """The first carry may be the very tensor that the body reads from its closure."""

    def fn(target):
        def unsettled(guess):
            return (guess * guess - target).abs().max() > 1e-3

        def refine(guess):
            return ((guess + target / guess) / 2,)

        return torch.while_loop(unsettled, refine, (target,))[0]

    f = wrap(fn)
    return f(torch.tensor([4.0, 9.0])), f(torch.tensor([1.0, 1.0])), f(torch.tensor([100.0, 2.0]))


def case_scan_in_reverse_along_the_second_axis(wrap):
    """A reversed scan over a later axis with a dict carry gives discounted returns."""
    from torch._higher_order_ops.scan import scan

    def fn(rewards, discount):
        def step(carry, r):
            value = r + discount * carry["value"]
            return {"value": value}, value.clone()

        return scan(step, {"value": torch.zeros(2)}, rewards, dim=1, reverse=True)

    f = wrap(fn)
    return [f(torch.arange(2.0 * n).view(2, n), torch.tensor(0.5)) for n in (3, 5)]


def case_map_body_holds_a_cond_and_a_closure(wrap):
    """map over a dict of tensors may branch for each row and read an outer tensor."""
    from torch._higher_order_ops.map import map as map_rows

    def fn(rows, filler):
        def one(row):
            return torch.cond(row["ok"], lambda v: v * 2, lambda v: v + filler, (row["value"],))

        return map_rows(one, rows)

    f = wrap(fn)
    return [
        f({"ok": torch.arange(n) % 2 == 0, "value": torch.ones(n, 2)}, torch.full((2,), float(n)))
        for n in (3, 4)
    ]


def case_size_is_rounded_to_tens(wrap):
    """round() with negative digits applies to a size that varies between calls."""

    def fn(x):
        return x.new_zeros(round(len(x), -1)), x.sum()

    f = wrap(fn)
    return [f(torch.ones(n)) for n in (12, 27, 33, 48)]


def case_varying_size_is_formatted_with_a_spec(wrap):
    """A size that varies between calls can be formatted with a width."""

    def fn(x):
        return {f"len{x.shape[0]:03d}": x.mean()}

    f = wrap(fn)
    return [f(torch.ones(n)) for n in (4, 9, 120)]


def case_padding_to_a_multiple_uses_python_modulo(wrap):
    """The remainder of a negated size is never negative, and a branch on it is rechecked."""

    def fn(x):
        missing = -x.shape[0] % 3
        if missing:
            x = torch.cat([x, x.new_full((missing,), -1.0)])
        return x.view(-1, 3), missing

    f = wrap(fn)
    return [f(torch.arange(float(n))) for n in (4, 5, 6, 7, 9, 1)]


def refusable_nan_test_on_an_extracted_number(wrap):
    """Comparing an item() with itself detects NaN, or is refused."""

    def fn(weights, score):
        number = score.item()
        return weights * (1.0 if number == number else 0.0)

    f = wrap(fn)
    return f(torch.ones(2), torch.tensor(2.0)), f(torch.ones(2), torch.tensor(float("nan")))


def case_restriding_in_place_is_seen_by_later_reads(wrap):
    """Shape reads after an in-place restride report the new shape."""

    def fn(x):
        windows = x.clone()
        windows.as_strided_((4, 3), (1, 1))
        return windows.sum(-1) / windows.shape[-1], windows.ndim

    return wrap(fn)(torch.arange(6.0))


def case_size_given_to_the_tensor_constructor_is_a_shape(wrap):
    """torch.Tensor(size) allocates that shape instead of holding the numbers."""

    def fn(x):
        return torch.Tensor(x.shape).fill_(0.5)

    return wrap(fn)(torch.ones(2, 3))


def case_custom_backward_is_used_under_func_grad(wrap):
    """torch.func.grad honours a straight-through backward, or is refused."""

    class Quantise(torch.autograd.Function):
        @staticmethod
        def forward(t):
            return t.round()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, upstream):
            return upstream

    def fn(x):
        return torch.func.grad(lambda t: (3 * Quantise.apply(t)).sum())(x)

    return wrap(fn)(torch.tensor([0.2, 1.7]))


def case_step_counter_on_a_module_for_many_calls(wrap):
    """A module that counts its calls in an int keeps working for a long run."""

    class Annealed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = 0

        def forward(self, x):
            self.seen += 1
            return x / self.seen

    module = Annealed()
    f = wrap(module)
    return torch.stack([f(torch.ones(2)) for _ in range(100)]), module.seen


def case_many_instances_of_one_module_class(wrap):
    """One traced function serves many modules that differ only in their weights."""

    def fn(member, x):
        return member(x).relu()

    f = wrap(fn)
    return torch.stack([f(torch.nn.Linear(2, 2), torch.ones(2)) for _ in range(100)])
