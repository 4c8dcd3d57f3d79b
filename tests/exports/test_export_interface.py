"""What `export` takes and gives: specs, state, pytrees, and torch's own features."""

import dataclasses
import logging
import math
import types
import warnings

import oracle
import pytest
import torch
import transformers
import treetrace
from exporting import check, check_function, reloaded
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from treetrace import Dim, pytree

close = torch.testing.assert_close
BATCH = ({0: Dim("n", min=2, max=64)},)
ROWS = [(torch.randn(n, 3),) for n in (6, 2, 9, 4)]


def test_no_inputs():
    check_function(lambda: torch.tensor([0.5, 1.5]), [()])


def test_data_of_one_tensor_is_read_twice():
    def fn(x, n):
        mask = x > 0
        return x * n.item() + n.item() + mask.nonzero().sum() + mask.nonzero().prod()

    check_function(fn, [(torch.randn(4), torch.tensor(n)) for n in (2, 5)])


@pytest.mark.parametrize("hint", [Dim.DYNAMIC, Dim.AUTO, torch.export.Dim.DYNAMIC])
def test_an_int_becomes_an_input(hint):
    calls = [(torch.ones(2), {"by": n}, n + 1) for n in (3, 8, -1)]
    check_function(lambda x, step, n: x * step["by"] + n, calls, (None, {"by": hint}, hint))


def test_a_dynamic_int_that_the_program_fixes_is_a_violation():
    with pytest.raises(treetrace.ConstraintViolation, match="Dim.STATIC for n") as caught:
        treetrace.export(lambda x, n: [x] * n, (torch.ones(1), 3), dynamic_shapes=(None, Dim.DYNAMIC))
    assert caught.value.dynamic_shapes == (None, Dim.STATIC)


def test_a_dynamic_float_is_refused_by_name():
    with pytest.raises(treetrace.Unsupported, match="`rate` is declared"):
        treetrace.export(lambda x, rate: x * rate, (torch.ones(1), 0.5), dynamic_shapes=(None, Dim.DYNAMIC))


def test_a_declared_int_is_symbolic_from_the_first_call():
    traced = treetrace.trace(lambda x, n: x * n, dynamic_shapes={"n": Dim.DYNAMIC})
    assert [traced(torch.ones(1), n).item() for n in (2, 5)] == [2, 5]
    assert len(traced.captures) == 1


@pytest.mark.parametrize("hint", [Dim.AUTO, torch.export.Dim.DYNAMIC])
def test_bounds_of_hints_are_kept(hint):
    shapes = {0: hint(min=3, max=9)}, hint(min=1, max=4)
    module = treetrace.export(lambda x, n: x * n, (torch.ones(5), 2), dynamic_shapes=shapes).module()
    assert module(torch.ones(9), 4).sum() == 36
    for size, n in (2, 2), (10, 2), (5, 0), (5, 5):
        with pytest.raises((AssertionError, RuntimeError)):
            module(torch.ones(size), n)
    with pytest.raises(treetrace.ConstraintViolation, match="does not fit"):
        treetrace.export(lambda x, n: x * n, (torch.ones(2), 2), dynamic_shapes=shapes)


def test_two_dynamic_axes_may_be_equal():
    calls = [(torch.ones(n), torch.ones(n)) for n in (3, 5)]
    check_function(lambda x, y: x + y, calls, ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))


def test_torchs_other_ways_to_give_shapes():
    model, x = nn.Linear(4, 2), torch.ones(3, 4)
    collection, examples = torch.export.ShapesCollection(), torch.export.AdditionalInputs()
    collection[x] = {0: torch.export.Dim("n")}
    examples.add((torch.ones(6, 4),))
    for shapes in collection, examples:
        assert treetrace.export(model, (x,), dynamic_shapes=shapes).module()(torch.ones(5, 4)).shape == (5, 2)
    with pytest.raises(treetrace.ConstraintViolation, match="ShapesCollection"):
        treetrace.export(model, (x.clone(),), dynamic_shapes=collection)


