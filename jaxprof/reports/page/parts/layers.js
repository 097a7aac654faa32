// The table of layers. Its search, its order and its open modules hold for every case.

function sparkline({ bins }) {
  const most = largest(bins);
  const d = bins.map((n, i) => (n ? `M${3 * i + 1} 16v-${(2 + (14 * n) / most).toFixed(1)}` : "")).join("");
  return shape("svg", { width: 3 * bins.length, height: 16, viewBox: `0 0 ${3 * bins.length} 16`, "aria-hidden": true }, shape("path", { d, stroke: "var(--soft)", "stroke-width": 2 }));
}

const fileOf = (source) => source?.split(/[\\/]/).at(-1);

// A column with a rank may be left out for want of room. `longest` gives the time of a full bar.
function columnsOf(found, longest) {
  const known = (key, format) => (row) => (row[key] != null ? format(row[key], row) : row.fused || row.family === "overhead" || row.children ? "-" : "?");
  const ifKnown = (key, format) => (row) => (row[key] != null ? format(row[key]) : "-");
  const marked = (key, format, mark) => (row) => [known(key, format)(row), el("span", { class: "mark" }, row[key] != null && row[mark])];
  // A noisy time shows one digit fewer.
  const time = (key, mark) => marked(key, (ms, row) => scaled(1000 * ms, TIME_UNITS, row[mark] === "~" ? 2 : 3), mark);
  const orDash = (key, cell) => (row) => (row[key] != null ? cell(row) : "-");

  function share(row) {
    const host = row.fused && el("span", { class: "soft fused" }, "→\u00a0", breakable(row.fused));
    if (row.ms == null) return host || "?";
    const fill = row.children ? "var(--soft)" : colour(familyOf(row));
    // The gaps and the call can dwarf every layer, so they have no bar.
    const meter = !row.isWaiting && el("i", { style: `width:${(100 * row.ms) / longest() || 0}%;background:${fill}` });
    return [found.rowsMs ? percent(row.ms / found.rowsMs) : "?", el("span", { class: "meter" }, meter), host];
  }

  return [
    { key: "index", title: "#", isNumeric: true, isKey: true, rank: 12, cell: (row) => String(row.index), rises: true },
    { key: "name", title: "Layer", look: "name key", isKey: true, rises: true },
    { key: "count", title: "Count", isNumeric: true, rank: 16, cell: (row) => String(row.count ?? "") },
    { key: "kind", title: "Kind", rank: 5, cell: (row) => row.kind ?? "?", rises: true },
    { key: "shape", title: "Output", rank: 3, cell: (row) => row.shape ?? "", rises: true },
    { key: "calls", title: "Calls", isNumeric: true, rank: 11, cell: ifKnown("calls", String) },
    { key: "params", title: "Params", isNumeric: true, rank: 4, cell: known("params", count) },
    { key: "flops", title: "FLOPs", isNumeric: true, rank: 8, cell: (row) => (row.flops != null ? count(row.flops) : row.leastFlops ? `at least ${count(row.leastFlops)}` : row.family === "overhead" ? "-" : "?") },
    { key: "atPeak", title: "At peak", isNumeric: true, rank: 6, cell: known("atPeak", byteCount) },
    { key: "ms", title: found.time, id: "time", isNumeric: true, cell: time("ms", "mark") },
    { key: "compute", title: "Compute", isNumeric: true, rank: 12.5, cell: orDash("compute", marked("compute", duration, "computeMark")) },
    { key: "comm", title: "Comm", isNumeric: true, rank: 13, cell: orDash("comm", marked("comm", duration, "commMark")) },
    { key: "exposed", title: "Exposed", isNumeric: true, rank: 18, cell: orDash("exposed", marked("exposed", duration, "commMark")) },
    { key: "sent", title: "Sent", isNumeric: true, rank: 9, cell: ifKnown("sent", byteCount) },
    { key: "perCall", title: "Per call", isNumeric: true, rank: 7, cell: orDash("perCall", marked("perCall", duration, "mark")) },
    { key: "alone", title: "Alone", isNumeric: true, rank: 10, cell: time("alone", "aloneMark") },
    { key: "ofPeak", title: "Of peak", isNumeric: true, rank: 14, cell: known("ofPeak", wholePercent), rises: true },
    found.peaks && { key: "bound", title: "Bound", rank: 2, cell: known("bound", String), rises: true },
    { key: "ownError", title: "Own error", isNumeric: true, rank: 15, cell: ifKnown("ownError", errorSize) },
    { key: "error", title: "Error", isNumeric: true, rank: 17, cell: known("error", errorSize) },
    { key: "mj", title: "Energy", isNumeric: true, rank: 15, cell: marked("mj", energy, "mjMark") },
    { key: "ms", title: "Share", look: "number share", isNumeric: true, cell: share },
    { key: "source", title: "Source", look: "source", rank: 7, cell: (row) => row.source && el("span", { title: row.source }, fileOf(row.source)), rises: true },
    found.rows.some((row) => row.spread?.bins) && { title: "Samples", rank: 1, cell: (row) => row.spread?.bins && sparkline(row.spread) },
  ].filter((column) => column && (!column.key || column.isKey || found.rows.some((row) => row[column.key] != null)))
    .map((column) => ({ id: column.title, look: column.isNumeric ? "number" : null, ...column }));
}

