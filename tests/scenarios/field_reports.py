"""Scenarios for the kinds of fault that users of whole-graph tracers run into."""

import collections
import functools
import random
import typing

import torch


def case_ordered_dict_reordering_reaches_the_caller(wrap):
    """Moving a key of an OrderedDict argument to either end changes the caller's order."""

    def fn(x, pages):
        pages.move_to_end("north")
        pages.move_to_end("west", last=False)
        return x + pages["north"]

    pages = collections.OrderedDict(north=1.0, east=2.0, south=3.0, west=4.0)
    return wrap(fn)(torch.zeros(2), pages), list(pages)


def case_method_of_fresh_object_writes_to_enclosing_list(wrap):
    """An object built during the call can record into a list its method closes over."""
    ranks = []

    class Probe:
        def look(self, t):
            ranks.append(t.dim())
            return t.tanh()

    def fn(x):
        return Probe().look(x) + Probe().look(x[0])

    f = wrap(fn)
    return [f(torch.ones(2, 3)) for _ in range(2)], ranks


def case_worklist_grows_while_it_is_walked(wrap):
    """A loop over a list also visits the items appended by the loop itself."""

    def fn(x):
        todo, leaves = [x], []
        for piece in todo:
            if piece.shape[0] > 2:
                todo.extend(piece.chunk(2))
            else:
                leaves.append(piece.sum())
        return torch.stack(leaves), len(todo)

    return wrap(fn)(torch.arange(8.0))


def case_two_list_arguments_become_one_list(wrap):
    """Passing one list for two parameters is told apart from passing two equal lists."""

    def fn(x, inbox, outbox):
        outbox.append(7)
        return x * len(inbox)

    f, x = wrap(fn), torch.ones(2)
    first, second, shared = [1], [1], [1]
    return f(x, first, second), f(x, shared, shared), f(x, [1], [1]), first, second, shared


def case_identity_test_follows_a_rebound_attribute(wrap):
    """An `is` test between two attributes is decided anew after one of them is rebound."""

    class Lane:
        pass

    class Road:
        def __init__(self):
            self.fast, self.slow = Lane(), Lane()
            self.open = self.slow

    def fn(x, road):
        return x * 10 if road.open is road.fast else x + 1

    f, road, out = wrap(fn), Road(), []
    for lane in (Lane(), road.fast, road.slow, road.fast):
        road.open = lane
        out.append(f(torch.ones(2), road))
    return out


def case_method_body_is_hot_reloaded(wrap):
    """Swapping the code object of a method, as auto-reloaders do, takes effect."""

    class Shaper:
        def apply(self, t):
            return t.floor()

    def edited(self, t):
        return t.ceil()

    shaper, x = Shaper(), torch.tensor([0.5, 1.5])

    def fn(t):
        return shaper.apply(t)

    f = wrap(fn)
    before = f(x)
    Shaper.apply.__code__ = edited.__code__
    return before, f(x)


def case_callbacks_differ_only_in_default_values(wrap):
    """Functions that share code but bind different defaults give different results."""

    def fn(x, job):
        return job["shift"](x)

    f = wrap(fn)
    jobs = [{"shift": lambda t, by=n, *, gain=g: t.roll(by) * gain} for n, g in ((1, 1), (2, 1), (2, 5))]
    return [f(torch.arange(4.0), job) for job in jobs]


def rebound_global_activation(t):
    return t.relu()


def case_rebound_global_function_is_picked_up(wrap):
    """Rebinding a module-level helper between calls changes what is called."""
    global rebound_global_activation

    def fn(x):
        return rebound_global_activation(x - 1)

    f, x, original = wrap(fn), torch.arange(3.0), rebound_global_activation
    try:
        before = f(x)
        rebound_global_activation = torch.abs
        return before, f(x)
    finally:
        rebound_global_activation = original


def case_parameters_are_unfrozen_between_calls(wrap):
    """Freezing and unfreezing a layer between calls decides which gradients exist."""
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    f, grads = wrap(net), []
    for trainable in (False, True, False):
        net[0].requires_grad_(trainable)
        net.zero_grad()
        f(torch.ones(1, 2)).sum().backward()
        grads.append([p.grad for p in net.parameters()])
    return grads


def case_protocol_check_depends_on_the_instance(wrap):
    """A runtime Protocol check is answered for each instance, not once for its class."""

    @typing.runtime_checkable
    class Masked(typing.Protocol):
        mask: torch.Tensor

    class Batch:
        pass

    def fn(x, batch):
        return x * batch.mask if isinstance(batch, Masked) else x + 5

    bare, masked = Batch(), Batch()
    masked.mask = torch.tensor([0.0, 1.0])
    f = wrap(fn)
    return [f(torch.ones(2), batch) for batch in (bare, masked, bare)]


