"""The private parts of torch's compilers and of its autograd engine that the tiers use."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

TAKES_BOXED_GRADIENTS = hasattr(torch.autograd.function.BackwardCFunction, "apply_boxed")
_OWN_MEMORY = "non_alias", "unsafe_view_alias"
_COSTLY = frozenset("pow exp log log1p expm1 sqrt rsqrt sin cos tanh sigmoid".split())
# What a graph of ours never has. Not every release has each of these.
_EXTRAS = (
    "bw_donated_idxs",
    "is_rng_op_functionalized",
    "num_backward_tokens",
    "num_graphsafe_rng_states",
    "num_intermediate_bases",
    "num_opaque_objects_saved_for_bw",
    "tokens",
)


@attrs.define(eq=False)
class Halves:
    """The forward and the backward that AOTAutograd has compiled, without its Function and its wrappers."""

    _forward: Callable[[list[Any]], Any]
    _backward: Callable[[list[Any]], Any]
    _facts: Any
    needing_grad: list[int]  # The results that take a gradient.
    _fitting: Any = None  # The shapes and strides of gradients that have needed no copy.

    @classmethod
    def behind(cls, node: Any) -> Halves | None:
        """The compiled forward and backward behind an autograd node. None if AOTAutograd did not make it."""
        full = getattr(node, "_forward_cls", None)
        if full is None or not hasattr(full, "compiled_fw"):
            return None
        facts = full.metadata
        if (
            any(getattr(facts, name, None) for name in _EXTRAS)
            or any(fact.mutation_type.name != "NOT_MUTATED" for fact in facts.input_info)
            or any(fact.output_type.name not in _OWN_MEMORY for fact in facts.output_info)
        ):
            raise NotImplementedError("it needs more of AOTAutograd than a forward and a backward")
        needing_grad = [place for place, fact in enumerate(facts.output_info) if fact.requires_grad]
        return cls(_bare(full.compiled_fw), _bare(full.compiled_bw), facts, needing_grad)

    def forward(self, operands: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Run the compiled forward. Gives its results, and the tensors and the sizes saved for backward."""
        results, count = list(_without_autocast(self._forward, operands)), len(self._facts.output_info)
        end = len(results) - (self._facts.num_symints_saved_for_bw or 0)
        tensors = [part.detach() if part._is_view() else part for part in results[:end]]
        return tensors[:count], tensors[count:], results[end:]

    def backward(self, sizes: list[Any], saved: list[Any], gradients: list[Any]) -> Sequence[Any]:
        """Run the compiled backward.

        It empties the lists of tensors, so that each is freed after its last use.
        """
        layouts = [(gradient.shape, gradient.stride()) for gradient in gradients]
        if layouts != self._fitting:
            from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd

            pairs = zip(gradients, self._facts.subclass_tangent_meta)
            fitted = [AOTDispatchAutograd.process_runtime_tangent(*pair)[0] for pair in pairs]
            if all(new is old for new, old in zip(fitted, gradients)):
                self._fitting = layouts
            gradients[:] = fitted
            del fitted, pairs
        operands = [*sizes, *saved, *gradients]
        saved.clear()
        gradients.clear()
        return self._backward(operands)  # type: ignore[no-any-return]


def call_and_unwrap(compiled: Callable[..., Any], operands: list[Any]) -> tuple[Any, Any]:
    """Call `compiled` once. Gives its results, and a way to call Inductor's function without the wrappers.

    That is None unless the wrappers passed the operands and results through unchanged. It takes a list,
    runs without autograd and autocast, and does not bump version counters.
    """
    graph_class = getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)
    if graph_class is None:
        return compiled(*operands), None
    original, seen, thread = graph_class.__call__, [], threading.get_ident()

    def noting(self: Any, inputs: list[Any]) -> Any:
        given, outputs = list(inputs), original(self, inputs)
        seen.extend([(self, given, list(outputs))] * (threading.get_ident() == thread))
        return outputs

    graph_class.__call__ = noting
    try:
        results = compiled(*operands)
    finally:
        graph_class.__call__ = original
    if len(seen) != 1 or [[*map(id, parts)] for parts in seen[0][1:]] != [
        [*map(id, operands)],
        [*map(id, results)],
    ]:
        return results, None
    return results, functools.partial(_below_autograd, seen[0][0].current_callable)


