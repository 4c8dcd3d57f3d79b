"""The built-in higher-order ops, and the stateless `capture` that they use outside a trace."""

import inspect
from types import SimpleNamespace

import oracle
import pytest
import torch
import torch.nn.functional as F
import treetrace
from torch import nn
from torch._higher_order_ops import map as torch_map
from torch._higher_order_ops import scan as torch_scan
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from treetrace import pytree

HIGHER = torch.ops.higher_order


def plain_while_loop(test, body, carries):
    while test(*carries):
        carries = body(*carries)
    return tuple(carries)


def plain_scan(step, carry, xs, *, dim=0, reverse=False):
    ys, order = {}, range(pytree.tree_leaves(xs)[0].shape[dim])
    for index in reversed(order) if reverse else order:
        carry, ys[index] = step(carry, pytree.tree_map(lambda x: x.select(dim, index), xs))
    return carry, pytree.tree_map(lambda *y: torch.stack(y, dim), *[ys[index] for index in order])


PLAIN = SimpleNamespace(
    cond=lambda pred, true, false, operands=(): (true if pred else false)(*operands),
    while_loop=plain_while_loop,
    scan=plain_scan,
    map=lambda f, xs, *args: plain_scan(lambda _, x: (None, f(x, *args)), None, xs)[1],
)
TORCH = SimpleNamespace(cond=torch.cond, while_loop=torch.while_loop, scan=torch_scan, map=torch_map)
LAYER = nn.Linear(2, 2).requires_grad_(False)


def inputs(scale=1.0, rows=3):
    x = torch.arange(1.0, 2 * rows + 1).reshape(rows, 2) * scale
    return x.requires_grad_(), torch.tensor([1.5, 2.0], requires_grad=True)


def outcome(fn, *first, scale=1.0, rows=3):
    torch.manual_seed(0)
    x, w = inputs(scale, rows)
    result = fn(*first, x, w)
    learning = [leaf for leaf in pytree.tree_leaves(result) if getattr(leaf, "requires_grad", False)]
    if learning and torch.is_grad_enabled():
        sum(leaf.sin().sum() for leaf in learning).backward()
    return result, x.grad, w.grad


def cond(ops, x, w):
    return ops.cond(x.sum() > 0, lambda x: x * w, lambda x: x.cos() + w, (x,))


def cond_of_pytrees(ops, x, w):
    def swap(tree):
        return {"a": tree["b"][0].sin(), "b": [tree["a"] * 2]}

    return ops.cond(x.sum() > 0, lambda tree: tree, swap, ({"a": x, "b": [x * w]},))


def cond_of_a_module(ops, x, w):
    return ops.cond(x.sum() > 0, LAYER, torch.tanh, (x * w,))


def nested_conds(ops, x, w):
    rows = x.shape[0]
    return ops.cond(
        x.sum() > 0, lambda: ops.cond(x.max() > 1, lambda: x * w * rows, lambda: x + w), lambda: x - w
    )


def cond_on_a_bool(ops, x, w):
    return ops.cond(x.ndim == 2, lambda x: x * w, lambda x: x - w, [x])


def while_loop(ops, x, w):
    return ops.while_loop(lambda x: x.sum() > 2, lambda x: (x / w,), (x * w,))


def while_loop_with_an_int(ops, x, w):
    return ops.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin() * w + i), (0, x))


def while_loop_of_pytrees(ops, x, w):
    def body(i, state):
        return i + 1, {"power": state["power"] * w, "x": state["x"]}

    return ops.while_loop(lambda i, _: i < 3, body, (torch.tensor(0), {"power": torch.ones(2), "x": x * w}))


def scan(ops, x, w):
    if oracle.TORCH < (2, 13):  # Its `scan` loses the gradient of a carry that starts without one.
        return ops.scan(lambda carry, row: (carry * w + row, carry.sin()), w * 0 + 1, x)
    return ops.scan(lambda carry, row: (carry * w + row, carry.sin()), torch.ones(2), x)


