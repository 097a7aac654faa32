// Elements and numbers. Text only ever becomes a text node, so a layer's name cannot be markup.

function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child);
  }
  return element;
}

const el = (tag, attributes, ...children) => populate(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function refill(element, ...children) {
  element.replaceChildren();
  return populate(element, null, children);
}

function section(id, title, controls, ...children) {
  const heading = el("h2", { id: `${id}-title` }, title);
  const bar = el("div", { class: "bar" }, heading, controls);
  return el("section", { id, "aria-labelledby": heading.id }, bar, children);
}

const control = (text, click, attributes) => el("button", { class: "control", click, ...attributes }, text);
const paragraphs = (texts, kind) => (texts ?? []).map((text) => el("p", { class: kind }, text));
const definitions = (pairs) => el("dl", null, pairs.map(([name, text]) => [el("dt", null, name), el("dd", null, text)]));
const readout = (text) => el("p", { class: "readout", "aria-live": "polite" }, text);
const colour = (index) => `var(--c${index % 6})`;
const legend = (entries) =>
  el("div", { class: "legend" }, entries.map(([name, fill]) => el("span", null, el("i", { style: `background:${fill}` }), name)));

const FAMILY_NAMES = ["convolution", "dense", "pooling", "activation", "other layer", "overhead"];
const FAMILIES = { conv: 0, dense: 1, pool: 2, activation: 3, overhead: 5 };
const familyOf = (row) => FAMILIES[row.family] ?? 4;
const labelOf = (row) => row.label ?? row.name;

function familyLegend(rows) {
  const present = [...new Set(rows.map(familyOf))].sort();
  return present.length > 1 ? legend(present.map((index) => [FAMILY_NAMES[index], colour(index)])) : null;
}

function scaled(value, units, digits = 3) {
  let step = 0;
  for (value = Number(value.toPrecision(digits)); value >= 1000 && step < units.length - 1; step++) value /= 1000;
  const decimals = value ? Math.max(0, digits - 1 - Math.floor(Math.log10(value))) : 0;
  return value.toFixed(Math.min(decimals, 20)) + units[step];
}

const TIME_UNITS = [" µs", " ms", " s"];
const duration = (ms) => scaled(ms * 1000, TIME_UNITS);
const energy = (mj) => scaled(mj * 1000, [" µJ", " mJ", " J"]);
const count = (n) => (n < 1000 ? n.toFixed(0) : scaled(n, ["", "k", "M", "G", "T", "P"]));
const byteCount = (n) => (n < 1000 ? `${n.toFixed(0)} B` : scaled(n, [" B", " kB", " MB", " GB", " TB"]));
const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const wholePercent = (fraction) => `${(100 * fraction).toFixed(0)}%`;
const errorSize = (x) => (x >= 0.001 ? `${Number((100 * x).toPrecision(2))}%` : x ? x.toExponential(0) : "0");
const trimmed = (format) => (value) => format(value).replace(/\.0+(?!\d)|(?<=\.\d*[1-9])0+(?!\d)/, "");
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);

// Fills in a case's tree of modules. Each node gets the `positions` of the rows that it holds.
function treeOf({ rows, folded }) {
  function fill(given, prefix) {
    const children = given.children?.map((child) => fill(child, `${given.name}/`));
    const node = given.name == null ? { ...rows[given.at] } : { ...given, family: rows[given.at]?.family };
    const short = (node.name.startsWith(prefix) ? node.name.slice(prefix.length) : node.name).replace(/^\/+(?=.)/, "");
    return { ...node, short, children, positions: children?.flatMap((child) => child.positions) ?? [given.at] };
  }

  return { name: "All", children: folded.map((node) => fill(node, "")) };
}
