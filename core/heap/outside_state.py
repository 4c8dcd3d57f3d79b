"""A trace's records of outside state: the Variables of the objects that it has read, and its guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import attrs
import torch

from ...variables import ClassVariable, ConstDictVariable, ObjectVariable, Source, SymNumberVariable, Variable
from ...variables.values import IdVariable
from ..ir.guards import Guard, Row, TensorRow, Test, equality_for
from ..locations import Location

if TYPE_CHECKING:
    from .numpy_memory import Shared


@attrs.define(eq=False)
class Heap:
    """The Variables of the outside objects that a trace has read, and its other tables about objects.

    Tables are keyed by the id of the real object, except `hashed` and `mutated`, by that of its Variable.
    """

    outside: dict[int, ObjectVariable] = attrs.Factory(dict)
    classes: dict[int, ClassVariable] = attrs.Factory(dict)
    fixed_namespaces: dict[int, ConstDictVariable] = attrs.Factory(dict)
    hashed: dict[int, ObjectVariable] = attrs.Factory(dict)
    mutated: dict[int, ObjectVariable] = attrs.Factory(dict)  # On any path, so perhaps with no net change.
    restructured: set[ObjectVariable] = attrs.Factory(set)  # Lists and deques changed beyond `x[i] = y`.
    queries: dict[tuple[Any, ...], Variable] = attrs.Factory(dict)
    floats: dict[tuple[Any, ...], Source] = attrs.Factory(dict)  # By the function and its operands.
    ids_as_keys: list[IdVariable] = attrs.Factory(list)
    identified: set[Variable] = attrs.Factory(set)  # Those whose `id` or default hash has been taken.
    made_up_hashes: set[int] = attrs.Factory(set)  # Of objects that will have another address.
    addressed: list[Variable] = attrs.Factory(list)  # Kept, so that no later Variable takes their address.
    tuples_as_keys: dict[int, tuple[object, Variable]] = attrs.Factory(dict)
    varying_parts: dict[Variable, SymNumberVariable] = attrs.Factory(dict)  # Of NumPy's scalars.
    locks: dict[ObjectVariable, None] = attrs.Factory(dict)  # The outside ones that are acquired.
    shared_arrays: list[Shared] = attrs.Factory(list)
    borrowed_arrays: list[tuple[Any, ObjectVariable]] = attrs.Factory(list)  # Copies of outside ones.
    final_checks: list[Callable[[], None]] = attrs.Factory(list)
    knowledge: dict[tuple[object, Variable], object] = attrs.Factory(dict)
    private: list[ObjectVariable] = attrs.Factory(list)  # Containers that only a model holds.
    notes: ObjectVariable = attrs.Factory(lambda: ObjectVariable(object))  # Those about the whole trace.


@attrs.define(eq=False)
class Guards:
    """The guards that a trace has recorded: the conditions under which it is valid for a later call.

    A rollback keeps them, since they decided what was traced.
    """

    _rows: list[Row] = attrs.Factory(list)
    tensors: list[tuple[TensorRow, torch.Tensor]] = attrs.Factory(list)

    @property
    def rows(self) -> Sequence[Row]:
        return self._rows

    def add(self, source: Source | None, test: Test, expected: Any = None) -> None:
        assert source is not None
        self._rows.append((source, test, expected))

    def add_tensor(self, row: TensorRow, real: torch.Tensor) -> None:
        self.tensors.append((row, real))

    def fix_value(self, variable: Variable, value: Any) -> None:
        self.add(variable.source, equality_for(value), value)

    def withdraw(self, source: Source | None, key: str) -> None:
        """Remove the guard that the namespace at `source` lacks `key`, which an import has since added."""
        self._rows = [row for row in self._rows if not (row[0] is source and row[2] == key)]


@attrs.define(eq=False)
class SeekingGuards(Guards):
    """Guards that also find the line of the program behind a failed guard, to explain a recapture.

    `found` is the location at which the new trace adds a guard like `sought`, the one that failed.
    """

    sought: Guard = attrs.field(kw_only=True)
    locate: Callable[[], Location | None] = attrs.field(kw_only=True)
    found: Location | None = None
    is_exact: bool = False

    def _notice(self, source: Source, test: object) -> None:
        like, row = self.sought._source, self.sought._row
        if self.is_exact or source.form is not like.form or type(source.key) is not type(like.key):
            return
        if (type(like.key) is not str or source.key == like.key) and str(source) == str(like):
            self.is_exact = test is (row[1] if isinstance(row, tuple) else TensorRow)
            self.found = self.locate() if self.is_exact or not self.found else self.found

    def add(self, source: Source | None, test: Test, expected: Any = None) -> None:
        Guards.add(self, source, test, expected)
        self._notice(cast(Source, source), test)

    def add_tensor(self, row: TensorRow, real: torch.Tensor) -> None:
        Guards.add_tensor(self, row, real)
        self._notice(row.source, TensorRow)
