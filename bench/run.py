"""Times treetrace beside PyTorch, saves the run under .benchmarks/ and prints the table."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from . import ROOT, results

STORAGE = ROOT / ".benchmarks"
PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "images" / "performance.svg"
BEGIN, END = "<!-- benchmarks: begin -->", "<!-- benchmarks: end -->"


def saved_runs(storage: Path) -> list[Path]:
    """Oldest first."""
    return sorted(storage.glob("*/*_speed.json"), key=lambda path: path.stat().st_mtime)


def newest_of_each(storage: Path) -> results.Run:
    """Each case from the newest saved run that has both of its sides."""
    runs = [results.load(path) for path in saved_runs(storage)]
    rows = {(row.kind, row.name): row for run in runs for row in run.rows}
    return results.Run(list(rows.values()), runs[-1].machine)


def measure(only: str, inductor: bool, storage: Path) -> results.Run:
    cases = "bench/test_compiled.py" if inductor else "bench/test_speed.py"
    command = [sys.executable, "-m", "pytest", "-q", cases, "-k", only, "--benchmark-quiet"]
    command += [f"--benchmark-storage={storage}", "--benchmark-save=speed"]
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("A benchmark failed, or none matched. After a plain run, --saved shows those that passed.")
    return results.load(saved_runs(storage)[-1])


def regressions(run: results.Run, baseline: dict[tuple[str, str], float], tolerance: float) -> list[str]:
    return [
        f"{row.kind} {row.name}: {results.times(row.ratio)}, down from {results.times(before)}"
        for row in run.rows
        if (before := baseline.get((row.kind, row.name))) and row.ratio < before * (1 - tolerance)
    ]


def compare(only: str, inductor: bool, tolerance: float) -> int:
    """Each case is held to the newest saved run that has it. This run is not saved, so a failure stays."""
    if not saved_runs(STORAGE):
        sys.exit("There is no saved run to compare with. Run `python -m bench.run` first.")
    baseline = {(row.kind, row.name): row.ratio for row in newest_of_each(STORAGE).rows}
    with tempfile.TemporaryDirectory() as scratch:
        run = measure(only, inductor, Path(scratch))
    print(results.markdown(run), end="\n\n")
    compared = sum((row.kind, row.name) in baseline for row in run.rows)
    worse = regressions(run, baseline, tolerance)
    print(*worse, f"{len(worse)} of {compared} saved ratios fell by more than {tolerance:.0%}.", sep="\n")
    return int(bool(worse) or not compared)


def publish(run: results.Run) -> None:
    if missing := [kind for kind in results.PUBLISHED if kind not in run.by_kind()]:
        sys.exit(f"No saved run has the cases {missing}.")
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{PAGE} lacks the comments {BEGIN} and {END}.")
    CHART.write_text(results.chart(run), encoding="utf-8")
    image = f"![CPU time of treetrace and of PyTorch on five models](images/{CHART.name})"
    PAGE.write_text(f"{before}{BEGIN}\n\n{image}\n\n{results.summary(run)}\n\n{END}{after}", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.run", description=__doc__)
    parser.add_argument("-k", default="", help="only the cases that match this pytest expression")
    parser.add_argument("--inductor", action="store_true", help="the cases that compile; they are slow")
    parser.add_argument("--saved", action="store_true", help="use the saved runs; measure nothing")
    parser.add_argument("--publish", action="store_true", help="rewrite docs/performance.md and its chart")
    parser.add_argument("--compare", action="store_true", help="fail if a ratio fell since it was saved")
    parser.add_argument("--tolerance", type=float, default=0.25, help="the fall allowed (default: 0.25)")
    args = parser.parse_args()
    if args.compare and (args.publish or args.saved):
        parser.error("--compare goes with neither --publish nor --saved")
    if args.k and (args.publish or args.saved):
        parser.error("-k goes with neither --publish nor --saved")
    if args.compare:
        return compare(args.k, args.inductor, args.tolerance)
    if args.saved and not saved_runs(STORAGE):
        sys.exit("There is no saved run.")
    run = newest_of_each(STORAGE) if args.saved else measure(args.k, args.inductor, STORAGE)
    print(results.markdown(run))
    if args.publish:
        publish(newest_of_each(STORAGE))
    return 0


if __name__ == "__main__":
    sys.exit(main())