def test_a_program_is_exported_again():
    model, x = nn.Linear(2, 2), torch.ones(2)
    close(treetrace.export(treetrace.export(model, (x,)).module(), (x,)).module()(x), model(x))


def test_fake_weights():
    with torch._subclasses.FakeTensorMode():
        model, x = nn.Linear(4, 2), torch.ones(3, 4)
        program = treetrace.export(model, (x,))
    assert program.graph_signature.parameters == ("weight", "bias")
    assert program.graph.output_node().args[0][0].meta["val"].shape == (3, 2)


def test_a_submodule_keeps_its_signature():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.ReLU()), torch.randn(3, 2)
    module = torch.export.unflatten(treetrace.export(model, (x,), preserve_module_call_signature=("1",)))
    module.set_submodule("1", nn.Tanh())
    close(module(x), model[0](x).tanh().relu())
    with pytest.raises(ValueError, match="'7', which is no submodule"):
        treetrace.export(model, (x,), preserve_module_call_signature=("7",))


def test_transforms():
    oracle.skip_on_old_torch("the program cannot be saved")
    check_function(
        lambda x: torch.vmap(torch.dot)(x, x) + torch.func.grad(lambda y: (y**3).sum())(x)[:, 0], ROWS, BATCH
    )


def test_the_kernel_that_was_asked_for_is_kept():
    def fn(x):
        with sdpa_kernel(SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(x, x, x).view(-1)

    check_function(fn, [(torch.randn(1, 4, 2, 8).transpose(1, 2),)])


class Snap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def test_an_autograd_function_is_exported_without_its_backward():
    layer = nn.Linear(3, 2)
    with pytest.warns(RuntimeWarning, match="`Snap`, but no gradient"):
        program = check_function(lambda x: Snap.apply(layer(x)).sum(), ROWS, BATCH)
    with pytest.raises(treetrace.Unsupported, match="backward of `Snap`"):
        treetrace.joint_graph(program)
    with pytest.raises(treetrace.Unsupported, match="own backward"):
        treetrace.capture(lambda x: Snap.apply(layer(x)), ROWS[0])


@dataclasses.dataclass(frozen=True)
class Scaled:
    value: torch.Tensor
    label: str | None = None

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)


def test_dataclasses_go_in_and_come_out():
    calls = [(Scaled(x),) for (x,) in ROWS]
    with torch.serialization.safe_globals([Scaled]):  # The file holds the example.
        check_function(lambda given: Scaled(given.value + 1), calls, ([BATCH[0]],))


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second


def test_a_node_that_only_treetrace_knows():
    pytree.register_pytree_node(
        Pair, lambda pair: ((pair.first, pair.second), None), lambda parts, _: Pair(*parts)
    )
    program = treetrace.export(lambda x: Pair(x + 1, [x]), (torch.ones(1),))
    result = reloaded(program).module()(torch.zeros(1))
    assert type(result) is Pair and (result.first, result.second) == (1, [0])


def test_plugins_are_told():
    seen = []

    class Listener:
        @treetrace.hookimpl
        def treetrace_captured(self, capture):
            seen.append(capture)

    x = torch.ones(2)
    program = treetrace.export(lambda x: x.sin() if x.sum() > 0 else x, (x,), plugins=[Listener()])
    (capture,) = seen
    close(capture.graph_module(x), x.sin())
    close(program.module()(-x), -x)


