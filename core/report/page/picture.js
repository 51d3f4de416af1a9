// The program as tiles that wrap like text: named in a small program, squares in a large one.

const MOST_NAMED = 400;
const MOST_INDENTED_BLOCKS = 200;
const INDENT = 16;

// A tile for each op and for each added cast, in the order they run.
function programTiles() {
  const added = new Map();
  for (const cast of casts.filter((cast) => cast.added)) {
    const after = cast.place.after_op;
    if (!added.has(after)) added.set(after, []);
    added
      .get(after)
      .push({ cast, block: cast.place.block, reads: [cast.tensor], writes: [cast.result] });
  }
  const opTile = (op) => ({ op, block: op.block, reads: op.inputs, writes: op.outputs });
  const rest = ops.flatMap((op) => [opTile(op), ...(added.get(op.number) ?? [])]);
  return [...(added.get(null) ?? []), ...rest];
}

function linkNeighbours(tiles) {
  const writers = new Map();
  for (const tile of tiles) {
    tile.neighbours = tile.reads.map((name) => writers.get(name)).filter(Boolean);
    for (const writer of tile.neighbours) writer.neighbours.push(tile);
    for (const name of tile.writes) writers.set(name, tile);
  }
}

function programPicture(tiles) {
  const depths = [];
  for (const block of report.blocks)
    depths.push(block.parent === null ? 0 : depths[block.parent] + 1);
  const isIndented = depths.length <= MOST_INDENTED_BLOCKS;
  let rows, side, gap, isNamed;

  function tileWidth(tile, pen) {
    if (!isNamed) return side;
    if (tile.cast) return 12;
    const type = printable(tile.op.type);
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
    let row,
      x,
      bottom = 2;
    for (const tile of tiles) {
      tile.width = tileWidth(tile, pen);
      const entersBlock = isIndented && row && tile.block !== row.block;
      if (!row || entersBlock || x + tile.width > width - 2) {
        const depth = isIndented ? Math.min(depths[tile.block], 8) : 0;
        const isTitled = entersBlock && depth > 0 && depth >= row.depth;
        const y = bottom + (isTitled ? 22 : entersBlock ? 6 : 0);
        rows.push((row = { top: bottom, y, depth, isTitled, block: tile.block, tiles: [] }));
        x = 2 + depth * INDENT;
        bottom = y + pitch;
      }
      row.tiles.push(Object.assign(tile, { x, y: row.y }));
      x += tile.width + gap;
    }
    return bottom;
  }

  function paintCast(pen, { x, y, width, cast }) {
    const half = Math.min(width, 11) / 2;
    const [middleX, middleY] = [x + width / 2, y + side / 2];
    const tip = castWay(cast) === "down" ? half : -half;
    pen.beginPath();
    pen.moveTo(middleX - half, middleY - tip);
    pen.lineTo(middleX + half, middleY - tip);
    pen.lineTo(middleX, middleY + tip);
    pen.fill();
  }

  function paintOp(pen, colours, { x, y, width, op, name }) {
    pen.fillStyle = colours[shade(op.precision) + (isNamed ? "-tint" : "")];
    if (side < 8) pen.fillRect(x, y, width, side);
    else {
      pen.beginPath();
      pen.roundRect(x, y, width, side, side / 6);
      pen.fill();
    }
    pen.fillStyle = colours.ink;
    if (isNamed) pen.fillText(name, x + 6, y + side / 2 + 1);
    if (!isIndented && op.block) pen.fillRect(x, y + side - 1, width + gap, 1);
  }

  function paintNesting(pen, colours, row) {
    pen.fillStyle = colours.other;
    for (let level = 0; level < row.depth; level++) {
      const top = row.top + (row.isTitled && level === row.depth - 1 ? 4 : 0);
      pen.fillRect(6 + level * INDENT, top, 2, row.y + side + gap - top);
    }
    if (!row.isTitled) return;
    const { number, type } = report.blocks[row.block].op;
    const owner = number === null ? `an added ${type}` : `op ${number} (${type})`;
    pen.fillStyle = colours.muted;
    pen.fillText(printable(`block ${row.block}, in ${owner}`), 2 + row.depth * INDENT, row.y - 10);
  }

  function paint(pen, colours) {
    for (const row of rows) {
      paintNesting(pen, colours, row);
      pen.fillStyle = colours.ink;
      for (const tile of row.tiles) tile.cast ? paintCast(pen, tile) : paintOp(pen, colours, tile);
    }
  }

  function mark(pen, colours, tile) {
    pen.strokeStyle = colours.ink;
    for (const each of [...tile.neighbours, tile]) {
      pen.lineWidth = each === tile ? 2 : 1.25;
      pen.setLineDash(each === tile ? [] : [3, 2]);
      pen.beginPath();
      pen.roundRect(each.x - 1, each.y - 1, each.width + 2, side + 2, side / 5);
      pen.stroke();
    }
  }

  function at(x, y) {
    const row = rows.find((row) => y >= row.y && y < row.y + side + gap);
    return row?.tiles.find((tile) => x >= tile.x && x < tile.x + tile.width + gap);
  }

  const tip = (tile) => (tile.cast ? castTip(tile.cast) : opTip(tile.op));
  const open = (tile) => (tile.cast ? castList.reveal(tile.cast) : opList.reveal(tile.op));
  return { layOut, paint, mark, at, tip, open };
}

function mountPicture(host) {
  const tiles = programTiles();
  linkNeighbours(tiles);
  const picture = programPicture(tiles);
  const point = mountDrawing(host, picture);
  let position = -1;
  host.onkeydown = ({ key }) => {
    if (key === "Enter" && tiles[position]) picture.open(tiles[position]);
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step || !tiles[position + step]) return;
    const tile = tiles[(position += step)];
    const { left, top } = host.getBoundingClientRect();
    point(tile, left + tile.x, top + tile.y + 4);
  };
}

mountPicture(byId("picture"));
