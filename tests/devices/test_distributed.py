"""Two local ranks on gloo run every scenario once, traced and plain. The tests compare what they saved."""

import copy
import datetime
import os
import runpy
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import oracle
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import treetrace
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")


def reduced(x):
    before = x + 0
    dist.all_reduce(x)
    between = x * 2
    dist.all_reduce(x, op=dist.ReduceOp.MAX, group=dist.group.WORLD)
    return before, between, x / dist.get_world_size()


def gathered(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    whole = x.new_empty(2 * len(x))
    dist.all_gather_into_tensor(whole, x * 3)
    return parts, whole


def broadcast_constant(x):
    flag = torch.tensor(dist.get_rank() + 5)
    dist.broadcast(flag, src=1)
    return x * flag.item()


def used_by_one_rank(x):
    y = x * 2
    dist.all_reduce(y)
    return y if dist.get_rank() == 0 else x


def in_a_branch(x):
    if x.abs().sum() > 0:
        dist.all_reduce(x)
    return x


def overlapped(x):
    work = dist.all_reduce(x, async_op=True)
    y = torch.ones(4) * dist.get_rank()
    work.wait()
    return x + y, isinstance(work, dist.Work)


def scattered(x):
    part, exchanged, uneven = x.new_empty(2), torch.empty_like(x), x.new_empty(6 if dist.get_rank() else 2)
    dist.reduce_scatter_tensor(part, x)
    dist.all_to_all_single(exchanged, x)
    dist.all_to_all_single(uneven, x, [len(uneven) // 2] * 2, [1, 3])
    return part, exchanged, uneven


def functional(x):
    group = dist.group.WORLD
    return funcol.all_reduce(x, "sum", group) * group.size(), funcol.all_gather_tensor(x, 0, group).wait()


def sent(x):
    (dist.recv if dist.get_rank() else dist.send)(x, 1 - dist.get_rank())
    dist.barrier()
    return x * 2


def resharded(x):
    sharded = DTensor.from_local(x, MESH[0], [Shard(0)])
    whole = (sharded * 2).redistribute(placements=[Replicate()])
    return whole.to_local() + 0, whole.placements[0].is_replicate(), sharded.placements[0].dim, len(sharded)


MESH = []
COMPILED = (
    reduced,
    gathered,
    broadcast_constant,
    used_by_one_rank,
    overlapped,
    scattered,
    functional,
    resharded,
)
PROGRAMS = *COMPILED, in_a_branch, sent


def collectives(program, backend):
    traced = treetrace.trace(program, backend=backend)
    inputs = [torch.randn(4) for _ in range(3)]
    ours, plain = ([(run(x := given.clone()), x) for given in inputs] for run in (traced, program))
    return (ours, len(traced.captures)), (plain, 1)


def subgroups():
    def program(x, group):
        dist.all_reduce(x, group=group)
        return x, dist.get_rank(group), dist.get_world_size(group=group)

    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    x, traced = torch.randn(3), treetrace.trace(program)
    return [[run(x.clone(), group) for group in (alone, dist.group.WORLD, None)] for run in (traced, program)]


def training():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    batches, results = torch.randn(3, 5, 3), []
    for module in treetrace.trace(copy.deepcopy(model)), model:
        parallel = torch.nn.parallel.DistributedDataParallel(module)
        optimizer, gradients = torch.optim.SGD(parallel.parameters(), lr=0.1), []
        for batch in batches:
            optimizer.zero_grad()
            parallel(batch).square().mean().backward()
            gradients.append([parameter.grad.clone() for parameter in parallel.parameters()])
            optimizer.step()
        results.append((gradients, parallel.state_dict()))
    return results


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (-1, 0)


def what_an_export_sees():
    targets = [str(node.target) for node in treetrace.export(overlapped, (torch.ones(4),)).graph.nodes]
    return [any(name in target for target in targets) for name in ("all_reduce", "wait_tensor")], [True, True]


def bad_batch_on_one_rank():
    """The graph fails after its collective, which the other rank must not see again."""
    table = torch.nn.Embedding(3, 2).requires_grad_(False)

    def step(x, ids):
        total = x * 1
        dist.all_reduce(total)
        return total, table(ids) * 2

    def sums(run):
        found = []
        for n in range(4):
            try:
                found.append(run(torch.tensor([10.0**n]), torch.tensor([9 * (dist.get_rank() == n == 1)]))[0])
            except IndexError:
                found.append(torch.zeros(1))
        return found

    return [sums(treetrace.compile(step, backend=name)) for name in ("eager", "aot_eager")], [sums(step)] * 2


def llama(layout, backend):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/sharded_llama.py"))
    results = []
    for chosen in backend, None:
        model, run = example[layout](example["small_llama"](), MESH[0], chosen)
        losses = example["train"](model, run)
        results.append((losses, [getattr(p, "_local_tensor", p).detach() for p in model.parameters()]))
        if chosen and not any(getattr(part, "captures", ()) for part in (run, *model.modules())):
            return "Nothing was captured."
    return results


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.frozen = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).requires_grad_(False)
        self.scale = torch.nn.Parameter(torch.ones(4))

    def forward(self, x, *, gates):
        assert type(self.scale) is torch.nn.Parameter and type(self.first.weight) is DTensor
        hidden = checkpoint(torch.tanh, self.first(x), use_reentrant=False)
        return {"out": self.frozen(self.first(hidden)) * self.scale * gates[0]}


def sharded_model(**options):
    torch.manual_seed(0)
    model = Gated()
    for module in model.first, model.frozen, model:
        fully_shard(module, mesh=MESH[0], **options)
    return model


def sharded_whole(**options):
    """With a pass that accumulates, one without gradients, and a parameter that is read after its module."""
    results = []
    for wrap in treetrace.trace, lambda fn: fn:
        model, seen = sharded_model(**options), []
        fn = wrap(lambda x, model=model: (model(x, gates=[x * 2])["out"], type(model.scale) is DTensor))
        for step in range(5):
            x = torch.randn(3, 4).add(dist.get_rank()).requires_grad_()
            model.set_requires_gradient_sync(step != 1)
            with torch.set_grad_enabled(step != 3):
                out, is_sharded = fn(x)
            if out.requires_grad:
                out.float().square().sum().backward()
            shards = [p.grad.to_local().clone() for p in model.parameters() if type(p.grad) is DTensor]
            seen.append((out.detach(), is_sharded, type(model.scale) is DTensor, x.grad, shards))
        results.append(seen)
    return results


def sharded_refusals():
    def run(model, x):
        return model(x, gates=[x])["out"]

    programs = [
        lambda model, x: run(model, x).sum().backward(),
        lambda model, x: (run(model, x), model.reshard()),
        lambda model, x: (model.set_reshard_after_forward(False), run(model, x)),
        lambda model, x: (run(model, x), model.scale.grad),
        lambda model, x: (run(model, x), model.state_dict()),
        lambda model, x: torch.func.functional_call(model, {"scale": x[0]}, x, {"gates": [x]}),
        lambda model, x: checkpoint(run, model, x, use_reentrant=False),
    ]
    reports = [treetrace.explain(program, (sharded_model(), torch.ones(3, 4))) for program in programs]
    for change in lambda model: model.scale.requires_grad_(False), torch.nn.Module.double:
        model = sharded_model(reshard_after_forward=False)
        run(model, torch.ones(3, 4))
        change(model)
        reports.append(treetrace.explain(run, (model, torch.ones(3, 4))))
    tied = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    fully_shard(tied, mesh=MESH[0])(torch.ones(4))
    tied[1].weight = torch.nn.Parameter(torch.ones(4, 4))
    reports.append(treetrace.explain(tied, (torch.ones(4),)))
    return [report.refusal is not None for report in reports], [True] * len(reports)


def sharded_roots():
    """A child that is called after its root is none, and a stranger that is called inside one is."""
    results = []
    for wrap in treetrace.trace, lambda fn: fn:
        model, other = sharded_model(), fully_shard(torch.nn.Linear(4, 4), mesh=MESH[0])
        model.first.register_forward_hook(lambda module, args, out, other=other: other(out))
        fn = wrap(lambda x, model=model: model.frozen(model(x, gates=[x])["out"]))
        results.append([(fn(torch.ones(3, 4)).detach(), type(other.weight) is DTensor) for _ in range(2)])
    return results


SCENARIOS = {
    "fsdp whole": sharded_whole,
    "fsdp resharded": partial(sharded_whole, reshard_after_forward=True),
    "fsdp mixed": partial(sharded_whole, mp_policy=MixedPrecisionPolicy(torch.bfloat16, None, torch.float32)),
    "fsdp roots": sharded_roots,
    "fsdp refusals": sharded_refusals,
    "llama fsdp traced": partial(llama, "fsdp_traced", "eager"),
    **{f"{fn.__name__} eager": partial(collectives, fn, "eager") for fn in PROGRAMS},
    **{f"{fn.__name__} aot_eager": partial(collectives, fn, "aot_eager") for fn in COMPILED},
    **{
        f"llama {layout} {backend}": partial(llama, layout, backend)
        for layout in ("fsdp", "fsdp_by_block", "tensor_parallel")
        for backend in ("eager", "aot_eager")
    },
    "export": what_an_export_sees,
    "bad batch": bad_batch_on_one_rank,
    "subgroups": subgroups,
    "training": training,
}


def be_rank(rank, folder):
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    traced_place = treetrace.trace(place)
    places = [traced_place()]
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/meeting", timeout, world_size=2, rank=rank)
    places.append(traced_place())
    MESH.append(init_device_mesh("cpu", (2,)))
    results = {}
    for name, scenario in SCENARIOS.items():
        try:
            results[name] = scenario()
        except treetrace.TraceError:
            results[name] = traceback.format_exc()
    dist.barrier()
    dist.destroy_process_group()
    results["place"] = [*places, traced_place()], [(-1, 0), (rank, 2), (-1, 0)]
    torch.save(results, f"{folder}/{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    processes = [
        subprocess.Popen([sys.executable, __file__, str(r), folder], env=environment) for r in range(2)
    ]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", [*SCENARIOS, "place"])
def test_each_rank_matches_plain_python(ranks, name):
    if name.startswith("fsdp") or name == "llama fsdp traced":
        oracle.skip_on_old_torch("FSDP's hooks are refused")
    for results in ranks:
        assert not isinstance(results[name], str), results[name]
        assert_close(*results[name], rtol=1e-3, atol=1e-4)


def test_the_ranks_train_with_the_same_gradients(ranks):
    assert_close(*[results["training"][0][0] for results in ranks])


def test_a_collective_with_no_functional_form_is_not_exported():
    with pytest.raises(treetrace.Unsupported, match="no functional form"):
        treetrace.export(lambda x: dist.send(x, 1), (torch.ones(2),))


def test_a_collective_without_a_group_raises_as_in_plain_python():
    with pytest.raises(ValueError, match="not been initialized"):
        treetrace.trace(lambda x: dist.all_reduce(x))(torch.ones(2))


if __name__ == "__main__":
    be_rank(int(sys.argv[1]), sys.argv[2])
