// Puts the page together for the chosen run and case.

const data = JSON.parse(document.getElementById("data").textContent);
const choices = data.runs.flatMap((run) => [...(run.job ? [null] : []), ...run.cases].map((found) => ({ run, found })));

// Another device or tool may have another kind for a layer, but its colour stays.
const families = new Map(data.runs.flatMap((run) => run.cases.flatMap((found) => found.rows.map((row) => [row.name, row.family]))).reverse());

function prepareCase(found) {
  for (const [at, row] of found.rows.entries()) Object.assign(row, { at, family: families.get(row.name) });
  found.tree = treeOf(found);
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
  const fileNames = (sheet, at) => [data.runs.map(fileNameOf).join("-vs-"), sheet.sides ? "comparison" : "cases", data.beside.length > 1 && String(at + 1)];
  return section("beside", data.isBeforeAndAfter ? "Before and after" : "Side by side", null, data.beside.map((sheet, at) => [
    paragraphs(sheet.header, "soft"),
    paragraphs(sheet.lead),
    sheet.bars && pairedBars(sheet.sides, sheet.bars, sheet.barCount),
    sheet.columns && [sheetTable(sheet, `Table ${at + 1}`, fileNames(sheet, at)), definitions(sheet.totals), paragraphs(sheet.notes, "notes")],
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
  choose({ theme: root.dataset.theme });
}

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
    chooseCase(choices.findIndex((choice) => choice.found === found));
    scrollTo(0, 0);
  };
  const buttons = run.cases.map((found) => control(found.title, open(found)));
  return buttons.length ? section("programs", "Layers of each program", null, el("div", { class: "legend" }, buttons)) : null;
}

// Shows one case, or without a case the run's whole job.
function show({ run, found }) {
  const own = found ? caseSections(run, found) : [programsSection(run), ...jobSections(run.job)];
  const beside = besideSection();
  const sections = (data.runs.length > 1 ? [beside, own] : [own, beside]).flat(2);
  const main = refill(document.getElementById("main"), verdictSections(data.verdicts), overview(found ?? run.job), sections, found && warningsSection(found), factsSection(run));
  refill(about, el("h1", null, found?.program ?? run.title), paragraphs((found ?? run.job).header, "soft"));
  refill(links, [...main.querySelectorAll("section")].map((each) => sectionLink(each.id, each.querySelector("h2").textContent)));
}

function chooser() {
  const name = ({ run, found }) => [run.letter && `${run.letter}: ${run.id ?? run.title}`, found?.title ?? "The whole job"].filter(Boolean).join(", ");
  return menu("Run and case", choices.map(name), 0, chooseCase);
}

function chooseCase(at) {
  choose({ case: at, at: null }, true);
  showChosen();
}

// Makes the whole page say what the address says.
function showChosen() {
  const at = /^\d+$/.test(chosen.get("case")) && choices[Number(chosen.get("case"))] ? Number(chosen.get("case")) : 0;
  const caseMenu = document.querySelector("#top select");
  if (caseMenu) caseMenu.selectedIndex = at;
  document.documentElement.dataset.theme = ["light", "dark"].includes(chosen.get("theme")) ? chosen.get("theme") : "";
  if (choices.length) show(choices[at]);
  openChosenDetails();
  fitTables();
  updateSectionLinks();
  goToSection();
}

refill(document.getElementById("top"),
  el("div", { class: "bar" }, el("span", { class: "brand" }, "jaxprof"), choices.length > 1 && chooser(), control("Light or dark", switchTheme)),
  about, links);
showChosen();
whenAddressChanges(showChosen);

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  document.querySelector("#layers input")?.focus();
});
