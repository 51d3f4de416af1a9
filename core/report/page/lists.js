// The ops, the casts and the diff: filtered lists that show one page at a time.

// `words(item)` is the text that the search box looks in; `accepts(item)` is any further filter.
function pagedList(section, { items, pageSize, row, words, accepts = () => true, headings }) {
  const [controls, search, body] = [".controls", "input", "tbody"].map((s) =>
    section.querySelector(s),
  );
  const status = element("output", { className: "muted" });
  let matches = items,
    page = 0,
    haystacks;

  const lastPage = () => Math.max(0, Math.ceil(matches.length / pageSize) - 1);
  const buttons = [
    ["«", "First page", () => 0],
    ["‹", "Previous page", () => page - 1],
    ["›", "Next page", () => page + 1],
    ["»", "Last page", lastPage],
  ].map(([sign, title, to]) =>
    element("button", { title, ariaLabel: title, onclick: () => turn(to()) }, sign),
  );

  function turn(to) {
    page = to;
    const first = page * pageSize;
    const shown = matches.slice(first, first + pageSize);
    body.replaceChildren(...shown.map(row));
    body.closest(".scroll").scrollTop = 0;
    body.closest(".scroll").hidden = !shown.length;
    const span = `${counted(first + 1)}–${counted(first + shown.length)} of ${counted(matches.length)}`;
    status.value = shown.length ? span : items.length ? "Nothing matches" : "None";
    buttons.forEach((button, index) => {
      button.disabled = page === (index < 2 ? 0 : lastPage());
      button.hidden = !lastPage();
    });
  }

  function filter() {
    const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (terms.length) haystacks ??= items.map((item) => printable(words(item)).toLowerCase());
    matches = items.filter(
      (item, i) => accepts(item) && terms.every((t) => haystacks[i].includes(t)),
    );
    turn(0);
  }

  function filterBy(values) {
    for (const field of controls.querySelectorAll("input, select"))
      field.value = values[field.id] ?? "";
    filter();
  }

  function reveal(item) {
    if (!matches.includes(item)) filterBy({});
    const position = matches.indexOf(item);
    turn(Math.floor(position / pageSize));
    const chosen = Object.assign(body.children[position % pageSize], { tabIndex: -1 });
    chosen.classList.add("chosen");
    hideTip();
    chosen.focus({ preventScroll: true });
    chosen.scrollIntoView({ block: "center" });
  }

  section.querySelector("thead")?.append(element("tr", {}, headings));
  controls.append(element("div", { className: "pager" }, status, buttons));
  controls.addEventListener("input", filter);
  // A reload may have restored the fields.
  filter();
  return { reveal, filterBy };
}

const cell = (className, ...children) => element("td", { className }, ...children);
const headingsOf = (className, ...texts) => texts.map((text) => element("th", { className }, text));

function opRow(op) {
  const measure = measures.get(op.number);
  const scope = op.scope.replaceAll("/", "") ? op.scope : "";
  const place = [scope, op.block ? `block ${op.block}` : ""].filter(Boolean).join(", ");
  const reads = op.inputs.length ? small("from ", tensors(op.inputs)) : null;
  return element(
    "tr",
    {},
    cell("number muted", op.number),
    cell("text", op.type, small(place)),
    cell("precision", swatch(op.precision)),
    cell("text", op.reason?.text),
    cell("text", tensors(op.outputs), reads),
    measures.size ? [largestOf, errorOf].map((of) => cell("number", measure && of(measure))) : [],
  );
}

function opLink({ number, type }) {
  if (number === null) return element("div", {}, type);
  const onclick = (event) => {
    event.preventDefault();
    opList.reveal(ops[number]);
  };
  return element("div", {}, element("a", { href: "#ops", onclick }, `${number} ${type}`));
}

function castRow(cast) {
  const more = cast.readers.length - 3;
  return element(
    "tr",
    {},
    cell("text", code(cast.tensor), small(cast.place.block ? `block ${cast.place.block}` : "")),
    cell("precision", element("i", { className: castWay(cast) }), `${cast.from} to ${cast.to}`),
    cell("precision", cast.producer && opLink(cast.producer)),
    cell(
      "precision",
      cast.readers.slice(0, 3).map(opLink),
      more > 0 ? small(`and ${more} more`) : null,
    ),
    cell("text", cast.reason?.text),
  );
}

function diffRow(line) {
  const isHeader = /^(@@|--- a\/|\+\+\+ b\/)/.test(line);
  const kind = isHeader ? "hunk" : { "+": "added", "-": "removed" }[line[0]];
  return element("tr", {}, cell(kind ?? "", line));
}

// Fills a menu with the values that `key` takes, and returns the filter that the menu sets.
function opMenu(id, key, label) {
  const counts = new Map();
  for (const value of ops.map(key)) if (value) counts.set(value, (counts.get(value) ?? 0) + 1);
  const menu = byId(id);
  for (const [value, count] of [...counts].sort((a, b) => b[1] - a[1])) {
    menu.append(element("option", { value }, `${label(value)} (${counted(count)})`));
  }
  return (op) => !menu.value || key(op) === menu.value;
}

const opFilters = [
  opMenu("precision", (op) => op.precision ?? "no floats", String),
  opMenu(
    "reason",
    (op) => op.reason?.code,
    (reason) => reason.replaceAll("-", " "),
  ),
];

const opList = pagedList(byId("ops"), {
  items: ops,
  pageSize: 25,
  row: opRow,
  words: (op) => [op.number, op.type, op.scope, op.reason?.text, op.inputs, op.outputs].join(" "),
  accepts: (op) => opFilters.every((accepts) => accepts(op)),
  headings: [
    ...headingsOf("number", "Op"),
    ...headingsOf("", "Type", "Precision", "Reason", "Results"),
    ...(measures.size ? headingsOf("number", "Largest", "Error") : []),
  ],
});

const castList = pagedList(byId("casts"), {
  items: casts,
  pageSize: 15,
  row: castRow,
  words: (cast) => {
    const types = [cast.producer, ...cast.readers].map((op) => op?.type);
    return [cast.tensor, cast.result, cast.reason?.text, types].join(" ");
  },
  headings: headingsOf("", "Tensor", "Cast", "Producer", "Readers", "Reason"),
});

pagedList(byId("diff"), {
  items: diff.split("\n").slice(0, -1),
  pageSize: 500,
  row: diffRow,
  words: String,
});

for (const link of document.querySelectorAll("[data-reason]")) {
  link.onclick = () => opList.filterBy({ precision: "float32", reason: link.dataset.reason });
}
