// The panel beside the graphs: the whole program, or what is chosen.

const LEGEND =
  "▸ marks an input or a variable, ◂ an output or an update, and a ring an operand from outside the frame. " +
  "✕ is before what removed an op, and ≈ before the rule that rewrote one. " +
  "Bold edges stay within one kernel. A frame with × is a repeat, and shows one iteration until it is unfolded.";

function fateOf({ fate, by, equal }) {
  if (fate === "lowered") return "Lowered: simpler ops do its work.";
  if (fate === "rewritten") return "Rewritten: its value is computed in another way.";
  if (by.length) return "Removed by the rules below.";
  return equal ? "Removed: another op computes the same." : "Removed: the ops that are left have no need of it.";
}

const isSpelled = (op) => op.number ?? op.weight; // inside its readers, with no id
const operandOf = (op) => op.number ?? op.weight?.name ?? `%${op.id}`;

// The removed ops that led straight to these.
function removedBefore(ops) {
  const found = new Set(ops);
  for (const op of found) for (const x of op.inputs) if (x.around && x.fate === "removed") found.add(x);
  return [...found].slice(ops.length);
}

class Details {
  element = html("aside", { id: "details" });

  constructor(program, index, choose) {
    Object.assign(this, { program, index, choose });
  }

  show(item) {
    this.element.replaceChildren(html("div", {}, item ? this[item.is](item) : this.overview()));
    this.element.scrollTop = 0;
  }

  link(item) {
    const kind = item.code?.archetype ?? (item.fate === "removed" ? "removed" : `to-${item.is}`);
    return html("button", { class: `chip ${kind}`, click: () => this.choose(item) }, titleOf(item));
  }

  links(items) {
    return limited(items, (item) => this.link(item));
  }

  // A line for each item: its link, and what tells it from the others.
  list(name, title, items) {
    const remarks = {
      kernel: (x) => `${x.code.archetype} · ${workOf(x.lead)}`,
      op: (x) => [typeOf(x), workOf(x), x.fate].filter(Boolean).join(" · "),
      weight: (x) => `${x.op.op} · ${typeOf(x.op)}`,
      rule: (x) => x.words,
    };
    const row = (x) => html("div", { class: "row" }, this.link(x), html("span", {}, remarks[x.is]?.(x)));
    return items.length > 0 && section(name, title, limited(items, row));
  }

  heading(title, remark, kind = "") {
    const back = html("button", { "aria-label": "back to the overview", click: () => this.choose() }, "✕");
    return html("h2", { class: kind }, html("b", {}, title), html("small", {}, remark), back);
  }

  works(ops) {
    const row = ({ purpose, module }) => {
      const named = this.index.layers.get(module) ?? this.index.weights.find((x) => x.name === module);
      return html("div", { class: "row" }, purpose, module && [" of ", named ? this.link(named) : module]);
    };
    return section("works", "In your model", limited(ops, row));
  }

  // Every id in the table has a row: one for each op, and before those one for each of the `others` and operands.
  table(title, ops, others = [], kernel) {
    const outside = new Set([...ops.flatMap((op) => op.inputs), ...others]);
    if (kernel) for (const op of outside) if (op.alias) outside.add(op.inputs[0]);
    const call = (op) => [html("b", {}, op.op), `(${[...op.inputs.map(operandOf), ...op.attributes].join(", ")})`];
    const from = (op) => {
      if (!kernel) return op.around ? ["from ", this.link(op)] : op.op;
      const writer = kernel.after.find((x) => x.writes.includes(op));
      return writer ? ["read from ", this.link(writer)] : op.alias ? call(op) : `result of ${op.op}`;
    };
    const rows = unique([...[...outside].filter((op) => !isSpelled(op)), ...ops])
      .sort((a, b) => a.id - b.id)
      .map((op) => [`%${op.id}`, ops.includes(op) ? call(op) : html("i", {}, from(op)), typeOf(op)]);
    return section("ops", title, rows.length > 0 && table(rows), !ops.length && note("It only copies or fills."));
  }