def _below_autograd(function: Callable[[list[Any]], Any], operands: list[Any]) -> Any:
    if not torch.is_grad_enabled():
        return _without_autocast(function, operands)
    torch._C._set_grad_enabled(False)
    try:
        return _without_autocast(function, operands)
    finally:
        torch._C._set_grad_enabled(True)


def _without_autocast(function: Callable[[list[Any]], Any], operands: list[Any]) -> Any:
    if not torch._C._is_any_autocast_enabled():
        return function(operands)
    with torch._C._DisableAutocast():
        return function(operands)


def _bare(compiled: Any) -> Callable[[list[Any]], Any]:
    """Strip the wrappers from a compiled function, and give a callable that takes a list of operands.

    Inductor's own wrappers only matter in a first call, and to hide the function from Dynamo.
    """
    hiding = torch.compiler.disable(_bare).__code__
    while getattr(compiled, "__code__", None) is hiding:
        compiled = compiled.__wrapped__
    if type(compiled).__name__ == "CompiledFxGraph":
        return compiled.current_callable  # type: ignore[no-any-return]
    return compiled if getattr(compiled, "_boxed_call", False) else lambda operands: compiled(*operands)


def hide_from_dynamo(*functions: Any) -> None:
    """Make Dynamo skip these functions and all that they call, at no cost to a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_plain_gradient(gradient: Any) -> bool:
    """Whether a kernel can read a gradient's memory: it is a plain strided tensor.

    A lazy zero, a lazy negation or conjugate, and a batch of gradients are not.
    """
    return (
        type(gradient) is torch.Tensor
        and gradient.layout is torch.strided
        and not (gradient.is_neg() or gradient.is_conj() or gradient._is_zerotensor())
        and not torch._C._functorch.is_legacy_batchedtensor(gradient)
    )


def inputs_needing_gradients(ctx: Any, tensors: Sequence[int]) -> tuple[bool, ...]:
    """`ctx.needs_input_grad`, less the inputs that the running backward pass does not ask for.

    `tensors` are the places of the inputs that are tensors.
    """

    def is_asked(node: Any) -> bool:
        try:
            return bool(torch._C._will_engine_execute_node(node))
        except RuntimeError:  # It will not say so of a leaf that `autograd.grad` has been asked for.
            return True

    needed = list(ctx.needs_input_grad)
    for place, (node, _) in zip(tensors, ctx.next_functions, strict=True):
        if node is not None:  # A view that was made without gradients has none, though it may require grad.
            needed[place] = is_asked(node)
    return tuple(needed)


def checkpoints_hook() -> Any:
    """The pack hook for saved tensors of the enclosing `torch.utils.checkpoint`, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Switch the caller's saved-tensor hooks off, so that others may be set meanwhile."""
    engine, taken = torch._C._autograd, []
    while hooks := engine._top_saved_tensors_default_hooks(True):
        taken.append(hooks)
        engine._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(taken):
            engine._push_saved_tensors_default_hooks(*hooks)


@contextlib.contextmanager
def dropping_open_dispatch_modes() -> Iterator[None]:
    """On leaving, pop the dispatch modes that a failed trace has left on the stack."""
    depth = torch._C._len_torch_dispatch_stack()
    try:
        yield
    finally:
        while torch._C._len_torch_dispatch_stack() > depth:
            torch.utils._python_dispatch._get_current_dispatch_mode().__exit__(None, None, None)  # type: ignore[union-attr]


def changed_settings(config: Any) -> dict[str, Any]:
    """The non-default settings of one of torch's config modules. `config` is None if it is not imported."""
    if config is None:
        return {}
    from torch.utils._config_module import _UNSET_SENTINEL

    def is_default(entry: Any, value: Any) -> bool:
        return entry.env_value_default is _UNSET_SENTINEL and entry.default == value

    # A setting that a patch has put back counts as set.
    found = config._get_dict(skip_default=True)
    return {name: value for name, value in found.items() if not is_default(config._config[name], value)}


def static_context(mode: Any, inputs: list[Any]) -> Any:
    """A TracingContext that declares every size of `inputs` static.

    Without it, AOTAutograd makes each size of a real tensor a symbol of its own.
    """
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatefulSymbolicContext

    def static(tensor: torch.Tensor, name: str) -> Any:
        return StatefulSymbolicContext(
            dynamic_sizes=[DimDynamic.STATIC] * tensor.dim(),
            view_base_context=None if tensor._base is None else static(tensor._base, f"{name}_base"),
            tensor_source=ConstantSource(name),
        )

    context = torch._guards.TracingContext(mode)
    for index, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            context.tensor_to_context[value] = static(value, f"input{index}")
    return context


