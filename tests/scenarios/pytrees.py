"""torch.utils._pytree, the introspection it relies on, and structured control flow."""

import collections
import dataclasses

import torch
import torch.utils._pytree as pytree
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan


def case_flatten_and_unflatten(wrap):
    """Leaves come out in order and go back into the same structure."""

    def fn(tree):
        leaves, spec = pytree.tree_flatten(tree)
        return pytree.tree_unflatten([leaf * (i + 1) for i, leaf in enumerate(leaves)], spec)

    f, x = wrap(fn), torch.ones(2)
    return [f(tree) for tree in ({"a": [x, 2], "b": (x + 1,)}, {"a": (x, 2), "b": [x]}, x, [[], {}, x])]


def case_unflatten_with_wrong_leaf_count_is_caught(wrap):
    """Too few or too many leaves raise ValueError."""

    def fn(x, n):
        try:
            return pytree.tree_unflatten([x + i for i in range(n)], pytree.tree_structure((0, [0])))
        except ValueError:
            return -x

    f = wrap(fn)
    return [f(torch.ones(2), n) for n in (2, 1, 3)]


def case_tree_map_only(wrap):
    """Only leaves of the given types, or passing the predicate, are mapped."""

    def fn(tree):
        tree = pytree.tree_map_only(torch.Tensor, lambda t: t.double(), tree)
        tree = pytree.tree_map_only((int, str), lambda v: v * 2, tree)
        return pytree.tree_map_only(lambda v: v is None, lambda v: "none", tree)

    f, x = wrap(fn), torch.ones(2)
    return f([x, 1, "a", None, 1.5]), f([2, x, None, True, 1.5])


def case_tree_map_in_place_returns_its_input(wrap):
    """tree_map_ runs for its effects and returns the very tree it was given."""
    f, tree = wrap(lambda tree: pytree.tree_map_(lambda t: t.mul_(2), tree)), {"a": [torch.ones(2)]}
    return f(tree) is tree, f(tree) is tree, tree


def case_tree_map_builds_new_containers(wrap):
    """Mapping the identity keeps leaves but copies containers, unsharing repeated ones."""
    f, out = wrap(lambda tree: pytree.tree_map(lambda leaf: leaf, tree)), []
    for _ in range(2):
        row = [torch.ones(2)]
        result = f([row, row])
        out.append((result[0] is row, result[0] is result[1], result[1][0] is row[0]))
    return out


def case_mapped_function_has_side_effects(wrap):
    """The mapped function is called once per leaf, depth first."""
    seen = []

    def visit(leaf):
        seen.append(leaf.numel())
        return leaf + len(seen)

    f = wrap(lambda tree: pytree.tree_map(visit, tree))
    tree = [{"z": torch.ones(3), "a": (torch.ones(1),)}, torch.ones(2)]
    return f(tree), f(tree), seen


def case_tree_any_and_all_stop_early(wrap):
    """tree_any stops at the first match, and tree_all_only skips other leaves."""

    def fn(tree):
        asked = []
        found = pytree.tree_any(lambda leaf: asked.append(1) or leaf is None, tree)
        return found, len(asked), pytree.tree_all_only(torch.Tensor, lambda t: t.ndim == 1, tree)

    f, x = wrap(fn), torch.ones(2)
    return f([x, None, x]), f([x, 3, x[None]])


def case_key_paths(wrap):
    """Paths name dict keys, indices and fields, and lead back to their leaves."""
    Point = collections.namedtuple("Point", "x y")

    def fn(tree):
        pairs, _ = pytree.tree_flatten_with_path(tree)
        return {pytree.keystr(path): pytree.key_get(tree, path) + leaf for path, leaf in pairs}

    f, x = wrap(fn), torch.ones(2)
    return f({"p": Point(x, 2), "q": [x * 3]}), f([{0: x}, Point(1, (x,))])


def case_tree_map_with_path_skips_biases(wrap):
    """A rule chosen from the last key applies to the right leaves."""

    def decay(path, leaf):
        last = path[-1]
        return leaf if isinstance(last, pytree.MappingKey) and last.key == "bias" else leaf / (len(path) + 1)

    f, x = wrap(lambda tree: pytree.tree_map_with_path(decay, tree)), torch.ones(2)
    return f({"layer": {"weight": x, "bias": x + 1}}), f({"bias": [x], "weight": x + 1})


def case_is_leaf_reads_changing_state(wrap):
    """An is_leaf predicate stops the descent, and what it reads may change between calls."""
    stop_at = tuple

    def fn(tree):
        return pytree.tree_leaves(tree, is_leaf=lambda node: isinstance(node, stop_at))

    f, tree = wrap(fn), {"a": (torch.ones(2), [1]), "b": [2, (3,)]}
    first = f(tree)
    stop_at = list
    return first, f(tree)