def scan_backwards_along_columns(ops, x, w):
    def step(carry, pair):
        return carry * w[0] + pair[0], {"y": carry * pair[1]}

    carry, ys = ops.scan(step, x[:, 0], (x, x.cos()), dim=1, reverse=True)
    is_in_front = ops is TORCH and oracle.TORCH < (2, 13)  # As torch's own leaves it there.
    return carry, {"y": ys["y"].t()} if is_in_front else ys


def map_rows(ops, x, w):
    return ops.map(lambda row, w: {"y": row["x"] * w, "sum": row["x"].sum()}, {"x": x}, w)


def map_with_a_cond(ops, x, w):
    return ops.map(lambda row: ops.cond(row.sum() > 4, lambda: row * w, lambda: row - w), x)


PROGRAMS = [cond, cond_of_pytrees, cond_of_a_module, nested_conds, cond_on_a_bool, while_loop]
PROGRAMS += [while_loop_with_an_int, while_loop_of_pytrees, scan, scan_backwards_along_columns]
PROGRAMS += [map_rows, map_with_a_cond]
SCALES = 1.0, -1.0, 0.1


@pytest.mark.parametrize("ops", [treetrace, TORCH], ids=["ours", "torch"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_traced(program, ops):
    traced = treetrace.trace(program)
    for scale in SCALES:
        assert_close(outcome(traced, ops, scale=scale), outcome(program, PLAIN, scale=scale))
    assert len(traced.captures) == 1


@pytest.mark.parametrize("program", PROGRAMS)
def test_outside_a_trace(program):
    for scale in SCALES:
        assert_close(outcome(program, treetrace, scale=scale), outcome(program, PLAIN, scale=scale))


@pytest.mark.parametrize(
    "program", [program for program in PROGRAMS if program is not while_loop_with_an_int]
)
def test_aot_eager(program):
    traced = treetrace.trace(program, backend="aot_eager")
    ops = (
        TORCH if PROGRAMS.index(program) % 2 else treetrace
    )  # Both give the same nodes, and compiling is slow.
    for scale in SCALES:
        assert_close(outcome(traced, ops, scale=scale), outcome(program, PLAIN, scale=scale))


@pytest.mark.parametrize("learns", [True, False])
def test_a_compiler_carries_an_int(learns):
    traced = treetrace.trace(while_loop_with_an_int, backend="aot_eager")
    with torch.set_grad_enabled(learns):
        assert_close(outcome(traced, treetrace), outcome(while_loop_with_an_int, PLAIN))


def test_a_loop_that_makes_no_round_gives_its_body_no_gradient():
    def program(ops, x, w):
        return ops.while_loop(lambda x: x.sum() > 2, lambda x: (x / w,), (x,))

    assert outcome(treetrace.trace(program), treetrace, scale=-1.0)[2] is None
    compiled = treetrace.trace(program, backend="aot_eager")
    assert_close(outcome(compiled, treetrace), outcome(program, PLAIN))
    assert outcome(compiled, treetrace, scale=-1.0)[2] is None


@pytest.mark.parametrize("program", [nested_conds, while_loop, scan, map_rows])
def test_symbolic_sizes_are_lifted(program):
    traced = treetrace.trace(
        program, dynamic_shapes={"ops": None, "x": {0: treetrace.Dim("rows")}, "w": None}
    )
    for rows in 3, 5:
        assert_close(outcome(traced, treetrace, rows=rows), outcome(program, PLAIN, rows=rows))
    assert len(traced.captures) == 1


@pytest.mark.parametrize("ops", [treetrace, TORCH], ids=["ours", "torch"])
@pytest.mark.parametrize(
    "program, target",
    [(cond, HIGHER.cond), (while_loop, HIGHER.while_loop), (scan, HIGHER.scan), (map_rows, HIGHER.map_impl)],
)
def test_each_is_one_of_torchs_nodes(program, target, ops):
    args = [tensor.detach() for tensor in inputs()]
    module = treetrace.capture(lambda x, w: program(ops, x, w), args).graph_module
    assert len(module.graph.find_nodes(op="call_function", target=target)) == 1
    assert_close(module(*args), program(PLAIN, *args))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_torch_cond_gives_zeros_to_the_side_not_taken(backend):
    def one_sided(ops, x, w):
        return ops.cond(x.sum() < 0, lambda: x * w, lambda: x * 2)

    assert_close(outcome(treetrace.trace(one_sided, backend=backend), TORCH)[2], torch.zeros(2))
    assert outcome(treetrace.trace(one_sided), treetrace)[2] is None


@pytest.mark.parametrize("wrap", [treetrace.trace, lambda fn: fn], ids=["inside", "outside"])
class TestRefusals:
    @pytest.mark.parametrize(
        "other, words",
        [
            (lambda x: {"y": [x.long()]}, ["result['y'][0]", "float32[2]", "int64[2]"]),
            (lambda x: {"y": [x.sum()]}, ["result['y'][0]", "float32[2]", "float32[]"]),
            (lambda x: {"y": (x,)}, ["['y']", "list", "tuple"]),
        ],
    )
    def test_branches_that_disagree(self, wrap, other, words):
        with pytest.raises(treetrace.BranchMismatch) as refusal:
            wrap(lambda x: treetrace.cond(x.sum() > 0, lambda x: {"y": [x]}, other, (x,)))(torch.ones(2))
        assert [word for word in words if word not in str(refusal.value)] == []

    @pytest.mark.parametrize(
        "use",
        [
            lambda body, x: treetrace.cond(x.sum() > 0, torch.sin, body, (x,)),
            lambda body, x: treetrace.while_loop(lambda x: x.sum() < 0, body, (x,)),
            lambda body, x: treetrace.scan(lambda carry, row: (body(carry), row), x, x),
            lambda body, x: treetrace.map(body, x),
        ],
        ids=["cond", "while_loop", "scan", "map"],
    )
    def test_a_write_to_outer_state_with_its_line(self, wrap, use):
        log = []

        def logging(x):
            log.append(1)
            return x + 1

        with pytest.raises(treetrace.SideEffect, match=r"log\.append\(1\)"):
            wrap(use)(logging, torch.ones(2))
        assert log == []

    def test_a_carry_that_grows(self, wrap):
        with pytest.raises(treetrace.BranchMismatch, match=r"float32\[2\] and float32\[4\]"):
            wrap(lambda x: treetrace.while_loop(lambda x: x.sum() < 9, lambda x: x.repeat(2), (x,)))(
                torch.ones(2)
            )

    def test_rows_of_different_lengths(self, wrap):
        with pytest.raises(RuntimeError, match="one size"):
            wrap(lambda x: treetrace.map(lambda pair: pair[0] + pair[1], (x, x[1:])))(torch.ones(3))

    def test_a_predicate_with_several_elements(self, wrap):
        with pytest.raises(RuntimeError, match="one element"):
            wrap(lambda x: treetrace.cond(x > 0, torch.sin, torch.cos, (x,)))(torch.ones(2))


@pytest.mark.parametrize("wrap", [treetrace.trace, lambda fn: fn], ids=["inside", "outside"])
def test_containers_are_rebuilt(wrap):
    def step(state, row):
        state["sum"] = state["sum"] + row
        return state, row

    def program(x):
        state = {"sum": x[0]}
        chosen = treetrace.cond(x.sum() > 0, lambda: state, lambda: state)
        return treetrace.scan(step, state, x)[0]["sum"].item(), state["sum"].item(), chosen is state

    assert wrap(program)(torch.ones(3)) == (4, 1, False)


def test_an_inspection_outside_a_trace_is_cached_by_guards():
    class Counter:
        count = 0

        @treetrace.hookimpl
        def treetrace_captured(self, capture):
            self.count += 1

    settings, log = {"log": False}, []
    branch = treetrace.trace(lambda x: x.sin())

    def other(x):
        if settings["log"]:
            log.append(1)
        return x.cos()

    counter = treetrace.register_plugin(Counter())
    try:
        for _ in range(3):
            treetrace.cond(torch.tensor(True), other, other, (torch.ones(2),))
        assert counter.count == 1
        settings["log"] = True
        with pytest.raises(treetrace.SideEffect):
            treetrace.cond(torch.tensor(True), torch.sin, other, (torch.ones(2),))
        treetrace.cond(torch.tensor(True), torch.sin, branch, (torch.ones(2),))
        assert not branch.captures
    finally:
        treetrace.unregister_plugin(counter)


def test_source_fn_stack():
    def program(x):
        def inner(x):
            return torch.cond(x.max() > 1, lambda x: x.sin(), lambda x: x.cos(), (x,))

        return torch.cond(x.sum() > 0, inner, lambda x: x + 1, (x,))

    module = treetrace.capture(program, (torch.ones(2),)).graph_module
    calls = [node for part in module.modules() for node in part.graph.nodes if node.op.startswith("call")]
    stacks = [[target for _, target in node.meta["source_fn_stack"]] for node in calls]
    assert [stack[-1] for stack in stacks] == [node.target for node in calls]
    assert (
        [HIGHER.cond] in stacks
        and [HIGHER.cond] * 2 in stacks
        and [HIGHER.cond, HIGHER.cond, "sin"] in stacks
    )


def block(x, w):
    return F.dropout((x * w).sin(), 0.5).exp()


@pytest.mark.parametrize("backend, reentrant", [("eager", False), ("eager", True), ("aot_eager", False)])
def test_checkpoint_recomputes_with_the_same_dropout(backend, reentrant):
    def program(x, w):
        return checkpoint(block, x, w, use_reentrant=reentrant) + x

    traced = treetrace.trace(program, backend=backend)
    assert_close(outcome(traced), outcome(lambda x, w: block(x, w) + x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        traced(*inputs()).sum().backward()
    assert [event.name for event in profile.events()].count("aten::sin") == 2


def test_checkpoint_lifts_parameters_and_takes_pytrees():
    def program(x, w):
        return checkpoint(
            lambda tree, k: {"y": tree["x"] * w * k, "k": k}, {"x": x}, k=2, use_reentrant=False
        )

    assert_close(outcome(treetrace.trace(program)), outcome(program))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_checkpoint_keeps_identities(backend):
    def program(x, w):
        def body(a, b, box):
            y = a * w
            return y, y, a, box, a is b

        box = [w]
        y, again, a, same_box, same = checkpoint(body, x, x, box, use_reentrant=False)
        return y, y is again, a is x, same_box is box, same

    assert_close(outcome(treetrace.trace(program, backend=backend)), outcome(program))


@pytest.mark.parametrize(
    "body, reentrant, reason",
    [(lambda x, box: box.append(x), False, "changes a list"), (lambda x, box: [x * 2], True, "containers")],
)
def test_what_checkpoint_refuses(body, reentrant, reason):
    with pytest.raises(treetrace.Unsupported, match=reason):
        outcome(treetrace.trace(lambda x, w: checkpoint(body, x, [], use_reentrant=reentrant)))


class Surprising(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x, w, factor):
        ctx.save_for_backward(x, w)
        ctx.factor = factor
        return x.round() * w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient * w * ctx.factor, (gradient * x).sum(0) if ctx.needs_input_grad[1] else None, None


class Sorted(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return tuple(x.sort(0, descending=True))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx, gradient, _):
        return 7 * torch.zeros_like(gradient).scatter(0, ctx.saved_tensors[0], gradient)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 5 * gradient


FUNCTIONS = {
    "saved": lambda x, w: Surprising.apply(x, w, 3),
    "partly_needed": lambda x, w: Surprising.apply(x, w.detach(), 3),
    "setup_context": lambda x, w: Sorted.apply(x * w),
    "identity": lambda x, w: Reversed.apply(x) * w,
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_autograd_function_keeps_its_backward(name, backend):
    traced = treetrace.trace(FUNCTIONS[name], backend=backend)
    assert_close(outcome(traced), outcome(FUNCTIONS[name]))
    with torch.no_grad():
        assert_close(traced(*inputs()), FUNCTIONS[name](*inputs()))


def test_an_autograd_function_that_writes_its_input():
    def program(x, w):
        y = x * w
        return Doubled.apply(y) is y, y

    assert_close(outcome(treetrace.trace(program)), outcome(program))
    assert_close(outcome(treetrace.trace(program, backend="aot_eager")), outcome(program))


def test_an_autograd_function_in_a_loop_whose_carry_gains_a_gradient():
    oracle.skip_on_old_torch("`scan` loses that gradient")

    def program(ops, x, w):
        return ops.scan(lambda carry, row: (Reversed.apply(carry) * w + row, row * 2), torch.ones(2), x)

    assert_close(outcome(treetrace.trace(program), treetrace), outcome(program, PLAIN))


def test_backward_gets_the_very_objects_that_were_put_on_ctx():
    class Recording(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, log):
            ctx.log = log
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.log.append(gradient.shape)
            return gradient, None

    traced = treetrace.trace(lambda log, x, w: Recording.apply(x, log))
    for log in [], []:
        outcome(traced, log)
        assert log == [(3, 2)]
    with pytest.raises(treetrace.Unsupported, match="copy of a list"):
        outcome(treetrace.trace(lambda x, w: Recording.apply(x, [])))


def test_a_standalone_graph_cannot_hold_a_backward():
    with pytest.raises(treetrace.Unsupported, match="own backward"):
        treetrace.capture(FUNCTIONS["saved"], inputs())


VMAPS = {
    "closure": lambda x, w: torch.vmap(lambda row: row.dot(w))(x),
    "axes": lambda x, w: torch.vmap(torch.mul, in_dims=(1, 0), out_dims=1)(x, w),
    "unmapped": lambda x, w: torch.vmap(lambda row, w: {"y": row * w}, in_dims=(0, None))(x, w),
    "nested": lambda x, w: torch.vmap(torch.vmap(lambda element: element * w))(x),
    "random": lambda x, w: torch.vmap(lambda row: row * torch.rand(2) * w, randomness="different")(x),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", VMAPS)
def test_vmap(name, backend):
    assert_close(outcome(treetrace.trace(VMAPS[name], backend=backend)), outcome(VMAPS[name]))


@pytest.mark.parametrize(
    "body",
    [
        Reversed.apply,
        lambda row: torch.cond(row[0] > 1, torch.sin, torch.cos, (row,)),
    ],
)
def test_what_vmap_refuses(body):
    with pytest.raises(treetrace.Unsupported):
        outcome(treetrace.trace(lambda x, w: torch.vmap(body)(x)))


def test_a_value_branch_under_vmap_fails_as_in_plain_python():
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        treetrace.trace(lambda x: torch.vmap(lambda row: row if row.sum() > 0 else -row)(x))(torch.ones(3, 2))


OFFSET = torch.tensor([10.0, 20.0])


def structured(pair, scale):
    return {"y": LAYER(pair[0]) * scale + OFFSET, "rest": [pair[1].sin()]}


def test_capture_with_the_same_signature():
    module = treetrace.capture(structured, ([torch.ones(2), torch.ones(3)],), {"scale": 2}).graph_module
    pair = [torch.randn(2), torch.randn(3)]
    assert list(inspect.signature(module.forward).parameters) == ["pair", "scale"]
    assert_close(module(pair, scale=2), structured(pair, scale=2))


def test_capture_with_a_flat_signature():
    capture = treetrace.capture(structured, ([torch.ones(2), torch.ones(3)], 2), same_signature=False)
    pair = [torch.randn(2), torch.randn(3)]
    flat = capture.flat_inputs(pair, 2)
    assert set(map(id, flat)) == set(map(id, [*pair, LAYER.weight, LAYER.bias, OFFSET]))
    assert_close(capture.graph_module(*flat), tuple(pytree.tree_leaves(structured(pair, 2))))
    assert capture.check(pair, 2) and not capture.check(pair, 3) and not capture.check(pair[::-1], 2)


def test_capture_changes_nothing():
    log, x, random_state = [], torch.zeros(2), torch.get_rng_state()

    @treetrace.trace
    def program(x):
        log.append(1)
        return x.add_(torch.rand(2))

    assert len(treetrace.capture(program, (x,), same_signature=False).effects) == 1
    with pytest.raises(treetrace.SideEffect, match="log"):
        treetrace.capture(program, (x,))
    assert not (log or x.any() or program.captures) and torch.equal(random_state, torch.get_rng_state())
