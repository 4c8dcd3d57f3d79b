"""Refuses `torch.cuda`'s device switches, streams, events and NVTX ranges, which order the GPU's work."""

from __future__ import annotations

import functools

import torch

from ...core import plugin_api as api

table = api.ModelTable()
_NAMES = """
    device device_of set_device stream set_stream current_stream default_stream Stream ExternalStream Event
    synchronize nvtx.range nvtx.range_push nvtx.range_pop nvtx.mark
""".split()


def _refuse(name: str, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> None:
    reason = f"`torch.cuda.{name}` acts on the GPU between operations, which a graph cannot do."
    raise api.UnsupportedCall(reason, "Use `compile`, which runs it between two graphs.")


for _name in _NAMES:
    table.add(functools.reduce(getattr, _name.split("."), torch.cuda), functools.partial(_refuse, _name))
