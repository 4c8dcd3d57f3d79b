"""Checks that run kernels: on the CPU with TRITON_INTERPRET=1, and otherwise on a GPU."""

import os

import oracle
import pytest
import torch
import treetrace
import triton
from kernels import accumulate, autotuned, axpy, described, launch, uses_op
from torch.testing import assert_close

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
BACKENDS = ["eager"] if DEVICE == "cpu" else ["eager", "aot_eager", "inductor"]
on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs compiled kernels")


def inputs(n=6, **options):
    return torch.randn(n, device=DEVICE, **options), torch.randn(n, device=DEVICE, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_op_and_its_gradients(backend):
    oracle.skip_on_old_torch("an op takes no interpreted kernel")
    traced = treetrace.trace(uses_op, backend=backend, dynamic=True)
    for n in 6, 9, 17:
        args = inputs(n, requires_grad=True)
        ours, plain = traced(*args), uses_op(*args)
        assert_close(ours, plain)
        assert_close(torch.autograd.grad(ours.sum(), args), torch.autograd.grad(plain.sum(), args))
    assert len(traced.captures) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_op_that_writes(backend):
    oracle.skip_on_old_torch("an op takes no interpreted kernel")

    def twice(x):
        total = torch.zeros(6, device=DEVICE)
        accumulate(total, x)
        first = total.clone()
        accumulate(total, x)
        return first, total

    x = inputs()[0]
    assert_close(treetrace.trace(twice, backend=backend)(x), (x, 2 * x))


def test_what_a_kernel_wrote_is_not_taken_for_a_constant():
    def first_element():
        x, out = torch.ones(4, device=DEVICE), torch.zeros(4, device=DEVICE)
        axpy[(1,)](x, x, out, 2.0, 4)
        return out[0].item()

    assert treetrace.trace(first_element)() == 3.0


guessed = triton.heuristics({"BLOCK": lambda args: 2 if args["n"] < 100 else 8})(axpy)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "kernel",
    [axpy, autotuned(axpy, 2), autotuned(axpy, 8), guessed],
    ids=["plain", "small", "large", "guessed"],
)
def test_a_launch(kernel, backend):
    if DEVICE == "cpu" and hasattr(kernel, "configs") and triton.__version__.startswith("3.6."):
        pytest.skip("its autotuner needs a driver, also in the interpreter")
    traced = treetrace.trace(lambda x, y: launch(x, y, kernel), backend=backend, dynamic=True)
    for n in 6, 9, 17:
        x, y = inputs(n)
        assert_close(traced(x, y), 2 * x + y + 1)
    assert len(traced.captures) == 1


@pytest.mark.parametrize("rows", [None, 2])
def test_a_launch_with_descriptors(rows):
    traced, x = treetrace.trace(described), torch.randn(4, 8, device=DEVICE)
    assert_close(traced(x, rows), described(x, rows))
    with pytest.raises(AssertionError, match="16-byte"):
        traced(torch.randn(33, device=DEVICE)[1:].view(4, 8), rows)


def test_a_launch_under_aot_eager():
    x, y = inputs()
    assert_close(treetrace.trace(launch, backend="aot_eager")(x, y), 2 * x + y + 1)


def test_a_launch_in_a_branch_runs_only_on_that_side():
    def maybe(x, y):
        if x.sum() > 0:
            axpy[(2,)](x, y, y, 1.0, 6)
        return y

    traced, ones = treetrace.trace(maybe), torch.ones(6, device=DEVICE)
    assert_close(traced(ones, ones.clone()), 2 * ones)
    assert_close(traced(-ones, ones.clone()), ones)


def test_another_kernel_is_another_capture():
    traced, (x, y) = treetrace.trace(launch), inputs()
    for kernel in axpy, guessed, axpy:
        assert_close(traced(x, y, kernel), 2 * x + y + 1)
    assert len(traced.captures) == 2


def test_an_autotuned_grid_may_have_no_side_effect():
    kernel, seen = autotuned(axpy, 8), []

    def logging(x):
        kernel[lambda meta: seen.append(meta["BLOCK"]) or (1,)](x, x, x, 1.0, 6)

    with pytest.raises(treetrace.SideEffect, match="seen"):
        treetrace.trace(logging)(inputs()[0])
    assert seen == []


@on_a_gpu
def test_an_op_is_packaged_as_a_cubin(tmp_path):
    args = inputs()
    path = treetrace.aot_compile(uses_op, args, path=tmp_path / "op.pt2")
    assert_close(torch._inductor.aoti_load_package(path)(*args), uses_op(*args))


def test_blocks_with_a_launch_are_compiled_once():
    def block(x):
        for _ in range(9):
            x = x.sin()
        return launch(x, x).cos()

    def model(x):
        for _ in range(8):
            x = block(x)
        return x

    def backend(module, example_inputs):
        names.extend(node.name for node in module.graph.nodes)
        return module.forward

    names, x = [], inputs()[0]
    assert_close(treetrace.compile(model, backend=backend, share_blocks=True, fullgraph=True)(x), model(x))
    assert names.count("cos") == 1
