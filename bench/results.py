"""A run that pytest-benchmark saved, read as pairs of times and shown as Markdown or as a chart."""

import collections
import dataclasses
import html
import json
import statistics
from pathlib import Path

KINDS = {
    "inference cold": "Inductor: first call with an empty cache",
    "inference restart": "Inductor: first call after a restart",
    "inference step": "Inductor: a later call",
    "training cold": "Inductor, forward and backward: first call with an empty cache",
    "training restart": "Inductor, forward and backward: first call after a restart",
    "training step": "Inductor, forward and backward: a later call",
    "update compiled": "Inductor, a later whole training step, against torch.compile of the same function",
    "update plain": "Inductor, a later whole training step, against a compiled model with a plain optimizer",
    "wide": "Inductor: GPT-2 small at full width",
    "capture": "First call, against Dynamo",
    "dynamic": "First call with dynamic=True, against Dynamo",
    "export": "Export, against non-strict torch.export",
    "cached": "Cached call with the graph stubbed out, against Dynamo",
    "whole": "Whole traced call, against the untraced model",
    "breaks": "compile with ten breaks, against torch.compile",
    "program": "First call of small programs, against Dynamo",
}
NOT_BY_MODEL = {"program", "breaks", "wide"}
CHARTED = "capture", "dynamic", "export", "cached"
PUBLISHED = *CHARTED, "whole"


@dataclasses.dataclass(frozen=True)
class Row:
    kind: str
    name: str
    ours: float
    theirs: float
    instructions: int | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


@dataclasses.dataclass(frozen=True)
class Run:
    rows: list[Row]
    machine: str

    def by_kind(self) -> dict[str, list[Row]]:
        groups = {kind: [row for row in self.rows if row.kind == kind] for kind in KINDS}
        for kind in groups.keys() - NOT_BY_MODEL:  # Each model may come from another saved run.
            groups[kind].sort(key=lambda row: row.name)
        return {kind: rows for kind, rows in groups.items() if rows}


def load(path: Path) -> Run:
    """The cases that have a time for both sides, each side by its fastest round."""
    saved = json.loads(path.read_text())
    cases = collections.defaultdict(dict)
    for benchmark in saved["benchmarks"]:
        info = benchmark["extra_info"]
        if "side" in info:
            cases[info["kind"], info["name"]].update(info, **{info["side"]: benchmark["stats"]["min"]})
    rows = [
        Row(*key, case["treetrace"], case["pytorch"], case.get("instructions"))
        for key, case in cases.items()
        if "treetrace" in case and "pytorch" in case
    ]
    machine = saved["machine_info"]
    versions = "".join(f", {name} {version}" for name, version in machine.get("packages", {}).items())
    processor = machine["cpu"].get("brand_raw", machine["machine"])
    return Run(rows, f"{processor}, CPython {machine['python_version']}{versions}")


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def _table(heading: str, columns: list[str], rows: list[tuple[str, ...]]) -> str:
    lines = [[heading, *columns], ["---", *["---:"] * len(columns)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _mean(rows: list[Row]) -> str:
    return f"**{times(statistics.geometric_mean(row.ratio for row in rows))}**"


def markdown(run: Run) -> str:
    parts = [f"CPU time on one thread: {run.machine}. The ratio is PyTorch's time over ours."]
    for kind, rows in run.by_kind().items():
        lines = [(row.name, duration(row.ours), duration(row.theirs), times(row.ratio)) for row in rows]
        models = [row for row in rows if row.name != "x + y"]
        if kind not in NOT_BY_MODEL and len(models) > 1:
            lines.append(("geometric mean of the models", "", "", _mean(models)))
        parts.append(_table(KINDS[kind], ["treetrace", "PyTorch", "ratio"], lines))

    programs = run.by_kind().get("program", [])
    growth = [
        (f"{small.name} to {big.name}", times(big.ours / small.ours), times(big.theirs / small.theirs))
        for small, big in zip(programs, programs[1:])
        if big.name == small.name.replace(")", "0)")
    ]
    if growth:
        parts.append(_table("Growth in time for ten times the size", ["treetrace", "PyTorch"], growth))
    parts += [
        f"On {row.name} the interpreter runs {row.instructions / row.ours / 1e6:.2f} million instructions "
        f"a second, counting the whole first call ({row.instructions:,} instructions)."
        for row in programs
        if row.instructions
    ]
    return "\n\n".join(parts)


def summary(run: Run) -> str:
    """One row of ratios for each kind of case that needs no compiler."""
    groups = {kind: [row for row in run.by_kind()[kind] if row.name != "x + y"] for kind in PUBLISHED}
    lines = [(KINDS[kind], *[times(row.ratio) for row in rows], _mean(rows)) for kind, rows in groups.items()]
    table = _table("PyTorch's time over ours", [*[row.name for row in groups["capture"]], "mean"], lines)
    return f"{table}\n\nCPU time on one thread: {run.machine}. The means are geometric."


def chart(run: Run) -> str:
    """A pair of bars for each model. Each panel has a linear scale of its own, from zero."""
    panels = {kind: rows for kind, rows in run.by_kind().items() if kind in CHARTED}
    ours, theirs, width, longest = "#1f6feb", "#afb8c1", 450, 230
    height = 44 + 32 * max(map(len, panels.values()), default=0)
    shapes = []

    def text(x: float, y: float, words: str, style: str = "") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y:.0f}"{style and " " + style}>{html.escape(words)}</text>')

    def bar(x: float, y: float, length: float, colour: str, label: str) -> None:
        shapes.append(f'<rect x="{x}" y="{y}" width="{max(length, 1):.1f}" height="12" fill="{colour}"/>')
        text(x + length + 6, y + 10, label)

    bar(20, 16, 12, ours, "treetrace")
    bar(120, 16, 12, theirs, "PyTorch")
    text(220, 26, "CPU time: shorter is better. The ratio is PyTorch's time over ours.")
    for index, (kind, rows) in enumerate(panels.items()):
        left, top = 20 + width * (index % 2), 62 + height * (index // 2)
        scale = longest / max(max(row.ours, row.theirs) for row in rows)
        text(left, top, KINDS[kind], 'font-size="13" font-weight="bold"')
        for place, row in enumerate(rows):
            y = top + 14 + 32 * place
            text(left, y + 17, row.name)
            bar(left + 70, y, row.ours * scale, ours, duration(row.ours))
            bar(left + 70, y + 13, row.theirs * scale, theirs, duration(row.theirs))
            text(left + width - 40, y + 17, times(row.ratio), 'text-anchor="end" font-weight="bold"')
    size = 2 * width, 44 + height * ((len(panels) + 1) // 2)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size[0]} {size[1]}" width="{size[0]}" '
            'role="img" font-family="sans-serif" font-size="12" fill="#1f2328">',
            "<title>CPU time of treetrace and of PyTorch on five models</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
