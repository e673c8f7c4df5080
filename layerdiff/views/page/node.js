
// One node. Which one is in the address alone, so that links, Back and a reload all agree.
const FACTS = {
  total: "total error", own: "own error", inherited: "inherited error", cost: "cost", largest: "largest difference",
  outside: "outside the tolerance", format: "ran in", algorithm: "how", peak: "peak", limit: "its format's limit",
  shape: "shape", provider: "left to the provider",
};
const LONG_FACTS = { tensor: "tensor", module: "module", source: "source", tried: "each hypothesis, in times its limit" };
let selected = null;

// Null for an address that is no node's, and else the name with its node, if there is one.
function addressed() {
  const [, kind, encoded] = location.hash.match(/^#(node|tensor)=(.*)$/s) ?? [];
  if (!kind) return null;
  let name = encoded;
  try {
    name = decodeURIComponent(encoded);
  } catch { // cut off within a character; it is then shown as it came
  }
  return { name, node: kind === "node" ? byName.get(name) : layers.find((layer) => layer.tensor === name) };
}

function addFact(list, label, text = "") {
  const pair = add(list, "div");
  add(pair, "dt", {}, label);
  return add(pair, "dd", {}, text);
}

function drawNode(node, missing) {
  const panel = byId("selected");
  selected = node ?? null;
  panel.replaceChildren();
  const heading = add(panel, "h3", { tabindex: -1 });
  if (!node) {
    heading.textContent = missing === undefined ? "Choose a node in the plot, the blocks or the table." : `This model has no node "${missing}".`;
    return;
  }
  heading.textContent = `${node.op} "${node.node}" `;
  addBadges(heading, node);
  if (!node.observed) add(panel, "p", {}, "Its result was not returned, so it was judged together with the nodes after it.");
  const [figures, names] = [add(panel, "dl", { class: "figures" }), add(panel, "dl", { class: "facts" })];
  for (const [list, facts] of [[figures, FACTS], [names, LONG_FACTS]]) {
    for (const [key, label] of Object.entries(facts)) if (node[key] && node[key] !== "-") addFact(list, label, node[key]);
  }
  const sources = (node.reads || []).map((index) => layers[index]);
  const readers = layers.filter((layer) => layer.reads.includes(node.index));
  for (const [label, neighbours] of [["reads from", sources], ["read by", readers]]) {
    const holder = neighbours.length && addFact(names, label);
    for (const neighbour of neighbours) addLink(add(holder, "div"), neighbour);
  }
  if (node.tolerance) addCommand(addFact(names, "suggested tolerance"), node.tolerance);
  addCommand(addFact(names, "in the terminal"), `layerdiff show ${node.quoted || node.node}`);
}

// The links that were followed. An entry of the history has its number, and gives it the focus again after Back.
const followed = [];

function follow(link) {
  history.replaceState({ left: followed.push(link) - 1 }, "");
}

function showAddressed({ isFirst = false } = {}) {
  const wanted = addressed();
  const before = selected;
  const node = wanted ? wanted.node : nodes[data.start];
  if (isFirst || node !== before || !node) drawNode(node, wanted?.name);
  markSelected();
  const left = isFirst ? null : followed[history.state?.left];
  const heading = byId("selected").firstChild;
  if (left?.isConnected) {
    left.focus();
  } else if (wanted && document.activeElement === byId("plot")) {
    heading.scrollIntoView({ block: "nearest" });
  } else if (wanted) {
    heading.focus({ preventScroll: true });
    byId("node").scrollIntoView();
  }
}

function markSelected() {
  for (const row of byId("layers").tBodies[0].rows) row.classList.toggle("selected", +row.dataset.index === selected?.index);
  drawPlot();
}
