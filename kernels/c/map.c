{# Elementwise. The tensor is walked as rows that are chosen so that its operands' views are contiguous along them. #}
{% extends "c/kernel.c" %}
{% block body %}
{% set column = lanes("j", columns) %}
  const int first_row = task / {{ blocks }} * {{ task_outer }}, first = task % {{ blocks }} * {{ block }};
  for (int row = first_row; row < MIN(first_row + {{ task_outer }}, {{ rows }}); row++)
    for (int j = first; j < MIN(first + {{ block }}, {{ column.vectors }}); j++) {
      {{ column.setup }}
      {{ store(var("row", rows) * columns + column.index) | indent(6) }}
    }
{% endblock %}
