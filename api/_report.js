// Draws a report. The program's text only ever goes into text nodes, never into markup.
// Keep this file ASCII: the page is, and its security policy holds this file's hash.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const ROWS_AT_A_TIME = 400;
const OPEN_UP_TO = 80; // Rows of a graph, or matching guards, that are shown unfolded.

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
const span = (className, ...children) => make("span", { className }, ...children);
const div = (className, ...children) => make("div", { className }, ...children);
const button = (label, onclick) => make("button", { onclick }, label);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const scroller = (id) => make("div", { id, className: "scroll" });
const panel = (title, tools, ...body) =>
  make("section", { className: "panel" }, div("bar", make("h2", {}, title), ...tools), ...body);

function pickable(element, pick) {
  element.tabIndex = 0;
  element.onclick = pick;
  element.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    pick();
  };
  return element;
}

// Only this pane moves: scrollIntoView would also move a notebook around the page.
function scrollPane(pane, element) {
  const inner = element.getBoundingClientRect(), outer = pane.getBoundingClientRect();
  if (inner.top < outer.top + 30 || inner.bottom > outer.bottom) pane.scrollTop += inner.top - outer.top - outer.height / 3;
}

// A long list is drawn a part at a time. The function that this returns draws as far as an index.
function paged(parent, items, draw) {
  let drawn = 0;
  const more = button("", () => reach(drawn + ROWS_AT_A_TIME - 1));
  more.className = "more";
  function reach(index) {
    more.remove();
    while (drawn <= index && drawn < items.length) parent.append(draw(items[drawn++]));
    more.textContent = `Show more (${(items.length - drawn).toLocaleString("en")} left)`;
    if (drawn < items.length) parent.append(more);
  }
  reach(ROWS_AT_A_TIME - 1);
  return reach;
}

// A fold whose contents are drawn when it first opens.
function folding(className, heading, fill) {
  const inside = div("inside"), summary = make("summary", {}, ...heading);
  const element = make("details", { className }, summary, inside);
  let filled = false;
  function setOpen(open) {
    if (open && !filled) {
      filled = true;
      fill(inside);
    }
    element.open = open;
  }
  summary.onclick = (event) => {
    event.preventDefault();
    setOpen(!element.open);
  };
  element.ontoggle = () => setOpen(element.open); // The browser's own search opens folds too.
  return { element, summary, setOpen };
}

const KEYWORDS = "and as assert class def del elif else except finally for from if import in is lambda not or " +
  "raise return try while with yield None True False";
const TOKENS = new RegExp(
  String.raw`(#.*)|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\b(${KEYWORDS.replaceAll(" ", "|")})\b|(?<![\w.])(\d[\d.e]*)`, "g");

