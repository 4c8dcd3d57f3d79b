"""The private members of torch's tensors, operators, symbols and Dims."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def version_of(tensor: torch.Tensor) -> int:
    """The tensor's version counter, which counts mutations. 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_symbolic_sizes(tensor: Any) -> bool:
    return tensor._has_symbolic_sizes_strides  # type: ignore[no-any-return]


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def schema_of(op: Any) -> Any:
    return op._schema


def qualified_name(op: Any) -> str | None:
    """`namespace::name` for an operator or a packet of them."""
    return getattr(op, "_qualified_op_name", None) or getattr(op, "_name", None)


class CustomOp:
    """The name, operator and Python functions of a `torch.library.custom_op`, from its private fields."""

    def __init__(self, definition: Any) -> None:
        self.name: str = definition._qualname
        self.op = definition._opoverload
        self.body = definition._init_fn
        self.fake = definition._abstract_fn
        self.setup_context = definition._setup_context_fn
        self.functions = [*definition._backend_fns.values(), self.setup_context, definition._backward_fn]
        self.autocast_devices = list(getattr(definition, "_autocast_dtype", ())) or [
            device for device in ("cpu", "cuda") if getattr(definition, f"_autocast_{device}_dtype", None)
        ]


def dim_classes() -> tuple[Any, Any, Any] | None:
    """torch.export's classes of Dims, hints and static Dims. None if their module has not been imported."""
    module = sys.modules.get("torch.export.dynamic_shapes")
    return (module.Dim, module._DimHint, module._StaticDim) if module else None


def own_expression(number: Any) -> Any:
    """The sympy expression of a symbolic number, before the ShapeEnv's replacements are applied."""
    return number.node._expr


def static_value(env: Any, expression: Any, **options: Any) -> Any:
    """The value that an expression is known to have, found without a guard. None if there is none."""
    return env._maybe_evaluate_static(expression, **options)


def mark_as_size(env: Any, symbol: Any) -> None:
    env._constrain_range_for_size(symbol)


_LEARNT = "axioms", "var_to_range", "replacements", "divisible", "size_like"
# The caches of these methods would skip a forgotten fact when it is asserted again.
_CACHED = "guard_or_defer_runtime_assert", "_maybe_guard_rel", "_inner_evaluate_expr"


@contextlib.contextmanager
def forgetting(env: Any) -> Iterator[None]:
    """On leaving, undo what run-time asserts within the block have taught a ShapeEnv about older symbols."""
    saved = {name: getattr(env, name).copy() for name in _LEARNT if name in vars(env)}
    asserts = {symbol: list(facts) for symbol, facts in env.deferred_runtime_asserts.items()}
    count = env.num_deferred_runtime_asserts
    try:
        yield
    finally:
        if env.num_deferred_runtime_asserts != count:
            env.var_to_range.update(saved.pop("var_to_range"))
            vars(env).update(saved, deferred_runtime_asserts=asserts)
            if hasattr(env, "_replacements_version_counter"):  # From torch 2.13.
                env._replacements_version_counter += 1
            env._version_counter += 1
            env._prev_cache_key = env._get_key()
            for name in _CACHED:
                getattr(getattr(env, name, None), "cache_clear", tuple)()


def has_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def cpu_features() -> dict[str, Any]:
    """The instruction sets of this processor, which decide whether a compiled kernel can run on it."""
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    flags = {name: value for name, value in found.items() if type(value) is bool}
    return flags | {"level": torch.backends.cpu.get_cpu_capability()}


def current_cuda_device() -> int:
    return torch.cuda.current_device() if torch.cuda._initialized else 0


def module_call_without_global_hooks() -> Callable[..., Any]:
    """A copy of `Module._call_impl` that runs a module's own hooks, but no global ones."""
    call = torch.nn.Module._call_impl
    names: dict[str, Any] = {
        name: {} if name.startswith("_global_") and isinstance(value, dict) else value
        for name, value in call.__globals__.items()
    }
    return types.FunctionType(call.__code__, names)


