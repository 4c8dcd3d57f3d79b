"""Records a direct launch of a Triton kernel, `kernel[grid](...)`, as one node."""

from __future__ import annotations

import contextvars
import copy
import dataclasses
import functools
import inspect
import sys
from typing import Any

import attrs

from ...core import _torch
from ...core import plugin_api as api

DESCRIPTORS = "triton.tools.tensor_descriptor"
_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg"}
inside_op = contextvars.ContextVar("inside_op", default=False)


def lineage(cls: type) -> set[tuple[str, str]]:
    describe = type.__getattribute__  # A metaclass's own is the user's code.
    return {
        (str(describe(base, "__module__")), describe(base, "__name__")) for base in describe(cls, "__mro__")
    }


def _is_a(kernel: object, name: str) -> bool:
    return any(module.startswith("triton.") and known == name for module, known in lineage(type(kernel)))


RESULT_USED = "The result of a Triton launch is used, but it only exists once the graph runs."


class CompiledKernel:
    """Stands in for the compiled kernel that a Triton launch on a GPU returns. Any use of it is refused."""

    def __getattr__(self, name: str) -> Any:
        api.refuse(RESULT_USED)

    def __repr__(self) -> str:
        api.refuse(RESULT_USED)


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


def launch(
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
    if not inside_op.get():
        positional = dict(zip(parameters, args))
        kept = (
            _pruned(t, launched, positional, {"grid": grid, "warmup": warmup, **kwargs}) if configs else None
        )
        real_configs = [api.to_python(t, config) for config in configs]
        _Launch(layers, given, list(positional), grids, real_configs, kept).emit(t)
    return (
        api.from_python(t, None) if _is_a(layers[-1], "InterpretedFunction") else api.call(t, CompiledKernel)
    )


def _kept_by_pruning(kernel: Any, positional: dict[str, Any], /, **keywords: Any) -> list[int]:
    """The indices of the autotuner's configs that its `early_config_prune` keeps for these arguments."""
    configs = kernel.configs
    if len(configs) < 2 or not kernel.early_config_prune:
        return list(range(len(configs)))
    kept = list(kernel.early_config_prune(configs, positional, **keywords))
    places = [place for place, config in enumerate(configs) if any(config is one for one in kept)]
    if not kept or len(places) != len(kept):
        api.refuse("`early_config_prune` gives no configs, or others than the kernel's own.")
    return places


def _pruned(t: api.Tracer, launched: api.Variable, positional: Any, keywords: Any) -> list[int] | None:
    """Trace `early_config_prune` and return the indices of the configs kept, or None if it is untraceable.

    Compilers do not prune, and a config that is left out may be wrong for these arguments.
    """
    found: list[Any] = []

    def prune(t: api.Tracer) -> api.Variable:
        places = api.call(t, _kept_by_pruning, launched, api.make_dict(t, positional), **keywords)
        found.append(api.to_python(t, places))
        return api.from_python(t, None)

    try:
        api.speculate_subgraph(t, api.as_callable(t, prune), name="early_config_prune")
    except api.Unsupported as refusal:
        api.eager_only(t, refusal)
    return found[0] if found else None


def _is_descriptor(value: api.Variable) -> bool:
    return (value.cls.__module__, value.cls.__name__) == (DESCRIPTORS, "TensorDescriptor")


def _fields_of(t: api.Tracer, descriptor: api.Variable) -> dict[str, api.Variable]:
    fields = {f.name: api.get_attribute(t, descriptor, f.name) for f in dataclasses.fields(descriptor.cls)}
    return {
        name: api.make_list(api.unpack(t, value)) if issubclass(value.cls, tuple | list) else value
        for name, value in fields.items()
    }


def _descriptor(**fields: Any) -> Any:
    return sys.modules[DESCRIPTORS].TensorDescriptor(**fields)


def check_descriptor(t: api.Tracer, descriptor: api.Variable, /) -> None:
    """Add a node that runs a TensorDescriptor's checks, since they need the real tensor's address."""
    if not _is_descriptor(descriptor):
        raise api.UnsupportedValue("A subclass of Triton's TensorDescriptor is made.")
    api.call_opaque(t, _descriptor, (), _fields_of(t, descriptor), for_compiler=lambda t, **fields: ())


def _is_whole(
    base: Any, shape: Any, strides: Any, block_shape: Any, padding: str = "zero", **flags: Any
) -> bool:
    layout = shape == list(base.shape) and strides == list(base.stride())
    return layout and padding == "zero" and not any(flags.values())


@attrs.frozen
class _Launch:
    """One launch of a Triton kernel, with its arguments and grids, ready to be recorded as a node.

    `layers` is the launched kernel, then each that it wraps. `kept` indexes the configs left by pruning.
    """

    layers: list[Any]
    given: dict[str, api.Variable]
    positional: list[str]
    grids: list[api.Variable]
    configs: list[Any]
    kept: list[int] | None

    @property
    def options(self) -> list[str]:
        """The arguments of the launch that are not the kernel's, such as `num_warps`."""
        return [name for name in self.given if name not in self.layers[-1].arg_names]

    def emit(self, t: api.Tracer) -> None:
        descriptors = {
            name: _fields_of(t, value) for name, value in self.given.items() if _is_descriptor(value)
        }
        given = self.given | {name: fields["base"] for name, fields in descriptors.items()}
        if (reason := self._unfit_for_compilers(t, descriptors)) is not None:
            api.eager_only(t, api.Unsupported(reason, "Use `treetrace.trace`."))
        varying = {
            name: value
            for name, value in given.items()
            if any(api.is_tensor(leaf) or api.is_symbolic(leaf) for leaf in api.flatten(t, value)[0])
        }
        constants = {name: api.to_python(t, value) for name, value in given.items() if name not in varying}
        run = functools.partial(_run, self.layers[0], constants, self.positional, self.configs)
        for_compiler = functools.partial(self._for_compiler, given, descriptors)
        _add_node(t, self.layers[0], constants, varying, self.grids, descriptors, run, for_compiler)

    def _unfit_for_compilers(self, t: api.Tracer, descriptors: dict[str, Any]) -> str | None:
        kernel = self.layers[0]
        if len(self.layers) > 2:
            return "@triton.heuristics is beneath @triton.autotune, and not above it."
        if getattr(kernel, "user_defined_pre_hook", False) or getattr(
            kernel, "user_defined_post_hook", False
        ):
            return "An autotuned Triton kernel has a `pre_hook` or a `post_hook`, which compilers ignore."
        named = set(self.layers[-1].arg_names) & _OPTIONS
        if unknown := [*named, *[name for name in self.options if self.configs or name not in _OPTIONS]]:
            return f"A compiler cannot pass `{unknown[0]}` to this Triton kernel."
        if not all(api.known_truth(t, api.call(t, _is_whole, **fields)) for fields in descriptors.values()):
            return "A compiler takes only a TensorDescriptor of a whole tensor, with the usual padding."
        return None

    def _for_compiler(
        self, given: Any, descriptors: Any, t: api.Tracer, /, *, grid: Any, kwargs: Any, **rest: Any
    ) -> list[api.Variable]:
        """Record the launch in the form that compilers take.

        All arguments but tensors and non-constexpr ints become constants, and launch options go in a Config.
        """
        kernel, annotations = self.layers[0], self.layers[-1].fn.__annotations__
        varying = {
            name: value
            for name, value in kwargs.items()
            if api.is_tensor(given[name])
            or (
                given[name].cls is int
                and name not in self.options
                and "constexpr" not in str(annotations.get(name))
            )
        }
        constants = {name: api.to_python(t, value) for name, value in given.items() if name not in varying}
        if self.options:
            triton = sys.modules["triton"]
            config = triton.Config({}, **{name: constants.pop(name) for name in self.options})
            kernel = triton.autotune([config], key=[])(kernel)
        elif self.kept is not None and len(self.kept) < len(self.configs):
            kernel, grid = copy.copy(kernel), [grid[place] for place in self.kept]
            kernel.configs, kernel.cache = [self.configs[place] for place in self.kept], {}
            kernel.early_config_prune = None
        blocks = {
            name: ("stable", (api.to_python(t, fields["block_shape"]),))
            for name, fields in descriptors.items()
        }
        _add_node(t, kernel, constants, varying, grid, blocks)
        return []


_indices: dict[str, int] = {}


def _index_of(constants: dict[str, Any]) -> int:
    """The index of `constants` in torch's side table of Triton kernel arguments.

    Launches with equal constants share one index, so that their blocks are alike.
    """
    table, key = _torch.kernel_side_table, repr(constants)
    if key not in _indices or table.constant_args.get(_indices[key]) != constants:
        _indices[key] = table.add_constant_args(constants)
    return _indices[key]


def _add_node(
    t: api.Tracer,
    kernel: Any,
    constants: dict[str, Any],
    varying: dict[str, api.Variable],
    grids: Any,
    descriptors: dict[str, Any],
    run: Any = None,
    for_compiler: Any = None,
) -> None:
    operands = {
        "kernel_idx": _torch.kernel_side_table.add_kernel(kernel),
        "constant_args_idx": _index_of(constants),
        "grid": grids,
        "tma_descriptor_metadata": descriptors,
        "kwargs": varying,
    }
    # Which pointers a kernel stores through is known only to Triton's compiler, so any may be.
    written = [leaf for value in varying.values() for leaf in api.flatten(t, value)[0]]
    op = _torch.triton_kernel_wrapper_mutation
    api.call_opaque(t, op, (), operands, writes=written, run=run, for_compiler=for_compiler)


def _run(
    kernel: Any,
    constants: dict[str, Any],
    positional: list[str],
    configs: list[Any],
    *,
    grid: list[tuple[int, ...]],
    kwargs: dict[str, Any],
    tma_descriptor_metadata: dict[str, Any],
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

    descriptors = {name: _descriptor(**fields) for name, fields in tma_descriptor_metadata.items()}
    named = {**constants, **kwargs, **descriptors}
    args = [named.pop(name) for name in positional]
    kernel[grid[0] if len(grid) == 1 else chosen](*args, **named)
