"""Each suite yields (name, scenario). All but `cases` run code written outside this project."""

import copy
import functools
import importlib
import itertools
import unittest
from collections.abc import Iterator

import torch
from oracle import Scenario
from torch.utils import _pytree

Suite = Iterator[tuple[str, Scenario]]

CPYTHON_FILES = """augassign binop bool class compare contains contextlib decorators defaultdict
dictcomps dictviews exception_variations generators isinstance iter keywordonlyarg list patma
positional_only_arg property raise richcmp scope slice super tuple with yield_from""".split()


def cases() -> Suite:
    """The project's own scenarios: Python semantics, guards, side effects, tensors and pytrees."""
    from test_scenarios import SCENARIOS

    yield from SCENARIOS.items()


def nn() -> Suite:
    """Every torch.nn module in PyTorch's own ModuleInfo database, in train and eval mode."""
    from torch.testing._internal.common_modules import module_db

    def scenario(info, training, wrap):
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=False, training=training
        )
        results = []
        for sample in [s for s in samples if s.forward_input][:3]:
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).train(training)
            results.append((wrap(module)(*given.args, **given.kwargs), module))
        return results

    for info, training in itertools.product(module_db, (True, False)):
        yield f"{info.name}:{'train' if training else 'eval'}", functools.partial(scenario, info, training)


def ops() -> Suite:
    """Every operator in PyTorch's own OpInfo database, with the shape and dtype seen in the trace."""
    from torch.testing._internal.common_methods_invocations import op_db

    def scenario(info, wrap):
        op = info.op

        def fn(*args, **kwargs):
            out = op(*args, **kwargs)
            return out, (out.shape, out.dtype) if isinstance(out, torch.Tensor) else None

        traced, results = wrap(fn), []
        dtype = min(info.supported_dtypes("cpu"), key=lambda d: (d != torch.float32, str(d)))
        for sample in itertools.islice(info.sample_inputs("cpu", dtype), 4):
            torch.manual_seed(0)
            results.append(traced(sample.input, *sample.args, **sample.kwargs))
        return _pytree.tree_map_only(torch.Tensor, torch.Tensor.to_dense, results)

    for info in op_db:
        # Left out: uninitialised results, and OpInfo's own reseeding wrappers.
        names = getattr(getattr(info.op, "__code__", None), "co_names", ())
        if "empty" not in info.name and "resize" not in info.name and "wrapper_set_seed" not in names:
            yield info.full_name, functools.partial(scenario, info)


def transformers() -> Suite:
    """Every architecture of the `transformers` package that `zoo` can shrink, unmodified."""
    from . import zoo

    def scenario(kind, wrap):
        model, inputs = zoo.build(kind)
        traced = wrap(model)
        with torch.no_grad():
            return [traced(**given) for given in inputs]

    for kind in zoo.architectures():
        yield kind, functools.partial(scenario, kind)


def libraries() -> Suite:
    """Training code on other people's libraries, and on torch's own training features."""
    from . import libraries

    for name, scenario in vars(libraries).items():
        if name.startswith("case_"):
            yield name.removeprefix("case_"), scenario


def cpython() -> Suite:
    """CPython's own regression tests, each method traced whole with its assertions."""

    def scenario(case, wrap):
        case = copy.copy(case)
        method = getattr(case, case._testMethodName)

        def fn(x):
            method()
            return x + 1

        fn.func = method  # As on a partial: the body that must not run natively.
        case.setUp()
        try:
            return wrap(fn)(torch.ones(1))
        finally:
            case.tearDown()

    for file in CPYTHON_FILES:
        module = importlib.import_module(f"test.test_{file}")
        for cls in list(vars(module).values()):
            if (
                isinstance(cls, type)
                and issubclass(cls, unittest.TestCase)
                and cls.__module__ == module.__name__
            ):
                for name in unittest.defaultTestLoader.getTestCaseNames(cls):
                    yield f"{file}:{cls.__name__}.{name}", functools.partial(scenario, cls(name))


SUITES = {suite.__name__: suite for suite in (cases, nn, ops, transformers, libraries, cpython)}
