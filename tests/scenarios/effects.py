"""Side effects, object identity, randomness and gradients that a replay must reproduce."""

import collections
import contextlib
import dataclasses
import io
import itertools
import logging
import random
import time
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def case_list_argument_methods(wrap):
    """pop, insert, slice assignment and reverse change the caller's list on every call."""

    def fn(x, items):
        last = items.pop()
        items.insert(0, last + x)
        items[1:2] = [x, x * 2]
        items.reverse()
        return last * 2

    f, items = wrap(fn), [torch.zeros(2), torch.ones(2)]
    return [(f(torch.full((2,), float(i)), items), list(items)) for i in range(3)]


def case_append_keeps_what_the_caller_added(wrap):
    """Appending to a list that is never read keeps the items added between calls."""
    history = []

    def fn(x):
        history.append(x.sum())
        return x + 1

    f = wrap(fn)
    f(torch.ones(2))
    history[0] = "replaced"
    f(torch.ones(2) * 2)
    history.clear()
    history.append("fresh")
    f(torch.ones(2) * 3)
    return history


def case_dict_argument_keeps_order_and_unread_entries(wrap):
    """Stores, deletes and reinsertions leave the caller's dict in Python's order."""

    def fn(batch):
        batch["x"] = batch.pop("x") * 2
        batch["y"] = batch["x"] + 1
        del batch["scratch"]

    f = wrap(fn)
    batches = [{"x": torch.ones(2) * i, "y": None, "scratch": 0, "id": i} for i in range(3)]
    return [f(batch) for batch in batches], batches


def case_key_value_cache_grows(wrap):
    """A decoding cache is created on the first call and extended on later ones."""

    def fn(token, cache):
        past = cache.get("keys")
        cache["keys"] = token if past is None else torch.cat([past, token])
        return (cache["keys"] @ token.T).softmax(0)

    f, cache = wrap(fn), {}
    return [f(torch.randn(1, 3), cache) for _ in range(5)], cache


def case_callee_writes_its_own_modules_global(wrap):
    """A global store in an inlined function lands in that function's globals."""
    library = {"last": None}
    exec("def remember(x):\n    global last\n    last = x * 2", library)
    remember = library["remember"]

    def fn(x):
        remember(x)
        return x + 1

    f = wrap(fn)
    return [(f(torch.ones(2) * i), library["last"]) for i in (1, 2)], "last" in globals()


def case_swap_uses_the_values_from_before_the_call(wrap):
    """Swapped attributes, and an old value that is returned, are not reread after the writes."""

    class Buffers:
        pass

    def fn(b):
        old = b.front
        b.front, b.back = b.back, b.front
        return old

    f, b = wrap(fn), Buffers()
    front, back = b.front, b.back = torch.zeros(2), torch.ones(2)
    return [(f(b) is front, b.front is back, b.front + 0, b.back + 0) for _ in range(3)]


def case_attributes_set_and_deleted(wrap):
    """Instance and class attributes are set and deleted on the real objects."""

    class Meter:
        updates = 0

    def fn(x, meter):
        type(meter).updates += 1
        meter.value = x * meter.weight
        del meter.weight
        return x + hasattr(meter, "weight")

    f, meter, out = wrap(fn), Meter(), []
    for meter.weight in (2, 2, 3):
        out.append((f(torch.ones(2), meter), dict(vars(meter)), Meter.updates))
    return out


def case_custom_setattr_runs_exactly_once(wrap):
    """A __setattr__ that transforms values is not applied again by the replay."""

    class Doubling:
        def __setattr__(self, name, value):
            writes.append(name)
            super().__setattr__(name, value * 2)

    def fn(x, obj):
        obj.value = x
        return obj.value + 1

    f, obj, writes = wrap(fn), Doubling(), []
    return [(f(torch.ones(2) * i, obj), obj.value) for i in (1, 2)], writes


def case_instance_dict_and_attributes_are_one_store(wrap):
    """Writes through __dict__ are seen as attributes, and the other way round."""

    class Box:
        pass

    def fn(x, box):
        box.__dict__.update(a=x + 1)
        box.b = box.a * 2
        return vars(box)["b"], list(vars(box))

    f, box = wrap(fn), Box()
    return f(torch.ones(2), box), f(torch.zeros(2), box), box


