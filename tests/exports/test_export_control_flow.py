"""Exported branches and loops that write, grow, or depend on sizes."""

import oracle
import pytest
import torch
import treetrace
from exporting import check, check_function, count
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from treetrace import Dim

COND, LOOP = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
T = torch.tensor


def rows(*lengths):
    return [(torch.randn(n, 3),) for n in lengths]


def on_sizes(fn, calls, low=1, **options):
    return check_function(fn, calls, ({0: Dim("n", min=low, max=64)},), branch_on_sizes=True, **options)


def by_length(x):
    if len(x) == 1:
        return x.sum(0) * 2
    return x[:4].mean(0) if len(x) > 4 else x.amax(0)


@pytest.mark.parametrize("example", [1, 3, 9])
def test_a_test_of_a_size_is_a_cond(example):
    assert count(on_sizes(by_length, rows(example, 1, 2, 4, 5, 64), decompose=example == 9), COND) == 2


def test_without_the_option_it_is_a_violation():
    with pytest.raises(treetrace.ConstraintViolation, match="Suggested fix"):
        treetrace.export(by_length, rows(9)[0], dynamic_shapes=({0: Dim("n", min=1, max=64)},))


def test_a_test_that_the_range_decides_is_no_cond():
    assert count(on_sizes(lambda x: x + 1 if 0 < len(x) <= 64 else x, rows(3, 1)), COND) == 0


def test_a_size_of_zero_needs_its_declaration():
    def fn(x):
        return x.sum(0) if len(x) else torch.ones(3)

    on_sizes(fn, rows(3, 0, 1), low=0)
    with pytest.raises(RuntimeError, match="must satisfy"):
        on_sizes(fn, rows(3)).module()(torch.ones(0, 3))


def test_padding_that_is_needed_only_sometimes():
    def fn(x):
        extra = -len(x) % 4
        return (functional.pad(x, (0, 0, 0, extra)) if extra else x).reshape(-1, 4, 3).cumsum(1)

    on_sizes(fn, rows(10, 8, 3, 21), low=2, decompose=False)


def test_a_size_that_is_one_in_a_side_is_not_squeezed_wrongly():
    with pytest.raises(treetrace.Unsupported, match="squeeze"):
        on_sizes(lambda x: x.squeeze(0) if len(x) == 1 else x[0], rows(3, 1))


def test_a_loop_over_a_size():
    def fn(x):
        total = torch.zeros(3)
        for row in x:
            total = total * 0.5 + row
        return total

    assert count(on_sizes(fn, rows(4, 1, 2, 11)), LOOP) == 1


def test_a_list_grows_in_a_loop():
    def fn(x):
        states, state = [], x[0]
        for step in range(len(x)):
            state = (state + x[step]).tanh()
            states.append(state)
        return torch.stack(states, 1) * len(states)

    on_sizes(fn, rows(4, 1, 2, 7), decompose=False)


def test_a_list_grows_in_a_loop_on_data():
    def fn(n):
        parts = [torch.zeros(1)]
        while n > 0:
            parts.append(torch.ones(n.item()) * n)
            n = n - 1
        return torch.cat(parts)

    check_function(fn, [(T(n),) for n in (3, 0, 1, 5)], decompose=False)


def test_a_list_whose_item_is_written_later_is_refused():
    def fn(x):
        states, state = [], x[0].clone()
        for row in x:
            states.append(state)
            state += row
        return torch.stack(states)

    with pytest.raises(treetrace.Unsupported):
        on_sizes(fn, rows(4, 2))


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("after", torch.eye(6).roll(1, 1))

    def forward(self, ids, most):
        for _ in range(most):
            best = self.after[ids[-1:]].argmax(-1)
            ids = torch.cat([ids, best])
            if best == 5:
                break
        return ids


def test_decoding_grows_a_tensor_and_stops():
    calls = [
        (T(ids), most)
        for ids, most in (([0, 2], 6), ([1, 1, 4], 6), ([3, 3, 0], 3), ([3, 0], 9), ([0, 0], 1))
    ]
    shapes = {0: Dim("n", min=2, max=64)}, Dim.DYNAMIC(min=1)
    assert count(check(Speller, calls, shapes, branch_on_sizes=True), LOOP) == 1
    check(Speller, calls[:2], (shapes[0], None), decompose=False)


