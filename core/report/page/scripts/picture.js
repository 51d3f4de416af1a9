// The program as tiles that wrap like text: named in a small program, squares in a large one.

const MOST_NAMED = 400;
const MOST_INDENTED_BLOCKS = 200;
const INDENT = 16;

function programPicture() {
  const tiles = nodes.map((node) => ({ node }));
  const tileOf = new Map(tiles.map((tile) => [tile.node, tile]));
  const isIndented = programs.flatMap((program) => program.blocks).length <= MOST_INDENTED_BLOCKS;
  let rows, side, gap, isNamed;

  function tileWidth(tile, pen) {
    if (!isNamed) return side;
    if (isAddedCast(tile.node)) return 12;
    const type = printable(tile.node.type);
    tile.name = type.length > 26 ? `${type.slice(0, 25)}…` : type;
    return Math.ceil(pen.measureText(tile.name).width) + 12;
  }

  function layOut(width, pen) {
    isNamed = tiles.length <= (MOST_NAMED * width) / 1000;
    const fitting = Math.floor(Math.sqrt((width * 420) / tiles.length));
    const pitch = isNamed ? 25 : Math.max(6, Math.min(18, fitting));
    gap = isNamed ? 3 : pitch > 9 ? 2 : 1;
    side = pitch - gap;
    rows = [];
    let [row, x, bottom] = [undefined, 0, 3];
    const titled = new Set();
    for (const tile of tiles) {
      const { block } = tile.node;
      tile.width = tileWidth(tile, pen);
      const entersBlock = isIndented && block !== row?.block;
      if (!row || entersBlock || x + tile.width > width - 3) {
        const depth = isIndented ? Math.min(block.depth, 8) : 0;
        const isTitled = entersBlock && block.title && !titled.has(block);
        const y = bottom + (isTitled ? 22 : entersBlock && row ? 6 : 0);
        rows.push((row = { top: bottom, y, depth, isTitled, block, tiles: [] }));
        titled.add(block);
        [x, bottom] = [3 + depth * INDENT, y + pitch];
      }
      row.tiles.push(Object.assign(tile, { x, y: row.y, height: side, row: rows.length - 1 }));
      x += tile.width + gap;
    }
    return bottom;
  }

  function paintCast(pen, { x, y, width, node }) {
    const half = Math.min(width, 11) / 2;
    const [middleX, middleY] = [x + width / 2, y + side / 2];
    const tip = castWay(node.cast) === "down" ? half : -half;
    pen.beginPath();
    pen.moveTo(middleX - half, middleY - tip);
    pen.lineTo(middleX + half, middleY - tip);
    pen.lineTo(middleX, middleY + tip);
    pen.fill();
  }

  function paintOp(pen, colours, { x, y, width, node, name }) {
    pen.fillStyle = colours[tone(node.precision) + (isNamed ? "-tint" : "")];
    if (side < 8) pen.fillRect(x, y, width, side);
    else {
      pen.beginPath();
      pen.roundRect(x, y, width, side, side / 6);
      pen.fill();
    }
    pen.fillStyle = colours.ink;
    if (isNamed) pen.fillText(name, x + 6, y + side / 2 + 1);
    if (node.isAdded) pen.fillRect(x + 1, y + 1, 3, 3);
    if (!isIndented && node.block.depth) pen.fillRect(x, y + side - 1, width + gap, 1);
  }

  function paintNesting(pen, colours, row) {
    pen.fillStyle = colours.other;
    for (let level = 0; level < row.depth; level++) {
      const top = row.top + (row.isTitled && level === row.depth - 1 ? 4 : 0);
      pen.fillRect(6 + level * INDENT, top, 2, row.y + side + gap - top);
    }
    pen.fillStyle = colours.muted;
    if (row.isTitled) pen.fillText(printable(row.block.title), 3 + row.depth * INDENT, row.y - 10);
  }

  function paint(pen, colours) {
    for (const row of rows) {
      paintNesting(pen, colours, row);
      pen.fillStyle = colours.ink;
      for (const tile of row.tiles) {
        isAddedCast(tile.node) ? paintCast(pen, tile) : paintOp(pen, colours, tile);
      }
    }
  }

  function at(x, y) {
    const row = rows.find((row) => y >= row.y && y < row.y + side + gap);
    return row?.tiles.find((tile) => x >= tile.x && x < tile.x + tile.width + gap);
  }

  function beside(from, step) {
    const row = rows[from.row + step]?.tiles;
    return row?.findLast((tile) => tile.x <= from.x + from.width / 2) ?? row?.[0];
  }

  const itemOf = (node) => tileOf.get(node);
  const related = ({ node }) =>
    [...node.sources, ...node.sinks].map((edge) => itemOf(edge.node)).filter(Boolean);
  return { layOut, paint, items: () => tiles, itemOf, at, beside, related };
}

mountDrawing(byId("picture"), programPicture());
