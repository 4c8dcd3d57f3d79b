import copy
import io
import random
import subprocess
import sys

import pytest
import torch
import treetrace
from torch import nn
from torch._export.db.examples import all_examples
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.passes.utils.source_matcher_utils import get_source_partitions
from treetrace import Dim

aten = torch.ops.aten
close = torch.testing.assert_close


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.head = nn.Linear(8, 2)
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)
        self.offset = torch.ones(2)

    def forward(self, input):
        return self.head(self.block(input)) * self.scale + self.offset + torch.tensor([1.0, 2.0])


def targets(program):
    return [node.target for node in program.graph.nodes if node.op == "call_function"]


def saved_and_loaded(program):
    stream = io.BytesIO()
    torch.export.save(program, stream)
    stream.seek(0)
    return torch.export.load(stream)


def batch(**bounds):
    return ({0: Dim("batch", **bounds)},)


EXAMPLES = {name: case for name, case in all_examples().items() if case.support_level.name == "SUPPORTED"}
PYTHON_SIDE_EFFECTS = {"tensor_setattr", "model_attr_mutation"}


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - PYTHON_SIDE_EFFECTS))
def test_exportdb(name):
    case = EXAMPLES[name]
    args, kwargs = copy.deepcopy((case.example_args, case.example_kwargs))
    program = treetrace.export(copy.deepcopy(case.model), args, kwargs, dynamic_shapes=case.dynamic_shapes)
    got = program.module()(*copy.deepcopy(args), **kwargs)
    want = copy.deepcopy(case.model)(*args, **kwargs)
    assert repr(got) == repr(want) or close(got, want) is None


def test_signature_and_training_ir():
    model, x = Net().eval(), torch.randn(3, 4)
    program = treetrace.export(model, (x,), dynamic_shapes=batch(max=64))
    kinds = {spec.target: spec.kind for spec in program.graph_signature.input_specs}
    assert kinds["head.weight"] is InputKind.PARAMETER
    assert kinds["scale"] is InputKind.BUFFER and "scale" not in program.state_dict
    assert kinds["offset"] is InputKind.CONSTANT_TENSOR
    assert program.state_dict.keys() == model.state_dict().keys()
    assert targets(program).count(aten.linear.default) == 2
    assert [int(bounds.upper) for bounds in program.range_constraints.values()] == [64]
    for size in 1, 7:
        y = torch.randn(size, 4)
        close(program.module()(y), model(y))
    with pytest.raises(Exception, match="64"):
        program.module()(torch.randn(65, 4))


def test_an_argument_called_input_survives():
    model, x = Net().eval(), torch.randn(3, 4)
    program = treetrace.export(model, (x,))
    for derived in copy.deepcopy(program), program.run_decompositions(), saved_and_loaded(program):
        close(derived.module()(x), model(x))


def test_decompositions_follow_the_table():
    program = treetrace.export(Net().eval(), (torch.randn(3, 4),))
    assert aten.linear.default in targets(program.run_decompositions({}))
    assert aten.linear.default not in targets(program.run_decompositions())


def test_mutations_of_buffers_and_inputs():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            self.calls += 1
            self.total = self.total + x
            return x.mul_(2) + self.total * self.calls

    plain, program = Counter(), treetrace.export(Counter(), (torch.ones(2),))
    kinds = [spec.kind for spec in program.run_decompositions({}).graph_signature.output_specs]
    assert kinds.count(OutputKind.BUFFER_MUTATION) == 2 and OutputKind.USER_INPUT_MUTATION in kinds
    module, a, b = program.module(), torch.ones(2), torch.ones(2)
    for _ in range(3):
        close(module(a), plain(b))
    close(a, b)


def test_export_changes_nothing():
    model = Net()
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    treetrace.export(model, (torch.ones(3, 4),))
    close(model.state_dict(), before)
    assert torch.equal(seed, torch.get_rng_state())