def case_none_is_a_leaf(wrap):
    """None is a leaf, and empty containers have none."""

    def fn(tree):
        return pytree.tree_map(lambda v: 0 if v is None else v + 1, tree), len(pytree.tree_leaves(tree))

    f, x = wrap(fn), torch.ones(2)
    return f([x, None]), f([x, ()]), f([None, x]), f(None)


def case_spec_equality(wrap):
    """Specs compare container types and key order, and ignore the leaves."""

    def fn(x, a, b):
        left, right = pytree.tree_structure(a), pytree.tree_structure(b)
        return x + (left == right), left != right

    f = wrap(fn)
    pairs = [
        ([1, 2], [3, "x"]),
        ([1, 2], (1, 2)),
        ({"a": 1, "b": 1}, {"b": 1, "a": 1}),
        ([[1]], [1]),
        (1, None),
    ]
    return [f(torch.ones(2), a, b) for a, b in pairs]


def case_spec_as_a_dict_key(wrap):
    """Equal specs hash alike, so one finds an entry made with the other."""
    scales = {pytree.tree_structure([0, 0]): 2, pytree.tree_structure((0, 0)): 3}
    f, x = wrap(lambda tree: tree[0] * scales.get(pytree.tree_structure(tree), -1)), torch.ones(2)
    return f([x, 1]), f((x, 1)), f([x])


def case_spec_attributes(wrap):
    """A spec reports its type, context, counts and children."""

    def fn(tree):
        spec = pytree.tree_structure(tree)
        children = [(child.is_leaf(), child.num_leaves) for child in spec.children()]
        return spec.type, spec.context, spec.num_leaves, spec.num_nodes, spec.num_children, children

    f, x = wrap(fn), torch.ones(2)
    return f({"a": [x, x], "b": x}), f((x, (), [x])), f(x)


def case_spec_repr(wrap):
    """A spec prints inside the function as it does outside."""
    f, x = wrap(lambda tree: repr(pytree.tree_structure(tree))), torch.ones(2)
    return f({"a": [x, x]}), f((x,))


def case_returned_spec_is_a_real_spec(wrap):
    """A spec that escapes equals one made outside, and can unflatten."""
    f, out = wrap(lambda tree: pytree.tree_flatten(pytree.tree_map(torch.neg, tree))), []
    for tree in ({"a": [torch.ones(1)], "b": torch.ones(2)}, (torch.ones(3),)):
        leaves, spec = f(tree)
        out.append((spec == pytree.tree_structure(tree), type(spec), spec.unflatten(leaves)))
    return out


def case_flatten_up_to_a_prefix(wrap):
    """flatten_up_to returns the caller's own subtrees at the prefix's leaves."""

    def fn(prefix, tree):
        parts = pytree.tree_structure(prefix).flatten_up_to(tree)
        return parts, parts[0] is tree[0]

    f, tree = wrap(fn), ([torch.ones(1), torch.ones(2)], {"k": 3})
    return f((0, 0), tree), f(([0, 0], 0), tree)


def case_defaultdict_keeps_its_factory(wrap):
    """A mapped defaultdict has the default_factory of this call's input."""
    f = wrap(lambda tree: pytree.tree_map(torch.neg, tree))
    results = [f(collections.defaultdict(factory, a=torch.ones(2))) for factory in (list, int, None)]
    return results, [r.default_factory for r in results]


def case_deque_keeps_its_maxlen(wrap):
    """A mapped deque has the maxlen of this call's input."""
    f = wrap(lambda tree: pytree.tree_map(torch.neg, tree))
    results = [f(collections.deque([torch.ones(2)], maxlen)) for maxlen in (1, 3, None)]
    return results, [r.maxlen for r in results]


def case_ordered_dict_keeps_type_and_order(wrap):
    """A mapped OrderedDict follows move_to_end."""
    f = wrap(lambda tree: pytree.tree_map(torch.neg, tree))
    tree = collections.OrderedDict(a=torch.ones(1), b=torch.ones(2))
    first = f(tree)
    tree.move_to_end("a")
    return first, f(tree), f(dict(tree))


def case_registered_dataclass(wrap):
    """A registered dataclass is mapped by field, and fields that are None are skipped."""

    @dataclasses.dataclass
    class Batch:
        data: torch.Tensor
        mask: torch.Tensor | None = None

    pytree.register_dataclass(Batch)
    try:
        f, x = wrap(lambda batch: pytree.tree_map(lambda t: t + 1, batch)), torch.ones(2)
        return f(Batch(x)), f(Batch(x, x * 3)), f(Batch(x * 2))
    finally:
        pytree._deregister_pytree_node(Batch)


