"""The private members of FSDP2's state."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch

# A hook is only taken apart if it is made of these steps.
_STEPS = {
    "_pre_forward": ("before", {"_root_pre_forward", "_cast_forward_inputs", "pre_forward"}),
    "_post_forward": ("after", {"post_forward", "_register_pre_backward_hook", "_cast_output_dtype"}),
}


def sharding_state_of(module: Any) -> Any:
    return torch.distributed.fsdp._fully_shard._fsdp_state._get_module_fsdp_state(module)


class ShardedUnit:
    """What one call of `fully_shard` manages. The methods that do not run a hook can be traced."""

    def __init__(self, state: Any) -> None:
        self.state, self.groups, self.device = state, state._fsdp_param_groups, state._device
        self.parameters = [(group, part) for group in self.groups for part in group.fsdp_params]

    @staticmethod
    def hook_kind(hook: Any) -> str | None:
        inner = inspect.unwrap(hook)
        kind, steps = _STEPS.get(inner.__name__, (None, set()))
        return kind if steps <= set(inner.__code__.co_names) else None

    def layout(self, is_outermost: bool) -> Any:
        """The form of each parameter once gathered, and whether it is freed again. Or what is unusual."""
        state = self.state
        others = state._state_ctx.all_states if state._is_root else ()
        if len(state._modules) > 1 or any(other._modules_to_run_forward for other in others):
            return "Several modules are sharded as one"
        if any(part._training_state.name != "IDLE" for part in (state, *self.groups)):
            return "A sharded module is in the middle of a pass"
        stays = state._is_root is None and is_outermost and state._auto_reshard_after_forward
        forms, reshards = [], []
        for group, part in self.parameters:
            shard, own = part.sharded_param, part._module_info
            if part.is_dtensor or type(part._sharded_local_tensor) is not torch.Tensor:
                return "A sharded parameter is of a tensor subclass"
            if group._use_post_forward_mesh:
                return "A module is resharded to a smaller mesh"
            if state._is_root is None and getattr(own.module, own.param_name) is not shard:
                return "A parameter has been replaced since it was sharded"
            dtype = (shard.dtype.is_floating_point and group.mp_policy.param_dtype) or shard.dtype
            forms.append((tuple(part._orig_size), dtype, self.device, shard.requires_grad))
            reshards.append(group._reshard_after_forward and not stays)
        return tuple(forms), tuple(reshards)

    def gather(self) -> tuple[torch.Tensor, ...]:
        self.state._pre_forward(self.state._modules[0], (), {})
        return tuple(part.unsharded_param for _, part in self.parameters)

    def reshard(self) -> tuple[bool, ...]:
        """Says of each parameter whether it has been freed."""
        self.state._post_forward(self.state._modules[0], (), ())
        return tuple(group.is_sharded for group, _ in self.parameters)

    def shards(self) -> list[torch.Tensor]:
        return [part.sharded_param for _, part in self.parameters]

    def put(self, tensors: Sequence[torch.Tensor | None]) -> None:
        """Into the modules, as their parameters."""
        for (_, part), tensor in zip(self.parameters, tensors):
            if tensor is not None:
                part._setattr_on_modules(tensor)

    def prepared(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = self.state._cast_forward_inputs(args, kwargs)
        for group in self.groups:
            args, kwargs = group._register_post_backward_hook(args, kwargs)
        return args, kwargs

    def finished(self, output: Any) -> Any:
        return self.state._cast_output_dtype(self.state._register_pre_backward_hook(output))
