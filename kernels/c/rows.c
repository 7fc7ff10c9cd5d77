{# Reductions along contiguous rows: a pass over the row for each round of them, then one to write the results. #}
{% extends "c/kernel.c" %}
{% block body %}
{% set column = lanes("j", length) %}
{% set element = var("row", rows) * length + column.index %}
  for (int row = task * {{ task_outer }}; row < MIN((task + 1) * {{ task_outer }}, {{ rows }}); row++) {
{% for round in rounds %}
{% for r in round %}
    {{ r.type }} {{ r.name }}, {{ r.name }}_part[{{ chains }}];
    UNROLL for (int u = 0; u < {{ chains }}; u++) {{ r.name }}_part[u] = {{ r.neutral }};
{% endfor %}
    for (int first = 0; first < {{ column.vectors }}; first += {{ chains }})
      UNROLL for (int u = 0; u < {{ chains }}; u++) {
        const int j = first + u;
        if ({{ column.vectors }} % {{ chains }} && j >= {{ column.vectors }}) break;
        {{ column.setup }}
{% for r in round %}
        {{ r.type }} {{ r.name }}_term;
{% endfor %}
        {{ assign_all(terms(round), element, known) | indent(8) }}
{% for r in round %}
        if (n < W) {{ r.name }}_term = where_{{ r.suffix }}(LANES < n, {{ r.name }}_term, {{ r.neutral }});
        {{ r.name }}_part[u] = {{ r.combine }}({{ r.name }}_part[u], {{ r.name }}_term);
{% endfor %}
      }
{% for r in round %}
    UNROLL for (int u = 1; u < {{ chains }}; u++) {{ r.name }}_part[0] = {{ r.combine }}({{ r.name }}_part[0], {{ r.name }}_part[u]);
    {{ r.name }} = across_{{ r.combine }}({{ r.name }}_part[0]);
{% endfor %}
{% endfor %}
{% if rows in sizes %}
    {
      const int n = 1;
      {{ store(var("row", rows), known, rows) | indent(6) }}
    }
{% endif %}
{% if rows * length in sizes %}
    for (int j = 0; j < {{ column.vectors }}; j++) {
      {{ column.setup }}
      {{ store(element, known, rows * length) | indent(6) }}
    }
{% endif %}
  }
{% endblock %}