def test_structures_keywords_and_constants():
    def fn(batch, scale, *, shift):
        return {"sum": batch["a"] * scale + batch["b"][0] + shift, "size": batch["a"].shape[0], "none": None}

    def inputs(n):
        return ({"a": torch.randn(n), "b": [torch.randn(n)]}, 3), {"shift": torch.ones(())}

    n = Dim("n")
    program = treetrace.export(fn, *inputs(4), dynamic_shapes={"batch": {"a": {0: n}, "b": [{0: n}]}})
    args, kwargs = inputs(6)
    close(saved_and_loaded(program).module()(*args, **kwargs), fn(*args, **kwargs))


def test_is_exporting():
    def fn(x):
        return x + torch.compiler.is_exporting()

    close(treetrace.export(fn, (torch.zeros(1),)).module()(torch.zeros(1)), torch.ones(1))
    close(treetrace.trace(fn)(torch.zeros(1)), torch.zeros(1))


def test_mode_regions():
    def fn(x, w):
        with torch.no_grad():
            frozen = w * 2
        with torch.autocast("cpu"):
            return x @ frozen, frozen

    args = torch.randn(2, 2), torch.randn(2, 2, requires_grad=True)
    got = saved_and_loaded(treetrace.export(fn, args)).module()(*args)
    close(got, fn(*args))
    assert not got[1].requires_grad


def nested(x):
    if x.sum() > 0:
        x = x.sin() if x.max() > 2 else x.cos() + torch.tensor([1.0, 2.0])
    while x.abs().sum() < 20:
        x = x * 2
    return x


def test_value_branches_and_loops():
    program = treetrace.export(nested, (torch.ones(3, 2),), dynamic_shapes=batch(min=2))
    assert torch.ops.higher_order.cond in targets(program)
    loaded = saved_and_loaded(program)
    for start in 1.0, 3.0, -1.0, -30.0:
        x = torch.full((5, 2), start)
        close(loaded.module()(x), nested(x))
    inner = [node for module in loaded.graph_module.modules() for node in module.graph.nodes]
    (sine,) = [node for node in inner if node.target is aten.sin.default]
    assert [target for _, target in sine.meta["source_fn_stack"]] == [torch.ops.higher_order.cond] * 2 + [
        "sin"
    ]


def test_checks_become_assertions():
    def fn(x, count):
        if x.min() < 0:
            raise ValueError("negative input")
        n = count.item()
        torch._check(n >= 1)
        return x[x > 1].sum() + torch.ones(n).sum()

    program = treetrace.export(fn, (torch.ones(3), torch.tensor(2)))
    for module in program.module(), saved_and_loaded(program).module(), program.run_decompositions().module():
        close(module(torch.arange(3.0), torch.tensor(4)), fn(torch.arange(3.0), torch.tensor(4)))
        with pytest.raises(RuntimeError, match="negative input"):
            module(-torch.ones(3), torch.tensor(2))
        with pytest.raises(RuntimeError):
            module(torch.ones(3), torch.tensor(0))


def test_a_size_condition_that_ranges_cannot_state_is_asserted():
    def fn(x):
        return x * 2 if len(x) % 3 else x

    module = treetrace.export(fn, (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},)).module()
    close(module(torch.ones(5)), fn(torch.ones(5)))
    with pytest.raises(RuntimeError, match="must satisfy"):
        module(torch.ones(6))


def test_refusals_name_the_cause():
    log = []

    class Opaque:
        pass

    with pytest.raises(treetrace.SideEffect, match="log"):
        treetrace.export(lambda x: log.append(x) or x, (torch.ones(1),))
    with pytest.raises(treetrace.UnsupportedValue, match="Opaque"):
        treetrace.export(lambda x: Opaque(), (torch.ones(1),))
    with pytest.raises(ValueError, match="on purpose"):
        treetrace.export(lambda x: int("on purpose"), (torch.ones(1),))
    assert not log


def test_joint_graph():
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 2)
            self.register_buffer("target", torch.ones(2))

        def forward(self, input):
            return ((self.layer(input) - self.target) * torch.tensor([1.0, 3.0])).square().sum()

    model, x = Loss(), torch.randn(3, 4)
    joint = treetrace.joint_graph(treetrace.export(model, (x,)))
    loss = model(x)
    close(
        tuple(joint(*model.parameters(), *model.buffers(), x)),
        (loss, *torch.autograd.grad(loss, list(model.parameters()))),
    )
    with pytest.raises(ValueError, match="scalar loss"):
        treetrace.joint_graph(treetrace.export(model.layer, (x,)))


