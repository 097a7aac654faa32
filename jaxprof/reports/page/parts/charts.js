// The sections that are charts. Each returns null where there is no data for it.

function rooflineSection(found) {
  const rows = found.rows.filter((row) => row.rate && row.intensity).sort((a, b) => a.intensity - b.intensity);
  if (!rows.length) return null;
  const compute = found.peaks?.compute ?? [];
  const memory = (found.peaks?.memory ?? []).filter((_, i, all) => i === 0 || i === all.length - 1);
  const ceiling = largest(compute.map(([, rate]) => rate));
  const ridges = compute.length ? memory.map(([, rate]) => ceiling / rate) : [];
  const ratios = [...rows.map((row) => row.intensity), ...ridges];
  const rates = rows.map((row) => row.rate);
  const plain = (x) => (x < 1 ? String(Number(x.toPrecision(3))) : count(x));
  const xAxis = logAxis(smallest(ratios), largest(ratios), plain, "FLOPs for each byte");
  const yAxis = logAxis(smallest(rates), Math.max(largest(rates), 1.3 * ceiling), plain, "FLOP/s");
  const longest = largest(rows.map((row) => row.flops / row.rate));
  const lowest = found.furthestBelow.map((at) => found.rows[at]);
  const ofPeak = (row) => (row.ofPeak < 0.01 ? "under 1%" : wholePercent(row.ofPeak));

  function draw(x, y, area) {
    const [first, floor] = [xAxis.ticks[0], yAxis.ticks[0]];
    const slopes = ridges.map((ridge, i) => {
      const start = Math.max(first, floor / memory[i][1]);
      return [[x(start), y(start * memory[i][1])], [x(ridge), y(ceiling)]];
    });
    const roofs = compute.map(([, rate]) => {
      const start = Math.max(first, smallest([xAxis.ticks.at(-1), ...memory.map(([, speed]) => rate / speed)]));
      return [[memory.length ? x(start) : area.left, y(rate)], [area.right, y(rate)]];
    });
    const points = rows.map((row) => ({
      x: x(row.intensity),
      y: y(row.rate),
      r: 2.5 + 6 * Math.sqrt(row.flops / row.rate / longest),
      text: `${labelOf(row)}: ${count(row.rate)} FLOP/s` +
        (row.ofPeak == null ? "" : `, ${percent(row.ofPeak)} of the roofline`) + (row.bound ? `, bound by ${row.bound}` : ""),
    }));
    const dots = points.map((point, i) => shape("circle", {
      class: "dot", cx: point.x, cy: point.y, r: point.r, fill: colour(familyOf(rows[i])), "fill-opacity": 0.6,
      stroke: lowest.includes(rows[i]) ? "var(--text)" : null,
    }));
    const wanted = [
      ...compute.map(([type, rate]) => [{ x: area.right, y: y(rate), r: 0 }, `${count(rate)} in ${type}`, count(rate)]),
      ...lowest.map((row, i) => [points[rows.indexOf(row)], `${i + 1}. ${labelOf(row)}`, String(i + 1)]),
    ];
    const lines = [slopes.map((ends, i) => curve(ends, "var(--soft)", { "stroke-dasharray": i ? "5 4" : null })), roofs.map((ends) => curve(ends, "var(--soft)"))];
    return { marks: [lines, dots, placeLabels(wanted, points, [...slopes, ...roofs], area)], points };
  }

  const speeds = memory.map(([size, rate]) => `${scaled(rate / 1e9, [""])} GB/s${size ? ` at ${size / 2 ** 20} MiB` : ""}`);
  const hint = `${found.isRatedAlone ? "Each layer is timed alone. " : ""}A larger dot is a longer time. ${speeds.length ? `Slopes: ${speeds.join("; dashed, ")}.` : "The device's peaks are unknown."}`;
  const furthest = el("div", { class: "soft" },
    el("h3", null, "Furthest below the roofline"),
    el("ol", null, lowest.map((row) => el("li", null, `${labelOf(row)}, at ${ofPeak(row)}`))),
    el("p", null, "A repeated layer is named once, and tiny ones are left out. Sort the table by Of peak for all layers."));
  return section("roofline", "Roofline", familyLegend(rows), plot("Roofline", xAxis, yAxis, draw, hint), lowest.length > 0 && furthest);
}

const MOST_HOLDERS = 12;
const HELD_COLOURS = {
  "weights": colour(0), "optimizer state": colour(4), "caches": "light-dark(#9a7b00, #e6d04a)",
  "inputs": "color-mix(in srgb, var(--soft) 45%, transparent)", "saved activations": colour(1),
  "gradients": colour(2), "temporaries": colour(3), "outputs": colour(5),
};

function holdersAt(rows, depth) {
  const holders = new Map();
  for (const row of rows) {
    const name = row.modules.length >= depth ? row.modules.slice(0, depth).join("/") : row.name;
    if (!holders.has(name)) holders.set(name, { name, size: 0, held: {} });
    const holder = holders.get(name);
    for (const [kind, size] of Object.entries(row.held)) {
      holder.held[kind] = (holder.held[kind] ?? 0) + size;
      holder.size += size;
    }
  }
  return [...holders.values()].sort((a, b) => b.size - a.size);
}

