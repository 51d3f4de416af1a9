// The tables of ops and of casts.

const opNodes = nodes.filter((node) => !isAddedCast(node));
const castNodes = nodes.filter((node) => node.cast);

// A code means one thing for a float32 op, and another for a low one.
function reasonKey(node) {
  const code = node.isAdded ? "added" : (node.reason?.code ?? "none");
  return node.precision === "float32" ? code : `${tone(node.precision)}-${code}`;
}

const castReasonKey = (node) => node.cast.reason?.code ?? "none";
const titleOf = (key) => titles[key] ?? titles[key.replace(/^(low|other)-/, "")] ?? key;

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
    cell("text reason", op.reason?.text, op.precision === "float32" && remedyLine(op.remedy)),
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
    cell("text wide", cast.reason?.text, remedyLine(node.remedy)),
  );
}

// Fills a menu with the values that `valueOf` takes, and returns the filter that the menu sets.
function menu(name, items, valueOf, labelOf) {
  const counts = new Map();
  for (const value of items.map(valueOf)) counts.set(value, (counts.get(value) ?? 0) + 1);
  for (const [value, count] of [...counts].sort((a, b) => b[1] - a[1])) {
    byId(name).append(element("option", { value }, `${labelOf(value)} (${counted(count)})`));
  }
  return (item) => !addressed(name) || valueOf(item) === addressed(name);
}

function opReasonLabel(key) {
  if (key.startsWith("other-")) return titleOf(key);
  return `${key.startsWith("low-") ? report.options.dtype : "float32"}: ${titleOf(key)}`;
}

const opMenus = [
  menu("precision", opNodes, (op) => op.precision ?? "no floats", String),
  menu("reason", opNodes, reasonKey, opReasonLabel),
];
const castMenu = menu("castReason", castNodes, castReasonKey, titleOf);

const opFacets = {
  noun: "Ops",
  numbers: (op) => [op.number],
  types: (op) => [op.type],
  dtypes: (op) => [op.precision ?? "no floats"],
  cast: (op) => op.cast,
  block: (op) => op.block.index,
  reason: (op) => [op.reason?.text, op.reason?.code, titleOf(reasonKey(op)), op.fusion?.pattern],
  names: (op) => [op.type, op.scope, op.block.title, op.inputs, op.outputs],
};

const showInOps = pagedList(byId("ops"), {
  find: () =>
    search(
      opNodes.filter((op) => opMenus.every((passes) => passes(op))),
      addressed("opsFilter"),
      opFacets,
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

// A cast is found by itself, and by the ops that it lies between.
const around = (node) =>
  [node, ...[...node.sources, ...node.sinks].map((edge) => edge.node)].filter(Boolean);

const castFacets = {
  noun: "Casts",
  relation: "beside",
  numbers: (node) => around(node).map((op) => op.number),
  types: (node) => around(node).map((op) => op.type),
  dtypes: ({ cast }) => [cast.from, cast.to],
  cast: (node) => node.cast,
  block: (node) => node.block.index,
  reason: (node) => [node.cast.reason?.text, castReasonKey(node), titleOf(castReasonKey(node))],
  names: (node) => [around(node).map((op) => op.type), node.block.title, node.inputs, node.outputs],
};

const showInCasts = pagedList(byId("casts"), {
  find: () => search(castNodes.filter(castMenu), addressed("castsFilter"), castFacets),
  row: castRow,
  pageSize: 15,
  columns: ["Tensor", "Cast", "Producer", "Readers", "Reason"].map((title) => [title, ""]),
});
