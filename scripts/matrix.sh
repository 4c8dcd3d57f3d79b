#!/usr/bin/env bash
# Run the tests on each supported CPython, in environments kept under build/matrix.
#
#   scripts/matrix.sh [PYTHON[/TORCH]...] [--] [PYTEST_ARGUMENT...]
#
# For example, 3.13 runs that Python with its usual torch, and 3.13/2.12 with another.
set -euo pipefail
cd "$(dirname "$0")/.."

newest=$(sed -nE 's/^torch==([0-9]+\.[0-9]+).*/\1/p' scripts/requirements-newest.txt)

paired() {
    case $1 in
    */*) echo "$1" ;;
    3.11) echo "$1/2.13" ;;
    3.12) echo "$1/2.10" ;;
    3.13) echo "$1/2.14" ;;
    3.14 | 3.15) echo "$1/$newest" ;;
    *) echo "There is no pairing for Python $1. Choose from 3.11 to 3.15." >&2 && exit 2 ;;
    esac
}

build() {
    local python=$1 torch=$2 folder=$3 packages=()
    rm -rf "$folder"
    mkdir -p "$(dirname "$folder")"
    if command -v micromamba >/dev/null; then
        # conda-forge's CPU builds of torch are under half the size of pip's default ones.
        case $python/$torch in
        3.12/2.10 | 3.13/2.14) packages=("pytorch=$torch.*=cpu*") ;;
        esac
        micromamba create -q -y -p "$folder" -c conda-forge "python=$python" pip ${packages[@]+"${packages[@]}"} || return
    elif command -v "python$python" >/dev/null; then
        "python$python" -m venv "$folder" || return
    else
        echo "Python $python needs micromamba or python$python on the PATH." >&2
        return 1
    fi
    if ((${#packages[@]} == 0)); then
        "$folder/bin/python" -m pip install -q --no-compile "torch==$torch.0" || return
    fi
    "$folder/bin/python" -m pip install -q --no-compile -e ".[dev]" || return
    touch "$folder/.installed"
}

versions=()
while [[ ${1:-} =~ ^[0-9]+\.[0-9]+(/[0-9]+\.[0-9]+)?$ ]]; do
    versions+=("$1")
    shift
done
[[ ${1:-} != -- ]] || shift
((${#versions[@]})) || versions=(3.11 3.12 3.13 3.14 3.15)
pairs=()
for version in "${versions[@]}"; do
    pair=$(paired "$version")
    pairs+=("$pair")
done

failed=()
for pair in "${pairs[@]}"; do
    python=${pair%/*} torch=${pair#*/}
    folder=$PWD/build/matrix/$python-$torch
    if [[ ! $folder/.installed -nt pyproject.toml ]]; then
        echo "== Building an environment for Python $python and torch $torch"
        build "$python" "$torch" "$folder" || { failed+=("$pair") && continue; }
    fi
    "$folder/bin/python" -c 'import platform, torch; print("== Python", platform.python_version(), "with torch", torch.__version__)' &&
        "$folder/bin/python" -m pytest -q -n 2 "$@" || failed+=("$pair")
done

if ((${#failed[@]})); then
    echo "Failed on ${failed[*]}" >&2
    exit 1
fi