def case_bounded_deque_evicts(wrap):
    """A deque with maxlen drops its oldest item as calls append."""
    window = collections.deque(maxlen=2)

    def fn(x):
        window.append(x * 2)
        return torch.stack(list(window)).mean(0)

    f = wrap(fn)
    return [f(torch.ones(2) * i) for i in range(5)], window, window.maxlen


def case_set_is_mutated(wrap):
    """add and discard on a caller's set decide later calls."""

    def fn(x, name, seen):
        if name in seen:
            seen.discard(name)
            return -x
        seen.add(name)
        return x + len(seen)

    f, seen = wrap(fn), {"z"}
    return [(f(torch.ones(2), name, seen), sorted(seen)) for name in "abaa"]


def case_mutable_default_argument_persists(wrap):
    """A default list is one object shared by all calls."""

    def fn(x, seen=[]):
        seen.append(x)
        return sum(seen)

    f = wrap(fn)
    return [f(torch.ones(2) * i) for i in (1, 2, 3)], fn.__defaults__


def case_callers_iterator_is_advanced(wrap):
    """next() on an iterator made outside consumes one item per call."""
    f = wrap(lambda x, it: x * next(it))
    iterators = [iter([2, 3, 4, 5]), itertools.count(10)]
    return [[f(torch.ones(2), it) for _ in range(3)] + [next(it)] for it in iterators]


def case_callers_list_iterator_is_advanced(wrap):
    """A loop that breaks leaves the caller's list iterator just past that item."""

    def fn(x, it):
        for k in it:
            x = x + k
            if k % 2 == 0:
                break
        return x

    f, it = wrap(fn), iter([1, 2, 3, 4, 5])
    return f(torch.ones(2), it), f(torch.ones(2), it), list(it)


def case_returned_inputs_keep_their_identity(wrap):
    """Arguments and captured objects come back as themselves, not as copies."""
    config = {"scale": 2}
    f = wrap(lambda x, items: (x, items, items[0], config, x * config["scale"]))
    out = []
    for _ in range(2):
        x, items = torch.ones(2), [(1, [2])]
        out.append([a is b for a, b in zip(f(x, items), (x, items, items[0], config))])
    return out


def case_new_object_escapes_by_two_routes(wrap):
    """An object both stored and returned is one object, and equal ones stay separate."""

    def fn(x, registry):
        entry = [x * 2]
        registry["last"] = entry
        return entry, entry, [entry[0]], x * 2

    f, registry, out = wrap(fn), {}, []
    for i in (1, 2):
        a, b, c, d = f(torch.ones(2) * i, registry)
        out.append((a, a is b, a is registry["last"], a is c, a[0] is c[0], a[0] is d))
    return out


def case_escaping_instance_is_initialised_once(wrap):
    """Rebuilding a returned object does not run __init__ or __post_init__ a second time."""

    @dataclasses.dataclass
    class Output:
        value: torch.Tensor

        def __post_init__(self):
            made.append("made")
            self.value = self.value * 2

    made, f = [], wrap(lambda x: Output(x + 1))
    return f(torch.ones(2)), f(torch.zeros(2)), made


def case_new_objects_form_a_cycle(wrap):
    """A parent and child that point at each other are rebuilt as a cycle."""

    class Node:
        def __init__(self, value, parent=None):
            self.value, self.parent, self.children = value, parent, []

    def fn(x):
        root = Node(x + 1)
        root.children.append(Node(x * 3, root))
        return root

    f = wrap(fn)
    roots = f(torch.ones(2)), f(torch.zeros(2))
    return roots, [root.children[0].parent is root for root in roots]


def case_list_contains_itself(wrap):
    """Self-containing lists work as arguments and as results."""

    def fn(given):
        made = [given[1][1][0] * 2]
        made.append((made,))
        return made

    f, out = wrap(fn), []
    for i in (1, 2):
        given = [torch.ones(2) * i]
        given.append(given)
        made = f(given)
        out.append((made[0], made[1][0] is made))
    return out


def case_mutations_before_an_exception_are_kept(wrap):
    """An exception reaches the caller after the earlier writes, and without the later ones."""

    def fn(x, log, fail):
        log.append("before")
        x.add_(1)
        if fail:
            raise ValueError("bad batch", len(log))
        log.append("after")
        return x * 2

    f, x, log, out = wrap(fn), torch.zeros(2), [], []
    for fail in (False, True, True, False):
        try:
            out.append(f(x, log, fail))
        except ValueError as error:
            out.append(error)
    return out, x, log