function coloured(text) {
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(TOKENS)) {
    const kind = ["comment", "string", "keyword", "number"][match.slice(1).findIndex(Boolean)];
    parts.push(text.slice(end, match.index), span(kind, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

// Source and graph.

const sourcePane = scroller("source"), graphPane = scroller("graph"), stackPane = make("div", { id: "stack" });
const picked = span("faint"), nextButton = button("Next", () => revealLit(shown + 1));
const lines = new Map(), nodes = [], folds = [];
let lit = new Set(), shown = 0;

function drawBlock(block) {
  const element = div("block", make("h3", {}, block.name, span("faint", block.file)));
  block.rows.forEach(([number, text, id], index) => {
    if (index && block.rows[index - 1][0] !== number - 1) element.append(div("line", span("no", "\u22ee")));
    const row = div("line", span("no", String(number)), span("", ...coloured(text)));
    if (id !== null) lines.set(id, { row: pickable(row, () => pickLine(id)), block, number });
    element.append(row);
  });
  return element;
}

function link(fold) {
  fold.size = 0;
  fold.items = fold.items.map((item, index) => {
    if (!Array.isArray(item)) {
      folds.push(Object.assign(item, { parent: fold, index }));
      fold.size += link(item).size;
      return item;
    }
    const [name, call, value, stack] = item;
    const node = { name, call, value, stack: data.stacks[stack], parent: fold, index };
    if (name) {
      nodes.push(node);
      fold.size += 1;
    }
    return node;
  });
  return fold;
}

function drawItem(item) {
  if (!item.items) {
    const name = item.name ? [make("b", {}, item.name), " = "] : [];
    item.element = div("node", make("code", {}, ...name, ...coloured(item.call)), span("shape", item.value));
    if (item.name) pickable(item.element, () => pickNode(item));
  } else {
    const outer = `${item.parent.label}.`;
    const label = item.label.startsWith(outer) ? item.label.slice(outer.length) : item.label;
    item.count = span("count");
    const heading = [span("label", label), span("faint", item.detail === "()" ? "subgraph" : item.detail), item.count];
    Object.assign(item, folding(item.is_module ? "module" : "subgraph", heading, (inside) => {
      item.reach = paged(inside, item.items, drawItem);
    }));
  }
  paint(item);
  return item.element;
}

function paint(item) {
  if (!item.element) return;
  if (!item.items) return item.element.classList.toggle("lit", lit.has(item));
  item.summary.classList.toggle("holds", item.lit > 0);
  item.count.textContent = (item.lit ? `${item.lit} of ` : "") + counted(item.size, "node");
}

function reveal(item) {
  if (item.parent !== root) {
    reveal(item.parent);
    item.parent.setOpen(true);
  }
  item.parent.reach(item.index);
}

function revealLit(index) {
  shown = index % lit.size;
  const node = [...lit][shown];
  reveal(node);
  scrollPane(graphPane, node.element);
}

function light(chosen, stack, text) {
  const before = lit;
  lit = new Set(chosen);
  for (const fold of folds) fold.lit = 0;
  for (const node of lit) for (let fold = node.parent; fold !== root; fold = fold.parent) fold.lit += 1;
  [...before, ...lit, ...folds].forEach(paint);
  for (const [id, { row }] of lines) {
    row.classList.toggle("lit", id === stack[0]);
    row.classList.toggle("near", stack.indexOf(id) > 0);
  }
  picked.textContent = text;
  nextButton.hidden = lit.size < 2;
}

function pickLine(id) {
  const chosen = nodes.filter((node) => node.stack.includes(id));
  light(chosen, [id], `${counted(chosen.length, "node")} from line ${lines.get(id).number}`);
  if (!chosen.length) return;
  stackPane.replaceChildren();
  revealLit(0);
}

function pickNode(node) {
  light([node], node.stack, node.name);
  showStack(node.stack);
}

function showStack(stack) {
  const places = stack.map((id) => lines.get(id)).filter(Boolean);
  stackPane.replaceChildren(...places.map(({ row, block, number }) =>
    make("button", { onclick: () => scrollPane(sourcePane, row) }, block.name, span("faint", `${block.file}:${number}`))));
  if (places.length) scrollPane(sourcePane, places[0].row);
}

// Unfolds from the top for as long as the rows stay few. Alike siblings open together or not at all.
function unfold(budget) {
  for (let level = root.items; level.length;) {
    const closed = level.filter((item) => item.items);
    level = closed.flatMap((fold) => fold.items);
    budget -= level.length;
    if (budget < 0) return;
    for (const fold of closed) {
      reveal(fold);
      fold.setOpen(true);
    }
  }
}

function sourcePanel(advice) {
  for (const block of data.blocks) sourcePane.append(drawBlock(block));
  if (!data.blocks.length) sourcePane.append(make("p", { className: "empty" }, "No line of the program is involved."));
  return panel("Source", [span("faint", advice)], sourcePane, stackPane);
}

function graphView() {
  const source = sourcePanel("Pick a line to see its nodes, or a node to see its line.");
  root.reach = paged(graphPane, root.items, drawItem);
  unfold(OPEN_UP_TO);
  const foldAll = () => folds.forEach((fold) => fold.setOpen?.(false));
  const tools = folds.length ? [button("Unfold all", () => unfold(Infinity)), button("Fold all", foldAll)] : [];
  return div("view split", source, panel("Graph", [picked, nextButton, ...tools], graphPane));
}

// The other views.

function searchPanel(title, id, show) {
  const pane = scroller(id), found = span("faint");
  const box = make("input", { id: `${id}-search`, type: "search", placeholder: `Search ${id}`, ariaLabel: `Search ${id}` });
  box.oninput = () => {
    const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
    pane.replaceChildren();
    found.textContent = show(pane, (text) => words.every((word) => text.toLowerCase().includes(word)), words);
  };
  box.oninput();
  return div("view", panel(title, [found, box], pane));
}

function marked(text, word) {
  const at = word ? text.toLowerCase().indexOf(word) : -1, end = at + word?.length;
  return at < 0 ? [text] : [text.slice(0, at), make("mark", {}, text.slice(at, end)), text.slice(end)];
}

function showGuards(pane, matches, words) {
  const groups = data.guards.map(([name, kind, guards]) => [name, kind, guards.filter(matches)]).filter((group) => group[2].length);
  let budget = OPEN_UP_TO;
  paged(pane, groups, ([name, kind, guards]) => {
    const heading = [span("label", name), span("faint", kind), span("count", counted(guards.length, "guard"))];
    const fold = folding("", heading, (inside) => paged(inside, guards, (text) => div("guard", ...marked(text, words[0]))));
    fold.setOpen(words.length ? budget > 0 : ["argument", "size"].includes(kind));
    budget -= guards.length;
    return fold.element;
  });
  return `${counted(groups.reduce((sum, group) => sum + group[2].length, 0), "guard")} on ${counted(groups.length, "object")}`;
}

function table(headings, rows) {
  if (!rows.length) return make("p", { className: "empty" }, "None.");
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell))), body = make("tbody", {});
  paged(body, rows, (cells) => row("td", cells));
  return make("table", {}, make("thead", {}, row("th", headings)), body);
}

