{# Each task owns some rows of the table and goes through the indices in order, so no two tasks write one element. #}
{% extends "c/kernel.c" %}
{% block body %}
{% set b, pick = var("b", t.batch), var("pick", t.picks) %}
{% set flat, column = lanes("j", t.rows * t.width), lanes("j", t.width) %}
  const int first_b = task / {{ blocks }} * {{ task_outer }};
  const int low = task % {{ blocks }} * {{ block * W }}, high = MIN(low + {{ block * W }}, {{ t.rows }});
  for (int b = first_b; b < MIN(first_b + {{ task_outer }}, {{ t.batch }}); b++) {
{% if not in_place %}
    for (int j = low * {{ t.width }} / W; j * W < high * {{ t.width }}; j++) {
      {{ flat.setup }}
      {{ type }} start;
      {{ assign("start", table, b * (t.rows * t.width) + flat.index) | indent(6) }}
      {{ write(out, b * (t.rows * t.width) + flat.index, "start") }}
    }
{% endif %}
    for (int pick = 0; pick < {{ t.picks }}; pick++) {
      vi named;
      {{ assign("named", indices, b * t.picks + pick) | indent(6) }}
      const int row = clamp_index(named[0], {{ t.rows - 1 }});
      if (row < low || row >= high) continue;
      for (int j = 0; j < {{ column.vectors }}; j++) {
        {{ column.setup }}
{% set element = (b * t.rows + var("row", t.rows)) * t.width + column.index %}
        {{ type }} value;
        {{ assign("value", values, (b * t.picks + pick) * t.width + column.index) | indent(8) }}
        {{ write(out, element, "value" ~ (" + " ~ read(out, element) if t.mode == "add" else "")) }}
      }
    }
  }
{% endblock %}
