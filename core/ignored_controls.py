"""The `torch.compile` controls that treetrace ignores. Each has a warning, and a row in the manual."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import attrs

from . import _torch


@attrs.frozen
class Ignored:
    names: str
    instead: str
    # Without this, a name is a setting, or is reported where it is met.
    is_in_use: Callable[[], bool] | None = None


_SHAPES = "Use `dynamic_shapes` or `mark_dynamic`."
IGNORED = (
    Ignored("dynamic_sources static_sources unbacked_sources dynamic_values", _SHAPES),
    Ignored("job_id", "Sizes are learnt anew in each process."),
    Ignored("compiled_autograd", "Compile a function that calls `backward`."),
    Ignored("optimize_ddp", "Gradients arrive piece by piece."),
    Ignored("ignore_logging_functions ignore_logger_methods", "Logging is replayed, with no break."),
    Ignored("accumulated_recompile_limit", "Use `recompile_limit`."),
    Ignored("capture_profiler_record_function", "Labels show in the eager tier."),
    Ignored("substitute_in_graph", "Give a plugin a `Polyfill`.", _torch.controls.has_substitutions),
    Ignored("assumptions", "What the program needs of sizes is found from it, and guarded."),
    Ignored("use_aoti", "Use `treetrace.aot_compile`."),
    Ignored("ObjectSpec", _SHAPES),
    Ignored("override_cudagraphs", "Compile that part apart, with its own `mode`."),
    Ignored("annotate", "Nodes get no custom metadata."),
    Ignored("disallow_in_graph", "Use `torch.compiler.disable`.", _torch.controls.has_disallowed_functions),
    Ignored(
        "on_compile_start on_compile_end",
        "Use the hook `treetrace_captured`.",
        _torch.controls.has_compile_callbacks,
    ),
    Ignored(
        "set_enable_guard_collectives", "Each rank captures alone.", _torch.controls.has_guard_collectives
    ),
)
_told: set[str] = set()


def tell(name: str) -> None:
    if name not in _told:
        _told.add(name)
        (row,) = [row for row in IGNORED if name in row.names.split()]
        warnings.warn_explicit(f"treetrace ignores `{name}`. {row.instead}", RuntimeWarning, "<treetrace>", 0)


def tell_of_those_in_use() -> None:
    changed = _torch.controls.settings()
    for row in IGNORED:
        names = row.names.split()
        for name in names[:1] if row.is_in_use and row.is_in_use() else changed.keys() & names:
            tell(name)


def as_markdown() -> str:
    rows = [f"| {', '.join(f'`{name}`' for name in row.names.split())} | {row.instead} |" for row in IGNORED]
    return "\n".join(["| Ignored, with one warning | Instead |", "|---|---|", *rows])
