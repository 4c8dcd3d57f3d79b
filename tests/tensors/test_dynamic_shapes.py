"""Dims, `dynamic_shapes`, suggested fixes, and sizes and numbers that become symbolic."""

import contextlib
from typing import Annotated

import pytest
import torch
import treetrace
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same
from tree_strategies import quick
from treetrace import ConstraintViolation, Dim, capture, trace

n, k = treetrace.dims("n", "k")


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


@pytest.mark.parametrize(
    "spec",
    [
        {"x": {0: n}},
        {"x": (n, None)},
        ([n, 3],),
        {"x": {-2: Dim.AUTO, 1: Dim.STATIC}},
        {"x": {0: Dim.DYNAMIC}},
        {"x": {0: torch.export.Dim("n")}},
        {"x": {0: 2 * n + 1}},
    ],
    ids=str,
)
def test_forms_of_a_spec(spec):
    fn = lambda x: x.sum(1) * x.shape[0]
    traced = trace(fn, dynamic=False, dynamic_shapes=spec)
    for size in 5, 7, 11:
        assert_same(fn(ramp(size, 3)), traced(ramp(size, 3)))
    assert len(traced.captures) == 1


@pytest.mark.parametrize(
    "spec, words",
    [
        ({"y": None}, "'y'"),
        ({"batch": {"b": None}}, r"batch\['b'\]"),
        ({"batch": {"a": [None, None]}}, r"batch\['a'\]"),
        ({"batch": {"a": [{1: n}]}}, r"batch\['a'\]\[0\].*axis 1"),
        ({"batch": {"a": [{0: Dim("n", max=3)}]}}, r"batch\['a'\]\[0\].* 4"),
    ],
)
def test_a_spec_that_does_not_fit_names_the_path(spec, words):
    with pytest.raises(ConstraintViolation, match=words):
        capture(lambda batch: batch["a"][0] + 1, ({"a": [ramp(4)]},), dynamic_shapes=spec)


def test_annotations_declare_and_a_spec_overrides():
    def fn(x: Annotated[torch.Tensor, n, 3]):
        return x + 1

    assert capture(fn, (ramp(2, 3),)).check(ramp(9, 3))
    assert not capture(fn, (ramp(2, 3),), dynamic_shapes={"x": None}).check(ramp(9, 3))


def test_the_range_is_the_contract():
    traced = trace(lambda x, y: x + y, dynamic_shapes=[{0: Dim("batch", min=1, max=8)}] * 2)
    for size in 1, 5, 8, 1:
        assert_same(2 * ramp(size, 2), traced(ramp(size, 2), ramp(size, 2)))
    assert len(traced.captures) == 1
    with pytest.raises(ConstraintViolation, match="`x` is 9.*batch"):
        traced(ramp(9, 2), ramp(9, 2))
    with pytest.raises(ConstraintViolation, match="batch"):
        traced(ramp(4, 2), ramp(1, 2))


def test_a_program_that_differs_at_one():
    fn = lambda x: x + 1 if x.shape[0] == 1 else x - 1
    traced = trace(fn, dynamic_shapes=({0: n},))
    for size in 4, 1, 6, 0:
        assert_same(fn(ramp(size)), traced(ramp(size)))
    with pytest.raises(ConstraintViolation, match="min=2"):
        capture(fn, (ramp(4),), dynamic_shapes=({0: n},))


@pytest.mark.parametrize(
    "fn, fix",
    [
        (lambda x, y: x if len(x) <= 16 else -x, 'n = Dim("n", max=16)'),
        (lambda x, y: torch.dot(x, y), "k = n|n = k"),
        (lambda x, y: x.view(2, 4), "n = 8"),
        (lambda x, y: x if len(x) % 4 == 0 else -x, "n = 4*_n"),
    ],
)
def test_suggested_fixes(fn, fix):
    args = ramp(8), ramp(8)
    with pytest.raises(ConstraintViolation) as caught:
        capture(fn, args, dynamic_shapes=({0: n}, {0: k}))
    assert any(line in str(caught.value) for line in fix.split("|")) and __file__ in str(caught.value)
    assert "k" in fix or "k =" not in caught.value.hint
    assert_same(fn(*args), capture(fn, args, dynamic_shapes=caught.value.dynamic_shapes).graph_module(*args))


STEPS = [
    "x[1:]",
    "x[:4]",
    "x[::2]",
    "x[: len(x) // 2]",
    "x + y",
    "torch.cat([x, y])",
    "x.repeat(2)",
    "x.view(-1, 2).sum(1)",
    "x * len(y)",
    "x + 1 if len(x) > 5 else x - 1",
    "x if len(x) % 3 else -x",
    "x if len(x) < len(y) else y",
    "torch.outer(x, y).flatten()",
    "x[None].squeeze().reshape(-1)",
    "torch.nn.functional.pad(x, (0, -len(x) % 4))",
    "x.split(4)[-1]",
    "x + torch.arange(len(x))",
]
sizes = st.tuples(st.integers(0, 12), st.integers(0, 12))


@settings(quick, max_examples=50)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=3),
    st.sampled_from([(8, 8), (4, 6), (12, 3), (6, 1), (1, 1)]),
    st.lists(sizes, min_size=4, max_size=4),
)
def test_random_shape_programs(steps, example, others):
    names = {"torch": torch}
    exec("def fn(x, y):\n" + "".join(f"    x = {step}\n" for step in steps) + "    return x, len(x)", names)
    fn, args = names["fn"], tuple(map(ramp, example))
    try:
        fn(*args)
    except RuntimeError:
        return
    try:
        made = capture(fn, args, dynamic_shapes=({0: n}, {0: k}))
    except ConstraintViolation as error:
        made = capture(fn, args, dynamic_shapes=error.dynamic_shapes)
    assert made.check(*args)
    for pair in example, *others, *[(size, example[1]) for size in range(13)], (4, 4), (1, 1):
        args = tuple(map(ramp, pair))
        if made.check(*args):
            assert_same(fn(*args), made.graph_module(*args))