def test_growth_without_a_bound_is_refused_with_advice():
    def fn(x):
        while x.sum() < 9:
            x = torch.cat([x, x[-1:] + 1])
        return x

    with pytest.raises(treetrace.Unsupported, match="limit the rounds"):
        treetrace.export(fn, (torch.ones(2),))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(3))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        if x.sum() > 0:
            self.keys[1:].copy_(x[1:])
            if x[0] > 0:
                self.total = self.total + x
        return x * self.keys + self.total


def test_buffers_are_written_under_a_branch():
    check(Stateful, [(T(x),) for x in ([1.0, 2, 3], [-1.0, 0, 0], [-1.0, 5, 2], [2.0, 1, 1], [0.0, 0, -1])])


def test_a_write_in_a_loop_keeps_its_gradient():
    def fn(x, chosen):
        out = torch.zeros(4, 3)
        for place in chosen.nonzero()[:, 0]:
            out.index_add_(0, place[None], x[place][None] ** 2)
        return out

    x = torch.randn(4, 3, requires_grad=True)
    module = treetrace.export(fn, (x, T([1, 0, 1, 1]))).module()
    for chosen in T([1, 1, 0, 1]), T([0, 1, 0, 0]):
        got, want = module(x, chosen), fn(x, chosen)
        torch.testing.assert_close(got, want)
        assert got.requires_grad


def test_a_write_beside_a_view_of_the_same_tensor_is_refused():
    def fn(x):
        y = x.clone()
        head = y[:1]
        if x.sum() > 0:
            y.add_(1)
            x = x + head
        return x

    with pytest.raises(treetrace.Unsupported):
        treetrace.export(fn, (torch.ones(2),))


def test_nested_branches_of_different_sizes():
    def fn(x):
        if x.sum() > 0:
            return (x[:2, :2] if x[0, 0] > 0 else torch.cat([x, x])) * 2
        return (x[1:] if x[0, 1] > 0 else x) * 3

    torch.manual_seed(0)
    check_function(fn, rows(*[5] * 10))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, proj_size=2),
        lambda: nn.GRU(3, 2, bidirectional=True, bias=False),
        lambda: nn.RNN(3, 2, num_layers=2, nonlinearity="relu"),
    ],
)
def test_recurrent_layers_take_any_length(make):
    calls, layer = [(torch.randn(n, 4, 3),) for n in (6, 2, 9)], make()
    with torch.no_grad():
        check(make, calls, ({0: Dim("n", min=2, max=64)},), decompose=type(layer) is nn.LSTM)
    traced = treetrace.trace(layer, dynamic=True)
    for (x,) in calls:
        torch.testing.assert_close(traced(x), layer(x))
    assert len(traced.captures) == 1


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader = nn.LSTM(3, 2, bidirectional=True)

    def forward(self, words, counts):
        states, last = self.reader(rnn.pack_padded_sequence(words, counts, True, enforce_sorted=False))
        return *rnn.pad_packed_sequence(states, True, -1.0), *last


def test_packed_sequences():
    calls = [(torch.randn(3, 4, 3), T(counts)) for counts in ([4, 1, 2], [2, 3, 3], [1, 1, 1])]
    with torch.no_grad():
        check(Tagger, calls, decompose=False)
    model = Tagger()
    traced = treetrace.trace(model)
    for call in calls:
        got, want = traced(*call), model(*call)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(
            *[torch.autograd.grad(r[0].sum(), model.reader.weight_hh_l0) for r in (got, want)]
        )
    assert len(traced.captures) == 1
    with pytest.raises(RuntimeError, match="greater than 0"):
        traced(calls[0][0], T([2, 0, 1]))


def writes_what_was_passed_on(x):
    y = x * 1
    z = y if x.sum() > 0 else x * 3
    y.mul_(2)
    return z * 1


def writes_what_was_appended(x):
    items, item, total = [], x * 1, x.sum()
    while total < 30:
        items.append(item)
        total = total * 2
    item.add_(1)
    return torch.stack(items)


