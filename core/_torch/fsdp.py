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
    """The FSDP2 state that one call of `fully_shard` manages. The methods that run no hook can be traced."""

    def __init__(self, state: Any) -> None:
        self.state, self.groups, self.device = state, state._fsdp_param_groups, state._device
        self.parameters = [(group, part) for group in self.groups for part in group.fsdp_params]

    @staticmethod
    def hook_kind(hook: Any) -> str | None:
        inner = inspect.unwrap(hook)
        kind, steps = _STEPS.get(inner.__name__, (None, set()))
        return kind if steps <= set(inner.__code__.co_names) else None

    def layout(self, roots: Sequence[Any]) -> Any:
        """Describe the unit's next forward, or give a string that says why its state is not supported.

        The description: whether it is a root, each gathered parameter's shape, dtype, device and
        requires_grad, and whether each is resharded afterwards. `roots` are the roots that run before it.
        """
        state = self.state
        others = state._state_ctx.all_states if state._is_root else ()
        if len(state._modules) > 1 or any(other._modules_to_run_forward for other in others):
            return "Several modules are sharded as one"
        if any(part._training_state.name != "IDLE" for part in (state, *self.groups)):
            return "A sharded module is in the middle of a pass, or one has failed"
        is_new_root = state._is_root is None and not any(
            state._modules[0] in root._modules[0].modules() for root in roots if root is not state
        )
        stays = is_new_root and state._auto_reshard_after_forward
        forms, reshards = [], []
        for group, part in self.parameters:
            shard, whole = part.sharded_param, getattr(part, "_unsharded_param", None)
            if part.is_dtensor or type(part._sharded_local_tensor) is not torch.Tensor:
                return "A sharded parameter is of a tensor subclass"
            if group._use_post_forward_mesh:
                return "A module is resharded to a smaller mesh"
            dtype = (shard.dtype.is_floating_point and part.mp_policy.param_dtype) or shard.dtype
            if whole is not None and (
                whole.dtype != dtype or (group.is_unsharded and whole.requires_grad != shard.requires_grad)
            ):
                return "The dtype or `requires_grad` of a parameter has changed since it was gathered"
            forms.append((tuple(part._orig_size), dtype, self.device, shard.requires_grad))
            reshards.append(group._reshard_after_forward and not stays)
        return bool(is_new_root or state._is_root), tuple(forms), tuple(reshards)

    def gather(self) -> tuple[torch.Tensor, ...]:
        self.state._pre_forward(self.state._modules[0], (), {})
        return tuple(part.unsharded_param for _, part in self.parameters)

    def reshard(self) -> tuple[bool, ...]:
        """Run FSDP's post-forward hook. Gives, for each parameter, whether it is sharded again."""
        self.state._post_forward(self.state._modules[0], (), ())
        return tuple(group.is_sharded for group, _ in self.parameters)

    def shards(self) -> list[torch.Tensor]:
        return [part.sharded_param for _, part in self.parameters]

    def wholes(self) -> list[torch.Tensor | None]:
        return [getattr(part, "_unsharded_param", None) for _, part in self.parameters]

    def held(self) -> list[torch.Tensor]:
        """The tensors that the unit's modules hold as their parameters now, whether sharded or gathered."""
        return [
            getattr(module, name)
            for place in [part._module_info for _, part in self.parameters]
            for module, name in [
                (place.module, place.param_name),
                *zip(place.shared_modules, place.shared_param_names),
            ]
        ]

    def put(self, tensors: Sequence[torch.Tensor | None]) -> None:
        """Install these tensors as the parameters of the modules."""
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
