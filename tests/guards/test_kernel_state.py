"""The Python of a custom op never computes with state that the call has already changed."""

import contextvars
import types
import weakref

import oracle
import pytest
import torch
import treetrace

SETTINGS, OTHER = types.SimpleNamespace(scale=1.0), types.SimpleNamespace(calls=0)
CONTEXT = contextvars.ContextVar("scale", default=1.0)
FACTOR = COUNT = 1.0


def current():
    return SETTINGS.scale * CONTEXT.get() * FACTOR


@torch.library.custom_op("kernel_state::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * current()


scaled.register_fake(lambda x: torch.empty_like(x))
scaled.register_autograd(lambda ctx, gradient: gradient * current())
LIBRARY = torch.library.Library("kernel_state", "FRAGMENT")
LIBRARY.define("registered(Tensor x) -> Tensor")
LIBRARY.impl("registered", lambda x: x * current(), "CPU")
LIBRARY.impl("registered", lambda x: torch.empty_like(x), "Meta")


def set_factor(value):
    global FACTOR
    FACTOR = value


SETTERS = [lambda value: setattr(SETTINGS, "scale", value), CONTEXT.set, set_factor]


@pytest.mark.parametrize("setter", SETTERS)
@pytest.mark.parametrize("op", [scaled, torch.ops.kernel_state.scaled, torch.ops.kernel_state.registered])
def test_a_kernel_that_reads_a_change_is_a_break(op, setter):
    def fn(x):
        setter(5.0)
        result = op(x)
        setter(1.0)
        return result

    with pytest.raises(treetrace.Unsupported, match="has changed"):
        treetrace.trace(fn)(torch.ones(2))
    oracle.assert_same(fn(torch.ones(2)), treetrace.compile(fn, backend="eager")(torch.ones(2)))


def test_its_backward_is_held_to_the_same():
    def fn(x):
        loss = scaled(x).sum()
        SETTINGS.scale = 5.0
        return torch.autograd.grad(loss, x)

    with pytest.raises(treetrace.Unsupported, match="has changed"):
        treetrace.trace(fn)(torch.ones(2, requires_grad=True))


def test_other_changes_do_no_harm():
    def unrelated(x):
        global COUNT
        OTHER.calls, COUNT = OTHER.calls + 1, COUNT + 1
        return scaled(x)

    def to_an_argument(x, log):
        log.append(1)
        return torch.ops.kernel_state.registered(x)

    x = torch.ones(2)
    oracle.assert_same([x, x], [treetrace.trace(unrelated)(x), treetrace.trace(to_an_argument)(x, [])])


class Holder:
    scale = 1.0


HOLDER, TENSOR = Holder(), torch.ones(2)
WEAK = weakref.ref(HOLDER)
READERS = {
    "weakly": (lambda x: x * WEAK().scale, lambda value: setattr(HOLDER, "scale", value)),
    "by_string": (lambda x: x * globals()["FACTOR"], set_factor),
    "on_a_tensor": (lambda x: x * TENSOR.scale, lambda value: setattr(TENSOR, "scale", value)),
    "through_an_op": (lambda x: torch.ops.kernel_state.scaled(x), set_factor),
    "through_a_library": (lambda x: torch.ops.kernel_state.registered(x), set_factor),
    "written": (lambda x: x * TENSOR, lambda value: TENSOR.fill_(value)),
}


@pytest.mark.parametrize("name", READERS)
def test_other_ways_to_read_a_change(name):
    kernel, setter = READERS[name]
    op = torch.library.custom_op(
        f"kernel_state::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(lambda x: torch.empty_like(x))

    def fn(x):
        setter(5.0)
        result = op(x)
        setter(1.0)
        return result

    oracle.assert_same(fn(torch.ones(2)), treetrace.compile(fn, backend="aot_eager")(torch.ones(2)))


def test_any_overload_and_dispatch_key_counts():
    LIBRARY.define("overloaded.Tensor(Tensor x) -> Tensor")
    LIBRARY.impl("overloaded.Tensor", lambda x: x * current(), "AutogradCPU")
    with pytest.raises(treetrace.Unsupported, match="has changed"):
        treetrace.trace(lambda x: (set_factor(5.0), torch.ops.kernel_state.overloaded(x)))(torch.ones(2))


def test_a_traced_module_may_change_itself():
    class Remembers(torch.nn.Module):
        def forward(self, x):
            self.last = x
            return torch.ops.kernel_state.registered(x)

    oracle.assert_same(Remembers()(torch.ones(2)), treetrace.trace(Remembers())(torch.ones(2)))