  rewrites() {
    const { graph, before, rules } = this.program;
    if (!before) return null;
    const ops = drawnOps(before);
    const count = (fate) => [fate, ops.filter((op) => op.fate === fate).length];
    const counts = [["ops before", ops.length], ...["removed", "rewritten", "lowered"].map(count)];
    const totals = [...counts, ["ops after", drawnOps(graph).length]].map(([x, n]) => [x, n.toLocaleString("en")]);
    const uses = rules.map((rule) => [rule, ops.filter((op) => op.by.includes(rule)).length]).filter(([, n]) => n);
    const row = ([rule, n]) => html("div", { class: "row" }, this.link(rule), `${counted(n, "op")}: `, rule.words);
    const rows = limited(
      uses.sort((a, b) => b[1] - a[1]),
      row,
    );
    if (before.stage === "traced") return rows.length > 0 && section("rewrites", "What the rewrites did", rows);
    const shared = ops.filter((op) => op.equal && !op.by.length).length;
    const rest = shared > 0 && note(`${counted(shared, "op")} went because another computes the same.`);
    return section("rewrites", "What the rewrites did", figures(totals), rows, rest);
  }

  overview() {
    const { kernels, seconds, rules_fired: fired, stopped } = this.program;
    const hint = kernels ? "Choose a kernel or an op. ← and → step through the kernels." : "Choose an op.";
    const help = section("help", "Reading the graphs", note(`${hint} Press / to search.`), note(LEGEND));
    const start = [html("h2", {}, "Overview"), help, this.rewrites()];
    if (!kernels) return start;
    const costs = costliest(this.program);
    const bar = ({ code, seconds: time }) =>
      html("div", { class: `bar ${code.archetype}`, style: `width: ${(100 * time) / costs[0].seconds}%` });
    const rows = costs.map((x) => [
      this.link(x.code.runs[0]),
      x.code.archetype,
      `× ${x.code.runs.length}`,
      bar(x),
      percent(x.seconds / seconds),
    ]);
    const total = (field) => sum(kernels.map((kernel) => kernel[field]));
    const totals = [
      ["predicted, one by one", asTime(seconds)],
      ["moved", asBytes(total("bytes"))],
      ["arithmetic", asFlops(total("flops"))],
    ];
    const counts = Object.entries(fired).map(([name, n]) => [name, n.toLocaleString("en")]);
    return [
      start,
      section("total", "Cost", figures(totals)),
      section("costliest", "Kernels by predicted time", table(rows)),
      counts.length > 0 && section("counts", "Rule matches", table(counts)),
      counts.length > 0 && section("counts", "Why the rules stopped", table(Object.entries(stopped))),
    ];
  }

  search({ name }) {
    const groups = this.index.search(name).map(([title, hits]) => this.list("hits", `${title}: ${hits.length}`, hits));
    const none = section("help", "Nothing found", note("No weight, layer, kernel, rule or op has all these words."));
    return [this.heading("Search", name), groups.length ? groups : none];
  }

  weight({ name, op, ops, readers, writers }) {
    const own = ops.filter((x) => x.side === "op");
    return [
      this.heading(name, `${op.op} · ${typeOf(op)}`),
      this.list("readers", `Read by ${counted(readers.length, "kernel")}`, readers),
      this.list("writers", "Updated by", writers),
      this.list("reading", `Read by ${counted(own.length, "op")}`, own),
    ];
  }

  layer(layer) {
    const { name } = layer;
    const marks = this.index.marksOf(layer, this.program.kernels);
    const shown = marks.filter((x) => (this.program.kernels ? x.is === "kernel" : x.side === "op"));
    const serving = (purpose) =>
      shown.filter((x) => (x.works ?? [x]).some((op) => op.purpose === purpose && isWithin(op.module, name)));
    const weights = this.index.weights.filter((x) => isWithin(x.name, name));
    return [
      this.heading(name, "layer"),
      this.list("weights", "Weights", weights),
      ["forward", "gradient", "update"].map((purpose) => this.list(purpose, purpose, serving(purpose))),
    ];
  }

