"""Shows how the graphs, guards and effects of the scenarios and the five models differ between two commits.

    python scripts/compare_captures.py OLD [NEW] [-k TEXT]

NEW defaults to the working tree, whose tests supply the programs for both. A difference gives exit code 1.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = "core", "plugins", "pytree", "variables"


def lay_out(commit, folder):
    """Make `folder/treetrace` the package as it is at `commit`."""
    tree, package = ROOT, folder / "treetrace"
    package.mkdir(parents=True)
    if commit is not None:
        tree = folder / "tree"
        tree.mkdir()
        archive = subprocess.run(["git", "archive", commit, "api", *FOLDERS], cwd=ROOT, capture_output=True)
        if archive.returncode:
            sys.exit(archive.stderr.decode().strip())
        subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    for path in *(tree / "api").iterdir(), *[tree / name for name in FOLDERS]:
        (package / path.name).symlink_to(path)


def describe(capture):
    """The lines of a capture, without what differs from one process to the next."""
    import torch

    try:
        module = capture.graph_module
    except Exception as error:
        return [f"graph_module raises {type(error).__name__}: {error}"]
    graphs = [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    lines = [
        *[node.format_node().strip() for part in graphs for node in part.graph.nodes],
        *sorted(f"guard: {guard}" for guard in capture.guards),
        *[f"effect: {effect}" for effect in capture.effects],
    ]
    return [re.sub(r"0x[0-9a-f]+|\d{12,}|(?<=target=)treetrace\.[\w.]*\.", "...", line) for line in lines]


def record(pattern):
    """What each program is captured as, by its name."""
    import models
    import oracle
    import test_scenarios
    import treetrace

    captures = []

    class Listener:
        @treetrace.hookimpl
        def treetrace_captured(self, capture):
            captures.append(capture)

    def run_model(name):
        model, inputs = models.build(name)
        treetrace.trace(model)(**inputs(2))

    treetrace.register_plugin(Listener())
    programs = {name: (oracle.check, scenario) for name, scenario in test_scenarios.SCENARIOS.items()}
    programs |= {f"model:{name}": (run_model, name) for name in models.NAMES}
    found = {}
    for name, (run, program) in programs.items():
        if pattern in name:
            captures.clear()
            try:
                run(program)
                outcome = []
            except Exception as error:
                outcome = [f"raises {type(error).__name__}"]
            found[name] = [line for capture in captures for line in describe(capture)] + outcome
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("-k", default="", help="only the programs whose name holds this text")
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        Path(options.old).write_text(json.dumps(record(options.k)))
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        folders, workers = [Path(scratch, side) for side in ("old", "new")], []
        for commit, folder in zip((options.old, options.new), folders):
            lay_out(commit, folder)
            paths = os.pathsep.join([str(folder), str(ROOT / "tests")])
            command = [sys.executable, __file__, "--record", folder / "captures.json", "-k", options.k]
            environment = {**os.environ, "PYTHONPATH": paths, "PYTHONHASHSEED": "0"}
            workers.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        if any([worker.wait() for worker in workers]):
            return 2
        old, new = (json.loads((folder / "captures.json").read_text()) for folder in folders)
    changed = [name for name in old if old[name] != new[name]]
    for name in changed:
        print("\n".join(difflib.unified_diff(old[name], new[name], name, name, n=1, lineterm="")))
    print(f"{len(changed)} of {len(old)} programs differ.")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
