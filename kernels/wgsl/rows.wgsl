{# Reductions along contiguous rows: a team of neighbouring threads for each row, and a pass for each round. #}
{% extends "wgsl/kernel.wgsl" %}
{% from "wgsl/reduce.wgsl" import declare, reduce with context %}
{% block declarations %}{{ declare(rounds | sum(start=[])) }}{% endblock %}
{% block body %}
{% set steps = length // lanes %}
{% set element = var("row", rows) * length + var("j", steps) * lanes %}
  // Threads past the end repeat the last row, because all must reach the barriers.
  let place = group * {{ threads // team }} + i32(thread_id / {{ team }}u);
  let row = min(place, {{ rows - 1 }});
  let member = thread & {{ team - 1 }};
{% for round in rounds %}
  {{ reduce(round, element, 1) | indent(2) }}
{% endfor %}
  if (place != row) { return; }
{% if kernel.size == rows %}
  if (member == 0) {{ store(var("row", rows), known) | indent(2) }}
{% else %}
  for (var turn = 0; turn < {{ -(-steps // team) }}; turn++) {
    let j = turn * {{ team }} + member;
    {{ "if (j < %d) " % steps if steps % team }}{{ (store_four if lanes > 1 else store)(element, known) | indent(4) }}
  }
{% endif %}
{% endblock %}