function showInputs(pane, matches) {
  const rows = data.inputs.filter((row) => matches(row.join(" ")));
  pane.append(table(["Read from", "Value", "Kind"], rows));
  return counted(rows.length, "input");
}

const totalSeconds = Object.values(data.seconds).reduce((sum, seconds) => sum + seconds, 0);
const milliseconds = (seconds) => `${(seconds * 1000).toFixed(1)} ms`;

function detailsView() {
  const card = (title, headings, rows) => panel(title, [], div("scroll", table(headings, rows)));
  const phases = Object.entries(data.seconds).map(([phase, seconds]) =>
    [phase, milliseconds(seconds), make("meter", { value: seconds / totalSeconds || 0 })]);
  return div("view split",
    card("Side effects", ["After the graph, in order"], data.effects.map((effect) => [effect])),
    card("Symbolic sizes", ["Name", "Range", "From"], data.sizes),
    card("Time by phase", ["Phase", "Time", "Share"], phases),
    card("Plugins used", ["Name"], data.plugins.map((plugin) => [plugin])));
}

// Each view is built when it is first shown.
function tabs(views) {
  const nav = make("nav", { role: "tablist" }), built = new Map();
  document.body.append(nav);
  for (const [name, build] of Object.entries(views)) {
    const tab = button(name, () => {
      if (!built.has(tab)) built.set(tab, document.body.appendChild(build()));
      for (const [other, view] of built) view.hidden = other !== tab;
      for (const other of nav.children) other.ariaSelected = String(other === tab);
    });
    nav.append(Object.assign(tab, { role: "tab" }));
  }
  nav.firstChild.click();
}

function header(className, state, facts) {
  const parts = [make("h1", {}, data.title), span(className, state), span("faint", facts.join("  \u00b7  "))];
  document.body.append(make("header", {}, ...parts, span("brand", "treetrace")));
}

const root = link({ items: data.graph });
nextButton.hidden = true;
if (data.refusal) {
  const { kind, reason, hint, stack } = data.refusal;
  header("status refused", "Refused", []);
  const why = div("scroll", make("p", { className: "reason" }, reason), make("p", { className: "hint", hidden: !hint }, hint));
  for (const [place, cause, where] of data.breaks) {
    const link = make("button", { className: "break" }, `${place}: ${cause}`);
    link.addEventListener("click", () => (light([], data.stacks[where], ""), showStack(data.stacks[where])));
    why.append(link);
  }
  document.body.append(div("view split", sourcePanel("The calls that lead to the refusal."), panel(kind, [], why)));
  light([], data.stacks[stack], "");
  showStack(data.stacks[stack]);
} else {
  header("status", "Captured", [...data.summary, milliseconds(totalSeconds)]);
  tabs({
    Graph: graphView,
    Inputs: () => searchPanel("Inputs", "inputs", showInputs),
    Guards: () => searchPanel("Guards", "guards", showGuards),
    Details: detailsView,
  });
}
