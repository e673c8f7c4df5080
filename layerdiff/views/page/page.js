"use strict";
// Names come from a model, so they only ever enter the page as text.
const { layers, first, maps, graphs } = JSON.parse(document.getElementById("data").textContent);
const COLUMNS = {
  index: "#", node: "node", op: "op", max_abs: "max abs", rel_l2: "rel L2", own_error: "own error", arithmetic: "arithmetic",
};
const ERRORS = ["max_abs", "rel_l2", "own_error"];
const PAGE = 200;
const view = { key: "index", sign: 1, shown: PAGE, selected: null };
const byId = (id) => document.getElementById(id);
const size = (value) => (typeof value === "string" ? Infinity : value ?? -1); // "nan" and "inf" are the worst
const figure = (value) => (typeof value === "number" && value ? value.toExponential(1) : String(value ?? "-"));
layers.forEach((layer, index) => { layer.index = index; });

function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const element = drawn ? document.createElementNS(byId("plot").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function select(index, reveal = false) {
  const layer = layers[index];
  if (!layer) return;
  view.selected = index;
  const fits = Object.entries(maps.find((map) => map.layer === index)?.fits ?? {});
  const facts = [
    `${layer.op} "${layer.node}" gives "${layer.tensor}".`,
    `Total ${figure(layer.rel_l2)}, own ${figure(layer.own_error)}, inherited ${figure(layer.inherited_error)}.`,
    fits.length && `Left by each replay: ${fits.map(([name, left]) => `${name} ${figure(left)}`).join(", ")}.`,
    layer.module && `Module ${layer.module}.`,
    layer.source,
    index === first && "It is the first outside the tolerance.",
  ];
  byId("selected").textContent = facts.filter(Boolean).join(" ");
  if (reveal) {
    byId("search").value = "";
    view.shown = Math.max(view.shown, listed().indexOf(layer) + 20);
    drawTable();
  }
  document.querySelector("tr.selected")?.classList.remove("selected");
  const row = document.querySelector(`tr[data-index="${index}"]`);
  row?.classList.add("selected");
  if (reveal) row.scrollIntoView({ block: "center" });
  drawPlot();
}

function listed() {
  const words = byId("search").value.toLowerCase();
  const value = (layer) => (ERRORS.includes(view.key) ? size(layer[view.key]) : layer[view.key]);
  return layers
    .filter((layer) => [layer.node, layer.op, layer.tensor, layer.module].join("\n").toLowerCase().includes(words))
    .sort((a, b) => view.sign * ((value(a) > value(b)) - (value(a) < value(b))));
}

function drawTable() {
  const body = byId("layers").tBodies[0];
  const rows = listed();
  body.replaceChildren();
  for (const layer of rows.slice(0, view.shown)) {
    const row = add(body, "tr", { "data-index": layer.index, tabindex: 0 });
    row.classList.toggle("blamed", layer.blamed);
    row.classList.toggle("selected", layer.index === view.selected);
    for (const key in COLUMNS) add(row, "td", { class: key }, ERRORS.includes(key) ? figure(layer[key]) : layer[key]);
    row.onclick = row.onfocus = () => select(layer.index);
  }
  byId("more").hidden = rows.length <= view.shown;
  byId("more").textContent = `Show more of the other ${rows.length - view.shown}`;
}

function drawHeads() {
  const heads = byId("layers").tHead.rows[0];
  for (const [key, label] of Object.entries(COLUMNS)) {
    const head = add(heads, "th");
    add(head, "button", { type: "button", "data-key": key }, label).onclick = () => {
      view.sign = view.key === key ? -view.sign : ERRORS.includes(key) ? -1 : 1;
      view.key = key;
      for (const each of heads.cells) each.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", view.sign > 0 ? "ascending" : "descending");
      drawTable();
    };
  }
}

function drawPlot() {
  const plot = byId("plot");
  const [width, height, left, top] = [plot.parentNode.clientWidth, 250, 48, 10];
  // An error of 1 is a total loss, so the scale ends there; below 1e-9 is as good as none.
  const level = (value) => Math.log10(Math.min(Math.max(size(value), 1e-9), 1));
  const levels = layers.flatMap((layer) => [layer.rel_l2, layer.own_error]).filter(Boolean).map(level);
  const high = Math.ceil(levels.reduce((a, b) => Math.max(a, b), -8));
  const low = Math.floor(levels.reduce((a, b) => Math.min(a, b), high - 1));
  const step = (width - left - 20) / Math.max(layers.length - 1, 1);
  const x = (index) => (left + 10 + index * step).toFixed(1);
  const y = (power) => (top + ((high - power) / (high - low)) * (height - top - 26)).toFixed(1);
  const upright = (index, kind) => add(plot, "path", { class: kind, d: `M${x(index)} ${top}V${y(low)}` });
  const points = (key) => layers.filter((layer) => layer[key]).map((layer) => `${x(layer.index)} ${y(level(layer[key]))}`);
  plot.replaceChildren();
  plot.setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (let power = low; power <= high; power++) {
    add(plot, "path", { class: "grid", d: `M${left} ${y(power)}H${width}` });
    add(plot, "text", { x: left - 6, y: y(power), dy: 4, "text-anchor": "end" }, power ? `1e${power}` : "≥ 1");
  }
  add(plot, "text", { x: left, y: height - 4 }, "inputs");
  add(plot, "text", { x: width, y: height - 4, "text-anchor": "end" }, `outputs (${layers.length} layers)`);
  if (view.selected !== null) upright(view.selected, "cursor");
  layers.filter((layer) => layer.blamed).slice(0, 50).forEach((layer) => upright(layer.index, "blame"));
  add(plot, "path", { class: "own", d: points("own_error").map((point) => `M${point}h0`).join("") });
  add(plot, "path", { class: "total", d: points("rel_l2").map((point, at) => `${at ? "L" : "M"}${point}`).join("") });
  plot.onclick = (event) => {
    const index = Math.round((event.clientX - plot.getBoundingClientRect().left - left - 10) / step);
    select(Math.min(Math.max(index, 0), layers.length - 1), true);
  };
}

function drawMap({ layer, cells, places, against }) {
  const frame = add(byId("maps"), "figure");
  const canvas = add(frame, "canvas", { width: cells[0].length, height: cells.length });
  const pen = canvas.getContext("2d");
  const most = Math.max(...cells.flat().map(size));
  cells.forEach((row, down) => row.forEach((cell, across) => {
    pen.fillStyle = `rgba(226, 110, 20, ${size(cell) === most ? +(most > 0) : size(cell) / most})`;
    pen.fillRect(across, down, 1, 1);
  }));
  const caption = add(frame, "figcaption");
  add(caption, "b", {}, layers[layer].node);
  const where = places.length ? ` It lies ${places.join(", ")}.` : "";
  add(caption, "span", { class: "quiet" }, `Up to ${figure(most)} from the ${against}.${where}`);
  frame.onclick = () => select(layer, true);
}

function drawGraph(nodes, card) {
  const [wide, tall, gap] = [156, 54, 30];
  const taken = [];
  for (const node of nodes) {
    node.column = Math.max(-1, ...node.reads.map((at) => nodes[at].column)) + 1;
    node.row = taken[node.column] ?? 0;
    taken[node.column] = node.row + 1;
    [node.x, node.y] = [2 + node.column * (wide + gap), 16 + node.row * (tall + 16)];
  }
  const [width, height] = [taken.length * (wide + gap) - gap + 4, Math.max(...taken) * (tall + 16) + 6];
  const drawing = add(add(card, "div", { class: "wide" }), "svg", { viewBox: `0 0 ${width} ${height}` });
  drawing.style.cssText = `min-width: ${0.75 * width}px; max-width: ${width}px`;
  const short = (name) => (name.length > 22 ? `${name.slice(0, 6)}…${name.slice(-15)}` : name);
  for (const node of nodes) {
    for (const source of node.reads.map((at) => nodes[at])) {
      const [x0, y0, x1, y1] = [source.x + wide, source.y + tall / 2, node.x, node.y + tall / 2];
      const over = node.column - source.column > 1 ? `L${x0 + 14} ${source.y - 8}H${x1 - 14}` : "";
      add(drawing, "path", { class: "edge", d: `M${x0} ${y0}${over}L${x1 - 6} ${y1}h6m-5 -4l5 4l-5 4` });
    }
    const box = add(drawing, "g", { class: node.blamed ? "node blamed" : "node", transform: `translate(${node.x} ${node.y})` });
    add(box, "title", {}, node.node);
    add(box, "rect", { width: wide, height: tall, rx: 5 });
    const own = node.layer === null ? "unobserved" : `own ${figure(layers[node.layer].own_error)}`;
    [node.node, node.op, own].forEach((text, line) => add(box, "text", { class: line ? "" : "name", x: 7, y: 17 + 15 * line }, short(text)));
    box.onclick = () => select(node.layer, true);
  }
}

byId("theme").onclick = () => {
  const root = document.documentElement.style;
  const dark = root.colorScheme ? root.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.colorScheme = dark ? "light" : "dark";
};
byId("search").oninput = drawTable;
byId("more").onclick = () => { view.shown += 5 * PAGE; drawTable(); };
byId("depth").hidden = byId("all").hidden = !layers.length;
byId("where").hidden = !maps.length;
graphs.forEach((nodes, at) => nodes.length && drawGraph(nodes, document.querySelectorAll(".finding")[at]));
maps.forEach(drawMap);
drawHeads();
drawTable();
select(maps[0]?.layer ?? first ?? 0);
window.onresize = drawPlot;
