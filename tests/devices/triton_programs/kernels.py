"""Kernels and ops for the programs beside this file. TRITON_INTERPRET decides how they are run."""

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def axpy(x, y, out, a, n, BLOCK: tl.constexpr = 4):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, a * tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


@triton.jit
def double_block(source, target):
    target.store([0, 0], 2 * source.load([0, 0]))


def described(x, rows=None):
    out = torch.zeros_like(x)
    source = TensorDescriptor(x, [rows or len(x), x.shape[1]], x.stride(), [4, 8])
    double_block[(1,)](source, TensorDescriptor.from_tensor(out, [4, 8]))
    return out


def prefer(block):
    """Chooses a config without timing any, which would need a GPU."""
    return {
        "early_config_prune": lambda configs, *_, **__: [c for c in configs if c.kwargs["BLOCK"] == block]
    }


def autotuned(kernel, block):
    return triton.autotune([triton.Config({"BLOCK": size}) for size in (2, 8)], ["n"], prefer(block))(kernel)


def launch(x, y, kernel=axpy):
    out = torch.zeros_like(x)
    n = x.numel()
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, 2.0, n)
    return out + 1


@triton_op("treetrace_test::axpy", mutates_args=())
def axpy_op(x: torch.Tensor, y: torch.Tensor, a: float = 2.0) -> torch.Tensor:
    out = torch.empty_like(x)
    wrap_triton(axpy)[(triton.cdiv(x.numel(), 4),)](x, y, out, a, x.numel(), BLOCK=4)
    return out


axpy_op.register_autograd(
    lambda ctx, grad: (ctx.a * grad, grad, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "a", inputs[2]),
)


@triton_op("treetrace_test::accumulate", mutates_args={"total"})
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    n = x.numel()
    wrap_triton(axpy)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, total, total, 1.0, n, BLOCK=4)


@triton_op("treetrace_test::pair", mutates_args=())
def pair(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_zeros(2 * x.shape[0], dtype=torch.int32), x.long() * scale


@triton_op("treetrace_test::undeclared", mutates_args=())
def undeclared(x: torch.Tensor) -> None:
    x.add_(1)


def uses_op(x, y):
    return axpy_op(x.sin(), y).cos()


def targets(graph_module):
    return [node.target for node in graph_module.graph.nodes if node.op.startswith("call")]
