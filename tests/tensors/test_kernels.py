"""What is inferred of each operator's results, against its real kernel, on operands of several layouts.

Set TREETRACE_SAMPLES to try every operator, with that many samples of each.
"""

import itertools
import os
import warnings

import pytest
import torch
import treetrace
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from treetrace.core.ir.metadata import TensorMeta

SAMPLES = int(os.environ.get("TREETRACE_SAMPLES", 0))
ONCE_WRONG = "roll", "nn.functional.batch_norm", "nn.functional.max_pool1d", "linalg.pinv"
OPERATORS = [
    info
    for index, info in enumerate(op_db)
    if (SAMPLES or index % 12 == 0 or info.name in ONCE_WRONG)
    and torch.float32 in info.supported_dtypes("cpu")
    and "wrapper_set_seed" not in getattr(getattr(info.op, "__code__", None), "co_names", ())
]


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def layout_of(shape, strides, dtype):
    """The stride of an axis of size 1 means nothing. The graph checks it if Python asks."""
    return (
        tuple(shape),
        [stride for size, stride in zip(shape, strides) if size > 1 and 0 not in shape],
        dtype,
    )


def sharing(storages):
    return [storages.index(storage) for storage in storages]


def compare(op, args, kwargs):
    leaves, structure = pytree.tree_flatten((args, kwargs))
    inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def fn(*tensors):
        rest = iter(tensors)
        args, kwargs = structure.unflatten([next(rest) if torch.is_tensor(leaf) else leaf for leaf in leaves])
        return [leaf for leaf in pytree.tree_leaves(op(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]

    capture = treetrace.trace(fn)
    try:
        results = fn(*inputs)
        capture(*inputs)
    except treetrace.InternalError:
        raise
    except Exception:
        return
    ir = capture.captures[0]._ir
    nodes = dict(zip(map(id, capture.captures[0].flat_inputs(*inputs)), ir.graph.inputs))
    fresh = [result for result in dict.fromkeys(results) if not any(result is given for given in inputs)]
    assert len(fresh) == len(ir.graph.outputs), "A result is taken for its operand, or the reverse."
    for real, node in zip(fresh, ir.graph.outputs):
        meta: TensorMeta = node.value
        if real.layout is not torch.strided or meta.symbolic or meta.path_dependent:
            continue
        assert layout_of(meta.shape, meta.strides, meta.dtype) == layout_of(
            real.shape, real.stride(), real.dtype
        )
        for given in inputs:
            if id(given) in nodes and given.layout is torch.strided and real.numel():
                is_shared = real.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
                assert (node.storage is not None and node.storage is nodes[id(given)].storage) == is_shared


@pytest.mark.parametrize("info", OPERATORS, ids=lambda info: info.full_name)
def test_inferred_results_are_the_real_kernels(info):
    torch.manual_seed(0)
    samples = list(itertools.islice(info.sample_inputs("cpu", torch.float32), 40))
    chosen = samples[:: -max(len(samples) // (SAMPLES or 2), 1)]
    for sample, arrange, autocast in itertools.product(
        chosen, [torch.clone, transposed, channels_last], [False, True]
    ):
        if autocast and arrange is not torch.clone:
            continue
        args, kwargs = pytree.tree_map_only(
            torch.Tensor,
            lambda tensor, arrange=arrange: arrange(tensor) if tensor.layout is torch.strided else tensor,
            ((sample.input, *sample.args), sample.kwargs),
        )
        with warnings.catch_warnings(), torch.autocast("cpu", enabled=autocast):
            warnings.simplefilter("ignore")
            compare(info.op, args, kwargs)


@pytest.mark.parametrize("make", [torch.randn, torch.ones])
def test_compile_takes_an_operation_whose_data_decides_the_rank_of_a_result(make):
    def fit(a, b):
        return torch.linalg.lstsq(a.mul_(2), b, driver="gelsd").residuals + 1

    a, b = make(2, 2, 4, 3), torch.randn(2, 2, 4, 3)
    torch.testing.assert_close(treetrace.compile(fit)(a.clone(), b), fit(a.clone(), b))