def case_kernel_error_inside_no_grad_restores_grad_mode(wrap):
    """An operation that fails inside `with no_grad()` does not leave gradients disabled."""

    def fn(table, index):
        with torch.no_grad():
            return table.index_select(0, index)

    f, out = wrap(fn), []
    with torch.enable_grad():
        for index in (1, 9):
            with contextlib.suppress(IndexError):
                out.append(f(torch.arange(3.0), torch.tensor([index])))
            out.append(torch.is_grad_enabled())
    return out


def case_in_place_through_views_of_an_argument(wrap):
    """Writes through views reach the argument, and a returned view stays attached."""

    def fn(x):
        before = x.sum()
        x[0].mul_(2)
        x.t()[1] += 10
        return before, x.view(-1)[1:3]

    f, x = wrap(fn), torch.ones(2, 2)
    (first, _), (second, view) = f(x), f(x)
    view.zero_()
    return first, second, x


def case_arguments_overlap_in_memory(wrap):
    """A write to one argument is seen through another that shares its storage."""

    def fn(a, b):
        a.add_(1)
        return b * 2

    f, base = wrap(fn), torch.arange(3.0)
    return f(torch.zeros(2), torch.zeros(2)), f(base[:2], base[1:]), base


def case_batch_norm_statistics_advance_once_per_call(wrap):
    """Running statistics are updated exactly once by each call, the first included."""
    norm = nn.BatchNorm1d(3, momentum=0.5)
    f = wrap(norm)
    return [(f(torch.randn(4, 3)), norm.running_mean.clone()) for _ in range(3)], norm


def case_explicit_torch_generator(wrap):
    """Draws come from the Generator passed to this call and advance it."""
    f = wrap(lambda x, generator: x + torch.randn(2, generator=generator))
    a, b = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
    return [f(torch.zeros(2), g) for g in (a, a, b)], torch.rand(1, generator=a), torch.rand(1)


def refusable_manual_seed_inside(wrap):
    """Seeding inside the function takes effect on every call, at that point."""

    def fn(x):
        before = torch.rand(2)
        torch.manual_seed(7)
        return before, x + torch.rand(2)

    f = wrap(fn)
    return f(torch.ones(2)), torch.rand(1), f(torch.ones(2)), torch.rand(1)


def case_python_random_stream(wrap):
    """random.random() is drawn once per call from the global stream."""
    f = wrap(lambda x: x * random.random() + random.randint(0, 100))
    return [f(torch.ones(2)) for _ in range(3)], random.random()


def refusable_python_random_shuffle(wrap):
    """random.shuffle gives another order on each call."""

    def fn(x):
        order = list(range(6))
        random.shuffle(order)
        return x[order]

    f = wrap(fn)
    return [f(torch.arange(6.0)) for _ in range(3)], random.random()


def refusable_clock_is_not_frozen(wrap):
    """A time read inside a call lies within that call."""
    f, out = wrap(lambda x: (x + 1, time.perf_counter_ns())), []
    for _ in range(3):
        start = time.perf_counter_ns()
        _, during = f(torch.ones(2))
        out.append(start <= during <= time.perf_counter_ns())
    return out


def case_print_shows_values_at_that_moment(wrap):
    """print runs once per call and shows a tensor and a list as they were at that line."""

    def fn(x):
        y, notes = x * 2, ["first"]
        print("y is", y, notes)
        notes.append("second")
        return y.add_(1)

    f = wrap(fn)
    with contextlib.redirect_stdout(io.StringIO()) as text:
        out = f(torch.ones(2)), f(torch.zeros(2))
    return out, text.getvalue()


