"""The private names of torch that treetrace imports or calls. Look here first when a new torch breaks it.

`names.py` lists those with an import path. Each is looked up on first use, since some are slow to import.
`members.py` has the private members of torch's objects, and `patches.py` finds monkeypatched operations.
"""

from __future__ import annotations

import importlib
import operator
from typing import Any

from . import controls, patches, releases
from .compiling import (
    TAKES_BOXED_GRADIENTS,
    Halves,
    build_under_another_name,
    by_public_name,
    call_and_unwrap,
    changed_settings,
    checkpoints_hook,
    dropping_open_dispatch_modes,
    hide_from_dynamo,
    inputs_needing_gradients,
    is_plain_gradient,
    kernel_build_command,
    load_extension,
    onednn_linear_on_any_weight,
    public_name,
    record_cache_artifacts,
    renew_compile_pool,
    scalars_outside_loops,
    static_context,
    without_saved_tensor_hooks,
)
from .fsdp import ShardedUnit, sharding_state_of
from .members import (
    CustomOp,
    add_guard,
    after_the_pass,
    base_of,
    can_resize_when_marked,
    collectives_module,
    composite_kernel,
    cpu_features,
    current_cuda_device,
    dim_classes,
    example_for,
    forbids_recompiling,
    forget_real_tensors,
    forgetting,
    has_dual_level,
    has_hooks,
    has_node_hooks,
    has_saved_tensor_hooks,
    has_symbolic_sizes,
    hook_tables,
    is_checkpointing_selectively,
    is_freezing,
    is_persistent,
    is_plain_leaf,
    is_sole_owner,
    is_view,
    keep_scalar_inputs_unread,
    keeps_graph,
    mark_as_size,
    mark_copy_on_write,
    mark_static_inputs,
    module_call_without_global_hooks,
    only_runs_its_subgraph,
    own_expression,
    own_hooks,
    qualified_name,
    register_first_hook,
    remove_last_hook,
    runs_python,
    saved_by_node,
    saved_storages,
    saved_tensors,
    schema_of,
    set_sequence_number,
    stance,
    static_value,
    storage_id,
    uses_cuda_graphs,
    version_of,
    wraps_collective_results,
)
from .names import BY_MODULE

__all__ = [
    "TAKES_BOXED_GRADIENTS",
    "Halves",
    "build_under_another_name",
    "by_public_name",
    "call_and_unwrap",
    "changed_settings",
    "checkpoints_hook",
    "dropping_open_dispatch_modes",
    "hide_from_dynamo",
    "inputs_needing_gradients",
    "is_plain_gradient",
    "kernel_build_command",
    "load_extension",
    "onednn_linear_on_any_weight",
    "scalars_outside_loops",
    "public_name",
    "record_cache_artifacts",
    "renew_compile_pool",
    "static_context",
    "without_saved_tensor_hooks",
    "CustomOp",
    "controls",
    "patches",
    "releases",
    "ShardedUnit",
    "sharding_state_of",
    "has_node_hooks",
    "is_plain_leaf",
    "uses_cuda_graphs",
    "is_freezing",
    "is_sole_owner",
    "can_resize_when_marked",
    "mark_copy_on_write",
    "has_saved_tensor_hooks",
    "has",
    "hook_tables",
    "has_hooks",
    "forbids_recompiling",
    "stance",
    "add_guard",
    "base_of",
    "composite_kernel",
    "cpu_features",
    "current_cuda_device",
    "dim_classes",
    "example_for",
    "forget_real_tensors",
    "forgetting",
    "has_dual_level",
    "has_symbolic_sizes",
    "is_checkpointing_selectively",
    "is_persistent",
    "is_view",
    "keep_scalar_inputs_unread",
    "mark_as_size",
    "mark_static_inputs",
    "module_call_without_global_hooks",
    "only_runs_its_subgraph",
    "own_expression",
    "own_hooks",
    "remove_last_hook",
    "register_first_hook",
    "set_sequence_number",
    "saved_by_node",
    "after_the_pass",
    "runs_python",
    "saved_storages",
    "saved_tensors",
    "qualified_name",
    "schema_of",
    "static_value",
    "storage_id",
    "version_of",
    "keeps_graph",
    "collectives_module",
    "wraps_collective_results",
]

releases.warn_if_untested()
_PLACES = {name: (module, path) for module, names in BY_MODULE.items() for name, path in names.items()}


def has(name: str) -> bool:
    """Whether this release of torch has one of the names in `names.py`."""
    try:
        __getattr__(name)
    except ImportError:
        return False
    return True


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, path = _PLACES[name]
    try:
        try:
            found = operator.attrgetter(path)(importlib.import_module(module))
        except AttributeError:
            found = importlib.import_module(f"{module}.{path}")  # A submodule that nothing has imported yet.
    except ModuleNotFoundError as error:
        if not f"{module}.{path}.".startswith(f"{error.name}."):
            raise
        raise releases.gone(f"{module}.{path}") from None
    globals()[name] = found
    return found
