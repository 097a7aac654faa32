// Which rows a search finds.

// The rule of `is_chosen` in views.py: a part of the name, in which *, ? and [...] are wildcards.
function patternOf(text) {
  const pieces = [""];
  for (const [token, not, set] of text.matchAll(/\[(!?)(.[^\]]*)\]|./gsu)) {
    if (token === "*") pieces.push("");
    else if (set) pieces[pieces.length - 1] += `[${not && "^"}${set.replace(/[\\^[\]]/g, "\\$&")}]`;
    else pieces[pieces.length - 1] += token === "?" ? "." : token.replace(/[$()+./[\\\]^{|}]/, "\\$&");
  }
  let expressions;
  try {
    expressions = pieces.map((piece) => new RegExp(piece, "gsu"));
  } catch {
    return (name) => name.includes(text); // A range such as [9-0] is no pattern.
  }

  // Piece by piece, since one expression with many stars could take minutes.
  function fits(name) {
    let from = 0;
    return expressions.every((expression) => {
      expression.lastIndex = from;
      const isFound = expression.test(name);
      from = expression.lastIndex;
      return isFound;
    });
  }

  return (name) => name.includes(text) || fits(name);
}

// What a row is found by. Its labels are its own and its modules' names, each with the pass.
function searchEntry(name, pass, kind, others) {
  const parts = name.toLowerCase().split("/");
  const labels = pass ? parts.map((_, at) => `${parts.slice(0, at + 1).join("/")} (${pass})`) : [];
  return { name: name.toLowerCase(), kind: kind?.split(",")[0], labels, text: [name, pass && `(${pass})`, kind, ...others].join(" ").toLowerCase() };
}

// The positions of the entries that match: as `--filter` does, or else by label, or else by words.
function search(entries, typed) {
  const text = (typed ?? "").toLowerCase().replace(/^\s*→/, "").trim();
  if (!text) return [...entries.keys()];
  const fits = patternOf(text);
  const words = text.split(/\s+/).map(patternOf);
  const rules = [
    (entry) => entry.kind === text || fits(entry.name),
    (entry) => entry.labels.some(fits),
    // A label that no row has should not find the rows that have its words.
    (entry) => !/\S \((for|back)ward\)$/.test(text) && words.every((word) => word(entry.text)),
  ];
  for (const rule of rules) {
    const found = [...entries.keys()].filter((at) => rule(entries[at]));
    if (found.length) return found;
  }
  return [];
}