function holderBars(rows, depth) {
  const all = holdersAt(rows, depth);
  const rest = all.slice(MOST_HOLDERS);
  const bar = ({ held }) => el("div", { class: "stack" }, Object.entries(HELD_COLOURS).map(([kind, fill]) =>
    held[kind] > 0 && el("i", { title: `${kind}: ${byteCount(held[kind])}`, style: `width:${(100 * held[kind]) / all[0].size}%;background:${fill}` })));
  return [
    el("div", { class: "stacks" }, all.slice(0, MOST_HOLDERS).map((each) => [el("span", null, each.name), bar(each), el("span", { class: "soft" }, byteCount(each.size))])),
    rest.length > 0 && el("p", { class: "soft" }, `The other ${rest.length} hold ${byteCount(rest.reduce((sum, each) => sum + each.size, 0))}.`),
  ];
}

function memorySection(found) {
  const rows = found.rows.filter((row) => row.held);
  if (!rows.length) return liveSection(found);
  const deepest = largest(rows.map((row) => row.modules.length)) + 1;
  const depths = Array.from({ length: deepest }, (_, depth) => (depth ? `Depth ${depth}` : "Layers"));
  const [choice, box] = menuAndBox("memory", "Depth of modules", depths, (depth) => holderBars(rows, depth || deepest));
  const kinds = legend(found.heldKinds.map(([kind, size]) => [`${kind} ${byteCount(size)}`, HELD_COLOURS[kind]]));
  return section("memory", "Memory at the peak", choice, kinds, box);
}

// For a case without XLA's buffers, such as TFLite's.
function liveSection(found) {
  const rows = found.rows.filter((row) => row.live != null);
  if (!rows.length) return null;
  const most = largest(rows.map((row) => row.live));
  const peak = rows.findIndex((row) => row.live === most);
  const xAxis = linearAxis(0, Math.max(rows.length, 5), count, "Layers, in the order in which they run");

  function draw(x, y, area) {
    const steps = rows.flatMap((row, i) => [[x(i), y(row.live)], [x(i + 1), y(row.live)]]);
    const fill = pathOf([[x(0), y(0)], ...steps, [x(rows.length), y(0)]]);
    const points = rows.map((row, i) => ({ x: x(i + 0.5), y: y(row.live), text: `${labelOf(row)}: ${byteCount(row.live)} alive` }));
    const marks = [
      shape("path", { d: fill, fill: colour(0), "fill-opacity": 0.18 }),
      curve(steps, colour(0), { "stroke-width": 1.5 }),
      shape("circle", { cx: points[peak].x, cy: points[peak].y, r: 4, fill: colour(1) }),
      callout(points[peak].x, points[peak].y - 6, `${labelOf(rows[peak])}: ${byteCount(most)}`, area),
    ];
    return { marks, points };
  }

  const hint = "An estimate of all that is held, with the weights, if layers run one by one.";
  return section("memory", "Live memory", null, plot("Live memory", xAxis, linearAxis(0, most * 1.05, byteCount, "Bytes"), draw, hint));
}

function distributionSection(found) {
  const rows = found.rows.filter((row) => row.spread).sort((a, b) => !b.isWaiting - !a.isWaiting || (b.ms ?? 0) - (a.ms ?? 0));
  if (!rows.length) return null;
  const [choice, box] = menuAndBox("distribution", "Layer", rows.map(labelOf), (at) => distribution(rows[at]));
  return section("distribution", "Distribution", choice, box);
}

function distribution(row) {
  const { marks: known, bins, low, high, samples, where } = row.spread;
  const figures = known.map(([name, ms]) => `${name} ${duration(ms)}`).join(" · ");
  if (!bins) {
    const names = stepAxis(known.map(([name]) => name), "The statistics that the source gives");
    const times = known.map(([, ms]) => ms);
    return curves(labelOf(row), names, linearAxis(0, largest(times), duration, "Time"), [[labelOf(row), times]], duration, figures);
  }
  const edge = (i) => low + (i * (high - low)) / bins.length;
  const { median, max } = Object.fromEntries(known);

  function draw(x, y, area) {
    const range = (i) => `${duration(edge(i))} to ${duration(i + 1 < bins.length ? edge(i + 1) : max)}`;
    const width = Math.max(x(edge(1)) - x(edge(0)) - 1, 1);
    const marks = bins.map((n, i) => shape("rect", { x: x(edge(i)), y: y(n), width, height: y(0) - y(n), rx: 2, fill: colour(familyOf(row)) }));
    marks.push(curve([[x(median), area.top], [x(median), area.bottom]], "var(--text)", { "stroke-dasharray": "4 3", "stroke-width": 1 }));
    marks.push(callout(x(median), area.top - 3, "median", area));
    return { marks, points: bins.map((n, i) => ({ x: x(edge(i + 0.5)), y: y(n), text: `${range(i)}: ${n} of ${samples}` })) };
  }

  const xAxis = linearAxis(low, high, duration, `Time ${where}${max > high * 1.001 ? "; last bar: all longer" : ""}`, 4);
  return plot(labelOf(row), xAxis, linearAxis(0, Math.max(largest(bins), 5), count, `Samples, of ${samples}`), draw, figures);
}

