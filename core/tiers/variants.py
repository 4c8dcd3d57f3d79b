"""`Variant`: a core's compiled code for one set of input forms, and when that is checked against eager."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from . import building
from .building import Built
from .checking import Check
from .compiled_code import Code, Exposed, Owner, adapted
from .input_forms import Form

_SIZES_CHECKED_AT_FIRST = 3


class Difference(Exception):
    """Compiled code behaves differently from eager. The message completes the sentence "the code ..."."""


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """A block for running unchecked code, which turns an error or a random draw into a `Difference`."""
    state = torch.get_rng_state() if threading.active_count() == 1 else None
    try:
        yield
    except Difference:
        raise
    except Exception as error:
        raise Difference(f"raises {building.summary(error)}") from None
    finally:
        if has_drawn := state is not None and not torch.equal(state, torch.get_rng_state()):
            torch.set_rng_state(state)
    if has_drawn:
        raise Difference("differs from plain Python in its random draws")


@attrs.define(eq=False)
class Variant:
    built: Built
    forms: list[Form]
    code: Code | None = None  # Once it has been checked.
    seconds: tuple[float, float] | None = None  # Of the eager tier and of the code.
    is_slower: bool = False
    is_rejected: bool = False
    is_in_force: bool = False
    _least_size: float = float("inf")
    _checks: int = 0
    _sizes_seen: int = 0

    def is_due_at_new_sizes(self, inputs: Sequence[Any]) -> bool:
        """Count a new set of input sizes, and say whether the code must be checked against eager on it.

        That is so for the first few sizes, for each smallest so far, and then ever less often.
        """
        self._sizes_seen += 1
        return (
            self._checks < _SIZES_CHECKED_AT_FIRST
            or _size_of(inputs) < self._least_size
            or (self._sizes_seen >= 64 and self._sizes_seen.bit_count() == 1)
        )

    def make_due(self) -> None:
        self._least_size = float("inf")

    def checked(self, code: Code, check: Check, symbols: list[int]) -> Callable[..., Any]:
        """`code` as a function of the core's inputs. Raises `Difference` if it disagrees with eager."""
        compiled = functools.partial(code, symbols, Exposed())
        if (found := check.difference(compiled)) is not None:
            raise Difference(f"differs from plain Python in {found}")
        self._checks, self._least_size = self._checks + 1, min(self._least_size, _size_of(check.real))
        return compiled

    def check(self, check: Check, symbols: list[int], owner: Owner) -> Callable[..., Any]:
        code = self.code or adapted(self.built.compiled, check, symbols, owner)
        compiled = self.checked(code, check, symbols)
        self.code = code
        return compiled


def _size_of(inputs: Sequence[Any]) -> int:
    return sum(value.numel() for value in inputs if isinstance(value, torch.Tensor))
