// What the tables share. Searching and sorting see every row, but only a page of them is drawn.

// A phone has no box to scroll in, since it would not show that there is more.
const pageRows = () => (PHONE.matches ? 25 : 75);
const SHORT_TABLE = 25;
const LONG_CELL = 32;

// A column is {title, look, rank, isKey, isNumeric, sort}, where `sort` is called on a click.
// More rows are drawn when the reader nears the end, or asks for them.
function pagedTable(label, key, columns) {
  const heads = columns.map(({ title, look, sort }) =>
    el("th", { class: look, scope: "col" }, sort ? el("button", { class: "plain", click: sort }, title) : title));
  const body = el("tbody");
  const more = control("Show more rows", () => addPage());
  const scroll = () => !more.hidden && box.scrollTop + 2 * box.clientHeight > box.scrollHeight && addPage();
  const box = el("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label, scroll },
    el("table", null, el("thead", null, el("tr", null, heads)), body), more);
  const [missing, paper] = [el("span"), el("div", { class: "paper" })];
  const showsAll = () => chosen.has(`${key}columns`);
  const widen = control("Show all columns", () => {
    choose({ [`${key}columns`]: !showsAll() && "all" });
    box.fit();
  });
  const note = el("p", { class: "soft left-out-note", hidden: "" }, missing, widen);
  let items = [];
  let rowOf;

  function drawRow(item) {
    const row = rowOf(item);
    columns.forEach(({ title }, at) => {
      row.children[at].dataset.title = title;
      row.children[at].classList.toggle("blank", ["", "-"].includes(row.children[at].textContent) && !row.children[at].querySelector("svg"));
    });
    return row;
  }

  function leaveOut(left) {
    for (const row of box.querySelectorAll("tr")) {
      for (const at of columns.keys()) row.children[at].hidden = left.includes(at);
    }
  }

  function addPage(size = pageRows()) {
    populate(body, null, items.slice(body.children.length, body.children.length + size).map(drawRow));
    more.textContent = `Show more rows (${whole(items.length - body.children.length)} left)`;
    more.hidden = body.children.length >= items.length;
    box.fit();
  }

  function show(all, draw, order, keepsPlace) {
    const [size, top] = keepsPlace ? [Math.max(body.children.length, pageRows()), box.scrollTop] : [pageRows(), 0];
    [items, rowOf] = [all, draw];
    for (const head of heads) head.removeAttribute("aria-sort");
    heads[order?.at]?.setAttribute("aria-sort", order.rises ? "ascending" : "descending");
    box.classList.toggle("short", items.length <= SHORT_TABLE);
    body.replaceChildren();
    addPage(size);
    box.scrollTop = top;
  }

  box.fit = () => {
    const top = box.scrollTop;
    const left = fitColumns(box, columns, leaveOut, showsAll());
    box.scrollTop = top;
    note.hidden = !left.length;
    missing.textContent = showsAll() ? "" : `No room for ${left.map((at) => columns[at].title).join(", ")}. `;
    widen.setAttribute("aria-pressed", showsAll());
  };
  box.print = (isPrinting) => (isPrinting ? printTable(paper, columns, items.map(rowOf)) : paper.replaceChildren());
  return { parts: [box, note, paper], body, show };
}

const collator = new Intl.Collator("en", { numeric: true });
const breakable = (name) => name.split(/(?<=\/)/).map((part) => [part, el("wbr")]);
const whole = (n) => n.toLocaleString("en");
const rowCount = (shown, all) => `${whole(shown)} of ${whole(all)} rows`;
const slug = (text) => text.replace(/[^\p{L}\p{N}_.]+/gu, "-").replace(/^[-.]+|-+$/g, "");

// What is unknown comes last, in either direction.
function inOrder(x, y, rises) {
  if (x == null || y == null) return (x == null) - (y == null);
  return (rises ? 1 : -1) * (typeof x === "string" ? collator.compare(x, y) : x - y);
}