def record_cache_artifacts(data: bytes) -> None:
    """Add another process's serialized artifacts to what `torch.compiler.save_cache_artifacts` saves."""
    from torch.compiler._cache import CacheArtifactManager

    for kind, artifacts in (CacheArtifactManager.deserialize(data) or {}).items():
        new = [artifact for artifact in artifacts if artifact not in CacheArtifactManager._seen_artifacts]
        CacheArtifactManager._new_cache_artifacts[kind] += new
        CacheArtifactManager._seen_artifacts.update(new)


def public_name(function: types.FunctionType) -> tuple[str, str] | None:
    """The module and name of a function made by `boolean_dispatch`, which pickle cannot find. Else None."""
    is_dispatcher = function in torch._jit_internal.boolean_dispatched
    return (function.__module__, function.__name__) if is_dispatcher else None


def by_public_name(module: str, name: str) -> Any:
    return getattr(sys.modules[module], name)


def build_under_another_name() -> None:
    """Patch Inductor's C++ builder to write each library under a temporary name, and rename it when done.

    Inductor takes any file of the right name for a finished library, even if its linker was killed.
    """
    from torch._inductor.cpp_builder import CppBuilder

    build = CppBuilder.build

    def build_and_rename(self: Any) -> None:
        target, suffix = self.get_target_file_path(), f".{os.getpid()}.part"
        self._output += suffix
        build(self)
        os.replace(target + suffix, target)

    CppBuilder.build = build_and_rename  # type: ignore[method-assign]


def renew_compile_pool() -> None:
    """Drop Inductor's thread pool if its threads are dead, as after a fork, where using it would hang."""
    from torch._inductor.async_compile import AsyncCompile

    pool: Any = AsyncCompile.pool
    if pool.cache_info().currsize and not all(thread.is_alive() for thread in pool()._threads):
        pool.cache_clear()


def kernel_build_command() -> str:
    """torch's version and the C++ compiler's command line: all that decides how a CPU kernel is built."""
    from torch._inductor import cpp_builder, cpu_vec_isa

    options = cpp_builder.CppTorchDeviceOptions(
        vec_isa=cpu_vec_isa.pick_vec_isa(), device_type="cpu", include_pytorch=False
    )
    return torch.__version__ + cpp_builder.CppBuilder("o", "i", options).get_command_line()


def load_extension(cache: Any, path: str, key: str) -> Any:
    return cache._load_library(path, key)


def onednn_linear_on_any_weight() -> Any:
    """A context in which Inductor lowers oneDNN's linear for any weight, not only for graph constants."""
    from unittest import mock

    from torch._inductor import ir, lowering, mkldnn_ir

    def lowered(kind: Any) -> Callable[..., Any]:
        return lambda *args: ir.TensorBox.create(kind.create(*args))

    linear = torch.ops.mkldnn._linear_pointwise
    ours = {linear.default: lowered(mkldnn_ir.LinearUnary), linear.binary: lowered(mkldnn_ir.LinearBinary)}
    return mock.patch.dict(lowering.lowerings, ours)


def scalars_outside_loops() -> Any:
    """A context in which Inductor computes a costly scalar once, and not again for each element.

    Adam's bias correction is an example.
    """
    from unittest import mock

    from torch._inductor import graph, ir
    from torch.utils._pytree import tree_leaves

    def is_scalar(value: Any) -> bool:
        return not isinstance(value, torch.Tensor) or all(type(n) is int and n == 1 for n in value.shape)

    def run_node(self: Any, node: Any) -> Any:
        result: Any = original(self, node)
        inner = getattr(getattr(result, "data", None), "data", None)
        if isinstance(inner, ir.Pointwise) and is_scalar(node.meta.get("val")):
            is_spread = not all(map(is_scalar, tree_leaves([user.meta.get("val") for user in node.users])))
            if is_spread and not _COSTLY.isdisjoint(inner.inner_fn_opcount().used_ops):
                result.realize()
        return result

    original = graph.GraphLowering.run_node
    return mock.patch.object(graph.GraphLowering, "run_node", run_node)
