{# One round of reductions along the rows of a large tensor, such as a weight times a vector. Memory is the limit, and
   a core fetches more of it from several places at once, so a task goes through the quarters of its rows side by side. #}
{% extends "c/kernel.c" %}
{% block body %}
{% set column, round = lanes("j", length), rounds[0] %}
  const int first = task * {{ task_outer }}, end = MIN(first + {{ task_outer }}, {{ rows }}), quarter = (end - first + 3) / 4;
  for (int at = first; at < first + quarter; at++) {
{% for r in round %}
    {{ r.type }} {{ r.name }}_part[4];
    UNROLL for (int u = 0; u < 4; u++) {{ r.name }}_part[u] = {{ r.neutral }};
{% endfor %}
    for (int j = 0; j < {{ column.vectors }}; j++) {
      {{ column.setup }}
      UNROLL for (int u = 0; u < 4; u++) {
        const int row = MIN(at + u * quarter, end - 1);
{% for r in round %}
        {{ r.type }} {{ r.name }}_term;
{% endfor %}
        {{ assign_all(terms(round), var("row", rows) * length + column.index, known) | indent(8) }}
{% for r in round %}
        if (n < W) {{ r.name }}_term = where_{{ r.suffix }}(LANES < n, {{ r.name }}_term, {{ r.neutral }});
        {{ r.name }}_part[u] = {{ r.combine }}({{ r.name }}_part[u], {{ r.name }}_term);
{% endfor %}
      }
    }
    UNROLL for (int u = 0; u < 4; u++) {
      const int row = at + u * quarter, n = 1;
      if (row >= end) break;
{% for r in round %}
      const {{ r.type }} {{ r.name }} = across_{{ r.combine }}({{ r.name }}_part[u]);
{% endfor %}
      {{ store(var("row", rows), known, rows) | indent(6) }}
    }
  }
{% endblock %}