  rule(rule) {
    const marks = this.index.marksOf(rule, this.program.kernels);
    const group = (name, title, test) => this.list(name, title, marks.filter(test));
    return [
      this.heading(rule.name, `${rule.file.split(/[\\/]/).at(-1)}:${rule.line}`, "to-rule"),
      section("words", "Rule", rule.words),
      group("gone", "Ops that it removed", (x) => x.fate === "removed" && x.by.includes(rule)),
      group("changed", "Ops that it rewrote", (x) => x.fate !== "removed" && x.by?.includes(rule)),
      group("made", "What it made", (x) => x.is === "kernel" || (x.side === "op" && !this.program.kernels)),
    ];
  }

  kernel(kernel) {
    const { code, pack, places } = kernel;
    const cost = [
      ["predicted", asTime(kernel.seconds)],
      ["of all kernels", percent(kernel.seconds / this.program.seconds)],
      ["moved", asBytes(kernel.bytes)],
      ["arithmetic", asFlops(kernel.flops)],
    ];
    const placeOf = (at) =>
      `${at.kind ? nameOf(at) : `chunk ${at.chunk} + ${at.offset}`}${at.in_place ? ", in place" : ""}`;
    const named = (op) => (op.weight ? this.link(op.weight) : operandOf(op));
    const tensors = (ops, where) =>
      ops.map((op, i) => html("div", {}, named(op), ` ${typeOf(op)}`, where && ` in ${placeOf(where[i])}`));
    const beside = pack?.kernels.filter((other) => other !== kernel) ?? [];
    const data = [
      kernel.reads.length > 0 && ["reads", tensors(kernel.reads)],
      ["writes", tensors(kernel.writes, places)],
      kernel.results.length > 0 && ["gives", kernel.results.map((x) => html("div", {}, resultOf(x)))],
      kernel.after.length > 0 && ["after", this.links(kernel.after)],
      kernel.readers.length > 0 && ["before", this.links(kernel.readers)],
      beside.length > 0 && ["beside", this.links(beside)],
    ];
    const remarks = [
      code.archetype,
      code.runs.length > 1 && `run ${code.runs.indexOf(kernel) + 1} of ${code.runs.length}`,
      pack && `pack ${pack.id}`,
    ];
    const ops = kernel.ops.filter((op) => op.around);
    const story = [
      linesSection(ops.length ? ops : kernel.writes),
      this.table(counted(ops.length, "op"), ops, [...kernel.reads, ...kernel.writes], kernel),
      this.list("gone", "Removed on the way", removedBefore(kernel.ancestors)),
      this.list("rules", "Rules", unique([...kernel.ops.flatMap((op) => op.rules), ...kernel.rules])),
    ];
    return [
      this.heading(code.name, remarks.filter(Boolean).join(" · "), code.archetype),
      this.works(kernel.works),
      section("cost", "Cost", figures(cost)),
      this.program.stage === "source" ? [codeSection(code), story] : [story, codeSection(code)],
      section("data", "Data", table(data.filter(Boolean))),
    ];
  }

  op(op) {
    const isIdle = op.alias && !op.fate;
    return [
      this.heading(labelOf(op), typeOf(op), op.fate),
      op.fate && section("fate", "What became of it", fateOf(op)),
      isIdle &&
        section("help", "No work", note("It has its operand's elements in the same order, so it needs no kernel.")),
      this.list("rules", "Rules", op.fate ? op.by : op.rules),
      op.fate && this.list("makers", "Made by", op.rules),
      this.list("equal", "Its value now comes from", op.equal?.around ? [op.equal] : []),
      this.works([op]),
      linesSection([op]),
      this.table("Op", [op]),
      this.list("kernels", "Computed by", op.kernels),
      this.list("became", "It became", op.fate ? op.became.filter((x) => x.around) : []),
      this.list("ancestor", "Made from", op.ancestor?.around ? [op.ancestor] : []),
    ];
  }
}
