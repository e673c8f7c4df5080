
// All nodes, to search and to sort. Unobserved ones have no figures, and are listed only if they are searched for.
const COLUMNS = { node: "node", op: "op", own: "own error", total: "total error", cost: "cost", peak: "peak", format: "ran in" };
const SIZES = ["own", "total", "cost", "peak"];
const PAGE = 15;
const order = data.by_cost ? { key: "cost", sign: -1, shown: PAGE } : { key: "index", sign: 1, shown: PAGE };

function matching(words) {
  if (!words.length) return [...layers];
  return nodes.filter((node) => {
    node.text ??= [node.node, node.op, node.tensor, node.module, node.finding].join("\n").toLowerCase();
    return words.every((word) => node.text.includes(word));
  });
}

// By size, the harmless ones come last in either direction.
function sorted(found) {
  const isSize = SIZES.includes(order.key);
  const keyed = found.map((node) => ({ node, last: isSize && (!!node.harmless || !node.observed), value: isSize ? size(node[order.key]) : node[order.key] }));
  return keyed.sort((a, b) => a.last - b.last || order.sign * ((a.value > b.value) - (a.value < b.value))).map((each) => each.node);
}

function countOf(found, query) {
  if (!query) return `${counted(found, "tensor")}. A column's head sorts by it.`;
  if (!found) return `No node matches "${query}". Try fewer or shorter words.`;
  return `${grouped(found)} of ${grouped(nodes.length)} ${found === 1 ? "matches" : "match"} "${query}".`;
}

function drawTable() {
  const query = byId("search").value.trim();
  const found = sorted(matching(query.toLowerCase().split(/\s+/).filter(Boolean)));
  const body = byId("layers").tBodies[0];
  body.replaceChildren();
  for (const node of found.slice(0, order.shown)) {
    const row = add(body, "tr", { "data-index": node.index, class: node === selected ? "selected" : "" });
    for (const [key, label] of Object.entries(COLUMNS)) add(row, "td", { class: key, "data-label": label }, key === "node" ? "" : node[key] || "-");
    addLink(row.cells[0], node);
    addBadges(row.cells[0], node);
  }
  byId("count").textContent = countOf(found.length, query);
  byId("layers").hidden = !found.length;
  byId("more").hidden = found.length <= order.shown;
  byId("more").textContent = `Show more of the other ${grouped(found.length - order.shown)}`;
}

function startTable() {
  const heads = byId("layers").tHead.rows[0];
  for (const [key, label] of Object.entries(COLUMNS)) {
    const head = add(heads, "th", { scope: "col" });
    const sortKey = key === "node" ? "index" : key; // names sort as the graph has them
    if (sortKey === order.key) head.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
    add(head, "button", { type: "button", "data-key": key }, label).onclick = () => {
      order.sign = order.key === sortKey ? -order.sign : SIZES.includes(key) ? -1 : 1;
      order.key = sortKey;
      for (const each of heads.cells) each.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
      drawTable();
    };
  }
  byId("search").oninput = () => { order.shown = PAGE; drawTable(); };
  byId("more").onclick = () => {
    const first = order.shown;
    order.shown *= 8;
    drawTable();
    byId("layers").tBodies[0].rows[first].querySelector("a").focus(); // the button has moved far down, or is gone
  };
  drawTable();
}
