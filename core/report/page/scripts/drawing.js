// A canvas whose items stand for nodes, under the pointer and the keyboard alike.

function nodeFacts(node) {
  const what = node.cast ? `${node.cast.from} to ${node.cast.to}` : swatch(node.precision);
  const range = `magnitudes from ${figure(node.smallest ?? 0)} to ${figure(node.largest)}`;
  return [
    element("div", {}, what, node.reason && `: ${node.reason.text}`),
    node.largest !== undefined &&
      small(range, node.error !== null && `, error ${figure(node.error)}`),
  ];
}

function showTip(content, x, y) {
  const tip = byId("tip");
  tip.replaceChildren(element("div", {}, content));
  tip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = y + 24 + tip.offsetHeight < clientHeight;
  tip.style.left = `${Math.max(8, Math.min(x + 12, clientWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${fitsBelow ? y + 24 : y - 20 - tip.offsetHeight}px`;
}

function coloursOf(style) {
  const tones = ["low", "high", "other"].flatMap((name) => [name, `${name}-tint`]);
  const names = [...tones, "ink", "muted", "line", "panel", "link"];
  return Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
}

// Two canvases in `host`: the drawing, and above it the marks. An item has a `node` and a box
// (`x`, `y`, `width`, `height`). `drawing` has layOut(width, pen) -> height, paint(pen, colours),
// items() in order, itemOf(node), at(x, y), beside(item, rows) and, if it likes, related(item).
function mountDrawing(host, drawing) {
  const pens = [0, 1].map(() => host.appendChild(element("canvas")).getContext("2d"));
  const anchor = host.appendChild(element("span", { className: "anchor" }));
  let width, height, colours, pointed, pointer;
  const chosen = () => selected() && drawing.itemOf(selected());

  function redraw() {
    const style = getComputedStyle(host);
    const font = (pens[0].font = `12px ${style.fontFamily}`);
    [colours, width, pointed] = [coloursOf(style), host.clientWidth, undefined];
    height = drawing.layOut(width, pens[0]);
    anchor.style.cssText = "";
    // Browsers draw nothing on a canvas that is too tall.
    const scale = Math.min(devicePixelRatio, 16000 / height);
    for (const pen of pens) {
      Object.assign(pen.canvas, { width: width * scale, height: height * scale });
      pen.canvas.style.height = `${height}px`;
      pen.scale(scale, scale);
      Object.assign(pen, { font, textBaseline: "middle" });
    }
    drawing.paint(pens[0], colours);
    mark();
  }

  function outline(item, strokeStyle, lineWidth, dashes = []) {
    Object.assign(pens[1], { strokeStyle, lineWidth }).setLineDash(dashes);
    pens[1].strokeRect(item.x - 1, item.y - 1, item.width + 2, item.height + 2);
  }

  function mark() {
    pens[1].clearRect(0, 0, width, height);
    const focus = pointed ?? chosen();
    for (const item of (focus && drawing.related?.(focus)) ?? []) {
      outline(item, colours.ink, 1.25, [3, 2]);
    }
    if (pointed) outline(pointed, colours.ink, 1.5);
    if (chosen()) outline(chosen(), colours.link, 3);
  }

  function point(item, x, y) {
    const isNew = item !== pointed;
    pointed = item;
    if (isNew) mark();
    host.style.cursor = item ? "pointer" : "";
    byId("tip").hidden = !item;
    if (!item) return;
    const { node, remark } = item;
    showTip([element("b", {}, node.label), nodeFacts(node), remark && small(remark)], x, y);
  }

  function follow(event) {
    // Scrolling under a resting mouse also reports a move, which must not take the place of a key's.
    const place = `${event.clientX} ${event.clientY}`;
    if (event.type === "pointermove" && place === pointer) return;
    pointer = place;
    point(drawing.at(event.offsetX, event.offsetY), event.clientX, event.clientY);
  }

  function moved(key) {
    const [items, from] = [drawing.items(), pointed ?? chosen()];
    const [step, rows] =
      { ArrowLeft: [-1], ArrowRight: [1], ArrowUp: [0, -1], ArrowDown: [0, 1] }[key] ?? [];
    if (key === "Home" || key === "End") return items.at(key === "Home" ? 0 : -1);
    if (step === undefined) return undefined;
    if (!from) return items[0];
    return (rows ? drawing.beside(from, rows) : items[items.indexOf(from) + step]) ?? from;
  }

  function select(item, isStep) {
    go({ op: item.node.id }, { isStep });
    placeSelectionAfter(host);
    anchor.style.cssText = `top:${item.y}px;height:${item.height}px`;
    anchor.scrollIntoView({ block: "nearest" });
    point(undefined);
  }

  host.onpointermove = host.onpointerdown = follow;
  // Not the click's own place, which browsers round differently from the pointer's.
  host.onclick = () => pointed && select(pointed, true);
  host.onpointerleave = (event) => event.pointerType === "mouse" && point(undefined);
  host.addEventListener("wheel", () => point(undefined), { passive: true });
  host.onkeydown = (event) => {
    const item = event.altKey || event.ctrlKey || event.metaKey ? undefined : moved(event.key);
    if (!item) return;
    event.preventDefault();
    select(item, !selected());
  };
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") point(undefined);
    // Enter on a button or a link is theirs, wherever the pointer rests.
    const isOurs = event.target === host || !event.target.closest("a, button, input, select, summary");
    if (event.key !== "Enter" || !pointed || !isOurs) return;
    event.preventDefault();
    host.focus({ preventScroll: true });
    select(pointed, true);
  });
  const resized = () => host.clientWidth !== width && requestAnimationFrame(redraw);
  new ResizeObserver(resized).observe(host);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  redraw();
  watch(["op"], mark);
}
