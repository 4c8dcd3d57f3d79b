"""Compile a small Transformer, check it against eager, and show part of the graph."""

import contextlib
import functools
import time
import timeit

import torch
import treetrace
from torch import nn

SHOWN_NODES = 12


def show(label, seconds):
    print(f"{label:<50}{seconds * 1e3:8.1f} ms", flush=True)


@contextlib.contextmanager
def timed(label):
    started = time.perf_counter()
    yield
    show(label, time.perf_counter() - started)


def describe(node):
    value = node.meta.get("example_value")
    shape = list(value.shape) if isinstance(value, torch.Tensor) else ""
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"  {node.name:<30}{shape!s:<14}{modules[-1] if modules else ''}"


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is tiny, so more threads only add noise to the times.
    model = nn.Transformer(
        64, nhead=4, num_encoder_layers=2, num_decoder_layers=2, dim_feedforward=128, batch_first=True
    ).eval()
    source, target = torch.randn(2, 10, 64), torch.randn(2, 7, 64)
    traced = treetrace.compile(model, backend="eager")  # In the place of torch.compile.

    print('model = treetrace.compile(model, backend="eager")  # Was: torch.compile(...)\n')
    with timed("Warm-up on x + 1 (one-off imports)"):
        treetrace.trace(lambda x: x + 1)(torch.ones(1))
    with timed("Capture of nn.Transformer, and its first run"):
        result = traced(source, target)
    torch.testing.assert_close(result, model(source, target))

    for _ in range(40):  # The first cached calls turn the guards and the graph into Python.
        source, target = torch.randn_like(source), torch.randn_like(target)
        torch.testing.assert_close(traced(source, target), model(source, target))
    for label, call in ("Cached call", traced), ("Eager call", model):
        show(label, min(timeit.repeat(functools.partial(call, source, target), number=1, repeat=20)))

    (capture,) = traced.captures
    nodes = [node for node in capture.graph_module.graph.nodes if node.op.startswith("call_")]
    print(f"\nThe results match eager. The graph has {len(nodes)} operations, and starts:\n")
    print(*map(describe, nodes[:SHOWN_NODES]), sep="\n")


if __name__ == "__main__":
    main()
