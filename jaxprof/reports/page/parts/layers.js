// The table of layers. Searching and sorting see every row, but only a page of them is drawn.

const PAGE_ROWS = 200;

// Draws more rows when the reader nears the end, or asks for them.
function pagedTable(label, head) {
  const body = el("tbody");
  const more = control("Show more rows", () => addPage());
  const scroll = () => box.scrollTop + 2 * box.clientHeight > box.scrollHeight && addPage();
  const box = el("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label, scroll },
    el("table", null, el("thead", null, el("tr", null, head)), body), more);
  let items = [];
  let rowOf;

  function addPage(size = PAGE_ROWS) {
    filled(body, null, items.slice(body.children.length, body.children.length + size).map(rowOf));
    more.hidden = body.children.length >= items.length;
  }

  function show(all, draw, keepsPlace) {
    const [size, top] = keepsPlace ? [Math.max(body.children.length, PAGE_ROWS), box.scrollTop] : [PAGE_ROWS, 0];
    [items, rowOf] = [all, draw];
    body.replaceChildren();
    addPage(size);
    box.scrollTop = top;
  }

  return { box, body, show };
}

function sparkline({ bins }) {
  const most = largest(bins);
  const d = bins.map((n, i) => (n ? `M${3 * i + 1} 16v-${(2 + (14 * n) / most).toFixed(1)}` : "")).join("");
  return shape("svg", { width: 3 * bins.length, height: 16, "aria-hidden": true }, shape("path", { d, stroke: "var(--soft)", "stroke-width": 2 }));
}

function columnsOf(found) {
  const longest = largest(found.rows.map((row) => row.ms ?? 0));
  const known = (key, format) => (row) => (row[key] != null ? format(row[key]) : row.fused || row.family === "overhead" || row.children ? "-" : "?");
  const marked = (key, format, mark) => (row) => [known(key, format)(row), el("span", { class: "mark" }, row[key] != null && row[mark])];

  function share(row) {
    if (row.ms == null) return row.fused ? el("span", { class: "soft" }, `→ ${row.fused}`) : "?";
    const fill = row.children ? "var(--soft)" : colour(familyOf(row));
    const meter = el("i", { style: `width:${Math.min(100, (100 * row.ms) / longest || 0)}%;background:${fill}` });
    return [found.rowsMs ? percent(row.ms / found.rowsMs) : "?", el("span", { class: "meter" }, meter)];
  }

  return [
    { key: "index", title: "#", look: "number minor", cell: (row) => String(row.index), rises: true },
    { key: "name", title: "Layer", look: "name", rises: true },
    { key: "backward", title: "Pass", look: "minor", cell: (row) => (row.backward ? "backward" : row.family === "overhead" ? "-" : "forward") },
    { key: "kind", title: "Kind", look: "minor", cell: (row) => row.kind ?? (row.children ? "" : "?"), rises: true },
    { key: "shape", title: "Output", look: "minor", cell: (row) => row.shape ?? "", rises: true },
    { key: "calls", title: "Calls", look: "number minor", cell: (row) => String(row.calls ?? "-") },
    { key: "params", title: "Params", look: "number minor", cell: known("params", count) },
    { key: "flops", title: "FLOPs", look: "number minor", cell: (row) => (row.flops != null ? count(row.flops) : row.family === "overhead" ? "-" : "?") },
    { key: "ms", title: found.time, look: "number", cell: marked("ms", duration, "mark") },
    { key: "perCall", title: "Per call", look: "number minor", cell: (row) => (row.perCall != null ? marked("perCall", duration, "mark")(row) : "-") },
    { key: "alone", title: "Alone", look: "number minor", cell: marked("alone", duration, "aloneMark") },
    { key: "ownError", title: "Own error", look: "number minor", cell: (row) => (row.ownError != null ? errorSize(row.ownError) : "-") },
    { key: "error", title: "Error", look: "number minor", cell: known("error", errorSize) },
    { key: "mj", title: "Energy", look: "number minor", cell: marked("mj", energy, "mjMark") },
    { key: "ms", title: "Share", look: "number share", cell: share },
    found.rows.some((row) => row.spread?.bins) && { title: "Samples", look: "minor", cell: (row) => row.spread?.bins && sparkline(row.spread) },
  ].filter((column) => column && (!column.key || found.rows.some((row) => row[column.key] != null)));
}

