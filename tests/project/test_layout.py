"""Rules about the source that import-linter cannot state."""

import ast
from pathlib import Path

from treetrace.core import _torch
from treetrace.core._torch.names import BY_MODULE

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for folder in ("api", "core", "plugins", "variables")
    for path in (ROOT / folder).rglob("*.py")
}


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                ".".join(filter(None, [getattr(node, "module", None), name.name])) for name in node.names
            )


def users_of(test):
    return {path for path, tree in SOURCES.items() if any(map(test, dotted_names(tree)))}


def test_torchs_private_names_are_in_one_package():
    def is_private(name):
        first, *rest = name.partition("(")[0].split(".")
        return first == "torch" and any(part.startswith("_") and not part.startswith("__") for part in rest)

    assert {path for path in users_of(is_private) if not path.startswith("core/_torch/")} == set()


ONLY_IN_SOME_RELEASES = {"is_fake_tensor"}


def test_each_private_name_exists_and_is_used():
    used = {name for tree in SOURCES.values() for name in dotted_names(tree)}
    for name in [name for names in BY_MODULE.values() for name in names]:
        assert f"_torch.{name}" in used
        assert _torch.has(name) or name in ONLY_IN_SOME_RELEASES


def test_tracing_does_not_ask_for_the_backend():
    asking = users_of(lambda name: name.endswith("options.eager"))
    after_tracing = "core/lower/", "core/breaks/", "core/cache.py", "core/failures.py"
    assert [path for path in asking if not path.startswith((*after_tracing, "core/plugin_api/"))] == []


def test_the_exemplary_plugins_use_only_the_stable_surface():
    exemplary = "higher_order/", "polyfills/optree", "distributed/fsdp", "distributed/collectives"
    stable = "core.plugin_api", "core._torch"
    inside = users_of(lambda name: name.startswith(("core.", "variables.")) and not name.startswith(stable))
    assert [path for path in inside if path.removeprefix("plugins/").startswith(exemplary)] == []


def written_attributes(tree):
    changing = {"append", "extend", "insert", "pop", "popitem", "clear", "update", "setdefault", "remove"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in changing:
            yield getattr(node.func.value, "attr", None)
        elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            yield getattr(node.value if isinstance(node, ast.Subscript) else node, "attr", None)


def test_only_its_owner_writes_the_state_of_a_variable():
    """A write from anywhere else would go round the journal, and be lost at a break or kept at a rollback."""
    builders = {"core/heap/reads.py", "plugins/tree_specs.py"}
    owners = {
        "entries": {"core/protocol/dicts.py", "core/protocol/imports.py"},
        "items": {"core/protocol/lists_and_sets.py"},
        "members": {"core/protocol/lists_and_sets.py"},
        "slots": {
            "core/heap/writes.py",
            "core/protocol/exceptions.py",
            "plugins/python/functions.py",
            "plugins/python/objects.py",
        },
    }
    interpreting = (
        "core/bytecode/",
        "core/control/",
        "core/heap/",
        "core/protocol/",
        "core/tensors/",
        "plugins/",
    )
    for path, tree in SOURCES.items():
        if path.startswith(interpreting) and "polyfills" not in path and path not in builders:
            assert [name for name in written_attributes(tree) if path not in owners.get(name, [path])] == []
