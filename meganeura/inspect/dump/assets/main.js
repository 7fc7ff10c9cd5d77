// Puts the page together, and keeps its parts agreed on what is chosen.

async function unpacked(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

const program = linked(await unpacked(document.getElementById("document").textContent));
const { graph, before, kernels, packs, stage } = program;
const details = new Details(program, choose);
const sides = []; // each pane, and the ops or kernels that it draws
let current;

function addSide(name, title, items, outline) {
  const summary = [counted(items.length, items[0].is), items === kernels && packs && counted(packs.length, "pack")];
  const pane = new Pane(name, title, summary.filter(Boolean).join(" in "), outline, choose);
  sides.push({ pane, items: new Set(items) });
}

function addOps(name, title, { ops, outline }) {
  addSide(
    name,
    title,
    ops.filter((op) => op.around),
    outline,
  );
}

// Stages share no nodes, so this guesses: a like op of the same line, as far along among those as `op` is.
function counterpart(op, related) {
  if (!related.length) return undefined;
  const alike = (ops) => ops.filter((x) => x.line === op.line && x.op === op.op && typeOf(x) === typeOf(op));
  const own = alike([...sides.find(({ items }) => items.has(op)).items]);
  const others = alike(related).length ? alike(related) : related;
  return others[Math.floor((own.indexOf(op) / own.length) * others.length)];
}

// An op stands for its kernel, and where several compute it, each click goes on to the next of them.
function choose(item, from) {
  const owners = item?.is === "op" ? item.kernels : [];
  current = owners[(owners.indexOf(current) + 1) % owners.length] ?? item;
  details.show(current);
  for (const { pane, items } of sides) {
    const chosen = [current, ...(current?.ops ?? [])].filter((x) => items.has(x));
    const related = current?.line && !kernels ? [...items].filter((op) => op.line === current.line) : [];
    pane.mark({ chosen, related });
    const target = chosen.at(-1) ?? counterpart(current, related);
    if (target && pane !== from) pane.reveal(target);
  }
}

if (before) addOps("before", `Before: ${before.stage}`, before);
if (!kernels) addOps("after", before ? `After: ${stage}` : "Traced", graph);
else if (stage === "source") addSide("before", "Schedule", kernels, program.outline);
else {
  addOps("before", "Before: ops", graph);
  addSide("after", `After: ${stage}`, kernels, program.outline);
}

const archetypes = unique((program.code ?? []).map((code) => code.archetype)).sort();
document.title = `meganeura: ${stage}`;
document.querySelector("header").append(
  html("h1", {}, "meganeura"),
  html("span", {}, `${stage}, on ${program.device}`),
  html(
    "nav",
    {},
    archetypes.map((name) => chips(name, [name])),
  ),
);
filled(document.querySelector("main"), { class: stage }, [sides.map(({ pane }) => pane.element), details.element]);
for (const { pane } of sides) pane.draw(); // now that its width is known
choose(stage === "source" ? costliest(program)[0].code.runs[0] : undefined);

document.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.key === "Escape") choose();
  else if (step && kernels && !event.altKey && !event.metaKey) {
    event.preventDefault();
    choose(kernels.at(current?.is === "kernel" ? (current.id + step) % kernels.length : 0));
  }
});
