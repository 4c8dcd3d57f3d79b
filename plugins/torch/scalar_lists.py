"""Traces `_foreach_addcmul` and `_foreach_addcdiv` when their scalars are a list of tensors.

torch's optimizers pass such a list while they are compiled, and no kernel takes it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...core import plugin_api as api
from ...core.tiers import varying_floats
from ...variables import ConstantVariable, ListVariable, TensorVariable, Variable
from .function_modes import stored_items

NAMES = frozenset(f"_foreach_{stem}{end}" for stem in ("addcmul", "addcdiv") for end in ("", "_"))


def with_tensor_scalars(t: api.Tracer, name: str, args: Sequence[Variable]) -> Variable | None:
    """Trace a foreach call whose scalars are a list of tensors. None if the call is an ordinary one."""
    given = stored_items(t, args[3]) if len(args) == 4 and type(args[3]) is ListVariable else ()
    if not given or not all(type(item) is TensorVariable for item in given):
        return None
    flags = map(ConstantVariable, ("div" in name, name.endswith("_")))
    return api.call(t, varying_floats.add_products, *flags, *args)
