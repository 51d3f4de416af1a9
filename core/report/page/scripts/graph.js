// The report as one graph: a node for each op and cast, in the order they run.

const report = JSON.parse(byId("report").textContent);
const { diff, limits, titles, remedies, remedyPlaces } = JSON.parse(byId("extras").textContent);
const programs = [report, ...report.other_programs];

function blocksOf(program) {
  const blocks = [];
  for (const [index, { parent, op }] of program.blocks.entries()) {
    const owner =
      op && (op.number === null ? `an added ${op.type}` : `op ${op.number} (${op.type})`);
    const kind = op?.type.includes("while") ? "the loop" : "a branch";
    const title = op ? `block ${index}, ${kind} of ${owner}` : programs[1] ? program.program : "";
    blocks.push({ index, title, depth: op ? blocks[parent].depth + 1 : 0 });
  }
  return blocks;
}

function nodesOf(program, position) {
  const blocks = blocksOf(program);
  const addedCast = ({ place, tensor, result, to, reason, cause }) => {
    const tensors = { inputs: [tensor], outputs: [result] };
    return { ...place, ...tensors, type: "cast", precision: to, reason, cause };
  };
  const added = [...program.added_ops, ...program.casts.filter((c) => c.added).map(addedCast)];
  const nodes = [...program.ops, ...added].sort((a, b) => a.line - b.line);
  const prefix = position ? `${position}:` : "";
  for (const node of nodes) {
    node.isAdded = node.number === undefined;
    node.id = prefix + (node.isAdded ? `line-${node.line}` : node.number);
    node.label = `${node.isAdded ? "added" : node.number} ${node.type}`;
    Object.assign(node, { program, block: blocks[node.block], sources: [], sinks: [] });
  }
  program.byLine = new Map(nodes.map((node) => [node.line, node]));
  const places = remedyPlaces[position];
  for (const [index, op] of program.ops.entries()) op.remedy = remedies[places.ops[index]];
  for (const [index, cast] of program.casts.entries()) {
    const node = Object.assign(program.byLine.get(cast.place.line), { cast });
    if (node.isAdded) node.remedy = remedies[places.casts[index]];
  }
  return nodes;
}

// An edge has a tensor and, unless that is a weight or an input, the node that last wrote it.
function linkEdges(nodes) {
  const writers = new Map();
  for (const node of nodes) {
    for (const tensor of new Set(node.inputs)) {
      const writer = writers.get(tensor);
      node.sources.push({ tensor, node: writer });
      writer?.sinks.push({ tensor, node });
    }
    for (const tensor of node.outputs) writers.set(tensor, node);
  }
  return nodes;
}

const nodes = programs.map(nodesOf).flatMap(linkEdges);
const nodeById = new Map(nodes.map((node) => [node.id, node]));
const isAddedCast = (node) => node?.isAdded && node.cast !== undefined;

// A node's edges on one side, each followed through the added casts that lie on it.
function edgesOf(node, side, casts = []) {
  return node[side].flatMap((edge) =>
    isAddedCast(edge.node) && edge.node[side].length
      ? edgesOf(edge.node, side, [...casts, edge.node])
      : [{ ...edge, casts }],
  );
}

// The node, the op that gave it its reason, that op's cause, and so on.
function causesOf(node) {
  const chain = new Set();
  for (let at = node; at?.reason && !chain.has(at); at = node.program.ops[at.cause]) {
    chain.add(at);
  }
  return [...chain];
}

// The report writes null for a largest magnitude that is not finite, and for no error.
for (const { number, largest, smallest, error } of report.data?.ops ?? []) {
  Object.assign(report.ops[number], { largest: largest ?? Infinity, smallest, error });
}
for (const fusion of report.fusions ?? []) {
  for (const number of fusion.ops) report.ops[number].fusion = fusion;
}
const measured = report.ops.filter((op) => op.largest !== undefined);

for (const part of document.querySelectorAll(".scripted")) part.hidden = false;
for (const part of document.querySelectorAll(".measured")) part.hidden = !measured.length;