def case_protocol_among_several_isinstance_candidates(wrap):
    """A Protocol with a data member still matches when it is one of a tuple of classes."""

    @typing.runtime_checkable
    class Weighted(typing.Protocol):
        weight: float

    class Sample:
        weight = 0.25

    def fn(x, item):
        return x * item.weight if isinstance(item, (Weighted, str)) else x

    return wrap(fn)(torch.ones(2), Sample())


def case_negative_zero_argument_is_not_zero(wrap):
    """A call with -0.0 does not reuse what was worked out for 0.0."""

    def fn(x, edge):
        return x / torch.full_like(x, edge)

    f = wrap(fn)
    return f(torch.ones(2), 0.0), f(torch.ones(2), -0.0)


def case_dtype_argument_changes_between_calls(wrap):
    """A dtype passed as an argument is honoured on every call."""

    def fn(x, kind):
        return (x * 1.5).to(kind)

    f = wrap(fn)
    return [f(torch.arange(3.0), kind) for kind in (torch.int32, torch.float64, torch.bool)]


def case_memoised_helper_keeps_its_first_answer(wrap):
    """A cached helper returns its stored result even after the state it read has changed."""
    settings = {"base": 2.0}

    @functools.lru_cache(maxsize=None)
    def factor(power):
        return settings["base"] ** power

    def fn(x):
        return x * factor(3)

    f = wrap(fn)
    first = f(torch.ones(2))
    settings["base"] = 10.0
    return first, f(torch.ones(2))


def refusable_python_shuffle_is_fresh_on_every_call(wrap):
    """Shuffling with the random module draws a new order for each call."""

    def fn(x):
        order = list(range(6))
        random.shuffle(order)
        return x[order]

    f = wrap(fn)
    return [f(torch.arange(6.0)) for _ in range(4)]


def case_private_random_generator_advances(wrap):
    """A random.Random held by the caller moves on by one draw for each call."""
    dice = random.Random(11)

    def fn(x):
        return x * dice.uniform(0.5, 1.5)

    f = wrap(fn)
    return [f(torch.ones(2)) for _ in range(4)], dice.random()


def case_delegating_generator_receives_a_tensor_result(wrap):
    """The value a sub-generator returns becomes the value of `yield from`."""

    def halvings(t):
        for _ in range(2):
            t = t / 2
            yield t
        return t.sum()

    def stages(t):
        total = yield from halvings(t)
        yield t - total

    def fn(x):
        return list(stages(x))

    return wrap(fn)(torch.arange(3.0))


def case_half_used_iterator_argument_resumes(wrap):
    """An iterator argument goes on from where the caller left it, and stays advanced."""

    def fn(x, widths):
        return x * next(iter(widths))

    widths = reversed([2, 3, 5, 8, 13])
    next(widths)
    f = wrap(fn)
    return f(torch.ones(2), widths), f(torch.ones(2), widths), list(widths)


def case_history_of_length_zero_keeps_nothing(wrap):
    """A deque bounded to zero items stays empty, and one bounded to two keeps the last two."""

    def fn(x, keep):
        recent = collections.deque(maxlen=keep)
        for step in range(3):
            recent.append(x * step)
        return sum(recent, x), len(recent)

    f = wrap(fn)
    return f(torch.ones(2), 0), f(torch.ones(2), 2)


def case_bad_dimension_is_caught_inside_the_function(wrap):
    """An IndexError from a tensor method reaches the function's own handler."""

    def fn(x):
        try:
            return x.flatten(1, 2)
        except IndexError:
            return x.unsqueeze(0)

    f = wrap(fn)
    return f(torch.ones(2, 2, 2)), f(torch.ones(3))


def case_shape_mismatch_is_caught_inside_the_function(wrap):
    """A RuntimeError caused by shapes alone reaches the function's own handler."""

    def fn(x, w):
        try:
            return x @ w
        except RuntimeError:
            return x @ w.T

    f = wrap(fn)
    return f(torch.ones(2, 3), torch.ones(3, 4)), f(torch.ones(2, 3), torch.ones(4, 3))


def refusable_handler_for_an_error_that_depends_on_data(wrap):
    """A fallback for a factorisation that fails on some values runs, or is refused."""

    def fn(m):
        try:
            return torch.linalg.cholesky(m)
        except RuntimeError:
            return torch.linalg.cholesky(m + 3 * torch.eye(2))

    f = wrap(fn)
    return f(torch.eye(2)), f(-torch.eye(2))


def case_autocast_is_left_when_the_graph_raises(wrap):
    """An error on bad data inside autocast leaves neither the mode nor its cast weights behind."""

    def fn(table, ids):
        with torch.autocast("cpu"):
            return torch.nn.functional.embedding(ids, table) @ table.T

    f, table = wrap(fn), torch.ones(3, 2)
    good = f(table, torch.tensor([1]))
    try:
        f(table, torch.tensor([40]))
    except IndexError:
        pass
    left_on = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", False)
    weight, later = torch.ones(2, 2, requires_grad=True), []
    for _ in range(2):
        with torch.autocast("cpu"):
            later.append((table @ weight).detach())
        with torch.no_grad():
            weight += 1
    return good, left_on, later
