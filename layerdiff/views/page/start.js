
byId("theme").onclick = () => {
  const root = document.documentElement.style;
  const isDark = root.colorScheme ? root.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.colorScheme = isDark ? "light" : "dark";
};
document.onclick = (event) => {
  const [button, link] = [event.target.closest("button.copy"), event.target.closest("a[href^='#']")];
  if (button) copy(button);
  if (link && link.hash === location.hash) {
    history.replaceState(null, "");
    showAddressed(); // the address stays, so no event would come
  } else if (link) {
    follow(link);
  }
};
window.onhashchange = () => showAddressed();
window.onresize = () => { drawPlot(); graphs.forEach(drawEdges); };

document.querySelectorAll(".graph").forEach((holder, at) => (data.graphs[at].length ? addGraph(holder, data.graphs[at]) : holder.remove()));
if (layers.length) {
  startPlot(byId("plot"));
  drawEntries(byId("tree"), data.tree);
}
startTable();
graphs.forEach(drawEdges);
showAddressed({ isFirst: true });
