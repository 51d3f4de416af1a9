// The selection, filters and pages live in the address, so that Back, reload and links work.

let address = new URLSearchParams(location.hash.slice(1));
const watchers = [];

const addressed = (key) => address.get(key) ?? "";
const selected = () => nodeById.get(addressed("op"));

// Calls `draw` now, and whenever one of `keys` changes.
function watch(keys, draw) {
  let drawn;
  const check = () => {
    const now = JSON.stringify(keys.map(addressed));
    if (now !== drawn) draw();
    drawn = now;
  };
  watchers.push(check);
  check();
}

// Back undoes a step; what is typed or held down only amends the last one.
function go(changes, { isStep = true } = {}) {
  for (const [key, value] of Object.entries(changes)) {
    value ? address.set(key, value) : address.delete(key);
  }
  history[isStep ? "pushState" : "replaceState"](null, "", `#${address}`);
  for (const check of watchers) check();
}

const opLink = (node) => element("a", { href: `#op=${node.id}` }, node.label);

addEventListener("popstate", () => {
  address = new URLSearchParams(location.hash.slice(1));
  for (const check of watchers) check();
});

// A link adds to the address where the browser would replace it. `to` names a section.
addEventListener("click", (event) => {
  const link = event.target.closest?.("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const target = link.hash.includes("=") ? link.hash.slice(1) : `to=${link.hash.slice(1)}`;
  const { to, ...changes } = Object.fromEntries(new URLSearchParams(target));
  go(changes);
  if (changes.op) focusSelection(link);
  if (byId(to)) focusSection(byId(to));
});

// The next Tab then goes on from there.
function focusSection(section) {
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}
