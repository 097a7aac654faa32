// What `tune` or a gate concluded: the advice, the code to take away, and the candidates.

function codeLines(code, language) {
  if (language !== "diff") return code;
  const look = (line) => (/^(\+\+\+|---|@@) /.test(line) ? "place" : { "+": "added", "-": "removed" }[line[0]]);
  return code.split(/(?<=\n)/).map((line) => el("span", { class: look(line) }, line));
}

function codeBox({ text, code, language, note }) {
  const box = el("pre", { tabindex: 0, role: "region", "aria-label": text }, codeLines(code, language));
  const status = el("span", { class: "soft", "aria-live": "polite" });

  async function copy() {
    try {
      await navigator.clipboard.writeText(code);
      status.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(box);
      status.textContent = "Selected. Copy it with your keyboard.";
    }
  }

  return el("div", { class: "code" }, box, el("div", { class: "bar" }, el("span", { class: "soft" }, note), status, control("Copy", copy)));
}

function adviceBlock(block, isFirst) {
  if (block.isFolded) return el("details", null, el("summary", null, block.text), codeBox(block));
  return [el("p", { class: isFirst ? "conclusion" : null }, block.text), block.code && codeBox(block)];
}

function verdictSections(verdicts) {
  return verdicts.flatMap(({ title, name, letter, blocks, totals, sides, candidates }) => {
    const [id, of] = verdicts.length > 1 ? [`-${letter}`, `, for ${letter}`] : ["", ""];
    const [first, ...rest] = blocks.map((block, at) => adviceBlock(block, at === 0 && totals));
    return [
      section(`verdict${id}`, title + of, null, first, totals && definitions(totals), rest, sides && el("p", { class: "soft" }, sides)),
      candidates && section(`candidates${id}`, `Candidates${of}`, null,
        candidates.columns.length > 0 && sheetTable(candidates, `Candidates${id}`, [name, "candidates"]), paragraphs(candidates.notes, "notes")),
    ].filter(Boolean);
  });
}
