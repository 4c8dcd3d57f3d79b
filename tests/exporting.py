"""Comparing an exported program with the module that it came from."""

import copy
import dataclasses
import io

import torch
import treetrace


def reloaded(program):
    stream = io.BytesIO()
    torch.export.save(program, stream)
    return torch.export.load(io.BytesIO(stream.getvalue()))


def _parts(result):
    return vars(result) if dataclasses.is_dataclass(result) else result


def check(make, calls, shapes=None, decompose=True, **options):
    """The first call is the example. State carries over from call to call."""

    def fresh():
        torch.manual_seed(1)
        return make()

    plain = fresh()
    wanted = [plain(*copy.deepcopy(args)) for args in calls]
    program = treetrace.export(fresh(), copy.deepcopy(calls[0]), dynamic_shapes=shapes, **options)
    programs = [reloaded(program), program.run_decompositions() if decompose else program]
    for module in map(torch.export.ExportedProgram.module, programs):
        for args, want in zip(calls, wanted):
            got = module(*copy.deepcopy(args))
            assert type(got) is type(want)
            torch.testing.assert_close(_parts(got), _parts(want), rtol=1e-4, atol=1e-5)
    return program


def check_function(fn, calls, shapes=None, **options):
    return check(lambda: fn, calls, shapes, **options)


def count(program, target):
    graphs = [module.graph for module in program.graph_module.modules()]
    return sum(node.target is target for graph in graphs for node in graph.nodes)
