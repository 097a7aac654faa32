// What the reader chose. It is kept in the page's address, for Back, Reload and copied links.

let chosen = new URLSearchParams(location.hash.slice(1));

// Sets these keys. A list repeats its key, and an empty value drops it. A step is one for Back.
function choose(changes, isStep) {
  chosen = withChanges(changes);
  try {
    history[isStep ? "pushState" : "replaceState"](null, "", `#${chosen}`);
  } catch {
    // A sandboxed frame may not change its address. The choices still hold until it is left.
  }
  updateSectionLinks();
}

function withChanges(changes) {
  const changed = new URLSearchParams(chosen);
  for (const [key, values] of Object.entries(changes)) {
    changed.delete(key);
    for (const value of [values].flat().filter(Boolean)) changed.append(key, value);
  }
  return changed;
}

function whenAddressChanges(redraw) {
  addEventListener("hashchange", () => {
    chosen = new URLSearchParams(location.hash.slice(1));
    redraw();
  });
}

const sectionLink = (id, text) => el("a", { "data-section": id }, text);

function updateSectionLinks() {
  for (const link of document.querySelectorAll("a[data-section]")) link.href = `#${withChanges({ at: link.dataset.section })}`;
}

function goToSection() {
  const target = document.getElementById(chosen.get("at"));
  if (!target) return;
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView();
}

document.addEventListener("click", (event) => {
  const id = event.target.closest("a[data-section]")?.dataset.section;
  if (!id || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  choose({ at: id }, chosen.get("at") !== id);
  goToSection();
});

const disclosures = () => [...document.querySelectorAll("details")];

function openChosenDetails() {
  for (const [at, each] of disclosures().entries()) each.open = chosen.getAll("details").includes(String(at + 1));
}

document.addEventListener("toggle", () => choose({ details: disclosures().map((each, at) => each.open && at + 1) }), true);

// The controls are not autocompleted, since a browser would then restore them but not the figures.
function menu(label, names, at, change) {
  const options = names.map((name, i) => el("option", { selected: i === at ? "" : null }, name));
  return el("select", { class: "control", autocomplete: "off", "aria-label": label, change: (event) => change(event.target.selectedIndex) }, options);
}

// A menu, and a box with what `draw` makes of the index of the chosen name.
function menuAndBox(key, label, names, draw, usual = 0) {
  const first = names.includes(chosen.get(key)) ? names.indexOf(chosen.get(key)) : usual;
  const box = el("div", null, draw(first));

  function change(at) {
    choose({ [key]: at !== usual && names[at] });
    refill(box, draw(at));
  }

  return [names.length > 1 && menu(label, names, first, change), box];
}

function searchBox(key, label, placeholder, update) {
  function input(event) {
    choose({ [key]: event.target.value });
    update();
  }

  const attributes = { type: "search", autocomplete: "off", autocapitalize: "off", spellcheck: "false", placeholder };
  return el("input", { class: "control", ...attributes, "aria-label": label, value: chosen.get(key), input });
}

// In the address, an order is a column's title, after a minus if the largest comes first.
function chosenOrder(key, titles) {
  const text = chosen.get(key) ?? "";
  const at = text ? titles.indexOf(text.replace(/^-/, "")) : -1;
  return at < 0 ? null : { at, rises: !text.startsWith("-") };
}

const chooseOrder = (key, title, rises) => choose({ [key]: rises ? title : `-${title}` });
