"""The report's page, driven in headless Chromium from a file."""

import base64
import hashlib
import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
import treetrace

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1300,800"
).split()
MARKUP = "</script><img src=x><!--"
HELPERS = """
const all = (selector) => [...document.querySelectorAll(selector)].filter((e) => e.checkVisibility());
const texts = (selector) => all(selector).map((e) => e.textContent);
const click = (selector, text) => all(selector).find((e) => e.textContent.includes(text)).click();
const search = (text) => {
  click("nav button", "Guards");
  Object.assign(all("input")[0], { value: text }).dispatchEvent(new Event("input"));
  return texts(".guard");
};
"""


@pytest.fixture
def browse(tmp_path):
    """Runs the body of a JavaScript function in a report's page, and gives what it returns."""
    if CHROMIUM is None:
        pytest.skip("needs chromium")

    def browse(report, body):
        probe = (
            f"{{ {HELPERS} let seen; try {{ seen = (() => {{ {body} }})(); }} catch (e) {{ seen = e.stack; }}"
            "document.body.textContent = JSON.stringify(seen); }"
        )
        digest = base64.b64encode(hashlib.sha256(probe.encode()).digest()).decode()
        markup = report.to_html().replace("script-src ", f"script-src 'sha256-{digest}' ", 1)
        page = tmp_path / "report.html"
        page.write_text(markup.replace("</body>", f"<script>{probe}</script></body>"))
        as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        command = [CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
        dom = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=120).stdout
        return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    return browse


def waves(x, mode):
    y = x.sin() + len(mode)  # </script><img src=x> \N{SNOWMAN}
    return treetrace.cond(y.sum() > 0, lambda: y.cos(), lambda: y.tanh())


def test_the_page_stands_alone_and_a_notebook_frames_it():
    report = treetrace.explain(waves, (torch.ones(2), MARKUP + "\N{SNOWMAN}"))
    page = report.to_html()
    assert page.isascii() and "<img" not in page and not re.search(r"https?:|<link|@import", page)
    assert (
        html.unescape(re.fullmatch(r'<iframe .*?srcdoc="([^"]*)"></iframe>', report._repr_html_())[1]) == page
    )


def test_picking_folding_and_searching(browse):
    body = """
        click(".line", "x.sin()");
        const nodes = texts(".node.lit b"), source = texts(".line.lit")[0];
        click(".node", ".tanh()");
        const line = texts(".line.lit");
        click("summary", "true_graph");
        const left = texts(".node b").filter((name) => ["cos", "tanh"].includes(name));
        return [nodes, source, line, left, search("MODE =="), document.images.length];
    """
    nodes, source, line, left, guards, images = browse(
        treetrace.explain(waves, (torch.ones(2), MARKUP)), body
    )
    assert nodes == ["sin", "add"] and "</script><img src=x>" in source
    assert len(line) == 1 and "y.tanh()" in line[0]
    assert left == ["tanh"]
    assert f"mode == {MARKUP!r}" in guards and images == 0


def test_a_refusal_shows_its_line_and_advice(browse):
    report = treetrace.explain(lambda x: x + os.getpid(), (torch.ones(2),))
    (line,), hint = browse(report, 'return [texts(".line.lit"), texts(".hint")];')
    assert "os.getpid()" in line and hint == [report.refusal.hint]


def test_a_32_layer_llama_stays_usable(browse):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=32, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).eval()
    report = treetrace.explain(model, (torch.ones(1, 5, dtype=torch.long),), {"use_cache": False})
    assert len(report.to_html()) < 2_000_000 and len(str(report).splitlines()) < 400
    body = """
        const first = document.querySelectorAll(".node, summary").length;
        click(".line", "torch.rsqrt(");
        const lit = texts(".node.lit b");
        click(".bar button", "Unfold all");
        const everything = [all(".node b").length, all(".node.lit").length];
        click("nav button", "Inputs");
        const inputs = all("tbody tr").length;
        click("nav button", "Details");
        return [first, lit, everything, inputs, texts("h2"), search("layers.17.mlp.up_proj.weight float32")];
    """
    first, lit, (nodes, all_lit), inputs, details, guards = browse(report, body)
    assert first < 200 and "rsqrt" in lit
    assert nodes > 1500 and all_lit == 3 * 65
    assert inputs > 290 and "Time by phase" in details and len(guards) == 1
