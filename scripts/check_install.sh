#!/usr/bin/env bash
# Install treetrace into a fresh environment, and run the README's example from another folder.
#
#   scripts/check_install.sh [wheel] [sdist] [git]
#
# The dependencies are borrowed from $PYTHON, which needs the `dev` extra. `git` installs the last commit.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
python=${PYTHON:-$root/.venv/bin/python}
(($#)) || set -- wheel sdist git

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
awk '/^```/ { inside = ($0 == "```python"); next } inside' README.md >"$work/example.py"
[[ -s $work/example.py ]] || { echo "README.md has no example." >&2 && exit 1; }

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Builds use a copy of the sources, so that nothing left by an earlier build gets into the package.
build() {
    mkdir "$work/source-$1"
    cp -R pyproject.toml README.md LICENSE api core plugins pytree variables "$work/source-$1"
    "$python" -m build "--$1" --outdir "$work/dist-$1" "$work/source-$1" >"$work/log" 2>&1 ||
        { cat "$work/log" >&2 && exit 1; }
    echo "$work/dist-$1"/*
}

for kind in "$@"; do
    case $kind in
    wheel | sdist) package=$(build "$kind") ;;
    git) package=git+file://$root ;;
    *) echo "Choose from wheel, sdist and git, not $kind." >&2 && exit 2 ;;
    esac
    venv=$work/venv-$kind
    "$python" -m venv --without-pip "$venv"
    "$python" -m pip --python "$venv/bin/python" install -q --disable-pip-version-check --no-deps "$package"
    # A path added in this way has its own .pth files ignored, so an editable treetrace there stays hidden.
    site_packages "$python" >"$(site_packages "$venv/bin/python")/dependencies.pth"
    (
        cd "$work"
        "$venv/bin/python" - <<'PYTHON'
import importlib.metadata, pathlib, runpy, sys

import torch
import treetrace

folder = pathlib.Path(treetrace.__file__).parent
assert folder.is_relative_to(sys.prefix), folder
assert (folder / "py.typed").exists()
assert importlib.metadata.version("treetrace") == treetrace.__version__
assert "<script" in treetrace.explain(torch.sin, (torch.ones(2),)).to_html()
runpy.run_path("example.py", run_name="__main__")
PYTHON
        "$venv/bin/treetrace" plugins
    ) >/dev/null
    echo "$kind: installs, and runs the README's example"
done