class Anchors(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.seen, self.log = [torch.ones(3)], {}, []

    def forward(self, x):
        self.cells = [cell.to(x.dtype) for cell in self.cells]
        self.rows = self.seen["last"] = len(x)
        self.log = []
        self.log.append(x * 2)
        return self.log[0] + self.cells[0] * self.rows


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("make", [Anchors, lambda: nn.utils.weight_norm(nn.Linear(3, 2))])
def test_an_attribute_that_is_written_before_it_is_read(make):
    check(make, ROWS, BATCH)


class Counts(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls, self.items = how, 0, []

    def forward(self, x):
        self.how(self)
        return x * self.calls


LOG = {}


@pytest.mark.parametrize(
    "how",
    [
        lambda self: setattr(self, "calls", self.calls + 1),
        lambda self: setattr(self, "started", hasattr(self, "started")),
        lambda self: self.items.append(1),
        lambda self: LOG.__setitem__("last", 1),
    ],
)
def test_state_that_a_later_call_or_the_caller_sees_is_refused(how):
    with pytest.raises(treetrace.Unsupported, match="side effects"):
        treetrace.export(Counts(how), ROWS[0])


def test_an_argument_that_is_changed_must_come_out():
    def fn(state, x):
        state["total"] = state["total"] + x
        return state

    check_function(fn, [({"total": torch.ones(2)}, torch.ones(2))])
    with pytest.raises(treetrace.Unsupported, match="side effects"):
        treetrace.export(lambda state, x: fn(state, x)["total"], ({"total": torch.ones(2)}, torch.ones(2)))


@torch.no_grad()
def test_one_program_serves_prefill_and_decoding():
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    register_dynamic_cache_export_support()
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).eval()
    ids = torch.randint(3, 49, (1, 7))

    def cache_of(count):
        cache = model(ids, use_cache=True).cache
        for layer in cache.layers:
            layer.keys, layer.values = (part[:, :, :count].clone() for part in (layer.keys, layer.values))
        return cache

    given, shapes = {"input_ids": ids[:, 3:6].clone(), "cache": cache_of(3)}, torch.export.ShapesCollection()
    shapes[given["input_ids"]] = {1: Dim("length", min=1, max=64)}
    for part in given["cache"].layers[0].keys, given["cache"].layers[0].values:
        shapes[part] = {2: Dim("past", min=0, max=64)}
    module = treetrace.export(model, (), given, dynamic_shapes=shapes, branch_on_sizes=True).module()
    cache, logits = cache_of(0), []
    for part in ids.split([4, 1, 2], 1):
        out = module(input_ids=part, cache=cache)
        cache, logits = out.cache, [*logits, out.logits]
    close(torch.cat(logits, 1), model(ids).logits)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * math.log(len(x)) + abs(4 - len(x)),
        lambda x: x[len(x) // 2],
        lambda x: torch.tensor([len(x), 2]) + torch.tensor(x.shape),
        lambda x: torch.tensor([x.argmax().item(), 2]),
        lambda x: torch.ones(math.floor(len(x) * 1.7) + 2, math.ceil(len(x) / 4) + 2) * round(len(x) / 4),
        lambda x: x * round(x.sum().item()) + math.ceil(x.sum().item()) + abs(x.sum().item()),
    ],
)
def test_arithmetic_on_sizes_and_items(fn):
    check_function(fn, ROWS, BATCH)
    traced = treetrace.trace(fn, dynamic=True)
    for (x,) in ROWS:
        close(traced(x), fn(x))
    assert len(traced.captures) == 1


def test_numbers_at_the_edges():
    shapes = None, Dim.DYNAMIC(min=1)
    calls = [(torch.ones(1), n) for n in (3, 1, 2, 5, 6, 26)]
    check_function(lambda x, n: x * math.ceil(n * 1e-20) + round(n / 2) + math.log(n, 2), calls, shapes)
    with pytest.raises(RuntimeError, match="math domain error"):
        treetrace.export(lambda x, n: x * math.log(n - 2), calls[0], dynamic_shapes=shapes).module()(
            *calls[1]
        )
    with pytest.raises(treetrace.Unsupported, match="`round`"):
        treetrace.export(lambda x, n: x * round(n, -1), calls[0], dynamic_shapes=shapes)


def last_four(x):
    return x[len(x) - 4 :]


