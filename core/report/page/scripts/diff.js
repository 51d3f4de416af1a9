// The diff, each line tied to its op. A filter shows the lines that it finds in their context.

const CONTEXT_LINES = 2;

function diffLines() {
  let program, next;
  return diff
    .split("\n")
    .slice(0, -1)
    .map((text) => {
      if (text.startsWith("+++ b/"))
        program = programs.find((p) => printable(p.program) === text.slice(6));
      if (text.startsWith("@@")) next = +text.match(/\+(\d+)/)[1];
      if (/^(@@|--- a\/|\+\+\+ b\/)/.test(text)) return { text, kind: "hunk" };
      if (text[0] === "-") return { text, kind: "removed" };
      const node = program?.byLine.get(next);
      next += 1;
      if (node && text[0] === "+") node.isChanged = true;
      return { text, node, kind: text[0] === "+" ? "added" : "" };
    });
}

const allLines = diffLines();

// A listing spells a line's dtypes as f32[...], and removed lines have no op.
const lineFacets = {
  noun: "Lines",
  relation: "of",
  numbers: (line) => [line.node?.number],
  types: (line) => [line.text.match(/(?:^. *|= )([\w.]+)\(/)?.[1]],
  dtypes: (line) => [...line.text.matchAll(/\b(b?f\d\d)\[/g)].map(([, short]) => dtypeNamed(short)),
  cast: (line) => line.node?.cast,
  block: (line) => line.node?.block.index,
  reason: () => [],
  names: (line) => line.text.slice(1).split(/[\s(),:=[\]]+/),
  text: (line) => line.text,
};

function shownLines() {
  const text = addressed("diffFilter").trim();
  if (!text) return { items: allLines, reading: "" };
  const { items, reading } = search(allLines, text, lineFacets);
  const [found, shown] = [new Set(items), []];
  let end = 0;
  for (const [index, line] of allLines.entries()) {
    if (!found.has(line)) continue;
    const start = Math.max(end, index - CONTEXT_LINES);
    if (shown.length && start > end) shown.push({ text: "⋯", kind: "hunk" });
    end = index + CONTEXT_LINES + 1;
    shown.push(
      ...allLines.slice(start, end).map((near) => ({ ...near, isContext: !found.has(near) })),
    );
  }
  const absent = shown.length ? "" : " The diff has only what changed, and the lines around it.";
  return { items: shown, reading: reading + absent };
}

function diffRow({ text, kind, node, isContext }) {
  const link = node && element("a", { href: `#op=${node.id}` }, node.number ?? "+");
  return element(
    "tr",
    { className: isContext ? "context" : "" },
    cell("number", link),
    cell(kind, text),
  );
}

const showInDiff = pagedList(byId("diff"), {
  find: shownLines,
  row: diffRow,
  pageSize: 500,
  nodeOf: (line) => line.node,
});
