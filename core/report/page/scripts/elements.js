// Building elements and wording numbers. The page's scripts are joined into one module.
// Names come from the model, so they enter the page only as text nodes.

const byId = (id) => document.getElementById(id);

// Control and direction characters would hide or reorder the text around them.
function printable(text) {
  const spelt = (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, spelt);
}

function element(name, properties, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(child instanceof Node ? child : printable(child));
  }
  return node;
}

const code = (text) => element("code", {}, text);
const small = (...children) => element("small", {}, children);
const cell = (className, ...children) => element("td", { className }, children);
const counted = (number) => number.toLocaleString("en");
const isLow = (dtype) => dtype === "float16" || dtype === "bfloat16";
const tone = (dtype) => (isLow(dtype) ? "low" : dtype === "float32" ? "high" : "other");
const swatch = (dtype) => [element("i", { className: tone(dtype) }), dtype ?? "no floats"];
const castWay = (cast) => (isLow(cast.to) ? "down" : "up");
const figure = (number) => (Number.isFinite(number) ? number.toExponential(1) : "not finite");

// Gives an option or command the button that copies it.
function withCopyButton(option) {
  const text = option.firstChild;
  // A line may then break between flags and after a comma, but not inside a name.
  const pieces = text.textContent.split(/( )|(?<=,)/).filter(Boolean);
  text.replaceChildren(...pieces.map((piece) => (piece === " " ? piece : element("span", {}, piece))));
  const button = element("button", { ariaLabel: `Copy ${text.textContent}` }, "Copy");
  button.onclick = async () => {
    // A page that is served over plain HTTP has no clipboard, and leaves the text selected.
    getSelection().selectAllChildren(text);
    await navigator.clipboard?.writeText(text.textContent).then(
      () => (button.textContent = "Copied"),
      () => {},
    );
  };
  button.onblur = () => (button.textContent = "Copy");
  option.append(button);
  return option;
}

function remedyLine(remedy) {
  if (!remedy) return null;
  const [sentence, flags] = remedy;
  const option = flags && withCopyButton(element("span", { className: "option" }, code(flags)));
  return element("div", { className: "remedy" }, sentence, " ", option);
}

// The first `most` items, and the rest behind a control that is drawn when it is opened.
function folded(items, most, draw) {
  const rest = items.slice(most);
  const more = element("details", {}, element("summary", {}, `and ${counted(rest.length)} more`));
  more.addEventListener("toggle", () => more.append(element("div", {}, rest.map(draw))), {
    once: true,
  });
  return [items.slice(0, most).map(draw), rest.length ? more : null];
}

for (const option of document.querySelectorAll(".option")) withCopyButton(option);