@pytest.mark.parametrize("dynamic, count", [(None, 2), (True, 1), (False, 4)])
def test_sizes_and_numbers_that_change(dynamic, count):
    fn = lambda x, step, rate: (x * rate + step // 2, step % -3, round(rate))
    traced = trace(fn, dynamic=dynamic)
    for step in range(2, 6):
        assert_same(fn(ramp(step), step, step / 4), traced(ramp(step), step, step / 4))
    assert len(traced.captures) == count


def test_a_counter_on_a_module_settles():
    class Counting(torch.nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    traced = trace(Counting())
    assert [traced(torch.ones(())).item() for _ in range(9)] == list(range(1, 10))
    assert len(traced.captures) <= 3


def test_too_many_captures_names_the_value():
    traced = trace(lambda label: label.upper(), max_captures=2)
    assert (traced("a"), traced("b")) == ("A", "B")
    with pytest.raises(treetrace.TooManyCaptures, match="`label`"):
        traced("c")


def tiny(name):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.AutoConfig.for_model(name, intermediate_size=16, **sizes)
    torch.manual_seed(0)
    maker = transformers.AutoModel if name == "bert" else transformers.AutoModelForCausalLM
    return maker.from_config(config).eval()


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_one_capture_serves_a_transformer(name):
    model = tiny(name)
    axes = {0: Dim("batch", min=2), 1: Dim("length", min=2, max=512)}
    traced = trace(model, dynamic_shapes={"input_ids": axes})
    for shape in (3, 5), (2, 2), (4, 16), (8, 8):
        ids = torch.randint(50, shape)
        assert_same(model(input_ids=ids)[0], traced(input_ids=ids)[0])
    assert len(traced.captures) == 1


@torch.no_grad()
def test_greedy_decoding_with_a_growing_cache():
    def decode(model):
        ids, cache, tokens = torch.tensor([[1, 2, 3]]), None, []
        for _ in range(50):
            out = model(input_ids=ids, past_key_values=cache, use_cache=True)
            ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
            tokens.append(ids.item())
        return tokens

    model = tiny("llama")
    traced = trace(model)
    assert decode(traced) == decode(model)
    assert len(traced.captures) <= 3


def test_sizes_stay_symbolic_through_padding_comparing_and_indexing():
    def fn(x, y):
        x[:, x.shape[1] // 2] = 0
        return torch.nn.functional.pad(x, (0, 2)) if x.shape == y.shape else y

    traced = treetrace.trace(fn, dynamic=True)
    for shape in (3, 4), (5, 9), (2, 6):
        torch.testing.assert_close(*[f(torch.ones(shape), torch.ones(shape)) for f in (traced, fn)])
    assert len(traced.captures) == 1


def test_a_size_in_a_message_is_not_fixed():
    def fn(x):
        text = f"bad shape {x.shape}, {len(x):>3} rows, " + "%d" % len(x) + "{}".format(len(x))  # noqa: UP031, UP032
        if x.isnan().any():
            raise ValueError(text)
        return x + 1, text

    traced = treetrace.trace(fn, dynamic=True)
    for size in 2, 5, 30:
        assert traced(torch.ones(size))[1] == fn(torch.ones(size))[1]
    assert len(traced.captures) == 1
    with pytest.raises(ValueError, match=r"Size\(\[7\]\),   7 rows, 77"):
        traced(torch.full((7,), torch.nan))


def test_text_that_is_looked_at_fixes_its_size():
    traced = treetrace.trace(lambda x: x * len(f"{len(x)}!"), dynamic=True)
    assert [traced(torch.ones(size))[0].item() for size in (9, 10, 100)] == [2, 3, 4]


@pytest.mark.parametrize("name", ["float64", "float32", "int64"])
def test_numpys_scalars_become_symbolic(name):
    import numpy

    def fn(x, scale):
        return x * scale + float(scale), x * (1 - scale / 2) if name == "float64" else None

    traced, x = treetrace.trace(fn), torch.ones(2)
    for value in map(getattr(numpy, name), range(3, 9)):
        torch.testing.assert_close(traced(x, value), fn(x, value))
    assert len(traced.captures) == 2
    made = treetrace.trace(lambda scale: torch.tensor([scale]), dynamic=True)(value)
    torch.testing.assert_close(made, torch.tensor([value]))


VIEWS = [
    "-1",
    "n, -1",
    "-1, 2",
    "k, n, 6",
    "n * k, 1, 2, 3",
    "1, -1, 3, k",
    "-1, 4",
    "n, 5",
    "-1, -1",
    "-n, -k, 6",
]


@pytest.mark.parametrize("shape", VIEWS)
def test_a_view_of_symbolic_sizes(shape):
    names = {}
    exec(
        f"def fn(x):\n n, k = x.shape[:2]\n y = x.view({shape})\n y[0] += 1\n return y, y.shape, y.stride()",
        names,
    )

    def outcome(run, *sizes):
        x = torch.arange(sizes[0] * sizes[1] * 6.0).view(*sizes, 6).clone()
        try:
            return run(x), x
        except RuntimeError:
            return None

    traced = treetrace.trace(names["fn"], dynamic=True)
    for sizes in (2, 4), (3, 5), (4, 3), (1, 2), (0, 2):
        with contextlib.suppress(IndexError):
            assert_same(outcome(names["fn"], *sizes), outcome(traced, *sizes))
