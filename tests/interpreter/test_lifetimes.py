"""A capture frees objects after its graph. Nothing that the call reads may show that."""

import os
import subprocess
import sys
import types
import weakref

import pytest
import torch
import treetrace


class Thing:
    pass


def follows_a_reference():
    held = {"a": Thing()}
    reference = weakref.ref(held["a"])
    return lambda: [held.pop("a") and None, reference() is None]


def makes_a_reference():
    held = [[Thing()]]
    return lambda: [reference := weakref.ref(held[0][0]), held.clear(), reference() is None][1:]


def counts_a_weak_set():
    owner = types.SimpleNamespace(child=Thing())
    children = weakref.WeakSet([owner.child])
    return lambda: [setattr(owner, "child", None), len(children)]


def looks_in_a_weak_dict():
    held = {torch.ones(1)}
    table = weakref.WeakValueDictionary(a=next(iter(held)))
    return lambda: [held.clear(), "a" in table]


def reads_what_a_finalizer_writes():
    deaths = []

    class Mortal:
        def __del__(self):
            deaths.append(1)

    held = {"a": Mortal()}
    return lambda: [held.clear(), len(deaths)]


def drops_a_key():
    held = {Thing(): 1}
    table = weakref.WeakSet(held)
    return lambda: [held.clear(), len(table)]


def drops_a_long_list():
    held = {"a": [Thing() for _ in range(200)] + [[Thing()]]}
    reference = weakref.ref(held["a"][-1][0])
    return lambda: [held.update(a=None), reference() is None]


def drops_a_gradient():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    reference = weakref.ref(weight.grad)
    return lambda: [setattr(weight, "grad", None), reference() is None]


PROGRAMS = [
    drops_a_key,
    drops_a_long_list,
    drops_a_gradient,
    follows_a_reference,
    makes_a_reference,
    counts_a_weak_set,
    looks_in_a_weak_dict,
    reads_what_a_finalizer_writes,
]


@pytest.mark.parametrize("make", PROGRAMS)
def test_compile_breaks_where_a_death_would_show(make):
    assert treetrace.compile(make(), backend="eager")() == make()()


@pytest.mark.parametrize("make", PROGRAMS)
def test_trace_refuses_where_a_death_would_show(make):
    with pytest.raises(treetrace.Unsupported, match="weak reference|finalizer"):
        treetrace.trace(make())()


def test_a_capture_is_guarded_against_a_later_weak_target():
    held, other = {"a": Thing()}, Thing()
    table = weakref.WeakSet([other])

    def fn(x):
        held["a"] = None
        return x + len(table)

    compiled = treetrace.compile(fn, backend="eager")
    assert compiled(torch.zeros(())) == 1 and not compiled.breaks
    held["a"] = other
    del other
    assert compiled(torch.zeros(())) == 0


def test_a_capture_is_guarded_against_a_later_finalizer_in_a_list():
    deaths, held = [], [[Thing()]]

    class Mortal:
        def __del__(self):
            deaths.append(1)

    def fn(x):
        held[0] = None
        return x + len(deaths)

    compiled = treetrace.compile(fn, backend="eager")
    assert compiled(torch.zeros(())) == 0
    held[0] = [Mortal()]
    assert compiled(torch.zeros(())) == 1


def test_a_weak_reference_may_be_followed_after_another_target_is_dropped():
    kept, held = Thing(), {"a": Thing()}
    references = weakref.ref(kept), weakref.ref(held["a"])
    assert treetrace.trace(lambda: [held.clear(), references[0]() is kept])() == [None, True]


def test_a_step_with_a_scheduler_may_drop_a_large_buffer():
    weight = torch.ones(1, requires_grad=True)
    trainer = types.SimpleNamespace(optimizer=torch.optim.SGD([weight], 0.5))
    trainer.scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 10)
    trainer.buffer = [[index] for index in range(5000)]

    def step():
        trainer.buffer = []
        weight.sum().backward()
        trainer.optimizer.step()

    treetrace.trace(step)()
    assert weight.item() == 0.5 and trainer.buffer == []


def test_a_recurrent_layer_takes_other_weights():
    layer, x = torch.nn.GRU(2, 2), torch.ones(3, 2)
    weights = {name: weight.detach() * 2 for name, weight in layer.named_parameters()}
    fn = lambda: torch.func.functional_call(layer, weights, (x,))[0]
    torch.testing.assert_close(treetrace.trace(fn)(), fn())


def test_eval_and_dir_share_the_dict_of_locals():
    def fn(x):
        eval("(y := 2)")
        return x * ("y" in dir())

    assert treetrace.compile(fn, backend="eager")(torch.ones(())) == fn(torch.ones(()))


def test_the_dict_of_locals_lasts_through_a_break():
    def fn(x):
        a = b = 1
        names = locals()
        os.getpid()
        a = 2
        del b
        return x * names["a"], locals() is names, x * names["a"], "b" in names, a

    assert treetrace.compile(fn, backend="eager")(torch.ones(())) == fn(torch.ones(()))


def test_a_custom_op_reads_a_module_that_has_no_file(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings_in_memory", settings := types.ModuleType("settings_in_memory"))

    @torch.library.custom_op("lifetimes::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        import settings_in_memory

        return x * settings_in_memory.scale

    scaled.register_fake(torch.empty_like)

    def fn(x):
        settings.scale = 5
        return scaled(x)

    settings.scale = 1
    assert treetrace.compile(fn, backend="eager")(torch.ones(())) == 5


def test_a_wrapper_that_outlives_the_interpreter_lets_it_end():
    script = """
import torch, treetrace
y = torch.ones(1, requires_grad=True) * 2
y.register_hook(lambda gradient: None)
traced = treetrace.trace(lambda x: [a + b for a, b in zip([x], [x])])
traced(y)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