@pytest.mark.parametrize("cut", [last_four, lambda x: x[: math.ceil(x[0, 0].item())]])
def test_a_bound_whose_sign_is_open(cut):
    if cut is last_four:
        oracle.skip_on_old_torch("a slice guards on the sign of its bound")
    calls = [(torch.full((n, 2), n - 3.5),) for n in (6, 1, 2, 3, 4)]
    check_function(lambda x: cut(x) * len(cut(x)), calls, ({0: Dim("n", min=1)},))


def test_returned_text_fixes_its_size():
    with pytest.raises(treetrace.ConstraintViolation, match="n == 6"):
        treetrace.export(lambda x: (x + 1, f"{len(x)}"), ROWS[0], dynamic_shapes=BATCH)


class Holder(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("a", torch.ones(2))
        self.register_buffer("b", torch.zeros(2))
        self.step, self.first, self.head, self.seen = step, self.a, self.a[:1], {}
        self.items = self.same_items = [1]

    def forward(self, x):
        return self.step(self, x)


def keeps_the_old_buffer(self, x):
    self.a = self.a + x
    return self.a - self.first


def keeps_a_view(self, x):
    self.a = self.a + x
    return self.a - self.head


def joins_two_buffers(self, x):
    result = self.a.add_(x) + self.b
    self.b = self.a
    return result


def counts_entries(self, x):
    result = x * len(self.seen)
    self.seen["last"] = x
    return result


def parts_two_lists(self, x):
    result = x + (self.items is self.same_items)
    self.items = list(self.items)
    return result


@pytest.mark.parametrize(
    "step", [keeps_the_old_buffer, keeps_a_view, joins_two_buffers, counts_entries, parts_two_lists]
)
def test_state_that_shows_through_another_name_is_refused(step):
    with pytest.raises(treetrace.Unsupported, match="side effects|shares memory"):
        treetrace.export(Holder(step), (torch.ones(2),))


def test_buffers_that_hand_their_values_on():
    def step(self, x):
        self.a, self.b = self.b, self.a + x
        return self.a * 2 + self.b

    check(lambda: Holder(step), [(torch.randn(2),) for _ in range(3)])


@dataclasses.dataclass(slots=True)
class Base:
    first: torch.Tensor


@dataclasses.dataclass(slots=True)
class Derived(Base):
    second: torch.Tensor


def test_inherited_slots():
    result = treetrace.export(lambda x: Derived(x + 1, x + 2), (torch.ones(1),)).module()(torch.zeros(1))
    assert (result.first, result.second) == (1, 2)


def test_an_argument_that_a_program_cannot_take_is_named():
    with pytest.raises(treetrace.Unsupported, match="`settings` is a SimpleNamespace"):
        treetrace.export(lambda x, settings: x * settings.k, (torch.ones(1), types.SimpleNamespace(k=2)))


def test_warnings_and_log_lines_are_given_while_exporting(caplog):
    logger = logging.getLogger("chatty")

    def chatty(x):
        warnings.warn("this layer is old", FutureWarning)
        logger.warning("%d rows", len(x))
        if x.sum() > 100:
            logger.warning("large")
        return x + 1

    with pytest.warns(FutureWarning, match="is old") as said:
        program = treetrace.export(chatty, (torch.ones(2),), dynamic_shapes=({0: treetrace.Dim("n")},))
    logged = [record.getMessage() for record in caplog.records if record.name == "chatty"]
    assert logged == ["2 rows"] and said[0].filename == __file__
    assert program.module()(torch.zeros(3)).tolist() == [1] * 3


def test_torchs_dim_covers_one_or_says_that_it_does_not():
    example, shapes = (torch.ones(3),), ({0: torch.export.Dim("n")},)
    module = treetrace.export(
        lambda x: x + 1 if len(x) > 1 else x - 1, example, dynamic_shapes=shapes
    ).module()
    assert [module(torch.ones(n)).tolist() for n in (1, 2)] == [[0], [2, 2]]
    with pytest.warns(RuntimeWarning, match="does not take a size of 1"):
        treetrace.export(lambda x: x + 1 if len(x) > 1 else None, example, dynamic_shapes=shapes)
