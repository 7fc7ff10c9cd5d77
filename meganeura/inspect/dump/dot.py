"""A listing as a Graphviz graph."""

from .listing import Entry

_COLOURS = {"given": "#eeeeee", "result": "#d5f0d5", "matmul": "#ffe0b8", "attention": "#f3d1f4", "map": "#dbe9ff"}


def as_dot(entries: list[Entry]) -> str:
    def escaped(line: str) -> str:
        return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + "\\l"

    lines = ["digraph {", '  node [shape=box, style="filled,rounded", fontname="monospace", fontsize=10];']
    definers = {name: i for i, entry in enumerate(entries) for name in entry.defines}
    for i, entry in enumerate(entries):
        label = "".join(map(escaped, [entry.heading, *entry.body]))
        lines.append(f'  n{i} [label="{label}", fillcolor="{_COLOURS.get(entry.kind, "#fff8d6")}"];')
        lines += [f"  n{j} -> n{i};" for j in dict.fromkeys(definers[name] for name in entry.reads)]
    return "\n".join([*lines, "}"])
