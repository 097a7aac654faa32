// Compute against communication, by module, for a case on several devices.

const MOST_MODULES = 24;
const COMMUNICATION_PARTS = [
  ["compute", "compute", colour(0)],
  ["exposed", "exposed communication", colour(1)],
  ["hidden", "communication that compute hides", `color-mix(in srgb, ${colour(1)} 30%, transparent)`],
];

function modulesAt(rows, depth) {
  const modules = new Map();
  for (const row of rows.filter((each) => each.comm || (each.ms && !["(idle)", "(call)"].includes(each.name)))) {
    const path = row.modules.length >= depth ? row.modules.slice(0, depth).join("/") : row.name;
    const name = row.backward ? `${path} (backward)` : path;
    if (!modules.has(name)) modules.set(name, { name, compute: 0, exposed: 0, hidden: 0, sent: 0, mark: "" });
    const module = modules.get(name);
    module.compute += Math.max((row.ms ?? 0) - (row.exposed ?? 0), 0);
    module.exposed += row.exposed ?? 0;
    module.hidden += Math.max((row.comm ?? 0) - (row.exposed ?? 0), 0);
    module.sent += row.sent ?? 0;
    module.mark ||= row.commMark ?? "";
  }
  return [...modules.values()].sort((a, b) => b.exposed - a.exposed || b.compute - a.compute);
}

function communicationBars(rows, depth) {
  const all = modulesAt(rows, depth);
  const modules = all.slice(0, MOST_MODULES);
  const longest = largest(modules.map((each) => each.compute + each.exposed + each.hidden));
  const bar = (module) => el("div", { class: "stack" }, COMMUNICATION_PARTS.map(([part, title, fill]) =>
    module[part] > 0 && el("i", { title: `${title}: ${duration(module[part])}`, style: `width:${(100 * module[part]) / longest}%;background:${fill}` })));
  const figures = ({ compute, exposed, hidden, sent, mark }) => `${duration(compute)} compute` +
    (sent ? `, ${duration(exposed)}${mark} exposed of ${duration(exposed + hidden)}${mark}, ${byteCount(sent)}` : "");
  return [
    el("div", { class: "stacks" }, modules.map((each) => [el("span", null, each.name), bar(each), el("span", { class: "soft" }, figures(each))])),
    all.length > modules.length && el("p", { class: "soft" }, `These are the ${modules.length} of ${all.length} with the most exposed communication.`),
  ];
}

function communicationSection(found) {
  if (!found.rows.some((row) => row.comm)) return null;
  const deepest = largest(found.rows.map((row) => row.modules.length)) + 1;
  const depths = Array.from({ length: deepest }, (_, i) => i + 1);
  const first = depths.find((depth) => modulesAt(found.rows, depth).filter((each) => each.sent).length > 5) ?? deepest;
  const names = depths.map((depth) => (depth === deepest ? "Layers" : `Depth ${depth}`));
  const [choice, box] = menuAndBox("communication", "Depth of modules", names, (at) => communicationBars(found.rows, at + 1), first - 1);
  return section("communication", "Communication", [legend(COMMUNICATION_PARTS.map(([, title, fill]) => [title, fill])), choice], box);
}
