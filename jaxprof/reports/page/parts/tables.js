// What the tables share. Searching and sorting see every row, but only a page of them is drawn.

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
    populate(body, null, items.slice(body.children.length, body.children.length + size).map(rowOf));
    more.hidden = body.children.length >= items.length;
  }

  function show(all, draw, keepsPlace) {
    const [size, top] = keepsPlace ? [Math.max(body.children.length, PAGE_ROWS), box.scrollTop] : [PAGE_ROWS, 0];
    [items, rowOf] = [all, draw];
    body.replaceChildren();
    addPage(size);
    box.scrollTop = top;
  }

  box.drawAll = () => addPage(items.length);
  return { box, body, show };
}

addEventListener("beforeprint", () => {
  for (const box of document.querySelectorAll(".scroll")) box.drawAll();
});

const collator = new Intl.Collator("en", { numeric: true });
const wordsOf = (text) => text.toLowerCase().split(/\s+/).filter(Boolean);
const breakable = (name) => name.split(/(?<=\/)/).map((part) => [part, el("wbr")]);
const rowCount = (shown, all) => `${shown.toLocaleString("en")} of ${all.toLocaleString("en")} rows`;

// What is unknown comes last, in either direction.
function inOrder(x, y, rises) {
  if (x == null || y == null) return (x == null) - (y == null);
  return (rises ? 1 : -1) * (typeof x === "string" ? collator.compare(x, y) : x - y);
}

function showSort(heads, at, rises) {
  for (const head of heads) head.removeAttribute("aria-sort");
  heads[at]?.setAttribute("aria-sort", rises ? "ascending" : "descending");
}

function download(name, lines) {
  const text = lines.map((line) => `${line}\n`).join("");
  // With a byte-order mark, Excel reads the file as UTF-8.
  const mark = /\P{ASCII}/u.test(text) ? "\ufeff" : "";
  const href = URL.createObjectURL(new Blob([mark, text], { type: "text/csv" }));
  el("a", { href, download: `${name.replace(/[^\w.-]+/g, "-")}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

const UNIT_SIZES = { "µs": 1e-6, "µJ": 1e-6, ms: 1e-3, mJ: 1e-3, k: 1e3, M: 1e6, G: 1e9, T: 1e12, "%": 0.01 };

function numberIn(text) {
  const match = /^([-+]?[\d,.]+(?:e[-+]?\d+)?) ?(µs|µJ|ms|mJ|[kMGT%])?/.exec(text);
  return match && Number(match[1].replaceAll(",", "")) * (UNIT_SIZES[match[2]] ?? 1);
}

// A table whose cells are text already. A table that has its CSV can be searched and downloaded.
function sheetTable({ columns, csvHead, csvLines }, name = "Side by side") {
  const state = { words: [], at: null, rises: true };
  const look = ([title, isNumeric, , isMinor]) =>
    [isNumeric ? "number" : ["Layer", "With", "Cause"].includes(title) ? "name" : "words", isMinor && csvHead && "minor", title === "Layer" && "key"].filter(Boolean).join(" ");
  const verdict = ([title], text) => (/verdict$/i.test(title) && ["slower", "faster"].includes(text) ? ` ${text}` : "");
  const heads = columns.map((column, at) =>
    el("th", { class: look(column), scope: "col" }, el("button", { class: "plain", click: () => sortBy(at) }, column[0])));
  const table = pagedTable(name, heads);
  const status = el("span", { class: "soft", "aria-live": "polite" });
  const texts = columns[0][2].map((_, i) => columns.filter(([, isNumeric]) => !isNumeric).map((column) => column[2][i]).join(" ").toLowerCase());
  let shown;

  function sortBy(at) {
    state.rises = state.at === at ? !state.rises : !columns[at][1];
    state.at = at;
    update();
  }

  function update() {
    shown = [...texts.keys()].filter((i) => state.words.every((word) => texts[i].includes(word)));
    if (state.at != null) {
      const [, isNumeric, cells] = columns[state.at];
      const values = isNumeric ? cells.map(numberIn) : cells;
      shown.sort((a, b) => inOrder(values[a], values[b], state.rises));
    }
    table.show(shown, (i) => el("tr", null, columns.map((column) => el("td", { class: look(column) + verdict(column, column[2][i]) }, breakable(column[2][i])))));
    status.textContent = rowCount(shown.length, texts.length);
    showSort(heads, state.at, state.rises);
  }

  function input(event) {
    state.words = wordsOf(event.target.value);
    update();
  }

  update();
  const search = el("input", { class: "control", type: "search", placeholder: "Search", "aria-label": "Search this table", input });
  const save = control("Download this table", () => download(name, [csvHead, ...shown.flatMap((i) => csvLines[i])]));
  return [csvHead && el("div", { class: "bar" }, status, search, save), table.box];
}
