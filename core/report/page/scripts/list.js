// A list that is filtered, sorted and shown one page at a time.

// A column is [heading, class] and, if it sorts, the node's number to sort by.
function headingRow(columns, sortKey, pageKey) {
  const headings = columns.map(([title, className, sortBy]) => {
    if (!sortBy) return element("th", { className }, title);
    const [down, up] = [`-${sortBy}`, sortBy];
    const onclick = () => go({ [sortKey]: addressed(sortKey) === down ? up : down, [pageKey]: "" });
    const heading = element("th", { className }, element("button", { onclick }, title));
    watch([sortKey], () => {
      heading.ariaSort = { [down]: "descending", [up]: "ascending" }[addressed(sortKey)] ?? "none";
    });
    return heading;
  });
  return element("tr", {}, headings);
}

function sorted(items, order) {
  const [key, sign] = [order.replace("-", ""), order.startsWith("-") ? -1 : 1];
  const known = items.filter((item) => typeof item[key] === "number");
  const rest = items.filter((item) => typeof item[key] !== "number");
  return [...known.sort((a, b) => sign * (a[key] - b[key]) || 0), ...rest];
}

// Each field of the section is kept in the address under its name. `find()` gives the `items`
// that pass them and the `reading` of the search, and `nodeOf(item)` what an item shows.
// Returns a function that goes to a node's row.
function pagedList(section, { find, row, pageSize, columns = [], nodeOf = (item) => item }) {
  const [controls, body] = [".controls", "tbody"].map((part) => section.querySelector(part));
  const fields = [...controls.querySelectorAll("input, select")];
  const [pageKey, sortKey] = [`${section.id}Page`, `${section.id}Sort`];
  const filterKeys = [...fields.map((field) => field.name), sortKey];
  const status = element("output", { className: "muted" });
  const understood = element("p", { className: "reading muted" });
  let matches;

  const lastPage = () => Math.max(0, Math.ceil(matches.length / pageSize) - 1);
  const page = () => Math.max(0, Math.min(lastPage(), Math.floor(addressed(pageKey)) || 0));
  const buttons = [
    ["«", "First page", () => 0],
    ["‹", "Previous page", () => Math.max(0, page() - 1)],
    ["›", "Next page", () => Math.min(lastPage(), page() + 1)],
    ["»", "Last page", lastPage],
  ].map(([sign, title, to]) => {
    const onclick = () => go({ [pageKey]: to() }, { isStep: false });
    return element("button", { title, ariaLabel: title, onclick }, sign);
  });

  function filter() {
    for (const field of fields) field.value = addressed(field.name);
    const { items, reading } = find();
    matches = addressed(sortKey) ? sorted(items, addressed(sortKey)) : items;
    understood.textContent = printable(reading);
    understood.hidden = !reading;
  }

  function turn() {
    const first = page() * pageSize;
    const shown = matches.slice(first, first + pageSize);
    body.replaceChildren(...shown.map((item) => Object.assign(row(item), { node: nodeOf(item) })));
    Object.assign(body.closest(".scroll"), { scrollTop: 0, hidden: !shown.length });
    const span = `${counted(first + 1)}–${counted(first + shown.length)} of ${counted(matches.length)}`;
    const isFiltered = fields.some((field) => field.value);
    status.value = shown.length ? span : isFiltered ? "Nothing matches" : "None";
    // A disabled button would drop the focus.
    for (const [index, button] of buttons.entries()) {
      button.ariaDisabled = page() === (index < 2 ? 0 : lastPage());
      button.hidden = !lastPage();
    }
    highlight();
  }

  function highlight() {
    for (const tr of body.children)
      tr.classList.toggle("chosen", !!tr.node && tr.node === selected());
  }

  section.querySelector("thead")?.append(headingRow(columns, sortKey, pageKey));
  controls.append(element("div", { className: "pager" }, status, buttons));
  controls.after(understood);
  controls.oninput = ({ target }) => {
    const isStep = target.type !== "search" || !addressed(target.name);
    go({ [target.name]: target.value, [pageKey]: "" }, { isStep });
  };
  watch(filterKeys, filter);
  watch([...filterKeys, pageKey], turn);
  watch(["op"], highlight);

  return (node) => {
    const place = () => matches.findIndex((item) => nodeOf(item) === node);
    go(place() < 0 ? Object.fromEntries(fields.map((field) => [field.name, ""])) : {});
    go({ [pageKey]: Math.floor(place() / pageSize) }, { isStep: false });
    const tr = Object.assign(body.children[place() % pageSize], { tabIndex: -1 });
    tr.focus({ preventScroll: true });
    tr.scrollIntoView({ block: "center" });
  };
}
