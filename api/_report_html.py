"""Renders a report as one HTML page. The program's text is embedded as JSON, and only ever shown as text."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import linecache
from importlib import resources
from types import CodeType
from typing import Any

import attrs
import torch

from ._findings import Findings, Fold, Step
from .core.errors import TraceError
from .core.locations import Location, is_library, short_path

_LONGEST_WHOLE_FUNCTION = 40
_CONTEXT = 3  # Lines kept around those that matter in a longer one.
_MODULE_MACHINERY = torch.nn.Module.__call__.__code__.co_filename

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src {0}; script-src {1}">
<title>{title} - treetrace</title>
<style>{style}</style>
</head>
<body>
<noscript><pre>{text}</pre></noscript>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</body>
</html>
"""


@attrs.define
class _Listing:
    """Numbers the source lines and call stacks that the page refers to."""

    lines: dict[tuple[str, int], int] = attrs.Factory(dict)
    stacks: dict[tuple[int, ...], int] = attrs.Factory(dict)
    # Each function, and whether it makes nodes itself. Equal code objects may be of different files.
    functions: dict[tuple[str, CodeType], bool] = attrs.Factory(dict)
    _known: dict[Location, int] = attrs.Factory(dict)

    def stack(self, location: Location | None) -> int:
        """The number of `location`'s call stack, which is added to `stacks` if it is new.

        A stack is a tuple of numbers from `lines`: the line to show first, then the rest from the innermost.
        """
        places = location.in_program() if location else []
        places = [place for place in places if place.file != _MODULE_MACHINERY] or places
        for place in reversed(places):
            if place not in self._known:
                self._known[place] = self.lines.setdefault((place.file, place.line), len(self.lines))
                self.functions.setdefault((place.file, place.code), False)
        if location is not None:
            lead = location.in_user_code()
            lead = lead if lead in places else places[0]
            self.functions[lead.file, lead.code] = True
            places = [lead, *(place for place in places if place is not lead)]
        return self.stacks.setdefault(
            tuple(dict.fromkeys(map(self._known.__getitem__, places))), len(self.stacks)
        )

    def item(self, item: Step | Fold) -> Any:
        if isinstance(item, Step):
            return [item.name, item.call, item.value, self.stack(item.location)]
        return attrs.asdict(item, recurse=False) | {"items": [self.item(inner) for inner in item.items]}

    def blocks(self) -> list[dict[str, Any]]:
        """The source of each function, the user's first. A nested function is shown within its parent."""
        spans = {(file, *_span(code)): (code, leads) for (file, code), leads in self.functions.items()}
        outer = [
            (file, start, end)
            for file, start, end in spans
            if not any(f == file and a <= start and end <= b and (a, b) != (start, end) for f, a, b in spans)
        ]
        outer.sort(key=lambda span: (is_library(span[0]), is_library(span[0]) and not spans[span][1]))
        return [
            {
                "name": spans[span][0].co_qualname.replace("<locals>.", ""),
                "file": short_path(span[0]),
                "rows": self._rows(*span),
            }
            for span in outer
        ]

    def _rows(self, file: str, start: int, end: int) -> list[tuple[int, str, int | None]]:
        numbers: Any = range(start, end + 1)
        if len(numbers) > _LONGEST_WHOLE_FUNCTION:
            marked = [start, *(n for n in numbers if (file, n) in self.lines)]
            near = {n + step for n in marked for step in range(-_CONTEXT, _CONTEXT + 1)}
            numbers = sorted(near.intersection(numbers))
        texts = [linecache.getline(file, n).rstrip().expandtabs() for n in numbers]
        margin = min((len(text) - len(text.lstrip()) for text in texts if text), default=0)
        missing = "" if any(texts) else "# no source"
        return [(n, text[margin:] or missing, self.lines.get((file, n))) for n, text in zip(numbers, texts)]


def _span(code: CodeType) -> tuple[int, int]:
    return code.co_firstlineno, max(code.co_firstlineno, *(end or 0 for _, end, *_ in code.co_positions()))


def _allowed(asset: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(asset.encode()).digest()).decode()}'"


def page(found: Findings, refusal: TraceError | None, text: str) -> str:
    listing = _Listing()
    data = attrs.asdict(found, recurse=False) | {
        "summary": found.summary,
        "graph": [listing.item(item) for item in found.graph],
        "guards": [(group.name, group.kind, group.on_values + group.on_structure) for group in found.guards],
        "breaks": [
            (f"{short_path(known.file)}:{known.line}", known.reason, listing.stack(known.location))
            for known in found.breaks
        ],
        "refusal": refusal
        and {
            "kind": type(refusal).__name__,
            "reason": refusal.reason,
            "hint": refusal.hint,
            "stack": listing.stack(refusal.location),
        },
    }
    data |= {"stacks": list(listing.stacks), "blocks": listing.blocks()}
    style, script = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("_report.css", "_report.js")
    )
    markup = _PAGE.format(
        _allowed(style),
        _allowed(script),
        title=html.escape(found.title),
        text=html.escape(text),
        # With no "<" in it, nothing can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=style,
        script=script,
    )
    return markup.encode("ascii", "xmlcharrefreplace").decode()  # Then it can be saved in any encoding.


def framed(markup: str) -> str:
    """Wrap a page in an iframe for a notebook's cell, to keep its styles and script from the notebook's."""
    style = "width:100%;height:640px;border:1px solid #8884;border-radius:8px;resize:vertical"
    attributes = f'title="treetrace report" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{html.escape(markup)}"></iframe>'
