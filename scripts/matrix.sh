#!/usr/bin/env bash
# Run the tests on each supported pairing of CPython and torch, in environments kept under build/matrix.
#
#   scripts/matrix.sh [VERSION...] [--] [PYTEST_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."

versions=()
while [[ ${1:-} =~ ^[0-9]+\.[0-9]+$ ]]; do
    versions+=("$1")
    shift
done
[[ ${1:-} != -- ]] || shift
((${#versions[@]})) || versions=(3.11 3.12 3.13 3.14)

torch_for() {
    case $1 in
    3.11 | 3.12 | 3.14) echo 2.13 ;;
    3.13) echo 2.14 ;;
    *) echo "There is no pairing for Python $1. Choose from 3.11, 3.12, 3.13 and 3.14." >&2 && exit 2 ;;
    esac
}

build() {
    local version=$1 folder=$2 torch packages=()
    torch=$(torch_for "$version")
    rm -rf "$folder"
    mkdir -p "$(dirname "$folder")"
    if command -v micromamba >/dev/null; then
        # conda-forge's CPU builds of torch are under half the size of pip's default ones.
        case $version in
        3.12) packages=("pytorch=$torch.*=cpu*") ;;
        3.13) packages=("pytorch-cpu=$torch.*") ;;
        esac
        micromamba create -q -y -p "$folder" -c conda-forge "python=$version" pip ${packages[@]+"${packages[@]}"} || return
    elif command -v "python$version" >/dev/null; then
        "python$version" -m venv "$folder" || return
    else
        echo "Python $version needs micromamba or python$version on the PATH." >&2
        return 1
    fi
    if ((${#packages[@]} == 0)); then
        "$folder/bin/python" -m pip install -q --no-compile "torch==$torch.0" || return
    fi
    "$folder/bin/python" -m pip install -q --no-compile -e ".[dev]" || return
    touch "$folder/.installed"
}

for version in "${versions[@]}"; do
    torch_for "$version" >/dev/null
done

failed=()
for version in "${versions[@]}"; do
    folder=$PWD/build/matrix/$version
    if [[ ! $folder/.installed -nt pyproject.toml ]]; then
        echo "== Building an environment for Python $version"
        build "$version" "$folder" || { failed+=("$version") && continue; }
    fi
    "$folder/bin/python" -c 'import platform, torch; print("== Python", platform.python_version(), "with torch", torch.__version__)' &&
        "$folder/bin/python" -m pytest -q -n 2 "$@" || failed+=("$version")
done

if ((${#failed[@]})); then
    echo "Failed on Python ${failed[*]}" >&2
    exit 1
fi
