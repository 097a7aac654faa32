// Puts the page together for the chosen run and case.

const data = JSON.parse(document.getElementById("data").textContent);
const choices = data.runs.flatMap((run) => [...(run.job ? [null] : []), ...run.cases].map((found) => ({ run, found })));

// Another device or tool may have another kind for a layer, but its colour stays.
const families = new Map(data.runs.flatMap((run) => run.cases.flatMap((found) => found.rows.map((row) => [row.name, row.family]))).reverse());

function prepareCase(found) {
  found.rows.forEach((row, index) => {
    const pass = row.backward ? "backward" : row.family === "overhead" ? "" : "forward";
    const text = [row.name, pass, row.kind, row.source?.split(/[\\/]/).at(-1)].join(" ").toLowerCase();
    Object.assign(row, { index, text, family: families.get(row.name) });
  });
  found.tree = treeOf(found.rows);
}

function overview(found) {
  const card = ([name, value, unit]) =>
    el("div", { class: "card" }, el("span", { class: "soft" }, name), el("b", null, value), el("span", { class: "soft" }, unit));
  return [
    el("div", { class: "cards" }, found.cards.map(card)),
    found.findings.length > 0 && el("div", { class: "card findings" }, paragraphs(found.findings)),
  ];
}

function besideSection() {
  if (!data.beside.length) return null;
  return section("beside", "Side by side", null, data.beside.map((sheet) => [
    paragraphs(sheet.header, "soft"),
    paragraphs(sheet.lead),
    sheet.bars && pairedBars(sheet.sides, sheet.bars),
    sheet.columns && [sheetTable(sheet), definitions(sheet.totals), paragraphs(sheet.notes, "notes")],
  ]));
}

function warningsSection(found) {
  const warning = ([message, advice]) => el("p", null, `${message} `, el("span", { class: "soft" }, advice));
  return found.warnings.length ? section("warnings", "Warnings", null, found.warnings.map(warning)) : null;
}

function factsSection(run) {
  const group = ([title, pairs]) => el("div", null, el("h3", null, title), definitions(pairs));
  return run.facts.length ? section("about", "About", null, el("div", { class: "columns" }, run.facts.map(group))) : null;
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
}

const beside = besideSection();
const about = el("div");
const links = el("nav", { "aria-label": "Sections" });

function caseSections(run, found) {
  if (!found.tree) prepareCase(found);
  const halves = [rooflineSection(found), memorySection(found), distributionSection(found)].filter(Boolean);
  if (halves.length > 1) {
    for (const half of halves.slice(0, 2)) half.classList.add("half");
  }
  return [sustainedSection(found), icicleSection(found), communicationSection(found), halves.slice(0, 2), sweepSection(run), layersSection(run, found), halves.slice(2)];
}

function programsSection(run) {
  const open = (found) => () => {
    const at = choices.findIndex((choice) => choice.found === found);
    document.querySelector("#top select").selectedIndex = at;
    show(choices[at]);
    scrollTo(0, 0);
  };
  const buttons = run.cases.map((found) => control(found.title, open(found)));
  return buttons.length ? section("programs", "Layers of each program", null, el("div", { class: "legend" }, buttons)) : null;
}

// Shows one case, or without a case the run's whole job.
function show({ run, found }) {
  const own = found ? caseSections(run, found) : [programsSection(run), ...jobSections(run.job)];
  const sections = (data.runs.length > 1 ? [beside, own] : [own, beside]).flat(2);
  const main = refill(document.getElementById("main"), overview(found ?? run.job), sections, found && warningsSection(found), factsSection(run));
  refill(about, el("h1", null, found?.program ?? run.title), paragraphs((found ?? run.job).header, "soft"));
  refill(links, [...main.querySelectorAll("section")].map((each) => el("a", { href: `#${each.id}` }, each.querySelector("h2").textContent)));
}

function chooser() {
  const name = ({ run, found }) => [run.letter && `${run.letter}: ${run.id ?? run.title}`, found?.title ?? "The whole job"].filter(Boolean).join(", ");
  const change = (event) => show(choices[event.target.selectedIndex]);
  return el("select", { class: "control", "aria-label": "Run and case", change }, choices.map((choice) => el("option", null, name(choice))));
}

refill(document.getElementById("top"),
  el("div", { class: "bar" }, el("span", { class: "brand" }, "jaxprof"), choices.length > 1 && chooser(), control("Light or dark", switchTheme)),
  about, links);
if (choices.length) show(choices[0]);

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  document.querySelector("#layers input")?.focus();
});
