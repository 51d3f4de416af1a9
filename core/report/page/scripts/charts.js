// What was measured on data, along the program, on a log axis.

const CHART = { height: 250, left: 44, top: 14, bottom: 226 };

// Splits the measured ops into at most `count` runs. A run is shown by its worst op.
function binned(count, height) {
  const size = Math.ceil(measured.length / count);
  const bins = [];
  for (let start = 0; start < measured.length; start += size) {
    const run = measured.slice(start, start + size);
    const node = run.reduce((a, b) => (height(b) > height(a) ? b : a));
    const remark = run[1] && `the highest of ${run.length} ops here`;
    bins.push({ run, node, remark, top: height(node) });
  }
  return bins;
}

// A bin is a bar from `foot(bin)` to its top. `lines` are [value, label, side of the label].
function logChart({ height, foot, lowest, highest, lines }) {
  const [low, high] = [Math.floor(Math.log10(lowest)), Math.ceil(Math.log10(highest))];
  let bins, right, pitch;

  function y(value) {
    const share = Math.min(1, Math.max(0, (Math.log10(value) - low) / (high - low)));
    return CHART.bottom - share * (CHART.bottom - CHART.top);
  }

  function layOut(width) {
    right = width;
    bins = binned(Math.max(1, Math.floor((right - CHART.left) / 3)), height);
    pitch = (right - CHART.left) / bins.length;
    const box = { y: CHART.top, width: pitch, height: CHART.bottom - CHART.top };
    bins.forEach((bin, index) => Object.assign(bin, box, { x: CHART.left + index * pitch }));
    return CHART.height;
  }

  function paintAxes(pen, colours) {
    const step = Math.ceil((high - low) / 7);
    pen.textAlign = "right";
    for (let power = Math.ceil(low / step) * step; power <= high; power += step) {
      pen.fillStyle = colours.line;
      pen.fillRect(CHART.left, Math.round(y(10 ** power)), right, 1);
      pen.fillStyle = colours.muted;
      pen.fillText(power ? `1e${power}` : "1", CHART.left - 6, y(10 ** power));
    }
    pen.textAlign = "left";
    const every = Math.ceil(90 / pitch);
    for (const [index, bin] of bins.entries()) {
      if (index % every || bin.x > right - 60) continue;
      pen.fillText(`op ${bin.run[0].number}`, bin.x, CHART.bottom + 15);
    }
  }

  function paintLine(pen, colours, [value, label, side]) {
    const level = Math.round(y(value));
    const middle = side === "below" ? level + 10 : level - 9;
    pen.fillStyle = colours.ink;
    for (let x = CHART.left; x < right; x += 7) pen.fillRect(x, level, 4, 1);
    Object.assign(pen, { strokeStyle: colours.panel, lineWidth: 4, lineJoin: "round" });
    pen.strokeText(label, CHART.left + 4, middle);
    pen.fillText(label, CHART.left + 4, middle);
  }

  function paint(pen, colours) {
    paintAxes(pen, colours);
    const width = Math.min(pitch - (pitch > 5 ? 1.5 : 0.5), 24);
    for (const bin of bins.filter((bin) => bin.top > 0)) {
      const [x, top] = [bin.x + (pitch - width) / 2, y(bin.top)];
      pen.fillStyle = colours[`${tone(bin.node.precision)}-tint`];
      pen.fillRect(x, top, width, y(foot(bin)) - top);
      pen.fillStyle = colours[tone(bin.node.precision)];
      pen.fillRect(x, top - 1.5, width, 3);
    }
    for (const line of lines) paintLine(pen, colours, line);
  }

  const at = (x) => bins[Math.floor((x - CHART.left) / pitch)];
  const itemOf = (node) => bins.find((bin) => bin.run.includes(node));
  const beside = (bin, step) => bins[bins.indexOf(bin) + step];
  return { layOut, paint, items: () => bins, itemOf, at, beside };
}

// The finite values above 0 that the ops have under `key`, and `others`, in order.
function spread(key, ...others) {
  const values = measured.map((op) => op[key]);
  return [...values, ...others].filter((n) => n > 0 && n < Infinity).sort((a, b) => a - b);
}

function rangeChart() {
  // On bfloat16's axis the two lower limits lie too close for both to be named.
  const subnormal = [limits.normal, `loses digits below ${figure(limits.normal)}`];
  return logChart({
    height: ({ largest }) => largest,
    foot: ({ run }) =>
      Math.min(...run.map(({ smallest }) => smallest ?? Infinity), Number.MAX_VALUE),
    lowest: limits.smallest / 10,
    highest: spread("largest", limits.largest * 100).at(-1),
    lines: [
      [limits.largest, `overflows above ${figure(limits.largest)}`],
      [limits.safe, `kept in float32 above ${figure(limits.safe)}, for a margin`, "below"],
      ...(report.options.dtype === "float16" ? [subnormal] : []),
      [limits.smallest, `vanishes below ${figure(limits.smallest)}`],
    ],
  });
}

function errorChart() {
  const { tolerance } = report.data;
  const errors = spread("error", tolerance, 1e-4, 1e-3);
  return logChart({
    height: ({ error }) => error ?? 0,
    foot: () => 0,
    lowest: Math.max(errors[0], 1e-8),
    highest: errors.at(-1) * 2,
    lines: tolerance ? [[tolerance, `the outputs' tolerance, ${figure(tolerance)}`]] : [],
  });
}

if (measured.length) {
  byId("errors").hidden = !spread("error").length;
  mountDrawing(byId("range-chart"), rangeChart());
  if (!byId("errors").hidden) mountDrawing(byId("error-chart"), errorChart());
}
