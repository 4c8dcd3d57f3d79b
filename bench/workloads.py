"""The programs that are timed."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import models
import torch
import transformers
from torch.utils import _pytree
from treetrace import pytree

MODELS = {"bert-12": "bert", "gpt2-12": "gpt2", "llama-32": "llama", "t5-6": "t5", "resnet-50": "resnet"}


@dataclasses.dataclass
class Workload:
    fn: Callable[..., Any]
    inputs: dict[str, Any]
    for_pytorch: Callable[..., Any] | None = None  # The same program, where PyTorch spells it differently.
    plain: Callable[..., Any] | None = None  # What gives the expected result, where `fn` itself is slow to.


@functools.cache
def model(name: str) -> Workload:
    module, inputs = models.build(MODELS[name], full_depth=True)
    return Workload(module, inputs(2))


@functools.cache
def gpt2_small() -> Workload:
    torch.manual_seed(0)
    module = transformers.GPT2Model(transformers.GPT2Config(use_cache=False)).eval()
    return Workload(module, {"input_ids": torch.randint(50_000, (1, 128))})


def unrelated_module() -> Workload:
    return Workload(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.GELU()), {"input": torch.ones(3, 5)})


def add() -> Workload:
    return Workload(lambda x, y: x + y, {"x": torch.ones(4), "y": torch.ones(4)})


class Tally:
    def __init__(self) -> None:
        self.counts: dict[int, int] = {}

    def note(self, key: int, weight: int = 1) -> None:
        self.counts[key] = self.counts.get(key, 0) + weight


def python_only(rounds: int) -> Workload:
    """Calls, attributes, containers and arithmetic, with one tensor operation at the end."""

    def fn(x):
        tally = Tally()
        for i in range(rounds):
            low, high = i % 7, i // 7
            if isinstance(low, int) and low != 3:
                tally.note(low, weight=len([low, high]))
        return x + sum(tally.counts.values())

    return Workload(fn, {"x": torch.ones(4)})


def tree_map(leaves: int) -> Workload:
    """Each side maps with its own pytree library, over a list of dicts of ten tensors."""
    tree = [{key: torch.randn(2) for key in "abcdefghij"} for _ in range(leaves // 10)]
    return Workload(
        lambda tree: pytree.tree_map(lambda leaf: leaf + 1, tree),
        {"tree": tree},
        for_pytorch=lambda tree: _pytree.tree_map(lambda leaf: leaf + 1, tree),
    )


def nested_conds(depth: int) -> Workload:
    def nested(cond, level, x):
        if level == 0:
            return x.sin()
        return cond(x.sum() > 0, lambda y: nested(cond, level - 1, y + 1), lambda y: y.cos(), (x,))

    def python_if(holds, then, otherwise, operands):
        return then(*operands) if holds else otherwise(*operands)

    return Workload(
        lambda x: nested(torch.cond, depth, x),
        {"x": torch.ones(4)},
        plain=lambda x: nested(python_if, depth, x),
    )


def value_branches(count: int) -> Workload:
    """Dynamo cannot keep an `if` on a tensor's value in one graph, so it gets `torch.cond`."""

    def with_if(x):
        for _ in range(count):
            if x.sum() > 0:
                x = x - 1
            else:
                x = x.cos()
        return x

    def with_cond(x):
        for _ in range(count):
            x = torch.cond(x.sum() > 0, lambda y: y - 1, lambda y: y.cos(), (x,))
        return x

    return Workload(with_if, {"x": torch.ones(4)}, for_pytorch=with_cond)


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.linear(self.norm(x)).relu()


def layers(count: int) -> Workload:
    return Workload(torch.nn.Sequential(*[Block() for _ in range(count)]), {"input": torch.randn(2, 8)})


def loop(rounds: int) -> Workload:
    def fn(x):
        for _ in range(rounds):
            x = x.sin() + 1
        return x

    return Workload(fn, {"x": torch.ones(4)})


def ten_breaks() -> Workload:
    lines = ["def fn(x):", *["    x = x.sin() + 1; os.getpid()"] * 10, "    return x.cos()"]
    names = {"os": os}
    exec("\n".join(lines), names)
    return Workload(names["fn"], {"x": torch.ones(4)})