def example_for(env: Any, symbol: Any) -> Any:
    """A symbol's value in this call or, for an unbacked symbol, a small value within its range."""
    import sympy

    bounds = env.var_to_range[symbol]
    known = env.backed_var_to_val.get(symbol)
    return max(min(sympy.Integer(3), bounds.upper), bounds.lower) if known is None else known


def mark_static_inputs(module: torch.fx.GraphModule, static: list[bool]) -> None:
    """Tell AOTAutograd which inputs are parameters and buffers, in the way that Dynamo does."""
    module.meta["dynamo_compile_id"] = None
    module._param_name_to_source = {}  # type: ignore[assignment]
    for node, is_static in zip(module.graph.find_nodes(op="placeholder"), static):
        node._dynamo_source = None
        if is_static:
            node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def forbids_recompiling() -> bool:
    return getattr(stance(), "stance", None) in ("eager_on_recompile", "fail_on_recompile")


def stance() -> Any:
    """The stance from `torch.compiler.set_stance`. None if Dynamo has not been imported."""
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs any forward or backward hook, its own or global."""
    own = module._backward_hooks, module._backward_pre_hooks, module._forward_hooks, module._forward_pre_hooks
    return any(own) or bool(torch.nn.modules.module._has_any_global_hook())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def uses_cuda_graphs(options: dict[str, Any]) -> bool:
    """Whether Inductor uses CUDA graphs with these options. It then bakes in the addresses of parameters."""
    config = sys.modules.get("torch._inductor.config")
    return bool(options.get("triton.cudagraphs", config and config.triton.cudagraphs))


def is_freezing(options: dict[str, Any]) -> bool:
    config = sys.modules.get("torch._inductor.config")
    usual = config.freezing if config else os.environ.get("TORCHINDUCTOR_FREEZING") == "1"
    return bool(options.get("freezing", usual))


def is_sole_owner(tensor: Any) -> bool:
    """Whether nothing but this Python tensor, and its storage's Python object, holds the tensor's memory."""
    owners = tensor._use_count(), torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return owners == (1, 2)


@functools.cache
def can_resize_when_marked() -> bool:
    """Whether a storage that is marked copy-on-write can be resized and then written. Not in torch 2.13."""
    tensor = torch.zeros(1, device="cpu")
    tensor._lazy_clone()
    with contextlib.suppress(RuntimeError):
        return tensor.resize_(64).zero_() is tensor
    return False


def _resize_unmarked(storage: weakref.ref[Any], size: int) -> Any:
    alive: Any = storage()
    alive.data_ptr()
    return torch.UntypedStorage.resize_(alive, size)


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Mark a tensor's storage copy-on-write, which the next write clears. Gives whether it is marked.

    A lazy clone that is dropped at once leaves the mark, and does not move the memory.
    """
    with contextlib.suppress(RuntimeError):
        tensor.detach()._lazy_clone()
        if not can_resize_when_marked():
            storage: Any = tensor.untyped_storage()
            storage.resize_ = functools.partial(_resize_unmarked, weakref.ref(storage))
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def is_plain_leaf(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and not any(hook_tables(tensor))


def has_node_hooks(leaf: torch.Tensor) -> bool:
    """Whether a leaf's AccumulateGrad node has Python hooks. Only the handle of a new hook can list them."""
    with torch.enable_grad():
        step: Any = leaf.view_as(leaf).grad_fn if leaf.requires_grad else None
    if (node := step and step.next_functions[0][0]) is None:  # A view made without gradients has no node.
        return False
    with node.register_hook(lambda *_: None) as after, node.register_prehook(lambda *_: None) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (before, after))


def add_guard(env: Any, fact: Any) -> None:
    """Append `fact` to a ShapeEnv's guards, without letting it refine ranges or replace symbols."""
    if not env._suppress_guards_tls() and all(guard.expr != fact for guard in env.guards):
        env.guards.append(torch._guards.ShapeGuard(fact, env._get_sloc(), False))


