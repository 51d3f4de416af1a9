// The selected op: its producers and readers, the casts between, and why it has its precision.

const EDGES_SHOWN = 6;

function edgeRow(side, { tensor, node, casts }) {
  const castLink = ({ id, cast }) => {
    const sign = element("i", { className: castWay(cast) });
    return element("a", { href: `#op=${id}`, className: "cast" }, sign, `cast to ${cast.to}`);
  };
  const neighbour = node ? opLink(node) : "weight or input";
  const end = element("span", { className: `box ${tone(node?.precision)}-box` }, neighbour);
  const uncast = casts.at(side === "sources" ? -1 : 0)?.cast.tensor ?? tensor;
  const edge = element("span", { className: "edge" }, code(uncast), casts.map(castLink));
  return element("div", { className: "link" }, side === "sources" ? [end, edge] : [edge, end]);
}

function neighbours(node, side, title) {
  const rows = folded(edgesOf(node, side), EDGES_SHOWN, (edge) => edgeRow(side, edge));
  return element(
    "div",
    { className: side },
    element("h3", {}, title),
    node[side].length ? rows : small("none"),
  );
}

function reasons(node) {
  const chain = causesOf(node);
  if (node.precision !== "float32" && !node.cast) return null;
  const step = (at) => element("li", {}, opLink(at), `: ${at.reason.text}`);
  const title = element("h3", {}, node.cast ? "Why this cast is here" : "Why it stayed in float32");
  // The last is the cause, which a long chain must not hide.
  const steps = [folded(chain.slice(0, -1), 4, step), chain.slice(-1).map(step)];
  return chain.length > 1 ? [title, element("ul", { className: "causes" }, steps)] : null;
}

function fusionOf({ fusion }) {
  if (!fusion) return null;
  const fate = fusion.fuses ? "fused into one op" : `no longer fused: ${fusion.why}`;
  const member = (number) => [opLink(report.ops[number]), " · "];
  return [
    element("h3", {}, `Part of ${fusion.pattern}, ${fate}`),
    element("div", { className: "fusion" }, folded(fusion.ops, 8, member)),
  ];
}

function selection(node) {
  const action = (text, show) => element("button", { onclick: () => show(node) }, text);
  const close = element("button", { ariaLabel: "Close", onclick: () => go({ op: "" }) }, "×");
  const actions = [
    node.cast
      ? action("Show among the casts", showInCasts)
      : action("Show among the ops", showInOps),
    node.isChanged ? action("Show in the diff", showInDiff) : small("Unchanged in the diff"),
    close,
  ];
  const title = element("h2", {}, node.label, small(node.block.title));
  return [
    element(
      "div",
      { className: "title" },
      title,
      element("div", { className: "actions" }, actions),
    ),
    nodeFacts(node),
    node.reason?.also && element("div", {}, `A second reason: ${node.reason.also.text}`),
    remedyLine(node.remedy),
    reasons(node),
    fusionOf(node),
    element(
      "div",
      { className: "neighbours" },
      neighbours(node, "sources", "Producers"),
      element("b", { className: `box ${tone(node.precision)}-box` }, node.label),
      neighbours(node, "sinks", "Readers"),
    ),
  ];
}

const panel = byId("selection");
// What made the selection, and gets the focus back when the panel closes.
let opener = byId("picture");

// The panel is fixed to the window, so its place in the document decides only the order of Tab.
function placeSelectionAfter(control) {
  if (panel.contains(control) || !control.isConnected) return;
  opener = control;
  (control.closest("section, dl") ?? control).after(panel);
}

function focusSelection(link) {
  placeSelectionAfter(link);
  panel.focus({ preventScroll: true });
}

// The page scrolls far enough to show what the panel would cover.
function makeRoomForPanel() {
  document.documentElement.style.setProperty("--covered", `${panel.offsetHeight}px`);
}

watch(["op"], () => {
  const node = selected();
  const hadFocus = panel.contains(document.activeElement);
  panel.replaceChildren(element("div", {}, node && selection(node)));
  panel.hidden = !node;
  const back = opener.isConnected ? opener : byId("picture");
  if (hadFocus) (node ? panel : back).focus({ preventScroll: true });
  makeRoomForPanel();
});
new ResizeObserver(makeRoomForPanel).observe(panel);
if (selected()) focusSelection(opener);

addEventListener("keydown", ({ key }) => key === "Escape" && selected() && go({ op: "" }));