def case_node_registered_between_calls(wrap):
    """A class that was a leaf at capture time is descended into once it is registered."""

    class Pair:
        def __init__(self, a, b):
            self.a, self.b = a, b

    f, pair = wrap(lambda x, tree: x * len(pytree.tree_leaves(tree))), Pair(1, 2)
    first = f(torch.ones(2), [pair])
    pytree.register_pytree_node(Pair, lambda p: ([p.a, p.b], None), lambda values, _: Pair(*values))
    try:
        second = f(torch.ones(2), [pair])
    finally:
        pytree._deregister_pytree_node(Pair)
    return first, second, f(torch.ones(2), [pair])


def case_flatten_function_reads_changing_state(wrap):
    """A registered flatten function is interpreted, so what it reads may change."""

    class Pair:
        order = "ab"

        def __init__(self, a, b):
            self.a, self.b = a, b

    pytree.register_pytree_node(
        Pair, lambda p: ([getattr(p, name) for name in Pair.order], None), lambda values, _: Pair(*values)
    )
    try:
        f, pair = wrap(lambda tree: torch.cat(pytree.tree_leaves(tree))), Pair(torch.zeros(1), torch.ones(1))
        first = f(pair)
        Pair.order = "ba"
        return first, f(pair)
    finally:
        pytree._deregister_pytree_node(Pair)


def case_id_of_objects_made_inside(wrap):
    """Live objects made in the function have distinct, stable ids."""

    def fn(x, share):
        a = [x]
        b = a if share else [x]
        names = {id(a): 1, id(b): 2}
        return x * names[id(a)], id(a) == id(b), id(x + 1) == id(x)

    f = wrap(fn)
    return f(torch.ones(2), False), f(torch.ones(2), True)


def case_id_looks_up_a_table_made_outside(wrap):
    """id() of an argument is the real id, so it finds the caller's entry."""
    a, b, c = torch.ones(2), torch.ones(2), torch.ones(2)
    rates = {id(a): 2, id(b): 3}
    f = wrap(lambda p: p * rates.get(id(p), -1))
    return f(a), f(b), f(c), f(a)


def case_returned_id_is_real(wrap):
    """An id() that escapes is that of this call's object."""

    def fn(x):
        made = [x + 1]
        return made, id(made), id(x)

    f, inputs = wrap(fn), [torch.ones(2), torch.ones(2)]
    results = [f(x) for x in inputs]
    return [(id(made) == made_id, id(x) == x_id) for x, (made, made_id, x_id) in zip(inputs, results)]


def case_bases_are_reassigned(wrap):
    """Assigning __bases__ between calls changes introspection and inherited attributes."""

    class Small:
        scale = 2

    class Large:
        scale = 9

    class Model(Small):
        pass

    f, model = wrap(lambda x, m: (x * m.scale, type(m).__bases__[0].__name__)), Model()
    first = f(torch.ones(2), model)
    Model.__bases__ = (Large,)
    return first, f(torch.ones(2), model)


def case_cond_with_a_python_predicate(wrap):
    """A predicate computed from a shape picks its branch anew for each shape."""
    f = wrap(lambda x: torch.cond(x.shape[0] > 2, lambda t: t + 1, lambda t: t - 1, (x,)))
    return [f(torch.ones(n)) for n in (2, 3, 4, 1)]


def case_nested_cond(wrap):
    """An inner cond uses values from both enclosing scopes."""

    def fn(x, p, q):
        outer = x * 2

        def when_p(t):
            middle = t + 100
            return torch.cond(q, lambda u: u + outer, lambda u: u * middle, (t,))

        return torch.cond(p, when_p, lambda t: -t - outer, (x,))

    f = wrap(fn)
    return [
        f(torch.arange(2.0), torch.tensor(p), torch.tensor(q)) for p in (True, False) for q in (True, False)
    ]


def case_cond_branches_read_changing_cells(wrap):
    """A tensor and a number read only by the untaken branch are still kept current."""
    bias, scale = torch.ones(2), 2
    f = wrap(lambda x: torch.cond(x.sum() > 0, lambda: x + 1, lambda: x * scale + bias))
    out = [f(torch.ones(2))]
    bias = torch.full((2,), 50.0)
    out.append(f(-torch.ones(2)))
    scale = 7
    return out, f(-torch.ones(2))


def case_cond_over_modules_with_gradients(wrap):
    """Branches that call modules send gradients to the taken one's parameters."""
    left, right = nn.Linear(2, 2), nn.Linear(2, 2)
    f, out = wrap(lambda x: torch.cond(x.sum() > 0, lambda t: left(t), lambda t: right(t), (x,))), []
    for value in (1.0, -3.0):
        x = torch.full((1, 2), value, requires_grad=True)
        f(x).sum().backward()
        out.append(x.grad)
    return out, left.weight.grad, right.weight.grad


