"""Checks for kernels that Triton would compile. None needs a GPU."""

import pytest
import torch
import treetrace
from kernels import axpy, targets, uses_op


def test_an_op_is_decomposed_only_on_request():
    program = treetrace.export(uses_op, (torch.randn(6), torch.randn(6)))
    op = torch.ops.treetrace_test.axpy.default
    assert op in targets(program.run_decompositions().graph_module)
    opened = targets(program.run_decompositions({}, decompose_custom_triton_ops=True).graph_module)
    assert op not in opened and torch.ops.higher_order.triton_kernel_wrapper_functional in opened


@pytest.mark.parametrize(
    "use", [lambda kernel: kernel.n_regs, lambda kernel: kernel], ids=["read", "returned"]
)
def test_using_the_compiled_kernel_is_refused(use):
    with pytest.raises(treetrace.Unsupported, match="result of a Triton launch"):
        treetrace.trace(lambda x: use(axpy[(1,)](x, x, x, 1.0, 4)))(torch.ones(4))
