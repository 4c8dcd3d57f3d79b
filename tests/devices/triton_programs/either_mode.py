"""Checks that run no kernel, so they hold with and without TRITON_INTERPRET."""

import io
import zipfile

import pytest
import torch
import treetrace
import triton
from kernels import (
    accumulate,
    autotuned,
    axpy,
    axpy_op,
    described,
    launch,
    pair,
    targets,
    undeclared,
    uses_op,
)
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation

OP = torch.ops.treetrace_test.axpy.default
LAUNCH = triton_kernel_wrapper_mutation


def inputs(n=6):
    return torch.randn(n), torch.randn(n)


@pytest.mark.parametrize(
    "spelling", [axpy_op, torch.ops.treetrace_test.axpy, OP], ids=["def", "packet", "overload"]
)
def test_an_op_is_one_node(spelling):
    module = treetrace.capture(lambda x, y: spelling(x, y, a=3), inputs()).graph_module
    assert targets(module) == [OP]
    (node,) = module.graph.find_nodes(op="call_function", target=OP)
    assert node.meta["example_value"].shape == (6,)
    assert node.meta["source_fn_stack"][-1][1] is OP


def test_results_are_learnt_from_the_body():
    def forms(x):
        return [(out.shape[0], out.dtype) for out in pair(x, 2)]

    x = torch.ones(3)
    assert treetrace.trace(forms)(x) == forms(x) == [(6, torch.int32), (3, torch.float32)]


def test_capturing_runs_no_kernel():
    total = torch.zeros(6)
    capture = treetrace.capture(lambda total, x: accumulate(total, x), (total, torch.ones(6)))
    assert targets(capture.graph_module) == [torch.ops.treetrace_test.accumulate.default]
    assert not total.any()


def test_an_undeclared_write_is_refused():
    with pytest.raises(treetrace.SideEffect, match="mutates_args"):
        treetrace.trace(lambda x: undeclared(x))(torch.zeros(2))


@pytest.mark.parametrize(
    "kernel, grids",
    [(axpy, [(2, 1, 1)]), (autotuned(axpy, 8), [(1, 1, 1)])],
    ids=["plain", "tuned"],
)
def test_a_launch_is_one_node_with_its_grid_worked_out(kernel, grids):
    graph = treetrace.capture(lambda x, y: launch(x, y, kernel), inputs()).graph_module.graph
    (node,) = graph.find_nodes(op="call_function", target=LAUNCH)
    assert list(node.kwargs["grid"]) == grids
    assert list(node.kwargs["kwargs"]) == ["x", "y", "out"]


def handed_over(fn, *args):
    """The launch's operands, its kernel and its constants, as a compiler gets them."""
    (node,) = treetrace.capture(fn, args).graph_module.graph.find_nodes(op="call_function", target=LAUNCH)
    constants = kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])
    return node.kwargs, kernel_side_table.get_kernel(node.kwargs["kernel_idx"]), constants


def test_a_compiler_gets_only_the_configs_that_pruning_leaves():
    tuned = autotuned(axpy, 2)
    operands, kernel, _ = handed_over(lambda x, y: launch(x, y, tuned), *inputs())
    assert [config.kwargs for config in kernel.configs] == [{"BLOCK": 2}]
    assert list(operands["grid"]) == [(3, 1, 1)] and len(tuned.configs) == 2


def test_a_compiler_gets_launch_options_in_a_config():
    def with_options(x, y):
        axpy[(2,)](x, y, y, 1.0, 6, num_warps=2, num_stages=1)

    _, kernel, constants = handed_over(with_options, *inputs())
    assert [(config.num_warps, config.num_stages) for config in kernel.configs] == [(2, 1)]
    assert kernel.fn is axpy and constants == {"a": 1.0, "n": 6}


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"pre_hook": print}, "pre_hook"),
        ({"prune_configs_by": {"early_config_prune": lambda *args, **kwargs: []}}, "gives no configs"),
    ],
)
def test_what_a_compiler_would_ignore_is_refused(options, reason):
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (2, 4)], ["n"], **options)(axpy)
    with pytest.raises(treetrace.Unsupported, match=reason):
        handed_over(lambda x, y: launch(x, y, kernel), *inputs())


def test_a_compiler_gets_a_descriptor_as_its_tensor_and_its_block():
    operands, _, _ = handed_over(described, torch.ones(4, 8))
    assert operands["tma_descriptor_metadata"] == dict.fromkeys(["source", "target"], ("stable", ([4, 8],)))
    with pytest.raises(treetrace.Unsupported, match="whole tensor"):
        handed_over(lambda x: described(x, rows=2), torch.ones(4, 8))


def test_a_launch_exports_as_one_node():
    assert targets(treetrace.export(launch, inputs()).graph_module).count(LAUNCH) == 1


def test_a_hook_on_a_config_is_refused():
    kernel = triton.autotune([triton.Config({"BLOCK": 4}, pre_hook=print)], ["n"])(axpy)
    with pytest.raises(treetrace.Unsupported, match="pre_hook"):
        treetrace.capture(lambda x, y: launch(x, y, kernel), inputs(), same_signature=False)


def test_wrap_triton_rejects_other_things():
    with pytest.raises(RuntimeError, match="only works on functions annotated"):
        treetrace.trace(lambda: torch.library.wrap_triton(len))()


def test_an_op_stays_one_node_through_export_save_and_load():
    size = treetrace.Dim("size")
    program = treetrace.export(uses_op, inputs(), dynamic_shapes=({0: size}, {0: size}))
    assert targets(program.graph_module).count(OP) == 1
    file = io.BytesIO()
    torch.export.save(program, file)
    with zipfile.ZipFile(file) as archive:
        assert not any(b"program_id" in archive.read(name) for name in archive.namelist())
    file.seek(0)
    assert targets(torch.export.load(file).graph_module).count(OP) == 1
