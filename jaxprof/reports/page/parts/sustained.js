// A sustained run: its figures, and its curves over time.

const withUnit = (unit) => (value) => `${Number(value.toFixed(1))} ${unit}`;
const clockTime = (s) => `${Math.floor(Math.round(s) / 60)}:${String(Math.round(s) % 60).padStart(2, "0")}`;

// Each chart's title, its format, and the fields of its curves.
const SUSTAINED_CHARTS = [
  ["Latency", duration, ["median_ms", "max_ms"]],
  ["Missed deadlines", (n) => (Number.isInteger(n) ? count(n) : ""), ["missed"]],
  ["Clock", (mhz) => `${Number((mhz / 1000).toFixed(3))} GHz`, ["clock_mhz"]],
  ["Temperature", withUnit("°C"), ["temperature_c"]],
  ["Power", withUnit("W"), ["watts"]],
  ["Memory", byteCount, ["memory_bytes"]],
];

// The first and last index of each unbroken run of items that pass the test.
function runsOf(items, test) {
  const runs = [];
  items.forEach((item, i) => {
    if (!test(item)) return;
    if (runs.at(-1)?.[1] === i - 1) runs.at(-1)[1] = i;
    else runs.push([i, i]);
  });
  return runs;
}

function sustainedChart(run, [title, format, fields]) {
  const series = fields.map((field) => run.curves[field]).filter(Boolean);
  if (!series.length) return null;
  const known = series.flatMap(([, values]) => values.filter((value) => value != null));
  const endS = run.spans.at(-1)[1];
  const [unitS, unit] = endS > 3 * 3600 ? [3600, "Hours"] : endS > 180 ? [60, "Minutes"] : [1, "Seconds"];
  // The last call ends a little after the run's time, which should not add a tick.
  const xAxis = linearAxis(0, (0.995 * endS) / unitS, (x) => String(Number(x.toPrecision(6))), unit, 6);
  // A deadline far above the calls would flatten them.
  const deadline = title === "Latency" && run.deadlineMs < 3 * largest(known) ? run.deadlineMs : null;
  const yAxis = linearAxis(Math.min(0, smallest(known)), Math.max(largest(known), deadline ?? 0), format, series.length > 1 ? title : series[0][0]);
  const moment = (s) => (endS > 180 ? clockTime(s) : `${s.toFixed(1)} s`);

  function draw(x, y, area) {
    const middle = (i) => (run.spans[i][0] + run.spans[i][1]) / 2;
    const shaded = runsOf(run.throttled, Boolean).map(([first, last]) => {
      const [left, right] = [x(run.spans[first][0] / unitS), x(run.spans[last][1] / unitS)];
      return shape("rect", { class: "throttled", x: left, y: area.top, width: right - left, height: area.bottom - area.top, fill: colour(4), "fill-opacity": 0.12 });
    });
    const pointsOf = series.map(([name, values]) => values.map((value, i) => value == null ? null : {
      x: x(middle(i) / unitS),
      y: y(value),
      text: `${name} at ${moment(middle(i))}: ${format(value)}${run.throttled[i] ? ", throttled" : ""}`,
    }));
    // A line breaks where there is no reading.
    const lines = pointsOf.map((points, index) => runsOf(points, Boolean).map(([first, last]) => first === last
      ? shape("circle", { cx: points[first].x, cy: points[first].y, r: 2, fill: colour(index) })
      : curve(points.slice(first, last + 1).map((p) => [p.x, p.y]), colour(index), { "stroke-width": 1.5 })));
    const limit = deadline && [
      curve([[area.left, y(deadline)], [area.right, y(deadline)]], "var(--soft)", { "stroke-width": 1, "stroke-dasharray": "4 4" }),
      callout(area.left, y(deadline) - 5, "deadline", area),
    ];
    return { marks: [shaded, limit, lines.reverse()], points: pointsOf.flat().filter(Boolean) };
  }

  return el("div", null, plot(`${title} over time`, xAxis, yAxis, draw));
}

function sustainedSection({ sustained: run }) {
  if (!run) return null;
  const keys = [["median call", colour(0)], ["longest call", colour(1)]];
  if (run.throttled.includes(true)) keys.push(["throttled", `color-mix(in srgb, ${colour(4)} 25%, transparent)`]);
  const { layers } = run;
  return section("sustained", "Sustained run", el("span", { class: "soft" }, run.header),
    definitions(run.totals),
    run.spans.length > 0 && [legend(keys), el("div", { class: "columns" }, SUSTAINED_CHARTS.map((chart) => sustainedChart(run, chart)))],
    paragraphs(run.notes, "notes"),
    layers && [el("h3", null, layers.lead), sheetTable(layers, "Layer"), definitions(layers.totals), paragraphs(layers.notes, "notes")]);
}
