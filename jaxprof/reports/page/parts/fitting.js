// Fits each table to the screen and to paper. Nothing is left out without saying so.

const PHONE = matchMedia("(max-width: 760px)");
// A4 between the margins of `@page`, less a little for a browser's own. Letter is wider.
const PAPER_PIXELS = 680;
const [PRINT_FONT, SMALLEST_PRINT_FONT] = [11, 8];

const overflow = (box) => box.querySelector("table").offsetWidth - box.clientWidth;

// Leaves out ranked columns, lowest first, as a terminal does. If that is not enough on a phone,
// each row becomes a block of its own, with a title before each figure. Returns what was left out.
function fitColumns(box, columns, leaveOut, showsAll) {
  box.classList.remove("stacked");
  leaveOut([]);
  if (!box.clientWidth || overflow(box) <= 0) return [];
  const heads = [...box.querySelectorAll("th")];
  const ranked = [...columns.keys()].filter((at) => columns[at].rank && (columns[at].isKey || !heads[at].hasAttribute("aria-sort")));
  ranked.sort((a, b) => columns[a].rank - columns[b].rank);
  let left = [];
  let excess = overflow(box);
  for (const at of ranked) {
    if (excess <= 0) break;
    excess -= heads[at].offsetWidth;
    left.push(at);
  }
  if (PHONE.matches && (showsAll || excess > 0)) {
    box.classList.add("stacked");
    left = left.filter((at) => !columns[at].isNumeric);
  }
  leaveOut(showsAll ? [] : left);
  return left.sort((a, b) => a - b);
}

function fitTables() {
  for (const box of document.querySelectorAll(".scroll")) box.fit?.();
}

let fittedWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== fittedWidth) fitTables(); // A phone's height changes as it scrolls.
  fittedWidth = innerWidth;
});
document.addEventListener("toggle", fitTables, true);

// A browser repeats a heading on each page only if it is plain, so paper gets tables of its own.
// The type shrinks to fit. A table that is still too wide is cut into parts, each with its keys.
function printTable(paper, columns, rows) {
  const head = el("tr", null, columns.map((column) => el("th", { class: column.look, scope: "col" }, column.title)));
  const table = el("table", { style: `font-size:${PRINT_FONT}px;width:min-content` }, el("thead", null, head), el("tbody", null, rows));
  refill(paper, table);
  const size = Math.max(SMALLEST_PRINT_FONT, Math.min(PRINT_FONT, (0.97 * PRINT_FONT * PAPER_PIXELS) / table.offsetWidth));
  table.style.fontSize = `${size}px`;
  const widths = [...head.children].map((cell) => cell.getBoundingClientRect().width);
  const widthOf = (part) => part.reduce((sum, at) => sum + widths[at], 0);
  const keys = [...columns.keys()].filter((at) => columns[at].isKey);
  const parts = [];
  for (const at of [...columns.keys()].filter((each) => !keys.includes(each))) {
    if (!parts.length || widthOf([...parts.at(-1), at]) > PAPER_PIXELS) parts.push([...keys]);
    parts.at(-1).push(at);
  }
  table.style.width = "";
  if (parts.length < 2) return;
  refill(paper, parts.map((part, number) => {
    const copy = table.cloneNode(true);
    for (const row of copy.querySelectorAll("tr")) row.replaceChildren(...[...row.children].filter((_, at) => part.includes(at)));
    return [el("p", { class: "soft" }, `Columns, part ${number + 1} of ${parts.length}`), copy];
  }));
}

// The page is laid out as on paper before the browser does so, since no script runs after that.
function layOutForPaper(isPrinting) {
  document.documentElement.classList.toggle("printing", isPrinting);
  for (const box of document.querySelectorAll(".scroll")) box.print?.(isPrinting);
  for (const box of document.querySelectorAll(".plot")) box.redraw();
}

addEventListener("beforeprint", () => layOutForPaper(true));
addEventListener("afterprint", () => layOutForPaper(false));