def keep_scalar_inputs_unread(fake_mode: Any) -> None:
    """Stop a fake mode from giving the value of a 0-d tensor a symbol, which only Dynamo can guard."""
    fake_mode.fake_tensor_converter.export = True


def forget_real_tensors(context: Any) -> None:
    """Clear a TracingContext's weak references to real tensors.

    Compiled code keeps its context, and those references would make `swap_tensors` refuse.
    """
    context.tensor_to_context.clear()
    context.fake_mode.fake_tensor_converter.meta_converter.describer.lookup_tensor.clear()


@functools.cache
def _saved_names(cls: type) -> tuple[str, ...]:
    return tuple(name for name in dir(cls) if name.startswith("_raw_saved_"))


def saved_by_node(tensors: list[Any]) -> Iterator[tuple[Any, list[torch.Tensor]]]:
    """Each node in these tensors' autograd graph, with what it saves. An operand is saved as itself."""
    pending, seen = [getattr(tensor, "grad_fn", None) for tensor in tensors], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
            yield node, [part.data for part in _saved_by(node) if part.data is not None]


def saved_tensors(tensors: list[Any]) -> list[torch.Tensor]:
    return [tensor for _, saved in saved_by_node(tensors) for tensor in saved]


def saved_storages(tensors: list[Any]) -> set[int]:
    return set(map(storage_id, saved_tensors(tensors)))


def _saved_by(node: Any) -> list[Any]:
    saved = [getattr(node, name) for name in _saved_names(node.__class__)]
    return [part for one in saved for part in (one if type(one) is tuple else [one])]


def runs_python(node: Any) -> bool:
    """Whether an autograd node may run Python: an `autograd.Function`'s backward, or an unpack hook."""
    if isinstance(node, torch.autograd.function.BackwardCFunction) or node.name().endswith("CopySlices"):
        return True
    return any(part.unpack_hook for part in _saved_by(node))


def own_hooks(leaf: torch.Tensor) -> list[Any] | None:
    """The hooks from `leaf.register_hook`. None if the leaf also has a post-accumulate-grad hook."""
    before, after = hook_tables(leaf)
    return None if after else list(before.values())


def register_first_hook(tensor: torch.Tensor, hook: Any) -> Any:
    """`tensor.register_hook`, ahead of the hooks that it has."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)  # The engine reads the plain dict's order, which `move_to_end` leaves.
    return handle


def set_sequence_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def after_the_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def remove_last_hook(tensor: torch.Tensor, hook: Any) -> None:
    hooks: Any = tensor._backward_hooks
    del hooks[next(key for key in reversed(hooks) if hooks[key] is hook)]


def collectives_module() -> Any:
    """The module of the functional collectives, if it has been imported."""
    return sys.modules.get("torch.distributed._functional_collectives")


def wraps_collective_results(function: object) -> bool:
    return function is getattr(collectives_module(), "_maybe_wrap_tensor", ...)


def only_runs_its_subgraph(op: Any) -> bool:
    """Whether a BaseHOP just calls its subgraph: its class overrides no dispatch or fake implementation."""
    own = [
        cls for cls in type(op).__mro__ if not cls.__module__.startswith("torch._higher_order_ops.base_hop")
    ]
    return not any(name.startswith("_call_") or name == "_fake_impl" for cls in own for name in vars(cls))


def is_checkpointing_selectively() -> bool:
    """Whether there are dispatch modes, and all are those of selective checkpointing."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return bool(modes) and all(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def hook_tables(leaf: torch.Tensor) -> tuple[Any, Any]:
    """A leaf's two dicts of hooks: those from `register_hook`, and the post-accumulate-grad ones."""
    return leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}


def composite_kernel(op: Any) -> Any:
    """The CompositeImplicitAutograd kernel that decomposes an ATen operator in inference mode. Else None.

    In inference mode such an operator reaches a dispatch mode undecomposed.
    """
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not (
        torch.is_inference_mode_enabled() and isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    ):
        return None
    name = op.name()
    is_composite = torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )
    if not is_composite or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
        return None
    return functools.partial(op._op_dk, key)
