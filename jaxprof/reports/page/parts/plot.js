// Axes, and a chart that fits its box and whose points can be read by pointer or by arrow keys.

function linearAxis(low, high, format, title, most = 5) {
  const rough = (high - low || 1) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  const ticks = Array.from({ length: Math.max(Math.ceil(high / step) - first, 1) + 1 }, (_, i) => (first + i) * step);
  return { ticks, title, format: trimmed(format), place: (x) => (x - ticks[0]) / (ticks.at(-1) - ticks[0]) };
}

function logAxis(low, high, format, title) {
  const first = Math.floor(Math.log10(low));
  const last = Math.max(Math.ceil(Math.log10(high)), first + 1);
  const ticks = Array.from({ length: last - first + 1 }, (_, i) => 10 ** (first + i));
  return { ticks, title, format: trimmed(format), place: (x) => (Math.log10(x) - first) / (last - first) };
}

function stepAxis(names, title) {
  return { ticks: names.map((_, i) => i), title, format: (i) => names[i], place: (i) => (i + 0.3) / (names.length - 0.4) };
}

// `draw` gets functions from values to pixels. It returns marks, and points of {x, y, text}.
function plot(name, xAxis, yAxis, draw, hint = "") {
  const box = el("div");
  const caption = readout(hint);
  let drawnWidth = 0;
  new ResizeObserver(() => {
    if (!box.clientWidth || box.clientWidth === drawnWidth) return;
    drawnWidth = box.clientWidth;
    requestAnimationFrame(() => refill(box, drawChart(name, drawnWidth, xAxis, yAxis, draw, caption)));
  }).observe(box);
  box.style.height = "270px";
  return el("div", null, box, caption);
}

function drawChart(name, width, xAxis, yAxis, draw, caption) {
  const [left, right, top, bottom] = [56, width - 22, 28, 228];
  const x = (value) => left + xAxis.place(value) * (right - left);
  const y = (value) => bottom - yAxis.place(value) * (bottom - top);
  const every = Math.ceil((xAxis.ticks.length * 8 * largest(xAxis.ticks.map((t) => xAxis.format(t).length + 1))) / (right - left + 60));
  const { marks, points } = draw(x, y, { left, right, top, bottom });
  const ring = shape("circle", { r: 7, fill: "none", stroke: "var(--text)", "stroke-width": 2, visibility: "hidden" });
  let chosen = -1;

  function choose(index) {
    if (!points.length) return;
    chosen = Math.max(0, Math.min(index, points.length - 1));
    populate(ring, { cx: points[chosen].x, cy: points[chosen].y, visibility: "visible" }, []);
    caption.textContent = points[chosen].text;
  }

  function pointAt(event) {
    const corner = event.currentTarget.getBoundingClientRect();
    const distances = points.map((p) => Math.hypot(p.x - event.clientX + corner.x, p.y - event.clientY + corner.y));
    choose(distances.indexOf(smallest(distances)));
  }

  function keydown(event) {
    const next = { ArrowRight: chosen + 1, ArrowLeft: chosen - 1, Home: 0, End: points.length }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    choose(next);
  }

  const label = `${name}. The left and right arrow keys read its points.`;
  return shape(
    "svg",
    { width, height: 270, role: "application", "aria-label": label, tabindex: 0, pointermove: pointAt, pointerdown: pointAt, keydown },
    yAxis.ticks.map((tick) => [
      shape("line", { x1: left, x2: right, y1: y(tick), y2: y(tick), stroke: "var(--line)" }),
      shape("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, yAxis.format(tick)),
    ]),
    xAxis.ticks.map((tick, i) => i % every === 0 && shape("text", { x: x(tick), y: bottom + 18, "text-anchor": "middle" }, xAxis.format(tick))),
    shape("text", { x: (left + right) / 2, y: bottom + 38, "text-anchor": "middle" }, xAxis.title),
    shape("text", { x: 0, y: 14 }, yAxis.title),
    marks,
    ring,
  );
}

const pathOf = (pairs) => `M${pairs.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L")}`;
const curve = (pairs, stroke, attributes) =>
  shape("path", { d: pathOf(pairs), fill: "none", stroke, "stroke-width": 2, "stroke-linejoin": "round", ...attributes });

// A label that stays inside the chart.
function callout(px, py, text, area) {
  const isRight = px > (area.left + area.right) / 2;
  const short = text.length > 34 ? `…${text.slice(-33)}` : text;
  return shape("text", { class: "strong", x: px + (isRight ? -8 : 8), y: py, "text-anchor": isRight ? "end" : "start" }, short);
}