def writes_a_tensor_with_gaps(x):
    y = torch.cat([x, x])[::2]
    if x.sum() > 0:
        y.contiguous().add_(1)
        y.mul_(2)
    return y * 1


@pytest.mark.parametrize(
    "fn", [writes_what_was_passed_on, writes_what_was_appended, writes_a_tensor_with_gaps]
)
def test_a_write_that_a_copy_would_hide_is_refused(fn):
    with pytest.raises(treetrace.Unsupported):
        treetrace.export(fn, (T([1.0, 2.0]),))


def test_a_compiler_does_not_miss_a_write_to_what_was_passed_on():
    fn, x = writes_what_was_passed_on, T([1.0, 2.0])
    assert torch.equal(treetrace.compile(fn, backend="aot_eager")(x), fn(x))


def test_what_one_side_knows_stays_there():
    oracle.skip_on_old_torch("a slice guards on the sign of its bound")

    def fn(x):
        n = len(x)
        return (x[n - 4 :].sum() if n > 4 else x.sum()) + len(x[n - 4 :])

    on_sizes(fn, rows(6, 1, 2, 3), decompose=False)


def test_a_row_is_written_in_each_round():
    def fn(x):
        out = torch.zeros_like(x)
        for row in range(len(x)):
            out[row] = x[row] + row
        return out

    with torch.no_grad():
        on_sizes(fn, rows(4, 1, 6))


def test_stacking_nothing_fails():
    def fn(n):
        parts = []
        while n > 0:
            parts.append(n * 2)
            n = n - 1
        return torch.stack(parts)

    with pytest.raises(RuntimeError, match="non-empty"):
        check_function(fn, [(T(2),), (T(1),)], decompose=False).module()(T(0))


def test_a_recurrent_output_keeps_its_layout():
    layer = nn.GRU(3, 2, batch_first=True)

    def fn(x):
        output = layer(x)[0]
        output.contiguous().add_(1)
        return output

    with torch.no_grad():
        check_function(
            fn, [(torch.randn(2, n, 3),) for n in (4, 3)], ({1: Dim("n", min=2)},), decompose=False
        )


