"""What a compiler's branches and loops are given: views, and indices that only the running graph knows."""

import contextlib

import oracle
import pytest
import torch
import treetrace


def branch_on_a_tensor_and_its_view(x):
    whole = x + 1
    part = whole[:2]
    return whole.sum() * part if x[1] > 0 else part - whole.sum()


def loop_on_a_tensor_and_its_view(x):
    whole = x.abs() + 1
    part = whole[:2]
    total = part * 2
    while total.sum() < 50:
        total = total + whole.sum() * part
    return total


def view_leaves_a_loop_in_a_side(x):
    a, b = x + 1, x * 2
    if x[1] > 0:
        w = x.abs().sum()
        while w > 2:
            w, b = w / 3, a[:]
    return a * b


def index_by_a_tensor_without_axes(x):
    table = torch.outer(x, x)
    return torch.cat(table[x.argmax()].chunk(3)) + table[..., x.argmin()] + table[None, x.argmax(), 1:2]


def no_grad_in_one_side(x):
    a = x + 1
    if a.sum() > 1:
        with torch.no_grad():
            a = x * 2
    return a


def outcome(fn, values):
    x = torch.tensor(values, requires_grad=True)
    result = fn(x)
    if result.requires_grad:
        result.sum().backward()
    return result, x.grad


def check(fn, backend):
    traced = treetrace.trace(fn, backend=backend)
    for values in [1.0, 2.0, 0.5], [-1.0, -2.0, -0.25], [9.0, 3.0, 20.0]:
        oracle.assert_same(outcome(fn, values), outcome(traced, values))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "fn",
    [
        branch_on_a_tensor_and_its_view,
        loop_on_a_tensor_and_its_view,
        pytest.param(view_leaves_a_loop_in_a_side, marks=pytest.mark.slow),
        index_by_a_tensor_without_axes,
    ],
)
def test_matches_plain_python(fn, backend):
    # From 2.15, the backward of torch's `cond` cannot join a gradient that is expanded in one side.
    is_beyond_torch = oracle.TORCH >= (2, 15) and (fn, backend) == (
        loop_on_a_tensor_and_its_view,
        "aot_eager",
    )
    with contextlib.suppress(*[treetrace.Unsupported] * is_beyond_torch):
        check(fn, backend)


def test_a_gradient_that_only_some_paths_have_is_right_or_refused():
    with contextlib.suppress(treetrace.Unsupported):
        check(no_grad_in_one_side, "aot_eager")


def test_an_index_without_axes_gives_a_view_or_the_same_error():
    def scenario(wrap):
        @wrap
        def fn(x, index):
            x[index].add_(1)
            return x

        with pytest.raises(IndexError) as error:
            fn(torch.zeros(2, 2), torch.tensor(2))
        return fn(torch.zeros(2, 2), torch.tensor(-1)), str(error.value)

    oracle.check(scenario)


def test_an_index_without_axes_gathers_under_vmap():
    oracle.skip_on_old_torch("plain Python fails")

    def fn(rows, indices):
        return torch.vmap(lambda row, index: row[index])(rows, indices)

    oracle.check(lambda wrap: wrap(fn)(torch.eye(2), torch.tensor([1, 1])))


def test_the_graph_of_a_loop_that_grows_a_list_can_be_read():
    @treetrace.trace
    def halves(x):
        seen = []
        while x > 1:
            x = x / 2
            seen.append(x)
        return seen

    assert halves(torch.tensor(8.0)) == [4, 2, 1]
    assert ".append(" in halves.captures[0].graph_module.print_readable(print_output=False)
