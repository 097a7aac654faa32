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
  const box = el("div", { class: "plot" });
  const caption = readout(hint);
  let drawnWidth = 0;
  box.redraw = () => {
    if (!box.clientWidth || box.clientWidth === drawnWidth) return;
    drawnWidth = box.clientWidth;
    refill(box, drawChart(name, drawnWidth, xAxis, yAxis, draw, caption));
  };
  new ResizeObserver(() => requestAnimationFrame(box.redraw)).observe(box);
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
  let pointed = -1;

  function pointTo(index) {
    if (!points.length) return;
    pointed = Math.max(0, Math.min(index, points.length - 1));
    populate(ring, { cx: points[pointed].x, cy: points[pointed].y, visibility: "visible" }, []);
    caption.textContent = points[pointed].text;
  }

  function pointAt(event) {
    const corner = event.currentTarget.getBoundingClientRect();
    const distances = points.map((p) => Math.hypot(p.x - event.clientX + corner.x, p.y - event.clientY + corner.y));
    pointTo(distances.indexOf(smallest(distances)));
  }

  function keydown(event) {
    const next = { ArrowRight: pointed + 1, ArrowLeft: pointed - 1, Home: 0, End: points.length }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    pointTo(next);
  }

  const label = `${name}. The left and right arrow keys read its points.`;
  return shape(
    "svg",
    { width, height: 270, viewBox: `0 0 ${width} 270`, role: "application", "aria-label": label, tabindex: 0, pointermove: pointAt, pointerdown: pointAt, keydown },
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

const ruler = document.createElement("canvas").getContext("2d");
const LABEL_HEIGHT = 14;
// A label that is closer to a dot than this would pass for that dot's.
const DOT_MARGIN = 9;
const MOST_PLACES = 60;
const LONGEST_LEADER = 50;

function pointsAlong([[x1, y1], [x2, y2]]) {
  const steps = Math.ceil(Math.hypot(x2 - x1, y2 - y1) / 4) || 1;
  return Array.from({ length: steps + 1 }, (_, i) => ({ x: x1 + ((x2 - x1) * i) / steps, y: y1 + ((y2 - y1) * i) / steps, r: 1 }));
}

// Each label, [point, text, short text], goes to the nearest place that is clear of the dots, the lines
// and the other labels. A line joins it to its dot. Without such a place nearby, it is the short text.
function placeLabels(wanted, dots, lines, area) {
  ruler.font = `12px ${getComputedStyle(document.body).fontFamily}`;
  const obstacles = [...dots.map((dot) => ({ ...dot, r: dot.r + DOT_MARGIN })), ...lines.flatMap(pointsAlong)];
  const boxes = [];
  const covers = (box, { x, y, r }) => x + r > box.left && x - r < box.right && y + r > box.top && y - r < box.bottom;
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

  function place(point, text, reach) {
    const width = ruler.measureText(text).width + 6;
    const places = [];
    for (let top = area.top - 10; top + LABEL_HEIGHT + 2 <= area.bottom; top += 4) {
      for (let left = area.left; left + width <= area.right + 20; left += 6) {
        const box = { left, top, right: left + width, bottom: top + LABEL_HEIGHT + 2 };
        const end = [Math.max(left, Math.min(point.x, box.right)), Math.max(top, Math.min(point.y, box.bottom))];
        places.push({ box, end, distance: Math.hypot(end[0] - point.x, end[1] - point.y) });
      }
    }
    const leader = (end) => pointsAlong([[point.x, point.y], end]);
    const isFree = ({ box, end }) => !boxes.some((other) => meet(box, other) || leader(end).some((each) => covers(other, each))) &&
      !obstacles.some((each) => covers(box, each));
    const near = [];
    for (const each of places.sort((a, b) => a.distance - b.distance)) {
      if (near.length === MOST_PLACES || each.distance > reach) break;
      if (isFree(each)) near.push(each);
    }
    // A longer line is better than one through other dots.
    const crossings = ({ end }) => leader(end).filter((step) => dots.some((dot) => dot !== point && Math.hypot(dot.x - step.x, dot.y - step.y) < dot.r)).length;
    const costs = near.map((each) => each.distance + 12 * crossings(each));
    const free = near[costs.indexOf(smallest(costs))];
    if (!free) return null;
    boxes.push(free.box);
    obstacles.push(...leader(free.end));
    return [
      point.r > 0 && curve([[point.x, point.y], free.end], "var(--text)", { "stroke-width": 0.7 }),
      shape("text", { class: "strong", x: free.box.left + 3, y: free.box.top + 12 }, text),
    ];
  }

  return wanted.map(([point, text, short]) => place(point, text, LONGEST_LEADER) ?? place(point, short, Infinity));
}
