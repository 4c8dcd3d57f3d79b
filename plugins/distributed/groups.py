"""Models of queries on process groups, such as `get_rank`. A guard repeats each before every cached call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...core import _torch
from ...core import plugin_api as api
from ..torch.pybind_classes import c_functions

_QUESTIONS = """get_rank get_world_size is_initialized get_backend get_group_rank get_global_rank
    get_process_group_ranks""".split()


def bind(t: api.Tracer, function: Any, args: Any, kwargs: Any) -> dict[str, api.Variable]:
    try:
        return inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError as mismatch:
        raise api.error(t, TypeError, f"{function.__name__}() {mismatch}") from None


def ask(t: api.Tracer, function: Callable[..., Any], *args: api.Variable) -> api.Variable:
    return api.query(t, function, *[arg if arg.source else api.to_python(t, arg) for arg in args])


def _question(function: Callable[..., Any]) -> api.Model:
    def model(t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
        if kwargs and not inspect.isfunction(function):
            raise api.Unsupported("A method of a process group is given keywords.")
        answer = ask(t, function, *(bind(t, function, args, kwargs).values() if kwargs else args))
        return api.call(t, list, answer) if answer.cls is list else answer  # A new list each time.

    return model


@functools.cache
def _table() -> api.ModelTable:
    table = api.ModelTable()
    members = c_functions(dist.ProcessGroup, "rank", "size", "name", "group_name")
    for function in (
        *[getattr(dist, name) for name in _QUESTIONS],
        *members,
        _torch.group_size_by_name,
        _torch.group_named,
    ):
        table.add(function, _question(function))
    return table


def model_for(target: object) -> Any:
    return _table().treetrace_model(target)


def registered_name(group: Any) -> str | None:
    """The name by which functional collectives know a group, if this process is in it."""
    group = dist.group.WORLD if group is None and dist.is_initialized() else group
    try:
        return str(group.group_name) if _torch.group_named(group.group_name) is group else None
    except (AttributeError, RuntimeError, ValueError):
        return None
