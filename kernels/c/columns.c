{# A reduction down the middle axis of (outer, length, inner), for a block of columns at a time. A large tensor is
   read in several streams, for the reason in rows_streamed.c. #}
{% extends "c/kernel.c" %}
{% block body %}
{% set column = lanes("j", inner) %}
{% set o = var("o", outer) %}
  const int first_o = task / {{ blocks }} * {{ task_outer }}, first = task % {{ blocks }} * {{ block }};
  const int count = MIN({{ block }}, {{ column.vectors }} - first);
  for (int o = first_o; o < MIN(first_o + {{ task_outer }}, {{ outer }}); o++) {
    {{ r.type }} totals[{{ block }}];
    for (int u = 0; u < {{ block }}; u++) totals[u] = {{ r.neutral }};
    {{ "UNROLL " if length <= 4 }}for (int at = 0; at < {{ length // streams }}; at++)
      for (int u = 0; u < {{ block if column.vectors % block == 0 else "count" }}; u++) {
        const int j = first + u;
        {{ column.setup }}
        UNROLL for (int stream = 0; stream < {{ streams }}; stream++) {
          const int i = at + stream * {{ length // streams }};
          {{ r.type }} {{ r.name }}_term;
          {{ assign_all(terms([r]), (o * length + var("i", length)) * inner + column.index) | indent(10) }}
          totals[u] = {{ r.combine }}(totals[u], {{ r.name }}_term);
        }
      }
    for (int j = first; j < first + count; j++) {
      {{ column.setup }}
      const {{ r.type }} {{ r.name }} = totals[j - first];
      {{ store(o * inner + column.index, known) | indent(6) }}
    }
  }
{% endblock %}