// The largest modules, or else layers, that hold nothing but these rows.
function modulesOf(node, rows) {
  if (node.positions.every((at) => rows.has(at))) return [node];
  return node.children?.flatMap((child) => modulesOf(child, rows)) ?? [];
}

function layersSection(run, found) {
  let longest;
  let shown;
  const columns = columnsOf(found, () => longest);
  const table = pagedTable("Layers", "", columns.map((column, at) => ({ ...column, sort: column.key && (() => sortBy(at)) })));
  const status = el("span", { class: "soft", role: "status" });
  const entries = found.rows.map((row) =>
    searchEntry(row.name, row.backward ? "backward" : row.family === "overhead" ? "" : "forward", row.kind, [fileOf(row.source)]));
  const hasModules = found.tree.children.some((node) => node.children);
  const isFolded = () => hasModules && chosen.has("fold");
  const isOpen = (node) => chosen.getAll("open").includes(labelOf(node));
  const order = () => chosenOrder("sort", columns.map((column) => column.key && column.id)) ?? { at: 0, rises: true };

  function sortBy(at) {
    chooseOrder("sort", columns[at].id, order().at === at ? !order().rises : Boolean(columns[at].rises));
    update();
  }

  function branches(nodes, depth) {
    const { at, rises } = order();
    const { key } = columns[at];
    const below = (node) => (node.children && isOpen(node) ? branches(node.children, depth + 1) : []);
    return nodes.toSorted((a, b) => inOrder(a[key], b[key], rises)).flatMap((node) => [[node, depth], ...below(node)]);
  }

  function toggle(node, at) {
    const others = chosen.getAll("open").filter((label) => label !== labelOf(node));
    choose({ open: isOpen(node) ? others : [...others, labelOf(node)] });
    update(true);
    table.body.children[at].querySelector("button").focus({ preventScroll: true });
  }

  function rowOf([row, depth]) {
    const name = breakable(depth ? row.short : row.name.replace(/^\/+(?=.)/, row.children ? "" : "$&"));
    const title = row.children
      ? el("button", { class: "plain", "aria-expanded": isOpen(row), click: (event) => toggle(row, event.target.closest("tr").sectionRowIndex) }, name)
      : name;
    const pass = row.backward && el("span", { class: "soft" }, " (backward)");
    const indent = isFolded() ? `padding-left:${0.5 + 1.1 * (depth + !row.children)}em` : null;
    return el("tr", { class: row.children && "module" }, columns.map((column) =>
      el("td", { class: column.look, style: column.cell ? null : indent }, column.cell ? column.cell(row) : [title, pass])));
  }

  function update(keepsPlace) {
    const positions = new Set(search(entries, chosen.get("search")));
    const matching = [...positions].map((at) => found.rows[at]);
    shown = branches(isFolded() ? found.tree.children.flatMap((node) => modulesOf(node, positions)) : matching, 0);
    longest = largest(shown.map(([row]) => (row.isWaiting ? 0 : (row.ms ?? 0))));
    table.show(shown, rowOf, order(), keepsPlace);
    const time = matching.reduce((sum, row) => sum + (row.ms ?? 0), 0);
    const isPart = matching.length < found.rows.length;
    const part = isPart && time && found.rowsMs ? `: ${duration(time)}, ${percent(time / found.rowsMs)}` : "";
    const folded = `${whole(shown.length)} ${shown.length === 1 ? "row" : "rows"}, folded from ${isPart ? `${whole(matching.length)} of ` : ""}${whole(found.rows.length)}`;
    status.textContent = (isFolded() ? folded : rowCount(matching.length, found.rows.length)) + part;
  }

  function downloadShown() {
    const [head, ...lines] = (run.shownCsv ?? run.csv).split("\n");
    const first = run.cases.slice(0, run.cases.indexOf(found)).reduce((sum, each) => sum + each.rows.length, 0);
    const names = [fileNameOf(run), run.cases.length > 1 && found.title, isFolded() ? "modules" : "layers", chosen.get("search")];
    download(names, [head, ...shown.map(([row]) => row.csv ?? lines[first + row.at])]);
  }

  function fold(event) {
    choose({ fold: !isFolded() && "modules" });
    event.target.setAttribute("aria-pressed", isFolded());
    update();
  }

  update();
  const controls = [
    status,
    searchBox("search", "Search layers", "Search ( / )", update),
    hasModules && control("Fold by module", fold, { "aria-pressed": isFolded() }),
    control("Download CSV", downloadShown, { title: "The rows that are shown" }),
    control("Download the whole run", () => download([fileNameOf(run)], run.csv.trimEnd().split("\n"))),
  ];
  return section("layers", "Layers", controls, table.parts, definitions(found.totals), paragraphs(found.notes, "notes"));
}

const fileNameOf = (run) => run.id ?? [run.letter, run.title].filter(Boolean).join("-");
