"""What the author of a plugin is told about a mistake, and the helpers for writing and testing one."""

import decimal
import inspect
import types
import zlib

import pytest
import torch
import treetrace
from treetrace import plugin_api as api

X = torch.tensor([1.0, 2.0])


def native(*args):
    """Stands for a callable that needs a model."""


def traced_with(model, fn=lambda x: native(x), **options):
    table = api.ModelTable("mine")
    table.add(native, model)
    return treetrace.trace(fn, plugins=[table], **options)


@pytest.mark.parametrize("wrap", [treetrace.trace, treetrace.compile])
def test_a_backend_that_gives_a_bare_tensor(wrap):
    def bare(module, inputs):
        return lambda *args: module(*args)[0]

    with pytest.raises(treetrace.PluginError, match="'bare' gives a Tensor, not a tuple of 1"):
        wrap(lambda x: x + 1, backend=bare)(X)


@pytest.mark.parametrize(
    "op, real", [(torch.sum, r"float32\[\]"), (torch.Tensor.long, r"int64\[2\]"), (len, "of type int")]
)
def test_a_result_that_is_not_as_described(op, real):
    traced = traced_with(lambda t, x: api.call_opaque(t, op, [x], returns=api.tensor_like(t, x)))
    with pytest.raises(treetrace.PluginError, match=rf"'mine'.*mistakes.py:\d+: it is {real}.*float32\[2\]"):
        traced(X)


def test_a_result_of_another_dtype():
    def model(t, x):
        return api.call_opaque(t, torch.Tensor.long, [x], returns=api.tensor_like(t, x, dtype=torch.int64))

    assert traced_with(model, lambda x: (native(x) + 1).dtype)(X.clone().requires_grad_()) == torch.int64


def test_equal_constants_that_print_differently():
    table = api.ModelTable()
    table.represent(api.VariableKind(constant=True), decimal.Decimal)
    table.add(native, api.pure(str))
    traced = treetrace.trace(lambda number: native(number), plugins=[table])
    texts = ["1.0", "1.00", "1.0"]
    assert [traced(decimal.Decimal(text)) for text in texts] == texts
    assert len(traced.captures) == 2


def test_plain_values_among_variables_are_blamed_on_the_models_line():
    def model(t, x):
        return api.make_tuple([1, 2])

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(treetrace.PluginError, match=rf"(?s)'mine'.*from_python.*py:{line}, in model"):
        traced_with(model)(X)


def test_a_table_without_a_name_is_known_by_its_line():
    table, line = api.ModelTable(), inspect.currentframe().f_lineno
    table.add(native, lambda t: 1 / 0)
    with pytest.raises(treetrace.PluginError, match=rf"'ModelTable' of .*mistakes.py:{line} raised"):
        treetrace.trace(lambda: native(), plugins=[table])()


def test_a_control_flow_that_gives_nothing():
    class Forgetful:
        @treetrace.hookimpl
        def treetrace_control_flow(self, construct):
            return lambda t, *parts: None

    with pytest.raises(treetrace.PluginError, match="'Forgetful' returned None, not 1 Variables"):
        treetrace.trace(lambda x: x + 1 if x.sum() > 0 else x - 1, plugins=[Forgetful()])(X)


@pytest.mark.parametrize("is_registered", [False, True])
def test_a_changed_entry_holds_from_the_next_call(is_registered):
    table = api.ModelTable()
    traced = treetrace.trace(lambda: native(), plugins=[] if is_registered else [table])
    if is_registered:
        treetrace.register_plugin(table)
    try:
        assert traced() is None
        for value in 1, 2:
            table.add(native, lambda t, value=value: api.from_python(t, value))
            assert traced() == value
        captures = traced.captures
        table.add(zlib.adler32, api.pure(zlib.adler32))
        assert traced() == 2 and traced.captures == captures
    finally:
        if is_registered:
            treetrace.unregister_plugin(table)


def test_a_model_makes_containers_and_sets_attributes():
    def model(t, box, x):
        api.set_attribute(t, box, "seen", api.make_dict(t, {"all": api.make_list([x, x])}))

    traced = traced_with(model, lambda box, x: native(box, x + 1))
    for value in 1, 2:
        traced(box := types.SimpleNamespace(), torch.tensor(value))
        assert box.seen == {"all": [value + 1] * 2}


