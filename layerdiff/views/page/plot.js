
// Error by depth. Harmless errors stay off the scale, or a mask's would squeeze all others.
const PLOT = { height: 260, left: 70, right: 12, top: 22, bottom: 26 };
const HINT = "Point at the plot, or use the arrow keys in it. A click or Enter opens that node.";
const LOWEST_SHARE = 0.05; // of the errors may lie below the scale, such as FP32 nodes among FP16 ones
const FAR_BELOW = 2; // powers of ten under the totals; own errors so small get no part of the scale
const MOST_LINES = 50; // for findings; more would be a wall
let points = [];
let pointed = null;

// An error of 1 is a total loss, so the scale ends there.
const levelOf = (figure) => Math.log10(Math.min(size(figure), 1));
const plotted = (key) => layers.map((layer) => ({ layer, level: levelOf(layer[key]) })).filter((each) => !each.layer.harmless && each.level > -Infinity);
const SERIES = { total: plotted("total"), own: plotted("own") };

function powersOfTen() {
  const levels = (key) => Float64Array.from(SERIES[key], (each) => each.level).sort();
  const [totals, owns] = [levels("total"), levels("own")];
  const high = Math.ceil(Math.max(totals.at(-1) ?? -7, owns.at(-1) ?? -7));
  const [total, own] = [totals[Math.floor(totals.length * LOWEST_SHARE)], owns[owns.length >> 1]];
  const low = total === undefined ? own ?? high : own > total - FAR_BELOW ? Math.min(total, own) : total;
  return [Math.min(Math.floor(low), high - 1), high];
}

const [LOW, HIGH] = powersOfTen();
// Constants and shapes have no error, and take no room.
let steps = 0;
const depths = layers.map((layer) => (steps += size(layer.total) > 0 || size(layer.own) > 0 || layer.finding ? 1 : 0));

function labelOf(power) {
  const isFloor = power === LOW && [...SERIES.total, ...SERIES.own].some((each) => each.level < LOW);
  return power ? `${isFloor ? "≤ " : ""}1.0e-${String(-power).padStart(2, "0")}` : "1 or more";
}

function drawPlot() {
  const plot = byId("plot");
  if (!plot) return;
  const { height, left, right, top, bottom } = PLOT;
  const width = plot.clientWidth;
  const x = (layer) => left + 8 + (Math.max(depths[layer.index] - 1, 0) * (width - left - right - 8)) / Math.max(steps - 1, 1);
  const y = (level) => top + ((HIGH - Math.max(level, LOW)) / (HIGH - LOW)) * (height - top - bottom);
  const pointsOf = (key) => SERIES[key].map(({ layer, level }) => ({ layer, x: x(layer), y: y(level) }));
  const places = (series) => [...new Set(series.map((each) => `${Math.round(each.x)} ${Math.round(each.y)}`))]; // a pixel is drawn once
  const upright = (layer, kind) => add(plot, "path", { class: kind, d: `M${x(layer).toFixed(1)} ${top}V${y(LOW)}` });
  const [totals, owns] = [pointsOf("total"), pointsOf("own")];
  const harmless = layers.filter((layer) => layer.harmless).map((layer) => ({ layer, x: x(layer), y: 6 }));
  points = [...totals, ...owns, ...harmless].sort((a, b) => a.layer.index - b.layer.index);
  plot.replaceChildren();
  plot.setAttribute("aria-valuemax", layers.length);
  for (let power = LOW; power <= HIGH; power++) {
    add(plot, "path", { class: "grid", d: `M${left} ${y(power)}H${width - right}` });
    add(plot, "text", { x: left - 6, y: y(power), dy: 4, "text-anchor": "end" }, labelOf(power));
  }
  add(plot, "text", { x: left, y: height - 6 }, "inputs");
  add(plot, "text", { x: width - right, y: height - 6, "text-anchor": "end" }, `outputs, after ${counted(layers.length, "tensor")}`);
  if (!points.length) add(plot, "text", { x: left + 20, y: height / 2 }, "No tensor differs from the reference's.");
  if (selected?.observed) upright(selected, "cursor");
  layers.filter((layer) => layer.finding).slice(0, MOST_LINES).forEach((layer) => upright(layer, "blame"));
  add(plot, "path", { class: "own", d: places(owns).map((place) => `M${place}h0`).join("") });
  add(plot, "path", { class: "total", d: totals.length ? `M${places(totals).join("L")}h0` : "" });
  add(plot, "path", { class: "harmless", d: places(harmless).map((place) => `M${place}h0`).join("") });
  add(plot, "circle", { id: "ring", r: 6 });
  point(points.find((each) => each.layer === pointed?.layer));
}

function point(target) {
  pointed = target ?? null;
  const [ring, label] = [byId("ring"), byId("pointed")];
  ring.style.display = pointed ? "" : "none";
  byId("plot").setAttribute("aria-valuenow", (pointed?.layer.index ?? 0) + 1);
  if (!pointed) {
    label.textContent = HINT;
    return;
  }
  const { layer } = pointed;
  ring.setAttribute("cx", pointed.x);
  ring.setAttribute("cy", pointed.y);
  label.textContent = `${layer.op} "${layer.node}": total ${layer.total}, own ${layer.own} `;
  addBadges(label, layer);
  byId("plot").setAttribute("aria-valuetext", label.textContent);
}

function nearest(event) {
  const box = byId("plot").getBoundingClientRect();
  const distance = (each) => Math.hypot(each.x - (event.clientX - box.left), each.y - (event.clientY - box.top));
  return points.reduce((best, each) => (distance(each) < distance(best) ? each : best), points[0]);
}

function openPointed() {
  if (pointed) location.hash = addressOf(pointed.layer);
}

function stepThroughPlot(event) {
  const firsts = points.filter((each, number) => each.layer !== points[number - 1]?.layer);
  const page = Math.ceil(firsts.length / 10);
  const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[event.key];
  if (event.key === "Enter") openPointed();
  if (!step) return;
  event.preventDefault();
  const from = firsts.findIndex((each) => each.layer === (pointed?.layer ?? selected));
  point(firsts[Math.min(Math.max(from + step, 0), firsts.length - 1)]);
}

function startPlot(plot) {
  plot.onpointermove = (event) => point(nearest(event));
  plot.onclick = (event) => { point(nearest(event)); openPointed(); };
  plot.onkeydown = stepThroughPlot;
}