def case_cond_with_pytree_operands_and_outputs(wrap):
    """Nested operands go in and a nested structure comes out."""

    def grow(batch):
        return {"sum": batch["a"] + batch["b"][0], "parts": (batch["a"] * 2, batch["b"][0] * 3)}

    def shrink(batch):
        return {"sum": batch["a"] - batch["b"][0], "parts": (batch["a"] / 2, batch["b"][0] / 3)}

    f = wrap(lambda p, batch: torch.cond(p, grow, shrink, (batch,)))
    return [f(torch.tensor(p), {"a": torch.ones(2), "b": [torch.arange(2.0)]}) for p in (True, False)]


def case_cond_runs_only_the_taken_branch(wrap):
    """The untaken branch may hold an operation that would fail on this data."""

    def fn(table, i):
        return torch.cond(i[0] < 3, lambda: table.index_select(0, i), lambda: table.new_full((1,), -1))

    f = wrap(fn)
    return [f(torch.arange(3.0), torch.tensor([i])) for i in (1, 9, 2)]


def case_cond_draws_random_numbers_in_one_branch(wrap):
    """Only the taken branch advances the random stream."""
    f = wrap(lambda x: torch.cond(x.sum() > 0, lambda t: t + torch.rand(2), lambda t: t * 2, (x,)))
    return [f(torch.ones(2) * sign) for sign in (-1, 1, -1, 1)], torch.rand(1)


def case_cond_branches_differ_in_size(wrap):
    """The size of a cond's result is that of the branch taken in this call."""

    def fn(x):
        y = torch.cond(x.sum() > 0, lambda t: t[:2].clone(), lambda t: t[:3].clone(), (x,))
        return y, x * y.shape[0]

    f = wrap(fn)
    return f(torch.ones(4)), f(-torch.ones(4))


def case_cond_with_python_predicate_has_side_effects(wrap):
    """With a Python predicate, only the taken branch's append happens."""
    log = []

    def branch(name, k):
        return lambda t: log.append(name) or t * k

    f = wrap(lambda x, flag: torch.cond(flag, branch("yes", 2), branch("no", 3), (x,)))
    return [f(torch.ones(2), flag) for flag in (True, False, True)], log


def case_while_loop_trip_count_depends_on_data(wrap):
    """One capture runs for many, few or zero iterations."""

    def fn(x):
        return torch.while_loop(lambda n, t: t.sum() < 50, lambda n, t: (n + 1, t * 2), (torch.tensor(0), x))

    f = wrap(fn)
    return [f(torch.full((2,), start)) for start in (1.0, 20.0, 99.0)]


def case_while_loop_with_a_python_integer_carry(wrap):
    """An integer carry changes on each iteration, though it starts as a constant."""

    def fn(x, start):
        return torch.while_loop(lambda i, t: i < 4, lambda i, t: (i + 1, t * 2 + i), (start, x))

    f = wrap(fn)
    return [f(torch.ones(2), start) for start in (0, 3, 0)]


def case_scan_carries_and_stacks(wrap):
    """scan returns the last carry and the stacked outputs, for any length."""
    f = wrap(lambda init, xs: scan(lambda carry, x: (carry * 0.5 + x, carry - x), init, xs))
    return [f(torch.ones(2), torch.randn(length, 2)) for length in (3, 5, 3)]


def case_scan_reversed_over_pytrees(wrap):
    """reverse=True is honoured, with a dict carry and a tuple of inputs."""

    def step(carry, pair):
        h = carry["h"] * pair[0] + pair[1]
        return {"h": h}, h * 2

    f = wrap(lambda a, b, reverse: scan(step, {"h": torch.zeros(2)}, (a, b), reverse=reverse))
    a, b = torch.randn(3, 2), torch.randn(3, 2)
    return f(a, b, False), f(a, b, True)


def case_scan_gradients_reach_a_captured_weight(wrap):
    """backward() through a scanned recurrence reaches a tensor its body closed over."""
    weight = torch.randn(2, 2, requires_grad=True)

    def step(h, x):
        h = (h @ weight + x).tanh()
        return h, h.clone()

    f, out = wrap(lambda xs: scan(step, torch.zeros(1, 2), xs)[1].sum()), []
    for _ in range(2):
        f(torch.randn(3, 1, 2)).backward()
        out.append(weight.grad.clone())
    return out


def case_map_over_rows_with_an_extra_argument(wrap):
    """map applies its body to each row and passes extra arguments whole."""
    f = wrap(lambda xs, y: map_rows(lambda row, y: row.cumsum(0) * y, xs, y))
    return [f(torch.randn(rows, 2), torch.randn(2)) for rows in (3, 1, 3)]