def test_a_note_lasts_for_one_trace_and_one_side_of_a_branch():
    calls = api.Note(0)

    def model(t):
        calls.set(t, calls.get(t) + 1)
        return api.from_python(t, calls.get(t))

    traced = traced_with(model, lambda x: x + native() * 10 + (x * native() if x > 0 else x * native() * 2))
    assert [traced(torch.tensor(value)) for value in (1, -1, 1.0)] == [13, 5, 13]


def test_a_guard_of_ones_own():
    def model(t, box):
        return api.from_python(t, api.guard(t, lambda box, least: box.size >= least, box, 10))

    traced = traced_with(model)
    assert [traced(types.SimpleNamespace(size=size)) for size in (1, 2, 10, 11)] == [False, False, True, True]
    assert len(traced.captures) == 2


def test_a_guard_takes_constants_and_refuses_what_the_call_has_made():
    flags = {}
    traced = traced_with(lambda t, key: api.from_python(t, api.guard(t, flags.get, key)), lambda: native("a"))
    assert [traced() for flags["a"] in (False, True, False)] == [False, True, False]
    with pytest.raises(treetrace.Unsupported, match="list that the call has made"):
        traced_with(lambda t, items: api.from_python(t, api.guard(t, len, items)), lambda: native([1]))()


def test_a_constant_kind_of_float_has_its_own_equality():
    class Length(float):
        def __eq__(self, other):
            return float(self) == float(other) and self.unit == other.unit

    table, metres, miles = api.ModelTable(), Length(2), Length(2)
    metres.unit, miles.unit = "m", "mi"
    table.represent(api.VariableKind(constant=True), Length)
    table.add(native, api.pure(lambda length: length.unit))
    traced = treetrace.trace(lambda length: native(length), plugins=[table])
    assert [traced(metres), traced(miles)] == ["m", "mi"]


def scale(x, factor, log):
    log.append(factor)
    return x * (1 / factor)


@pytest.mark.parametrize(
    "polyfill, fault",
    [
        (lambda x, factor, log: log.append(factor) or x * (1 / factor), None),
        (lambda x, factor, log: log.append(factor) or x * (2 / factor), "its result on example 1"),
        (lambda x, factor, log: x * (1 / factor), "its arguments"),
        (lambda x, factor, log: log.append(factor) or x / factor, "its exception on example 2"),
        (lambda x, factor, log: log.append(factor) or x - x.detach() + x.detach() / factor, "its gradients"),
    ],
)
def test_a_model_is_compared_with_the_real_callable(polyfill, fault):
    table = api.ModelTable()
    table.add(scale, api.Polyfill(polyfill))
    examples = [(X.clone().requires_grad_(), factor, []) for factor in (2, 0)]
    if fault is None:
        api.check_model(scale, *examples, plugins=[table])
    else:
        with pytest.raises(AssertionError, match=fault):
            api.check_model(scale, *examples, plugins=[table])
    assert examples[0][2] == []


