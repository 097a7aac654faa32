// Time by module: each level divides the one above it.

const LEVEL_PIXELS = 36;
// A narrower cell is not drawn until its module is opened.
const NARROWEST_CELL = 0.0008;
const MOST_LISTED = 8;

function byPass(tree) {
  if (!tree.children.some((node) => node.backward)) return tree;
  const isOfPass = (node) => node.family !== "overhead" && node.name !== "(optimizer)";
  const layers = tree.children.filter(isOfPass);
  const passes = ["Forward", "Backward"].map((name) => (
    { name, short: name, children: layers.filter((node) => Boolean(node.backward) === (name === "Backward")) }));
  return { ...tree, children: [...passes, ...tree.children.filter((node) => !isOfPass(node))] };
}

// A module's width is the sum of its parts' known times, even if its own time is unknown.
function withWidths(node) {
  const children = node.children?.map(withWidths);
  return { ...node, children, width: children?.reduce((sum, child) => sum + child.width, 0) ?? node.ms ?? 0 };
}

// The modules from the root down to the one with this label.
function trailTo(label, node) {
  if (!node.children || !node.width) return null;
  const below = labelOf(node) === label ? [] : node.children.map((child) => trailTo(label, child)).find(Boolean);
  return below ? [node, ...below] : null;
}

function icicleSection(found) {
  const root = withWidths(byPass(found.tree));
  if (!root.width) return null;
  const box = el("div", { class: "icicle", role: "group", "aria-label": "Time by module", keydown });
  const cost = (ms) => `${duration(ms)}, ${percent(ms / (found.rowsMs ?? root.width))}`;
  const costOf = (node) => (node.ms == null && node.csv ? "at least " : "") + cost(node.ms ?? node.width);
  // On a phone, most cells are too narrow for their names.
  const list = el("div", { class: "parts" });
  const caption = readout("Width is time. Choose a module to open it, and a cell above it to go back.");

  function keydown(event) {
    const cells = [...box.children];
    const at = cells.indexOf(event.target);
    const { offsetLeft: left, offsetTop: top } = event.target;
    const next = {
      ArrowRight: cells.slice(at + 1).find((cell) => cell.offsetTop === top),
      ArrowLeft: cells.slice(0, at).findLast((cell) => cell.offsetTop === top),
      ArrowUp: cells.slice(0, at).findLast((cell) => cell.offsetTop < top),
      ArrowDown: cells[at + 1]?.offsetTop > top && cells[at + 1].offsetLeft >= left ? cells[at + 1] : undefined,
    };
    if (!(event.key in next)) return;
    event.preventDefault();
    next[event.key]?.focus();
  }

  function openModule(trail, takesFocus) {
    choose({ module: trail.length > 1 && labelOf(trail.at(-1)) });
    show(trail, takesFocus);
  }

  function listParts(trail) {
    const all = trail.at(-1).children.filter((node) => node.width).toSorted((a, b) => b.width - a.width);
    const parts = chosen.has("parts") ? all : all.slice(0, MOST_LISTED);
    const rest = all.slice(parts.length);

    function listAll() {
      choose({ parts: rest.length > 0 && "all" });
      listParts(trail);
      list.querySelector(".control").focus();
    }

    refill(list,
      parts.map((node) => [
        node.children ? el("button", { class: "plain", "aria-expanded": false, click: () => openModule([...trail, node], false) }, node.short) : el("span", null, node.short),
        el("span", { class: "soft" }, costOf(node)),
      ]),
      rest.length > 0 && [el("span", { class: "soft" }, `The other ${rest.length} of ${all.length}`), el("span", { class: "soft" }, cost(rest.reduce((sum, node) => sum + node.width, 0)))],
      all.length > MOST_LISTED && control(rest.length ? `List all ${all.length}` : `List the first ${MOST_LISTED}`, listAll));
  }

  // `trail` runs from the root to the module that fills the width.
  function show(trail, takesFocus) {
    const cells = [];
    let levels = 0;

    function add(own, start, width) {
      const node = own.at(-1);
      const text = `${labelOf(node)}: ${costOf(node)}`;
      const fill = node.children ? "" : `background:${colour(familyOf(node))}`;
      const tell = () => (caption.textContent = text);
      const cell = el("button", {
        class: node.children && "module",
        style: `left:${100 * start}%;width:${100 * width}%;top:${(own.length - 1) * LEVEL_PIXELS}px;${fill}`,
        "aria-label": text,
        tabindex: node === trail.at(-1) ? 0 : -1,
        pointerenter: tell,
        focus: tell,
        click: () => (node.children ? openModule(own, true) : tell()),
      }, width * innerWidth > 34 && (width === 1 ? text : node.short));
      cells.push(cell);
      levels = Math.max(levels, own.length);
    }

    function addAll(own, start, width) {
      add(own, start, width);
      for (const child of own.at(-1).children ?? []) {
        const part = (width * child.width) / own.at(-1).width;
        if (part >= NARROWEST_CELL) addAll([...own, child], start, part);
        start += part;
      }
    }

    for (let depth = 1; depth < trail.length; depth++) add(trail.slice(0, depth), 0, 1);
    addAll(trail, 0, 1);
    refill(box, cells).style.height = `${levels * LEVEL_PIXELS}px`;
    listParts(trail);
    if (takesFocus) cells[trail.length - 1].focus();
  }

  show(trailTo(chosen.get("module"), root) ?? [root], false);
  return section("modules", "Time by module", familyLegend(found.rows.filter((row) => row.ms)), box, caption, list);
}
