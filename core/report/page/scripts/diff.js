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

// A whole name does not also find the longer names that start with it.
function foundLines(search) {
  const found = matching(
    allLines,
    search,
    (line) => line.text,
    (line) => line.node,
  );
  const whole = found.filter((line) =>
    line.text
      .slice(1)
      .split(/[\s(),:=]+/)
      .includes(search),
  );
  return new Set(whole.length ? whole : found);
}

function shownLines() {
  const search = addressed("diffFilter").trim();
  if (!search) return allLines;
  const [found, shown] = [foundLines(search), []];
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
  return shown;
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