@pytest.mark.parametrize("module", [treetrace, api, treetrace.pytree], ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring(module):
    found = {name: getattr(module, name) for name in module.__all__}
    ours = {name: it for name, it in found.items() if inspect.isclass(it) or inspect.isfunction(it)}
    ours = {name: it for name, it in ours.items() if it.__module__.startswith("treetrace")}
    assert [name for name, it in ours.items() if not it.__doc__] == []


def failing(*args):
    raise KeyError("oops")


def replaced_by(for_compiler):
    return lambda t, x: api.call_opaque(
        t, torch.neg, [x], returns=api.tensor_like(t, x), for_compiler=for_compiler
    )


@pytest.mark.parametrize(
    "model, words",
    [
        (api.Polyfill(3), "not callable"),
        (lambda t, x: api.tensor_like(t, x), "not part of this trace"),
        (lambda t, x: api.call(t, api.as_callable(t, lambda t: 3)), "returned 3"),
        (lambda t, x: api.call_opaque(t, len, [x], returns=0), "takes Variables"),
        (replaced_by(failing), "KeyError"),
        (replaced_by(lambda t, x: x), "list of Variables"),
    ],
)
def test_more_mistakes_name_the_plugin(model, words):
    with pytest.raises(treetrace.PluginError, match=f"'mine'.*{words}"):
        traced = traced_with(model)
        treetrace.export(traced, (X,), plugins=traced._treetrace.settings.plugins.own)


def test_one_result_is_replaced_for_a_compiler():
    model = replaced_by(lambda t, x: [api.call(t, torch.mul, x, -1)])
    torch.testing.assert_close(traced_with(model, lambda x: native(x) + 1, backend="aot_eager")(X), 1 - X)


@pytest.mark.parametrize("fn", [lambda x: native(x), lambda x: native(x + 1)])
def test_a_tensor_of_an_earlier_trace(fn):
    seen = []
    traced = traced_with(lambda t, x: seen.append(x) or seen[0], fn)
    traced(X), traced.reset()
    with pytest.raises(treetrace.PluginError, match="not part of this trace"):
        traced(X)


class Plain:
    pass


@pytest.mark.parametrize(
    "kind",
    [
        api.VariableKind(read=failing),
        api.VariableKind(read=lambda t, value, source: value),
        api.VariableKind(rebuild=failing),
        api.VariableKind(rebuild=lambda t, variable: (Plain, [1])),
    ],
)
def test_a_faulty_kind_names_the_plugin(kind):
    table = api.ModelTable("mine")
    table.represent(kind, Plain)
    with pytest.raises(treetrace.PluginError, match="'mine'"):
        treetrace.trace(lambda given: Plain(), plugins=[table])(Plain())


@pytest.mark.parametrize("get", [failing, lambda t, number: 3])
def test_a_faulty_field_names_the_plugin(get):
    table = api.ModelTable("mine")
    table.add(decimal.Decimal.real, api.Field(get))
    with pytest.raises(treetrace.PluginError, match="'mine'"):
        treetrace.trace(lambda number: number.real, plugins=[table])(decimal.Decimal(1))


def test_a_symbolic_size_that_is_not_as_described():
    def model(t, x):
        return api.call_opaque(t, lambda x: x[:3], [x], returns=api.tensor_like(t, x))

    traced = traced_with(model, dynamic=True)
    assert len(traced(torch.ones(3))) == 3
    with pytest.raises(treetrace.PluginError, match=r"it is float32\[3\] on cpu, not float32\[5\]"):
        traced(torch.ones(5))


def test_a_backend_that_wraps_its_results_twice():
    def nested(module, inputs):
        return lambda *args: (module(*args),)

    with pytest.raises(treetrace.PluginError, match="'nested' gives a tuple as result 0"):
        treetrace.trace(lambda x: x + 1, backend=nested)(X)


def test_a_check_that_never_meets_the_model_fails():
    table = api.ModelTable()
    table.add(native, failing)
    with pytest.raises(AssertionError, match="no model was checked"):
        api.check_model(torch.sin, (X,), plugins=[table])


def test_a_pure_function_computes_with_objects():
    traced = traced_with(api.pure(lambda x: -(2 * x + 1)))
    torch.testing.assert_close(traced(X), -(2 * X + 1))


def test_a_right_plugin_is_not_blamed():
    def consuming(x):
        return x * 2, x.resize_(0)

    def model(t, x):
        like = api.call(t, api.as_callable(t, lambda t: api.tensor_like(t, x)))
        return api.call_opaque(t, lambda x: consuming(x)[0], [x], returns=like)

    def fn(x):
        y = x + 1
        y.data = y.t().clone()
        return native(y)

    x = torch.rand(3, 5)
    torch.testing.assert_close(traced_with(model, fn, dynamic=True)(x), (x.t() + 1) * 2)
    table = api.ModelTable()
    table.represent(api.VariableKind(rebuild=lambda t, variable: (Plain, iter(()))), Plain)
    assert type(treetrace.trace(lambda: Plain(), plugins=[table])()) is Plain
