"""Compile a small Transformer: the answer comes at once, and compiled code takes over once it is checked."""

import contextlib
import functools
import time
import timeit

import torch
import treetrace
from torch import nn

SHOWN_NODES = 8


def show(label, seconds):
    print(f"{label:<50}{seconds * 1e3:9.2f} ms", flush=True)


@contextlib.contextmanager
def timed(label):
    started = time.perf_counter()
    yield
    show(label, time.perf_counter() - started)


def show_a_call(label, fn, inputs):
    show(label, min(timeit.repeat(functools.partial(fn, *inputs), number=1, repeat=50)))


def describe(node):
    value = node.meta.get("example_value")
    shape = list(value.shape) if isinstance(value, torch.Tensor) else ""
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"  {node.name:<30}{shape!s:<14}{modules[-1] if modules else ''}"


@torch.no_grad()
def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is tiny, so more threads only add noise to the times.
    layer = nn.TransformerDecoderLayer(32, nhead=4, dim_feedforward=64, batch_first=True)
    model = nn.TransformerDecoder(layer, num_layers=4).eval()
    inputs = torch.randn(1, 7, 32), torch.randn(1, 10, 32)

    print("model = treetrace.compile(model)  # Was: torch.compile(model)\n")
    with timed("The first answer, one-off imports included"):
        compiled = treetrace.compile(model)
        result = compiled(*inputs)
    torch.testing.assert_close(result, model(*inputs))
    show_a_call("A call in plain Python", model, inputs)
    show_a_call("A call in the eager tier", compiled, inputs)

    with timed("Waiting for Inductor, which a job need not do"):
        treetrace.wait()
    with timed("The call that checks its code"):
        result = compiled(*inputs)
    torch.testing.assert_close(result, model(*inputs))
    (capture,) = compiled.captures
    show_a_call(f"A call in the {capture.tier} tier", compiled, inputs)
    print(f"\n{treetrace.status(compiled)}")

    nodes = [node for node in capture.graph_module.graph.nodes if node.op.startswith("call_")]
    print(f"\nThe results match plain Python's. The graph has {len(nodes)} operations, and starts:\n")
    print(*map(describe, nodes[:SHOWN_NODES]), sep="\n")


if __name__ == "__main__":
    main()
