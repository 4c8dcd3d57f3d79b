"""`torch.distributed`: collectives, guarded ranks and sizes, DTensor and FSDP."""

from __future__ import annotations

import torch.distributed as dist

from ...core import plugin_api as api
from . import collectives, dtensor, fsdp, groups


@api.hookimpl
def treetrace_model(target: object) -> api.Model | None:
    if not dist.is_available():
        return None
    found = (part.model_for(target) for part in (collectives, groups, dtensor, fsdp))
    return next(filter(None, found), None)


@api.hookimpl
def treetrace_variable(cls: type) -> api.VariableKind | None:
    if not dist.is_available():
        return None
    return collectives.kind_for(cls) or dtensor.kind_for(cls)
