{# Elementwise. The tensor is walked as rows that are chosen so that its operands' views are contiguous along them. #}
{% extends "c/kernel.c" %}
{% block body %}
{% set column = lanes("j", columns) %}
  const int first_row = task / {{ segments }} * {{ task_rows }}, first = task % {{ segments }} * {{ task_vectors }};
  for (int row = first_row; row < MIN(first_row + {{ task_rows }}, {{ rows }}); row++)
    for (int j = first; j < MIN(first + {{ task_vectors }}, {{ column.vectors }}); j++) {
      {{ column.setup }}
      {{ store(var("row", rows) * columns + column.index) | indent(6) }}
    }
{% endblock %}
