"""`torch.distributed`: collectives, guarded ranks and sizes, and DTensor."""

from __future__ import annotations

import torch.distributed as dist

from ...core import plugin_api as api
from . import collectives, groups, sharded


@api.hookimpl
def treetrace_model(target: object) -> api.Model | None:
    if not dist.is_available():
        return None
    return collectives.model_for(target) or groups.model_for(target) or sharded.model_for(target)


@api.hookimpl
def treetrace_variable(cls: type) -> api.VariableKind | None:
    if not dist.is_available():
        return None
    return collectives.kind_for(cls) or sharded.kind_for(cls)
