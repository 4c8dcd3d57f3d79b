"""The code in the README and the manual runs, their links lead somewhere, and the demo works."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```python\n(.*?)^```", re.S | re.M)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.S | re.M)


def program(page):
    """The page's blocks as one program, in which each line keeps the number that it has on the page."""
    text, source = read(page), ""
    for block in BLOCK.finditer(text):
        not_run, code = block.groups()
        compile(code, page.name, "exec")
        if not not_run:
            source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + code
    return source


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


# Half of the programs in errors.md fail on purpose; test_errors.py runs them.
@each([page for page in PAGES if page.name != "errors.md" and BLOCK.search(read(page))])
def test_the_code_runs(page, tmp_path, monkeypatch):
    if "import onnxruntime" in program(page):
        pytest.importorskip("onnxruntime")
    script = tmp_path / f"{page.stem}.py"
    script.write_text(program(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="manual")


@each(PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = read(ROOT / "README.md")
    assert [page.name for page in MANUAL if f"](docs/{page.name}) |" not in readme] == []


@pytest.mark.compiles
def test_the_demo():
    command = [sys.executable, ROOT / "examples/demo.py"]  # It waits for all the captures of its process.
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "The results match plain" in shown and "layers.0.self_attn" in shown


def test_the_architecture_names_only_files_that_exist():
    files = [
        path.as_posix()
        for folder in ("api", "core", "plugins", "tests")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
