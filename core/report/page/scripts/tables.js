// The tables of ops and of casts.

const opNodes = nodes.filter((node) => !isAddedCast(node));
const castNodes = nodes.filter((node) => node.cast);
const reasonCode = (node) => (node.isAdded ? "added" : (node.reason?.code ?? "none"));

function nodeWords(node) {
  const { label, scope, block, reason, fusion, inputs, outputs } = node;
  const why = [reason?.text, reason?.code, fusion?.pattern];
  return [label, scope, block.title, ...why, inputs, outputs].join(" ");
}

// Those that pass between ops come before weights and saved statistics.
function tensors(names, edges) {
  const passedOn = new Set(edges.filter((edge) => edge.node).map((edge) => edge.tensor));
  const ordered = [...names].sort((a, b) => passedOn.has(b) - passedOn.has(a));
  return folded(ordered, 2, (name) => element("div", {}, code(name)));
}

function opRow(op) {
  const scope = op.isAdded || !op.scope.replaceAll("/", "") ? "" : op.scope;
  const measures = [op.largest, op.error].map((n) => cell("number", n == null ? "" : figure(n)));
  return element(
    "tr",
    {},
    cell("number", element("a", { href: `#op=${op.id}` }, op.number ?? "added")),
    cell("text", op.type, small(scope), small(op.block.title)),
    cell("precision", swatch(op.precision)),
    cell("text", op.reason?.text),
    cell("text", tensors(op.inputs, op.sources)),
    cell("text", tensors(op.outputs, op.sinks)),
    measured.length ? measures : null,
  );
}

function castRow(node) {
  const { cast } = node;
  const ends = (side) => node[side].map((edge) => edge.node).filter(Boolean);
  const links = (side) => folded(ends(side), 3, (end) => element("div", {}, opLink(end)));
  const dtypes = element("a", { href: `#op=${node.id}` }, `${cast.from} to ${cast.to}`);
  return element(
    "tr",
    {},
    cell("text", code(cast.tensor), small(node.block.title)),
    cell("precision", element("i", { className: castWay(cast) }), dtypes),
    cell("text", links("sources")),
    cell("text", links("sinks")),
    cell("text wide", cast.reason?.text),
  );
}

// Fills a menu with the values that `valueOf` takes, and returns the filter that the menu sets.
function opMenu(name, valueOf) {
  const counts = new Map();
  for (const value of opNodes.map(valueOf)) counts.set(value, (counts.get(value) ?? 0) + 1);
  for (const [value, count] of [...counts].sort((a, b) => b[1] - a[1])) {
    const label = `${value.replaceAll("-", " ")} (${counted(count)})`;
    byId(name).append(element("option", { value }, label));
  }
  return (op) => !addressed(name) || valueOf(op) === addressed(name);
}

const opMenus = [
  opMenu("precision", (op) => op.precision ?? "no floats"),
  opMenu("reason", reasonCode),
];

const showInOps = pagedList(byId("ops"), {
  find: () =>
    matching(opNodes, addressed("opsFilter"), nodeWords).filter((op) =>
      opMenus.every((is) => is(op)),
    ),
  row: opRow,
  pageSize: 25,
  columns: [
    ["Op", "number", "number"],
    ...["Type", "Precision", "Reason", "Reads", "Results"].map((title) => [title, ""]),
    ...(measured.length
      ? [
          ["Largest", "number", "largest"],
          ["Error", "number", "error"],
        ]
      : []),
  ],
});

function castWords(node) {
  const neighbours = [...node.sources, ...node.sinks].map((edge) => edge.node?.type);
  return [nodeWords(node), node.cast.reason?.text, neighbours].join(" ");
}

const showInCasts = pagedList(byId("casts"), {
  find: () => matching(castNodes, addressed("castsFilter"), castWords),
  row: castRow,
  pageSize: 15,
  columns: ["Tensor", "Cast", "Producer", "Readers", "Reason"].map((title) => [title, ""]),
});
