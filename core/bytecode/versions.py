"""Translates each opcode of CPython 3.11 to 3.15 into steps of one common instruction set.

All the differences between those versions' bytecode are here.
"""

from __future__ import annotations

import dis
import opcode
import sys
from collections.abc import Callable
from typing import Any

VERSION = sys.version_info[:2]

Steps = list[tuple[str, Any]]
Rule = Callable[[Any, int], Steps]

# From 3.15 an iterator has a second stack slot above it, for an index. Ours is empty, and beneath it.
HAS_INDEX_SLOT = VERSION >= (3, 15)
NULL_BENEATH: Steps = [("PUSH_NULL", None), ("SWAP", 2)]

SKIPPED = {"CACHE", "NOP", "RESUME", "PRECALL", "NOT_TAKEN"}
# Some never appear in `co_code`; the others are features that a trace does not have.
REFUSED = {
    **dict.fromkeys(
        ["RESERVED", "INTERPRETER_EXIT", "EXIT_INIT_CHECK", "ENTER_EXECUTOR", "TRACE_RECORD"],
        "An internal opcode",
    ),
    **dict.fromkeys(["PRINT_EXPR", "INTRINSIC_PRINT"], "Interactive code"),
    **dict.fromkeys(["IMPORT_STAR", "INTRINSIC_IMPORT_STAR"], "`import *`"),
    **dict.fromkeys(["ASYNC_GEN_WRAP", "INTRINSIC_ASYNC_GEN_WRAP"], "An async generator"),
    **dict.fromkeys(["BUILD_TEMPLATE", "BUILD_INTERPOLATION"], "A template string"),
    "INTRINSIC_TYPEALIAS": "A `type` statement",
}
_CONVERSIONS = None, "str", "repr", "ascii"
_FUNCTION_FIELDS = {
    8: "__closure__",
    4: "__annotations__",
    2: "__kwdefaults__",
    1: "__defaults__",
    16: "__annotate__",
}
_table: Any = vars(opcode)


def _same(name: str, argument: Callable[[Any, int], Any] = lambda code, n: n) -> Rule:
    return lambda code, n: [(name, argument(code, n))]


def _fixed(name: str, argument: Any = None) -> Rule:
    return lambda code, n: [(name, argument)]


def _name(code: Any, n: int) -> str:
    return code.real.co_names[n]  # type: ignore[no-any-return]


def _pair(first: str, second: str) -> Rule:
    return lambda code, n: [(first, n >> 4), (second, n & 15)]


def _binary(code: Any, n: int) -> Steps:
    symbol = _table["_nb_ops"][n][1]
    return [("BINARY_SUBSCR", None) if symbol == "[]" else ("BINARY_OP", symbol)]


def _compare(code: Any, n: int) -> Steps:
    shift = {(3, 11): 0, (3, 12): 4}.get(VERSION, 5)
    return [("COMPARE_OP", dis.cmp_op[n >> shift]), *[("TO_BOOL", None)] * (shift == 5 and bool(n & 16))]


def _load_global(code: Any, n: int) -> Steps:
    """The steps for LOAD_GLOBAL: the load, and any NULL that it pushes, in this version's order.

    The order matters, since the NULL is not always a callable's: in `f(*ARGS)` it may stand for the keywords.
    """
    steps: Steps = [("LOAD_GLOBAL", _name(code, n >> 1)), *[("PUSH_NULL", None)] * (n & 1)]
    return steps if VERSION >= (3, 13) else steps[::-1]


def _load_attribute(code: Any, n: int) -> Steps:
    if VERSION == (3, 11):
        return [("LOAD_ATTR", _name(code, n))]
    return [("LOAD_METHOD" if n & 1 else "LOAD_ATTR", _name(code, n >> 1))]


def _make_function(code: Any, n: int) -> Steps:
    fields = [("SET_FUNCTION_ATTRIBUTE", name) for bit, name in _FUNCTION_FIELDS.items() if n & bit]
    return [("MAKE_FUNCTION", None), *(fields if VERSION < (3, 13) else [])]


def _format_value(code: Any, n: int) -> Steps:
    convert: Steps = [("CONVERT_VALUE", _CONVERSIONS[n & 3])] if n & 3 else []
    if n & 4 and convert:
        convert = [("SWAP", 2), *convert, ("SWAP", 2)]
    return [*convert, ("FORMAT", bool(n & 4))]


def _common_constant(code: Any, n: int) -> Steps:
    value = _table["_common_constants"][n]
    return [("LOAD_REAL" if callable(value) else "LOAD_CONST", value)]