// The file's name is made of `names`, each cut short so that the last ones still fit.
function download(names, lines) {
  const text = lines.map((line) => `${line}\n`).join("");
  // With a byte-order mark, Excel reads the file as UTF-8.
  const mark = /\P{ASCII}/u.test(text) ? "\ufeff" : "";
  const href = URL.createObjectURL(new Blob([mark, text], { type: "text/csv" }));
  el("a", { href, download: `${names.filter(Boolean).map((name) => slug(name).slice(0, 70)).join("-")}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

const UNIT_SIZES = { "µs": 1e-6, "µJ": 1e-6, ms: 1e-3, mJ: 1e-3, k: 1e3, M: 1e6, G: 1e9, T: 1e12, "%": 0.01 };

function numberIn(text) {
  const match = /^([-+]?[\d,.]+(?:e[-+]?\d+)?) ?(µs|µJ|ms|mJ|[kMGT%])?/.exec(text);
  return match && Number(match[1].replaceAll(",", "")) * (UNIT_SIZES[match[2]] ?? 1);
}

// A table whose cells are text already. A table that has its CSV can be searched and downloaded.
// `name` sets its search and its order apart from other tables' in the address.
function sheetTable({ columns: given, csvHead, csvLines }, name, fileNames = [name]) {
  const key = `${slug(name).toLowerCase()}.`;
  const main = given.findIndex(([, isNumeric, , { isKey, wraps }]) => !isNumeric && (isKey || wraps));
  const columns = given.map(([title, isNumeric, cells, { rank, isKey, wraps, hosts }], at) => {
    const look = [isNumeric ? "number" : wraps || at === main || cells.some((text) => text.length > LONG_CELL) ? "name" : "words", at === main && "key"].filter(Boolean).join(" ");
    return { title, isNumeric, cells, hosts, look, rank, isKey: isKey || at === main, sort: () => sortBy(at) };
  });
  // Without a CSV, a table is short, and a phone has room for all of it in blocks.
  const table = pagedTable(name, key, columns.map((column) => ({ ...column, rank: csvHead && column.rank })));
  const status = el("span", { class: "soft", "aria-live": "polite" });
  const order = () => chosenOrder(`${key}sort`, columns.map((column) => column.title));
  const cellsOf = (title) => columns.find((column) => column.title === title)?.cells ?? [];
  const entries = columns[0].cells.map((_, i) => searchEntry(
    columns[main]?.cells[i] ?? "", cellsOf("Pass")[i] === "-" ? "" : (cellsOf("Pass")[i] ?? "forward"), cellsOf("Kind")[i],
    columns.filter((column) => !column.isNumeric).map((column) => column.cells[i])));
  let shown;

  function sortBy(at) {
    chooseOrder(`${key}sort`, columns[at].title, order()?.at === at ? !order().rises : !columns[at].isNumeric);
    update();
  }

  function cell({ title, look, cells, hosts }, i) {
    const verdict = /verdict$/i.test(title) && ["slower", "faster"].includes(cells[i]) ? ` ${cells[i]}` : "";
    // Only a phone shows the name, since there the row of that number is hard to find.
    const host = hosts?.[i] && el("span", { class: "host" }, ` ${hosts[i]}`);
    return el("td", { class: look + verdict, title: hosts?.[i] }, breakable(cells[i]), host);
  }

  function update() {
    shown = search(entries, csvHead && chosen.get(`${key}search`));
    if (order()) {
      const { at, rises } = order();
      const values = columns[at].isNumeric ? columns[at].cells.map(numberIn) : columns[at].cells;
      shown.sort((a, b) => inOrder(values[a], values[b], rises));
    }
    table.show(shown, (i) => el("tr", null, columns.map((column) => cell(column, i))), order());
    status.textContent = rowCount(shown.length, entries.length);
  }

  update();
  const save = control("Download this table", () => download(fileNames, [csvHead, ...shown.flatMap((i) => csvLines[i])]));
  return [csvHead && el("div", { class: "bar" }, status, searchBox(`${key}search`, "Search this table", "Search", update), save), table.parts];
}