def case_warning_is_issued_on_every_call(wrap):
    """warnings.warn reaches the caller's filter on each call."""

    def fn(x):
        warnings.warn("scenario warning")
        return x + 1

    f = wrap(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = [f(torch.ones(2)) for _ in range(3)]
    return out, sum(str(w.message) == "scenario warning" for w in caught)


def case_logging_is_not_dropped(wrap):
    """A log record is emitted once per call."""
    text, logger = io.StringIO(), logging.Logger("scenario")
    logger.addHandler(logging.StreamHandler(text))

    def fn(x):
        logger.warning("rank %d", x.ndim)
        return x + 1

    f = wrap(fn)
    return f(torch.ones(2)), f(torch.ones(2)), text.getvalue()


def case_training_loop_outside_the_capture(wrap):
    """backward() and an optimiser step between calls train the real, tied parameters."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    f = wrap(lambda x, y: nn.functional.mse_loss(model(x), y))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(f(torch.randn(4, 2), torch.randn(4, 2)))
        losses[-1].backward()
        optimizer.step()
    return losses, model, [p.grad for p in model.parameters()]


def case_grad_mode_change_outlives_the_call(wrap):
    """set_grad_enabled used as a statement is still in force after the call."""

    def fn(x):
        torch.set_grad_enabled(False)
        return x * 2

    f, out = wrap(fn), []
    for _ in range(2):
        with torch.enable_grad():
            out.append((f(torch.ones(2, requires_grad=True)), torch.is_grad_enabled()))
    return out


def case_handwritten_sgd_step(wrap):
    """Parameters are updated in place under no_grad and their .grad is cleared."""

    @torch.no_grad()
    def step(parameters, lr):
        for p in parameters:
            p -= lr * p.grad
            p.grad = None

    f, layer, out = wrap(lambda parameters, lr: step(parameters, lr)), nn.Linear(2, 1), []
    for lr in (0.1, 0.1, 0.5):
        layer(torch.ones(2)).sum().backward()
        f(list(layer.parameters()), lr)
        out.append((layer.weight.detach().clone(), layer.weight.grad))
    return out


def case_autograd_function_uses_its_own_backward(wrap):
    """A custom backward, with saved tensors and ctx attributes, replaces the true derivative."""

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.save_for_backward(x)
            ctx.strength = strength
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return -ctx.strength * grad * ctx.saved_tensors[0], None

    f, out = wrap(lambda x, strength: Reverse.apply(x + 1, strength).sum()), []
    for strength in (3, 5, 3):
        x = torch.arange(2.0, requires_grad=True)
        f(x, strength).backward()
        out.append(x.grad)
    return out


def case_autograd_function_backward_reads_later_state(wrap):
    """A custom backward reads Python state when backward() runs, not when forward did."""
    config = {"scale": 1}

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * config["scale"]

    f, x = wrap(lambda x: Scaled.apply(x).sum()), torch.ones(2, requires_grad=True)
    losses = []
    for scale in (10, 100):
        loss = f(x + scale)
        losses.append(loss)
        config["scale"] = scale
        loss.backward()
    return losses, x.grad


def refusable_tensor_hook_on_an_intermediate(wrap):
    """A gradient hook registered inside the function runs during backward()."""

    def fn(x):
        hidden = x * 2
        hidden.register_hook(lambda grad: grad.clamp(max=1))
        return (hidden * hidden).sum()

    f, x = wrap(fn), torch.tensor([0.1, 3.0], requires_grad=True)
    for _ in range(2):
        f(x).backward()
    return x.grad


def refusable_backward_inside_the_function(wrap):
    """backward() inside the function accumulates into .grad once per call."""
    weight = torch.ones(2, requires_grad=True)

    def fn(x):
        (weight * x).sum().backward()
        return weight.grad * 1

    f = wrap(fn)
    return [f(torch.arange(2.0) + i) for i in range(3)], weight.grad


def case_checkpoint_replays_the_same_dropout(wrap):
    """A checkpointed block gives Python's outputs and gradients, dropout included."""
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())
    f, out = wrap(lambda x: checkpoint(block, x, use_reentrant=False).sum()), []
    for _ in range(2):
        x = torch.randn(2, 4, requires_grad=True)
        loss = f(x)
        loss.backward()
        out.append((loss, x.grad))
    return out, block[0].weight.grad, torch.rand(1)


def case_checkpoint_really_recomputes(wrap):
    """A checkpointed BatchNorm runs again in backward(), so it counts two batches per step."""
    norm = nn.BatchNorm1d(2)
    f, out = wrap(lambda x: checkpoint(norm, x, use_reentrant=False).square().sum()), []
    for _ in range(2):
        f(torch.randn(3, 2, requires_grad=True)).backward()
        out.append(int(norm.num_batches_tracked))
    return out