@pytest.mark.parametrize("region", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_nested_branches_in_and_beside_a_region(region):
    def nested(x):
        if x.sum() > 0:
            if x[0] > 1:
                x = x + 1
        return x * 2

    def fn(x):
        y = nested(x)
        with torch.enable_grad(), torch.no_grad(), region():
            y = nested(y - 1)
        return nested(y)

    program = treetrace.export(fn, (torch.ones(2),)).module()
    for value in -1.0, 0.5, 2.0:
        torch.testing.assert_close(program(torch.full((2,), value)), fn(torch.full((2,), value)))


def halved(x):
    while x.sum() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize("inner", [lambda x: x * 2 if x.sum() > 0 else x * 3, halved])
def test_a_region_without_gradients_that_holds_a_body_is_kept(inner, tmp_path):
    def fn(x, weight):
        with torch.no_grad():
            target, other = x * weight, inner(x)
        return target * weight + other

    args = torch.ones(2), torch.full((2,), 3.0, requires_grad=True)
    program = treetrace.export(fn, args)
    torch.export.save(program, tmp_path / "program.pt2")
    for run in program.module(), torch.export.load(tmp_path / "program.pt2").module():
        torch.testing.assert_close(*[torch.autograd.grad(f(*args).sum(), args[1]) for f in (run, fn)])
    torch.testing.assert_close(program.run_decompositions().module()(*args), fn(*args))


def following(ids):
    return torch.cat([ids, (ids[-1:] * 3 + 1) % 11])


def up_to_a_length(ids):
    while ids[-1] != 0 and len(ids) < 12:
        ids = following(ids)
    return ids


def length_first(ids):
    limit = len(ids) + 3
    while limit >= len(ids) and ids[-1] != 0:
        ids = following(following(ids))
    return ids


def up_to_a_count(ids):
    count = 0
    while ids[-1] != 0:
        ids, count = following(ids), count + 1
        if count >= 6:
            break
    return ids


@pytest.mark.parametrize("fn", [up_to_a_length, length_first, up_to_a_count])
def test_a_while_loop_grows_a_tensor_within_its_limit(fn):
    calls = [(T(ids),) for ids in ([4, 2], [1, 1, 5], [9, 7], [3, 0], [5] * 8)]
    check_function(fn, calls, ({0: Dim("prompt", min=2, max=8)},))


def test_a_limit_that_only_some_rounds_meet_is_no_bound():
    def fn(ids):
        while ids[-1] == 5 or len(ids) < 12:
            ids = following(ids)
        return ids

    with pytest.raises(treetrace.BranchMismatch, match="limit the rounds or the length"):
        treetrace.export(fn, (T([4, 5]),))


class Rescaled(nn.Module):
    def __init__(self, reads_first=False, persistent=False):
        super().__init__()
        self.usual, self.reads_first, self.persistent = T([1.0, 0.5]), reads_first, persistent
        self.register_buffer("steps", self.usual, persistent=persistent)

    def forward(self, places):
        places = places + self.steps[0] if self.reads_first else places
        if places.max() > 6:
            self.register_buffer("steps", self.usual / 2, persistent=self.persistent)
        else:
            self.steps = self.usual
        return (places[:, None] * self.steps).sin()


def test_a_scratch_buffer_is_registered_again_in_a_branch():
    check(Rescaled, [(torch.arange(n),) for n in (3, 10, 5)], ({0: Dim.DYNAMIC},))


@pytest.mark.parametrize("option", ["reads_first", "persistent"])
def test_a_buffer_whose_old_value_shows_is_no_scratch(option):
    with pytest.raises(treetrace.SideEffect, match="steps"):
        treetrace.export(Rescaled(**{option: True}), (torch.arange(3),))


@pytest.mark.parametrize("options", [{"batch_first": True}, {"padding_value": -1.0, "padding_side": "left"}])
def test_rows_are_split_by_lengths_and_padded(options):
    if "padding_side" in options:
        oracle.skip_on_old_torch("a copy into a slice with a run-time start cannot be decomposed")

    def fn(x, lengths):
        return rnn.pad_sequence(x.tensor_split(lengths.cumsum(0)[:-1]), **options)

    check_function(fn, [(torch.randn(9, 2), T(lengths)) for lengths in ([2, 4, 3], [6, 1, 2], [0, 9, 0])])


def test_forces_for_one_edge():
    radial = nn.Sequential(nn.Linear(1, 4), nn.SiLU(), nn.Linear(4, 1))

    def forces(positions, edges):
        positions = positions.detach().requires_grad_()
        lengths = (positions[edges[0]] - positions[edges[1]]).norm(dim=1, keepdim=True)
        return torch.autograd.grad(radial(lengths).sum(), positions)[0]

    calls = [(torch.randn(n, 3), torch.triu_indices(n, n, 1)) for n in (5, 2, 9)]
    check_function(forces, calls, ({0: Dim("atoms", min=2)}, {1: Dim("edges", min=1)}))


@pytest.mark.parametrize(
    "words",
    [
        lambda x: f"{x.sum()} in {len(x)} rows",
        lambda x: f"{len(x)} rows",
        lambda x: f"{x.shape} rows",
        lambda x: f"{tuple(x.shape)} or {[*x.size()]} rows",
        lambda x: "%d rows of %s" % (len(x), x.shape),  # noqa: UP031
        lambda x: "{} rows".format(x.shape),  # noqa: UP032
    ],
)
def test_a_size_in_the_words_of_an_error_stays_dynamic(words):
    def fn(x):
        if x.sum() > 1000:
            raise ValueError(words(x))
        return x * 2

    module = check_function(fn, rows(3, 5), ({0: Dim.DYNAMIC},)).module()
    with pytest.raises(RuntimeError, match="ValueError") as caught:
        module(torch.full((7, 3), 99.0))
    assert "3 rows" not in str(caught.value)


def test_a_prompt_may_be_past_the_limit_of_its_loop():
    calls = [(T(ids),) for ids in ([4, 2], [5] * 11, [1] * 12, [1] * 20, [3, 0], [1])]
    on_sizes(up_to_a_length, calls)
