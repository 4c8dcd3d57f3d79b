"""The foreach operations that are given a list of tensors as their scalars.

torch's optimizers pass that while they are compiled, and no kernel takes it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...core.protocol import calls, collections
from ...core.tiers import scalars
from ...core.tracer import Tracer
from ...variables import ConstantVariable, ListVariable, TensorVariable, Variable

NAMES = frozenset(f"_foreach_{stem}{end}" for stem in ("addcmul", "addcdiv") for end in ("", "_"))


def with_tensor_scalars(t: Tracer, name: str, args: Sequence[Variable]) -> Variable | None:
    """None if the call is an ordinary one."""
    given = collections.items_of(t, args[3]) if len(args) == 4 and type(args[3]) is ListVariable else ()
    if not given or not all(type(item) is TensorVariable for item in given):
        return None
    flags = map(ConstantVariable, ("div" in name, name.endswith("_")))
    return calls.call_real(t, scalars.add_products, *flags, *args)