function curves(name, xAxis, yAxis, series, format, hint, fills = [colour(0)]) {
  return plot(name, xAxis, yAxis, (x, y) => {
    const lines = series.map(([label, values, textOf]) =>
      values.flatMap((value, i) => (value == null ? [] : [{ x: x(i), y: y(value), text: `${label}, ${xAxis.format(i)}: ${textOf?.(i) ?? format(value)}` }])));
    const marks = lines.map((points, i) => points.length > 0 && [
      curve(points.map((point) => [point.x, point.y]), fills[i]),
      points.map((point) => shape("circle", { cx: point.x, cy: point.y, r: 3.5, fill: fills[i] })),
    ]);
    return { marks, points: lines.flat() };
  }, hint);
}

const curveColours = new Map();

// A layer has the same colour in every chart, unless another in this one has it already.
function coloursOf(names) {
  const taken = new Map(names.filter((name) => curveColours.has(name)).map((name) => [curveColours.get(name), name]));
  return names.map((name) => {
    const own = taken.get(curveColours.get(name)) === name ? curveColours.get(name) : [0, 1, 2, 3, 4, 5].find((i) => !taken.has(i));
    taken.set(own, name);
    if (!curveColours.has(name)) curveColours.set(name, own);
    return colour(own);
  });
}

// The layers' curves are of the times in the table of cases, unless the reader asks for Alone.
function sweepCharts(sweep, isAlone) {
  const xAxis = stepAxis(sweep.steps, sweep.name);
  const isBatch = sweep.axis === "batch";
  const each = (times) => times.map((ms, i) => ms && ms / sweep.examples[i]);
  const model = isBatch ? each(sweep.model).map((ms) => ms && 1000 / ms) : sweep.model;
  const format = isBatch ? (x) => scaled(x, ["", "k", "M"]) : duration;
  const modelAxis = linearAxis(0, largest(model), format, isBatch ? "Examples in a second" : "Time");
  const modelText = (i) => duration(sweep.model[i]) + (isBatch ? `, ${format(model[i])} examples in a second` : "");
  const layers = (isAlone && sweep.alone) || sweep.layers;
  const series = layers.map(({ name, ms, cells }) =>
    [name, each(ms), (i) => cells[i] + (isBatch ? `, ${duration(ms[i] / sweep.examples[i])} for each example` : "")]);
  const measure = isAlone && sweep.alone ? "Alone" : sweep.isTraced ? "In model" : "Time";
  const times = series.flatMap(([, values]) => values.filter(Boolean));
  const layerAxis = linearAxis(0, Math.max(largest(times), 0), duration, isBatch ? `${measure}, divided by the batch` : measure);
  const fills = coloursOf(layers.map(({ name }) => name));
  const of = sweep.title ? `, ${sweep.title}` : "";
  const which = layers.length < sweep.layerCount ? `The ${layers.length} costliest of ${whole(sweep.layerCount)} layers` : "Layers";
  const hint = layers.some(({ ms }) => ms.includes(null)) ? "A layer has no point where it is fused into another, or absent." : "";
  return el("div", { class: "columns" },
    el("div", null, el("h3", null, sweep.whole + of), curves(sweep.whole, xAxis, modelAxis, [[sweep.whole, model, modelText]], format)),
    el("div", null, el("h3", null, which + of),
      curves("Layers", xAxis, layerAxis, series, duration, hint, fills), legend(layers.map(({ name }, i) => [name, fills[i]]))));
}

function sweepSection(run) {
  if (!run.sweeps.length) return null;
  const measures = run.sweeps.some((sweep) => sweep.alone) ? ["As in the table", "Alone"] : [""];
  const [choice, box] = menuAndBox("sweeps", "Layers' times", measures, (at) => run.sweeps.map((sweep) => sweepCharts(sweep, at === 1)));
  return section("sweeps", "Sweeps", choice, box);
}

function pairedBars(sides, bars, all = bars.length) {
  const longest = largest(bars.flatMap(([, times]) => times));
  const bar = (ms, side) => el("div", null,
    ms != null && el("i", { style: `width:calc((100% - 6.5em) * ${ms / longest || 0});background:${colour(side)}` }),
    `${sides[side]} ${ms == null ? "-" : duration(ms)}`);
  return [
    el("div", { class: "pairs" }, bars.map(([name, times]) => [el("span", null, breakable(name)), el("div", null, times.map(bar))])),
    all > bars.length && el("p", { class: "soft" }, `These are the ${bars.length} longest of ${whole(all)} rows.`),
  ];
}
