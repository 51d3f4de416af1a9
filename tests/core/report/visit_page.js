// Uses the page as a person would, and leaves what it saw in the body's data-seen.

const seen = { errors: [] };
addEventListener("error", (event) => seen.errors.push(event.message));
addEventListener("securitypolicyviolation", (event) => seen.errors.push(event.violatedDirective));

const one = (selector) => document.querySelector(selector);
const texts = (selector) => [...document.querySelectorAll(selector)].map((n) => n.firstChild.data);
const opTypes = (rows = "tr") => texts(`#ops tbody ${rows} td:nth-child(2)`);

function enter(selector, value) {
  one(selector).value = value;
  one(selector).dispatchEvent(new Event("input", { bubbles: true }));
}

function pointer(type, canvas, x, y) {
  const { left, top } = canvas.getBoundingClientRect();
  canvas.dispatchEvent(
    new PointerEvent(type, { bubbles: true, clientX: left + x, clientY: top + y }),
  );
}

// Each tip that a drawing shows, with a place where it does.
function sweep(canvas) {
  const places = new Map();
  for (let y = 4; y < canvas.clientHeight; y += 20) {
    for (let x = 4; x < canvas.clientWidth; x += 10) {
      pointer("pointermove", canvas, x, y);
      if (!one("#tip").hidden) places.set(one("#tip").textContent, [x, y]);
    }
  }
  return places;
}

function visit() {
  const picture = one("#picture canvas + canvas");
  const places = sweep(picture);
  seen.tips = [...places.keys()];
  seen.rangeTips = [...sweep(one("#range-chart canvas + canvas")).keys()];
  seen.errorTips = [...sweep(one("#error-chart canvas + canvas")).keys()];

  enter("#ops input", "MATMUL white");
  seen.searched = opTypes();
  pointer("click", picture, ...places.get(seen.tips.find((tip) => /^\d+ softmax/.test(tip))));
  seen.clicked = opTypes(".chosen");
  enter("#precision", "float16");
  seen.lowered = opTypes();
  one("[data-reason=unknown-op]").click();
  seen.unknown = opTypes();

  seen.diff = texts("#diff td");
  seen.foreignElements = document.querySelectorAll("blink").length;
}

addEventListener("load", () => {
  try {
    visit();
  } catch (error) {
    seen.errors.push(error.stack);
  }
  document.body.dataset.seen = JSON.stringify(seen);
});
