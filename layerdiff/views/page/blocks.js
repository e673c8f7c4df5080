
// The model by block. A block's entries are made when it is first opened.
function addFigures(line, error, cost, step) {
  add(line, "span", { class: "figure" }, `total error ${error}`);
  const swatch = add(line, "span", { class: "figure" });
  add(swatch, "i", { class: `step${step}` });
  swatch.append(`cost ${cost}`);
}

function addNodeEntry(parent, layer) {
  const line = add(parent, "div", { class: "entry" });
  const name = add(line, "span", { class: "name" });
  addLink(name, layer);
  add(name, "span", { class: "quiet" }, ` ${layer.op} `);
  addBadges(name, layer);
  addFigures(line, layer.harmless ? "-" : layer.total, layer.cost, layer.step);
}

function addBlockEntry(parent, block, isOpen) {
  const holder = add(parent, "details");
  const line = add(holder, "summary", { class: "entry" });
  const name = add(line, "span", { class: "name" });
  add(name, "b", {}, block.name);
  add(name, "span", { class: "quiet" }, ` ${counted(block.nodes, "node")} `);
  if (block.findings) add(name, "span", { class: "badge bad" }, counted(block.findings, "finding"));
  addFigures(line, block.error, block.cost, block.step);
  const fill = () => holder.children.length > 1 || drawEntries(add(holder, "div", { class: "inside" }), block.entries);
  line.onclick = holder.ontoggle = fill;
  holder.open = isOpen;
  if (isOpen) fill();
}

// A block that holds most of the model says nothing until it is open.
function drawEntries(parent, entries) {
  for (const entry of entries) {
    if (typeof entry === "number") addNodeEntry(parent, layers[entry]);
    else addBlockEntry(parent, entry, entry.nodes > layers.length / 2);
  }
}
