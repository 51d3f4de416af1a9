// What the lists and drawings share. The page's scripts are joined into one module.
// Names come from the model, so they enter the page only as text nodes.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const { diff, limits } = JSON.parse(byId("extras").textContent);
const { ops, casts } = report;
const measures = new Map((report.data?.ops ?? []).map((measure) => [measure.number, measure]));

for (const part of document.querySelectorAll(".scripted")) part.hidden = false;
for (const part of document.querySelectorAll(".measured")) part.hidden = !measures.size;

// Control and direction characters would hide or reorder the text around them.
function printable(text) {
  const spelt = (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, spelt);
}

function element(name, properties, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  for (const child of children.flat()) {
    if (child != null) node.append(child instanceof Node ? child : printable(child));
  }
  return node;
}

const code = (text) => element("code", {}, text);
const small = (...children) => element("small", {}, ...children);
const counted = (number) => number.toLocaleString("en");
const isLow = (dtype) => dtype === "float16" || dtype === "bfloat16";
const shade = (dtype) => (isLow(dtype) ? "low" : dtype === "float32" ? "high" : "other");
const swatch = (dtype) => [element("i", { className: shade(dtype) }), dtype ?? "no floats"];
const castWay = (cast) => (isLow(cast.to) ? "down" : "up");

function figure(number) {
  const isPlain = number === 0 || (number >= 0.01 && number < 1e5);
  if (!isPlain) return number.toExponential(1).replace("+", "");
  return counted(number >= 100 ? Math.round(number) : +number.toPrecision(2));
}

// The report writes null for a number that is not finite.
const largestOf = ({ largest }) => (largest === null ? "not finite" : figure(largest));
const errorOf = ({ error }) => (error === null ? "" : figure(error));

// The tensors that pass between ops, as opposed to weights and saved statistics.
const passedOn = new Set(casts.flatMap((cast) => [cast.tensor, cast.result]));
const written = new Set();
for (const op of ops) {
  for (const name of op.inputs) if (written.has(name)) passedOn.add(name);
  for (const name of op.outputs) written.add(name);
}

function tensors(names) {
  const shown = [...names].sort((a, b) => passedOn.has(b) - passedOn.has(a)).slice(0, 2);
  const more = names.length > 2 ? ` +${counted(names.length - 2)}` : "";
  return element("code", { title: names.map(printable).join("\n") }, shown.join(", ") + more);
}

function opTip(op) {
  const measure = measures.get(op.number);
  return [
    element("b", {}, `${op.number} ${op.type}`),
    element("div", {}, swatch(op.precision), op.reason && `: ${op.reason.text}`),
    small(tensors(op.outputs)),
    measure && small(`magnitudes from ${figure(measure.smallest ?? 0)} to ${largestOf(measure)}`),
    measure && errorOf(measure) ? small(`error ${errorOf(measure)}`) : null,
  ];
}

function castTip(cast) {
  return [
    element("b", {}, `cast from ${cast.from} to ${cast.to}`),
    element("div", {}, cast.reason?.text),
    small(code(cast.tensor)),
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

function hideTip() {
  byId("tip").hidden = true;
}

// Two canvases in `host`: the drawing, and above it the marks that follow the pointer.
// `drawing` has layOut(width, pen) -> height, paint(pen, colours), at(x, y) -> item,
// mark(pen, colours, item), tip(item) and open(item).
function mountDrawing(host, drawing) {
  const pens = [0, 1].map(() => host.appendChild(element("canvas")).getContext("2d"));
  const colours = {};
  let width, height, marked;

  function redraw() {
    const style = getComputedStyle(host);
    for (const name of ["low", "high", "other"]) {
      for (const key of [name, `${name}-tint`]) colours[key] = style.getPropertyValue(`--${key}`);
    }
    for (const key of ["ink", "muted", "line", "panel"]) {
      colours[key] = style.getPropertyValue(`--${key}`);
    }
    const font = `12px ${style.fontFamily}`;
    pens[0].font = font;
    width = host.clientWidth;
    height = drawing.layOut(width, pens[0]);
    // Browsers draw nothing on a canvas that is too tall.
    const scale = Math.min(devicePixelRatio, 16000 / height);
    for (const pen of pens) {
      Object.assign(pen.canvas, { width: width * scale, height: height * scale });
      pen.canvas.style.height = `${height}px`;
      pen.scale(scale, scale);
      Object.assign(pen, { font, textBaseline: "middle" });
    }
    marked = undefined;
    drawing.paint(pens[0], colours);
  }

  function point(item, x, y) {
    if (item !== marked) {
      pens[1].clearRect(0, 0, width, height);
      if (item) drawing.mark(pens[1], colours, item);
    }
    marked = item;
    host.style.cursor = item ? "pointer" : "";
    item ? showTip(drawing.tip(item), x, y) : hideTip();
  }

  const under = (event) => drawing.at(event.offsetX, event.offsetY);
  host.onpointermove = (event) => point(under(event), event.clientX, event.clientY);
  host.onpointerleave = host.onblur = () => point(undefined);
  host.onclick = (event) => under(event) && drawing.open(under(event));
  new ResizeObserver(() => host.clientWidth !== width && requestAnimationFrame(redraw)).observe(
    host,
  );
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  redraw();
  return point;
}
