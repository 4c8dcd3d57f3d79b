"""Constant folding of pure functions of strings and numbers: `re`, `struct`, `unicodedata` and the like."""

from __future__ import annotations

import _string
import codecs
import os
import re
import struct
import sys
import unicodedata

from ...core.model_tables import ModelTable, VariableKind
from ..python.scalars import fold_functions, fold_methods

table = ModelTable()

table.represent(VariableKind(constant=True), re.Pattern, re.Match, struct.Struct)
fold_methods(table, re.Pattern, re.Match, struct.Struct)
fold_functions(table, re._compile, re.escape)  # type: ignore[attr-defined]
fold_functions(
    table,
    sys.intern,
    os.fspath,
    codecs.encode,
    codecs.decode,
    _string.formatter_parser,
    _string.formatter_field_name_split,
)
fold_functions(
    table, struct.pack, struct.unpack, struct.calcsize, unicodedata.normalize, unicodedata.category
)