def _import_name(code: Any, n: int) -> Steps:
    if VERSION < (3, 15):
        return [("IMPORT_NAME", _name(code, n))]
    return [("REFUSE", "A lazy import") if n & 1 else ("IMPORT_NAME", _name(code, n >> 2))]


def _get_iterator(code: Any, n: int) -> Steps:
    if not HAS_INDEX_SLOT:
        return [("GET_ITER", None)]
    return [("GET_YIELD_FROM_ITER" if n else "GET_ITER", None), *NULL_BENEATH]


def _intrinsic(names: str) -> Rule:
    return lambda code, n: translate(code, _table[names][n], 0)


RULES: dict[str, Rule] = {
    **{
        name: _same(name)
        for name in """
        POP_TOP PUSH_NULL COPY SWAP LOAD_FAST STORE_FAST DELETE_FAST LOAD_FAST_AND_CLEAR MAKE_CELL
        COPY_FREE_VARS LOAD_DEREF STORE_DEREF DELETE_DEREF LOAD_FROM_DICT_OR_DEREF LOAD_LOCALS
        BINARY_SUBSCR STORE_SUBSCR DELETE_SUBSCR UNARY_NOT TO_BOOL IS_OP CONTAINS_OP BUILD_TUPLE
        BUILD_LIST BUILD_SET BUILD_MAP BUILD_CONST_KEY_MAP BUILD_SLICE BUILD_STRING LIST_APPEND
        LIST_EXTEND LIST_TO_TUPLE SET_ADD SET_UPDATE MAP_ADD DICT_UPDATE DICT_MERGE UNPACK_SEQUENCE
        UNPACK_EX GET_YIELD_FROM_ITER GET_AWAITABLE GET_AITER GET_ANEXT END_ASYNC_FOR CALL
        CALL_KW RETURN_VALUE RETURN_GENERATOR YIELD_VALUE CLEANUP_THROW RAISE_VARARGS RERAISE
        PUSH_EXC_INFO POP_EXCEPT CHECK_EXC_MATCH CHECK_EG_MATCH PREP_RERAISE_STAR GET_LEN MATCH_MAPPING
        MATCH_SEQUENCE MATCH_KEYS MATCH_CLASS SETUP_ANNOTATIONS
        """.split()
    },
    **{
        name: _same(name, _name)
        for name in """
        LOAD_NAME STORE_NAME DELETE_NAME STORE_GLOBAL DELETE_GLOBAL STORE_ATTR DELETE_ATTR LOAD_METHOD
        IMPORT_FROM LOAD_FROM_DICT_OR_GLOBALS
        """.split()
    },
    **dict.fromkeys(["LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"], _same("LOAD_FAST")),
    **dict.fromkeys(
        ["LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"], _pair("LOAD_FAST", "LOAD_FAST")
    ),
    "STORE_FAST_LOAD_FAST": _pair("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": _pair("STORE_FAST", "STORE_FAST"),
    "LOAD_CONST": _same("LOAD_CONST", lambda code, n: code.real.co_consts[n]),
    "KW_NAMES": _same("LOAD_CONST", lambda code, n: code.real.co_consts[n]),  # The decoder marks the CALL.
    "RETURN_CONST": lambda code, n: [("LOAD_CONST", code.real.co_consts[n]), ("RETURN_VALUE", None)],
    "LOAD_SMALL_INT": _same("LOAD_CONST"),
    "LOAD_COMMON_CONSTANT": _common_constant,
    "IMPORT_NAME": _import_name,
    "GET_ITER": _get_iterator,
    "END_SEND": lambda code, n: [("END_SEND", None)] * (1 + HAS_INDEX_SLOT),
    "LOAD_ASSERTION_ERROR": _fixed("LOAD_REAL", AssertionError),
    "LOAD_BUILD_CLASS": _fixed("LOAD_GLOBAL", "__build_class__"),
    "LOAD_GLOBAL": _load_global,
    "LOAD_CLASSDEREF": lambda code, n: [("LOAD_LOCALS", None), ("LOAD_FROM_DICT_OR_DEREF", n)],
    "LOAD_ATTR": _load_attribute,
    "LOAD_SUPER_ATTR": lambda code, n: [
        ("CALL_SUPER", bool(n & 2)),
        ("LOAD_METHOD" if n & 1 else "LOAD_ATTR", _name(code, n >> 2)),
    ],
    "LOAD_SPECIAL": _same("LOAD_SPECIAL", lambda code, n: _table["_special_method_names"][n]),
    "BINARY_OP": _binary,
    "COMPARE_OP": _compare,
    "BINARY_SLICE": lambda code, n: [("BUILD_SLICE", 2), ("BINARY_SUBSCR", None)],
    "STORE_SLICE": lambda code, n: [("BUILD_SLICE", 2), ("STORE_SUBSCR", None)],
    "UNARY_NEGATIVE": _fixed("UNARY", ("__neg__", "unary -")),
    "UNARY_INVERT": _fixed("UNARY", ("__invert__", "unary ~")),
    **dict.fromkeys(["UNARY_POSITIVE", "INTRINSIC_UNARY_POSITIVE"], _fixed("UNARY", ("__pos__", "unary +"))),
    "FORMAT_VALUE": _format_value,
    "FORMAT_SIMPLE": _fixed("FORMAT", False),
    "FORMAT_WITH_SPEC": _fixed("FORMAT", True),
    "CONVERT_VALUE": _same("CONVERT_VALUE", lambda code, n: _CONVERSIONS[n]),
    "MAKE_FUNCTION": _make_function,
    "SET_FUNCTION_ATTRIBUTE": _same("SET_FUNCTION_ATTRIBUTE", lambda code, n: _FUNCTION_FIELDS[n]),
    "CALL_FUNCTION_EX": _same("CALL_FUNCTION_EX", lambda code, n: VERSION >= (3, 14) or bool(n & 1)),
    "BEFORE_WITH": _fixed("BEFORE_WITH", ("__enter__", "__exit__")),
    "BEFORE_ASYNC_WITH": _fixed("BEFORE_WITH", ("__aenter__", "__aexit__")),
    "WITH_EXCEPT_START": _fixed("WITH_EXCEPT_START", 5 if VERSION >= (3, 14) else 4),
    "END_FOR": _fixed("POP_TOP"),  # FOR_ITER jumps past it.
    "POP_ITER": lambda code, n: [("POP_TOP", None)] * (1 + HAS_INDEX_SLOT),
    "CALL_INTRINSIC_1": _intrinsic("_intrinsic_1_descs"),
    "CALL_INTRINSIC_2": _intrinsic("_intrinsic_2_descs"),
    "INTRINSIC_LIST_TO_TUPLE": _fixed("LIST_TO_TUPLE"),
    "INTRINSIC_PREP_RERAISE_STAR": _fixed("PREP_RERAISE_STAR"),
    "INTRINSIC_STOPITERATION_ERROR": _fixed("SWAP", 1),  # `generators.resume` converts it on every version.
    **{
        f"INTRINSIC_{name.upper()}": _fixed("TYPE_PARAMETER", name)
        for name in ("TypeVar", "ParamSpec", "TypeVarTuple")
    },
    "INTRINSIC_TYPEVAR_WITH_BOUND": _fixed("TYPE_PARAMETER", "bound"),
    "INTRINSIC_TYPEVAR_WITH_CONSTRAINTS": _fixed("TYPE_PARAMETER", "constraints"),
    "INTRINSIC_SET_TYPEPARAM_DEFAULT": _fixed("TYPE_PARAMETER", "default"),
    "INTRINSIC_SUBSCRIPT_GENERIC": _fixed("SUBSCRIPT_GENERIC"),
    "INTRINSIC_SET_FUNCTION_TYPE_PARAMS": lambda code, n: [
        ("SWAP", 2),
        ("SET_FUNCTION_ATTRIBUTE", "__type_params__"),
    ],
}

# Opcodes whose argument is a distance, and the step that each becomes.
JUMPS = {
    **dict.fromkeys(["JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"], "JUMP"),
    **{name: name for name in ("FOR_ITER", "SEND", "JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP")},
    **{
        f"POP_JUMP_{direction}IF_{test}": f"POP_JUMP_IF_{test}"
        for direction in ("", "FORWARD_", "BACKWARD_")
        for test in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    },
}
# How many opcodes at a FOR_ITER's target only clean up after the loop.
LOOP_CLEAN_UP = {(3, 11): 0, (3, 12): 1}.get(VERSION, 2)
SEND_JUMPS_TO_END_SEND = VERSION >= (3, 12)


def translate(code: Any, name: str, argument: int) -> Steps:
    rule = RULES.get(name)
    return rule(code, argument) if rule else [("REFUSE", REFUSED.get(name, f"The opcode {name}"))]


def cache_words(name: str) -> int:
    """How many two-byte inline cache entries follow the opcode `name` in bytecode."""
    counts = vars(opcode)["_inline_cache_entries"]
    return int(counts[opcode.opmap[name]] if isinstance(counts, list) else counts.get(name, 0))
