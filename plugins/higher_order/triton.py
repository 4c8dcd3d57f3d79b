"""Triton: a `triton_op` is one custom-op node, and a bare launch is one node too. No kernel runs here."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ...core import _torch
from ...core import plugin_api as api

# Triton is optional and slow to import, so its classes are known by name.
_LAUNCHERS = {
    ("triton.runtime.jit", "JITFunction.run"),
    ("triton.runtime.interpreter", "InterpretedFunction.run"),
    ("triton.runtime.autotuner", "Autotuner.run"),
}
_PINNED = {
    ("triton.runtime.jit", "KernelInterface"),
    ("triton.runtime.autotuner", "Config"),
    ("triton.language.core", "dtype"),
    ("triton.language.core", "constexpr"),
}
_inside_op = contextvars.ContextVar("inside_op", default=False)


@api.hookimpl
def treetrace_speculate_subgraph(op: object) -> api.Model | None:
    definition = _definition(op)
    return None if definition is None else functools.partial(_call_op, _torch.CustomOp(definition).name)


@api.hookimpl
def treetrace_model(target: object) -> api.Model | None:
    if target is torch.library.wrap_triton:
        return _wrap_triton
    if inspect.isfunction(target) and (target.__module__, target.__qualname__) in _LAUNCHERS:
        return _launch
    return None


@api.hookimpl
def treetrace_variable(cls: type) -> api.VariableKind | None:
    if cls is CompiledKernel:
        return api.VariableKind(rebuild=lambda t, variable: api.refuse(_RESULT_USED))
    return api.VariableKind(pinned=True) if _lineage(cls) & _PINNED else None


def _lineage(cls: type) -> set[tuple[str, str]]:
    describe = type.__getattribute__  # A metaclass's own is the user's code.
    return {
        (str(describe(base, "__module__")), describe(base, "__name__")) for base in describe(cls, "__mro__")
    }


def _is_a(kernel: object, name: str) -> bool:
    return any(module.startswith("triton.") and known == name for module, known in _lineage(type(kernel)))


def _definition(op: Any) -> _torch.CustomOpDef | None:
    """The definition behind any spelling of an op, if `triton_op` made it."""
    if type(op) is _torch.OpOverloadPacket:
        op = _torch.OPDEFS.get(_torch.qualified_name(op))
    elif type(op) is _torch.OpOverload:
        op = _torch.OPDEFS.get(_torch.qualified_name(op))
    if (
        type(op) is _torch.CustomOpDef
        and getattr(_torch.CustomOp(op).body, "__module__", None) == "torch._library.triton"
    ):
        return op
    return None


def _call_op(name: str, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
    definition = _torch.CustomOp(_torch.OPDEFS[name])
    op, fn = definition.op, inspect.getclosurevars(definition.body).nonlocals["fn"]
    if definition.fake is not fn:  # Its author has said what it gives.
        return api.tensor_operation(op)(t, *args, **kwargs)
    for device in definition.autocast_devices:
        if api.known_truth(t, api.call(t, torch.is_autocast_enabled, device)):
            raise api.Unsupported(
                f"`{name}` has its own autocast rule.", "Give it a fake with register_fake."
            )

    parameters = {parameter.name: parameter for parameter in _torch.schema_of(op).arguments}
    given = {**dict(zip(parameters, args)), **kwargs}
    if len(given) != len(args) + len(kwargs) or given.keys() - parameters.keys():
        raise api.error(
            t, RuntimeError, f"{name}() was given arguments that do not fit {_torch.schema_of(op)}"
        )
    received = {key: _as_received(t, parameters[key], value) for key, value in given.items()}
    token = _inside_op.set(True)
    try:
        plain = api.as_callable(t, lambda t: api.call(t, fn, **received))
        run_body = api.as_callable(t, lambda t: api.call(t, _without_gradients, plain))
        body = api.speculate_subgraph(t, run_body, name=name)
    finally:
        _inside_op.reset(token)

    leaves = {key: api.flatten(t, value)[0] for key, value in given.items()}
    declared = [key for key in given if parameters[key].alias_info and parameters[key].alias_info.is_write]
    if body.mutates and not declared:
        raise api.SideEffect(
            f"`{name}` writes into a tensor that it did not make.", "Name it in mutates_args."
        )
    learns = api.grad_enabled(t) and any(api.requires_grad(t, leaf) for key in given for leaf in leaves[key])
    # With several results, `setup_context` may mark some of them as having no gradient.
    unsure = learns and definition.setup_context is not None and len(body.outputs) > 1
    like = [_result_like(t, leaf, learns, unsure) for leaf in body.outputs]
    written = [leaf for key in declared for leaf in leaves[key]]
    return api.call_opaque(t, op, args, kwargs, returns=api.unflatten(t, body, like), writes=written)


def _without_gradients(fn: Callable[[], Any]) -> Any:
    with torch.no_grad():
        return fn()


def _as_received(t: api.Tracer, parameter: Any, value: api.Variable) -> api.Variable:
    """The dispatcher converts an argument to the type that the schema names."""
    if issubclass(value.cls, tuple):
        return api.call(t, list, value)
    if value.cls in (int, bool) and str(parameter.type) in ("float", "Optional[float]"):
        return api.call(t, float, value)
    return value


def _result_like(t: api.Tracer, leaf: api.Variable, learns: bool, unsure: bool) -> api.Variable:
    if not api.is_tensor(leaf):
        return leaf
    dtype = api.tensor_info(t, leaf).dtype
    learns = learns and (dtype.is_floating_point or dtype.is_complex)
    return api.tensor_like(t, leaf, requires_grad=learns, vague=(learns and unsure) or None)


def _wrap_triton(t: api.Tracer, kernel: api.Variable, /) -> api.Variable:
    if not {name for _, name in _lineage(kernel.cls)} & {"JITFunction", "InterpretedFunction", "Autotuner"}:
        text = "wrap_triton only works on functions annotated with triton.jit or triton.autotune"
        raise api.error(t, RuntimeError, text)
    return kernel


_RESULT_USED = "The result of a Triton launch is used, but it only exists once the graph runs."


class CompiledKernel:
    """Stands in for what a launch on a GPU returns."""

    def __getattr__(self, name: str) -> Any:
        api.refuse(_RESULT_USED)

    def __repr__(self) -> str:
        api.refuse(_RESULT_USED)


def _grid_of(kernel: Any, config: Any, grid: Any, defaults: Any, /, **arguments: Any) -> tuple[Any, ...]:
    """The grid that a launch would work out, if the autotuner chose `config`."""
    if config is not None:
        if config.pre_hook is not None:
            api.refuse("A Triton config has a `pre_hook`, which would run out of order.")
        arguments.update(config.all_kwargs())
        kernel = kernel.fn
    while type(kernel).__name__ == "Heuristics":
        for name, heuristic in kernel.values.items():
            arguments[name] = heuristic(dict(arguments))
        kernel = kernel.fn
    if kernel.pre_run_hooks:
        api.refuse("A Triton kernel has a pre-run hook, which would run out of order.")
    sizes = tuple(grid({**defaults, **arguments}) if callable(grid) else grid)
    if not 1 <= len(sizes) <= 3:
        api.refuse("A Triton grid must have one, two or three sizes.")
    return sizes + (1,) * (3 - len(sizes))


def _launch(
    t: api.Tracer,
    launched: api.Variable,
    /,
    *args: api.Variable,
    grid: api.Variable,
    warmup: api.Variable,
    **kwargs: api.Variable,
) -> api.Variable:
    if api.known_truth(t, warmup) is not False:
        raise api.Unsupported("A Triton kernel is warmed up.", "Do that outside the traced function.")
    layers = [api.to_python(t, launched)]
    while _is_a(layers[-1].fn, "KernelInterface"):
        layers.append(layers[-1].fn)
    kernel, parameters = layers[0], inspect.signature(layers[-1].fn).parameters
    if any(_is_a(layer, "Autotuner") for layer in layers[1:]):
        raise api.Unsupported("A Triton kernel is autotuned twice.")
    given = {**dict(zip(parameters, args)), **kwargs}
    if len(given) != len(args) + len(kwargs):
        raise api.error(t, TypeError, f"The arguments do not fit the kernel {layers[-1].fn.__name__}")

    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    configs = api.unpack(t, api.get_attribute(t, launched, "configs")) if _is_a(kernel, "Autotuner") else []

    def trace_grids(t: api.Tracer) -> api.Variable:
        choices = configs or [api.from_python(t, None)]
        return api.make_tuple(
            [api.call(t, _grid_of, launched, one, grid, defaults, **given) for one in choices]
        )

    if configs:  # The autotuner calls the grid function any number of times, so it may have no side effect.
        api.speculate_subgraph(t, api.as_callable(t, trace_grids), name="grid")
    grids = api.unpack(t, trace_grids(t))
    if not _inside_op.get():
        _emit_launch(t, layers, given, len(args), grids, [api.to_python(t, config) for config in configs])
    return (
        api.from_python(t, None) if _is_a(layers[-1], "InterpretedFunction") else api.call(t, CompiledKernel)
    )


def _emit_launch(
    t: api.Tracer,
    layers: list[Any],
    given: dict[str, api.Variable],
    positional: int,
    grids: list[api.Variable],
    configs: list[Any],
) -> None:

    kernel, annotations = layers[0], layers[-1].fn.__annotations__
    if len(layers) > 2 or (configs and given.keys() & {"num_warps", "num_stages"}):
        hint = 'Use backend="eager", or put @triton.heuristics above @triton.autotune.'
        reason = "An autotuned Triton kernel has heuristics or launch options of its own."
        api.eager_only(t, api.Unsupported(reason, hint))

    def emit(varying: dict[str, api.Variable], grids: Any, for_compiler: Any = None) -> None:
        constants = {name: api.to_python(t, value) for name, value in given.items() if name not in varying}
        operands = {
            "kernel_idx": _torch.kernel_side_table.add_kernel(kernel),
            "constant_args_idx": _torch.kernel_side_table.add_constant_args(constants),
            "grid": grids,
            "tma_descriptor_metadata": {},
            "kwargs": varying,
        }
        # Which pointers a kernel stores through is known only to Triton's compiler, so any may be.
        written = [leaf for value in varying.values() for leaf in api.flatten(t, value)[0]]
        run = functools.partial(_run, kernel, constants, list(given)[:positional], configs)
        api.call_opaque(
            t,
            _torch.triton_kernel_wrapper_mutation,
            (),
            operands,
            writes=written,
            run=run,
            for_compiler=for_compiler,
        )

    def is_ordinary(name: str) -> bool:
        return name in layers[-1].arg_names and "constexpr" not in str(annotations.get(name))

    def with_more_constants(
        t: api.Tracer, /, *, grid: Any, kwargs: Any, **indices: Any
    ) -> list[api.Variable]:
        """Compilers want everything but tensors and ordinary ints as constants."""
        wanted = [
            name
            for name in kwargs
            if api.is_tensor(given[name]) or (given[name].cls is int and is_ordinary(name))
        ]
        emit({name: kwargs[name] for name in wanted}, grid)
        return []

    def varies(value: api.Variable) -> bool:
        return any(api.is_tensor(leaf) or api.is_symbolic(leaf) for leaf in api.flatten(t, value)[0])

    emit({name: value for name, value in given.items() if varies(value)}, grids, with_more_constants)


def _run(
    kernel: Any,
    constants: dict[str, Any],
    positional: list[str],
    configs: list[Any],
    *,
    grid: list[tuple[int, ...]],
    kwargs: dict[str, Any],
    **indices: Any,
) -> None:
    def chosen(meta: dict[str, Any]) -> tuple[int, ...]:
        fitting = [
            (len(config.kwargs), sizes)
            for config, sizes in zip(configs, grid)
            if all(meta.get(name, value) == value for name, value in config.kwargs.items())
        ]
        if not fitting:
            raise api.Unsupported("The autotuner chose a config that is not among the kernel's own.")
        return max(fitting)[1]

    named = {**constants, **kwargs}
    args = [named.pop(name) for name in positional]
    kernel[grid[0] if len(grid) == 1 else chosen](*args, **named)
