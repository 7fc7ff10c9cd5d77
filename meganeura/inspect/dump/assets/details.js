// The panel beside the graphs: the whole program, or the kernel or op that is chosen.

const MOST_LINKS = 12;
const CODE_TOKENS =
  /(\/\/.*|\/\*[^]*?\*\/)|\b(if|else|for|while|return|const|static|void|let|var|fn|struct|break)\b|\b(\d[\w.]*)/g;

const section = (name, title, ...children) => html("section", { class: name }, html("h3", {}, title), children);
const note = (text) => html("p", { class: "note" }, text);
const table = (rows) =>
  html(
    "table",
    {},
    rows.map((cells) =>
      html(
        "tr",
        {},
        cells.map((x) => html("td", {}, x)),
      ),
    ),
  );
const figures = (pairs) =>
  html(
    "dl",
    {},
    pairs.map(([label, value]) => html("div", {}, html("dd", {}, value), html("dt", {}, label))),
  );
const chips = (kind, names) => names.map((name) => html("span", { class: `chip ${kind}` }, name));

function coloured(code) {
  const kinds = ["", "comment", "keyword", "number"]; // `split` gives the plain text, then each group
  return code.split(CODE_TOKENS).map((text, i) => text && (i % 4 ? html("span", { class: kinds[i % 4] }, text) : text));
}

function operandOf(op) {
  return op.number ?? (GIVEN.has(op.op) && op.name !== null ? op.name : `%${op.id}`);
}

function opsSection(title, ops) {
  const call = (op) => `(${[...op.inputs.map(operandOf), ...op.attributes].join(", ")})`;
  const rows = ops.map((op) => [`%${op.id}`, [html("b", {}, op.op), call(op)], typeOf(op)]);
  return section("ops", title, rows.length ? table(rows) : note("It only copies or fills."));
}

function linesSection(ops) {
  const entry = ({ file, line, text }) =>
    html(
      "div",
      { title: file },
      html("small", {}, `${file.split(/[\\/]/).at(-1)}:${line}`),
      text && html("code", {}, text),
    );
  const lines = unique(ops.map((op) => op.line)).filter(Boolean);
  return section("lines", "Your source", lines.length ? lines.map(entry) : note("No line is known."));
}

function rulesSection(ops, fusion = []) {
  const rewrites = unique(ops.flatMap((op) => op.rules)).sort();
  const groups = [
    ["rewrites", rewrites],
    ["fusion", fusion],
  ].filter(([, names]) => names.length);
  const rows = groups.map(([kind, names]) => [kind, chips(kind, names)]);
  return section("rules", "Rules", rows.length ? table(rows) : note("No rule made this."));
}

class Details {
  element = html("aside", { id: "details" });

  constructor(program, choose) {
    this.program = program;
    this.choose = choose;
  }

  show(item) {
    const parts = !item ? this.overview() : item.is === "kernel" ? this.kernel(item) : this.op(item);
    this.element.replaceChildren(html("div", {}, parts));
    this.element.scrollTop = 0;
  }

  link(kernel) {
    return html(
      "button",
      { class: `chip ${kernel.code.archetype}`, click: () => this.choose(kernel) },
      kernel.code.name,
    );
  }

  links(kernels) {
    const more = kernels.length - MOST_LINKS;
    return [kernels.slice(0, MOST_LINKS).map((kernel) => this.link(kernel)), more > 0 && `and ${more} more`];
  }

  heading(title, remark, kind = "") {
    const back = html("button", { "aria-label": "back to the overview", click: () => this.choose() }, "✕");
    return html("h2", { class: kind }, html("b", {}, title), html("small", {}, remark), back);
  }

  overview() {
    const { kernels, seconds, before, rules_fired: fired, stopped } = this.program;
    const legend = note(
      "▸ marks an input or a variable, ◂ an output or an update, and a ring an operand from outside the frame. " +
        "Bold edges stay within one kernel. A frame with × is a repeat, and shows one iteration until it is unfolded.",
    );
    if (!kernels) {
      const hint = `Choose an op to see its line and its rules${before ? ", and that line's ops on both sides" : ""}.`;
      return [html("h2", {}, "Overview"), section("help", "Reading the graphs", note(hint), legend)];
    }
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
      html("h2", {}, "Overview"),
      section(
        "help",
        "Reading the graphs",
        note("Choose a kernel or an op. ← and → step through the kernels."),
        legend,
      ),
      section("total", "Cost", figures(totals)),
      section("costliest", "Kernels by predicted time", table(rows)),
      counts.length > 0 && section("counts", "Rule matches", table(counts)),
      counts.length > 0 && section("counts", "Why the rules stopped", table(Object.entries(stopped))),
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
    const tensors = (ops, where) =>
      ops.map((op, i) => html("div", {}, `${operandOf(op)} ${typeOf(op)}`, where && ` in ${placeOf(where[i])}`));
    const beside = pack?.kernels.filter((other) => other !== kernel) ?? [];
    const data = [
      kernel.reads.length > 0 && ["reads", tensors(kernel.reads)],
      ["writes", tensors(kernel.writes, places)],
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
    const listing = section(
      "code",
      "Code",
      code.text ? html("pre", {}, coloured(code.text)) : note("This device compiles no kernels."),
    );
    const story = [
      linesSection(ops.length ? ops : kernel.writes),
      opsSection(counted(ops.length, "op"), ops),
      rulesSection(kernel.ops, kernel.rules),
    ];
    return [
      this.heading(code.name, remarks.filter(Boolean).join(" · "), code.archetype),
      section("cost", "Cost", figures(cost)),
      this.program.stage === "source" ? [listing, story] : [story, listing],
      section("data", "Data", table(data.filter(Boolean))),
    ];
  }

  op(op) {
    return [
      this.heading(labelOf(op), typeOf(op)),
      op.alias &&
        section("help", "No work", note("It has its operand's elements in the same order, so it needs no kernel.")),
      linesSection([op]),
      opsSection("Op", [op]),
      rulesSection([op]),
    ];
  }
}
