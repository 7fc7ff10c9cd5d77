{# Reductions along contiguous rows: a team of neighbouring threads for each row, and a pass for each round. #}
{% extends "wgsl/kernel.wgsl" %}
{% from "wgsl/reduce.wgsl" import declare, reduce %}
{% block declarations %}{{ declare(rounds | sum(start=[]), threads, team) }}{% endblock %}
{% block body %}
{% set element = var("row", rows) * length + var("j", length) %}
  // Threads past the end repeat the last row, because all must reach the barriers.
  let place = group * {{ threads // team }} + thread / {{ team }};
  let row = min(place, {{ rows - 1 }});
  let member = thread & {{ team - 1 }};
{% for round in rounds %}
  {{ reduce(round, length, team, 1, terms(round, element, known)) | indent(2) }}
{% endfor %}
  if (place != row) { return; }
{% if kernel.size == rows %}
  if (member == 0) {{ store(var("row", rows), known) | indent(2) }}
{% else %}
  for (var turn = 0; turn < {{ -(-length // team) }}; turn++) {
    let j = turn * {{ team }} + member;
    if (j < {{ length }}) {{ store(element, known) | indent(4) }}
  }
{% endif %}
{% endblock %}
