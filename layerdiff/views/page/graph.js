
// The nodes around a finding. The browser lays the boxes out, and the edges follow them.
const MOST_ACROSS = 7; // boxes fit side by side in the narrowest window that has them so
const graphs = [];

function addGraph(holder, boxes) {
  const ranks = [];
  const drawing = add(holder, "svg", { "aria-hidden": true });
  for (const box of boxes) {
    const node = byName.get(box.node);
    box.rank = Math.max(-1, ...box.reads.map((at) => boxes[at].rank)) + 1;
    ranks[box.rank] ??= add(holder, "div", { class: "rank" });
    box.element = add(ranks[box.rank], "a", { href: addressOf(node), class: box.blamed ? "box blamed" : "box", title: box.node });
    add(box.element, "b", {}, node.op);
    const name = box.node.split("/").at(-1);
    if (name !== node.op) add(box.element, "span", {}, name);
    const error = add(box.element, "span", {}, node.harmless ? "harmless" : node.observed ? "own error " : "unobserved");
    if (node.observed && !node.harmless) add(error, "span", { class: "figure" }, node.own);
  }
  holder.classList.toggle("tall", ranks.length > MOST_ACROSS);
  graphs.push({ holder, drawing, boxes });
}

function drawEdges({ holder, drawing, boxes }) {
  const origin = holder.getBoundingClientRect();
  const isAcross = getComputedStyle(holder).flexDirection === "row";
  const placeOf = (box) => {
    const { left, top, width, height } = box.element.getBoundingClientRect();
    const [x, y] = [left - origin.left, top - origin.top];
    return isAcross ? { start: x, end: x + width, middle: y + height / 2 } : { start: y, end: y + height, middle: x + width / 2 };
  };
  const at = (along, across) => (isAcross ? `${along} ${across}` : `${across} ${along}`);
  drawing.replaceChildren();
  for (const box of boxes) {
    for (const source of box.reads.map((index) => boxes[index])) {
      const [from, to] = [placeOf(source), placeOf(box)];
      const around = box.rank - source.rank > 1 ? `L${at(from.end + 8, 3)}L${at(to.start - 12, 3)}` : "";
      const arrow = `M${at(to.start - 5, to.middle - 4)}L${at(to.start, to.middle)}L${at(to.start - 5, to.middle + 4)}`;
      add(drawing, "path", { d: `M${at(from.end, from.middle)}${around}L${at(to.start - 7, to.middle)}L${at(to.start, to.middle)}${arrow}` });
    }
  }
}