def test_unflatten_and_source_partitions():
    class Twice(Net):
        def forward(self, x):
            return self.head(self.block(x)) + self.head(self.block(x + 1))

    model, x = Twice().eval(), torch.randn(3, 4)
    program = treetrace.export(model, (x,))
    unflattened = torch.export.unflatten(program)
    close(unflattened(x), model(x))
    assert "block.0" in dict(unflattened.named_modules())
    assert len(get_source_partitions(program.graph, [nn.functional.linear])[nn.functional.linear]) == 4


def test_the_file_loads_without_treetrace(tmp_path):
    model, x = Net().eval(), torch.randn(5, 4)
    torch.export.save(
        treetrace.export(model, (torch.ones(3, 4),), dynamic_shapes=batch()), tmp_path / "net.pt2"
    )
    torch.save((x, model(x)), tmp_path / "data.pt")
    script = """
import sys, torch
sys.modules["treetrace"] = None
x, want = torch.load("data.pt")
torch.testing.assert_close(torch.export.load("net.pt2").module()(x), want)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_real_models(name):
    from models import build

    model, make_inputs = build(name)
    spec = {key: {0: Dim("batch", min=2, max=32)} for key in make_inputs(2)}
    program = saved_and_loaded(treetrace.export(model, (), make_inputs(2), dynamic_shapes=spec))
    given = make_inputs(5)
    close(program.module()(**given)[0], model(**given)[0])


def test_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    from models import build

    model, make_inputs = build("bert")
    program = treetrace.export(model, (), make_inputs(2), dynamic_shapes={"input_ids": {0: Dim("batch")}})
    session = onnxruntime.InferenceSession(
        torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    )
    given = make_inputs(3)
    got = session.run(None, {"input_ids": given["input_ids"].numpy()})[0]
    close(torch.from_numpy(got), model(**given)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
)
def test_aot_compile(tmp_path, device):
    from models import build

    model, make_inputs = build("bert")
    model.to(device)
    example, given = ({key: value.to(device) for key, value in make_inputs(size).items()} for size in (2, 5))
    with torch.no_grad():
        spec = {"input_ids": {0: Dim("batch", min=2, max=32)}}
        path = treetrace.aot_compile(model, (), example, path=tmp_path / "bert.pt2", dynamic_shapes=spec)
        close(torch._inductor.aoti_load_package(path)(**given)[0], model(**given)[0], rtol=1e-4, atol=1e-4)
    assert [file.name for file in tmp_path.iterdir()] == ["bert.pt2"]
    with pytest.raises(ValueError, match=".pt2"):
        treetrace.aot_compile(model, (), example, path=tmp_path / "bert.so")


def test_numbers_read_from_tensors_and_int_carries():
    def fn(x):
        count, doubled = treetrace.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * 2), (0, x))
        return doubled / x.max().item() + count

    x = torch.rand(3)
    close(saved_and_loaded(treetrace.export(fn, (torch.ones(3),))).module()(x), fn(x))


def test_the_flat_graph_module_is_an_ordinary_one():
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    program = treetrace.export(model, (x,))
    for flat in copy.deepcopy(program).graph_module, program.graph_module:
        assert flat.graph.owning_module is flat and "aten.linear" in flat.code
        torch.testing.assert_close(treetrace.trace(flat)(model.weight, model.bias, x), (model(x),))


def test_a_draw_from_random_is_refused_by_name():
    with pytest.raises(treetrace.Unsupported, match="drawn with `random`"):
        treetrace.export(lambda x: x * random.random(), (torch.ones(2),))


def test_arithmetic_on_bools_from_the_data():
    class Counts(torch.nn.Module):
        def forward(self, x):
            p, q = (x.sum() > 0).item(), (x[0] > 1).item()
            return x * (p + q), x * (p + True), x * (p * 3 - q)

    program = treetrace.export(Counts(), (torch.ones(3),)).module()
    for x in torch.ones(3), -torch.ones(3), torch.full((3,), 2.0):
        torch.testing.assert_close(program(x), Counts()(x))