function download(run) {
  // With the mark, Excel reads it as UTF-8.
  const mark = /[^\x00-\x7f]/.test(run.csv) ? "\ufeff" : "";
  const href = URL.createObjectURL(new Blob([mark, run.csv], { type: "text/csv" }));
  el("a", { href, download: `${(run.id ?? run.title).replace(/[^\w.-]+/g, "-")}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

function layersSection(run, found) {
  const columns = columnsOf(found);
  const state = { words: [], column: columns[0], rises: true, isFolded: false, open: new Set() };
  const collator = new Intl.Collator("en", { numeric: true });
  const heads = columns.map((column) => el("th", { class: column.look, scope: "col" },
    column.key ? el("button", { class: "plain", click: () => sortBy(column) }, column.title) : column.title));
  const table = pagedTable("Layers", heads);
  const status = el("span", { class: "soft", role: "status" });

  function sortBy(column) {
    state.rises = state.column === column ? !state.rises : Boolean(column.rises);
    state.column = column;
    update();
  }

  function order(a, b) {
    const [x, y] = [a, b].map((row) => (state.column.key === "backward" ? Boolean(row.backward) : row[state.column.key]));
    if (x == null || y == null) return (x == null) - (y == null);
    return (state.rises ? 1 : -1) * (typeof x === "string" ? collator.compare(x, y) : x - y);
  }

  function branches(node, depth) {
    return node.children.toSorted(order).flatMap((child) => [[child, depth], ...(state.open.has(child) ? branches(child, depth + 1) : [])]);
  }

  function toggle(node, at) {
    if (!state.open.delete(node)) state.open.add(node);
    update(true);
    table.body.children[at].querySelector("button").focus({ preventScroll: true });
  }

  function rowOf([row, depth]) {
    const name = depth == null ? row.name : row.short;
    const title = row.children
      ? el("button", { class: "plain", "aria-expanded": state.open.has(row), click: (event) => toggle(row, event.target.closest("tr").sectionRowIndex) }, name)
      : name;
    const pass = row.backward && el("span", { class: "soft pass" }, " backward");
    const indent = depth == null ? null : `padding-left:${0.5 + 1.1 * (depth + !row.children)}em`;
    return el("tr", { class: row.children && "module" }, columns.map((column) =>
      el("td", { class: column.look, style: column.cell ? null : indent }, column.cell ? column.cell(row) : [title, pass])));
  }

  function update(keepsPlace) {
    const matching = found.rows.filter((row) => state.words.every((word) => row.text.includes(word)));
    const isTree = state.isFolded && !state.words.length;
    table.show(isTree ? branches(found.tree, 0) : matching.sort(order).map((row) => [row]), rowOf, keepsPlace);
    const time = matching.reduce((sum, row) => sum + (row.ms ?? 0), 0);
    const part = state.words.length && time && found.rowsMs ? `: ${duration(time)}, ${percent(time / found.rowsMs)}` : "";
    status.textContent = `${matching.length.toLocaleString("en")} of ${found.rows.length.toLocaleString("en")} rows${part}`;
    heads.forEach((head, i) => {
      if (columns[i] === state.column) head.setAttribute("aria-sort", state.rises ? "ascending" : "descending");
      else head.removeAttribute("aria-sort");
    });
  }

  function input(event) {
    state.words = event.target.value.toLowerCase().split(/\s+/).filter(Boolean);
    update();
  }

  function fold(event) {
    event.target.setAttribute("aria-pressed", (state.isFolded = !state.isFolded));
    update();
  }

  update();
  const controls = [
    status,
    el("input", { class: "control", type: "search", placeholder: "Search ( / )", "aria-label": "Search layers", input }),
    found.tree.children.some((node) => node.children) && control("Fold by module", fold, { "aria-pressed": false }),
    control("Download CSV", () => download(run)),
  ];
  return section("layers", "Layers", controls, table.box, definitions(found.totals), paragraphs(found.notes, "notes"));
}

// A table whose cells are text already.
function sheetTable(columns, name = "Side by side") {
  const look = ([title, isNumeric]) => (isNumeric ? "number" : ["Layer", "With", "Cause"].includes(title) ? "name" : "");
  const table = pagedTable(name, columns.map((column) => el("th", { class: look(column), scope: "col" }, column[0])));
  const verdict = ([title], text) => (/verdict$/i.test(title) && ["slower", "faster"].includes(text) ? text : "");
  table.show(columns[0][2].map((_, i) => i), (i) =>
    el("tr", null, columns.map((column) => el("td", { class: look(column) || verdict(column, column[2][i]) }, column[2][i]))));
  return table.box;
}
