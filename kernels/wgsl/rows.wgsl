{# Reductions along contiguous rows: a team of neighbouring threads for each row, and a pass for each round. #}
{% extends "wgsl/kernel.wgsl" %}
{% from "wgsl/reduce.wgsl" import declare, reduce with context %}
{% block declarations %}{{ declare(rounds | sum(start=[])) }}{% endblock %}
{% block body %}
{% set steps = length // lanes %}
{% set element = var("row", rows) * length + var("j", steps) * lanes %}
  // Threads past the end repeat the last row, because all must reach the barriers.
  let asked = group * {{ threads // team }} + i32(thread_id / {{ team }}u);
  let row = min(asked, {{ rows - 1 }});
  let member = thread & {{ team - 1 }};
{% if held %}
  // Each thread keeps its part of the row in registers, for all the passes.
{% for value in held %}
  var held{{ value }}: array<vec4<f32>, {{ -(-steps // team) }}>;
{% endfor %}
  for (var trip = 0; trip < {{ -(-steps // team) }}; trip++) {
    let j = min(trip * {{ team }} + member, {{ steps - 1 }});
{% for value in held %}
    {{ assign_all_vec4([("held%d[trip]" % value, value)], element) | indent(4) }}
{% endfor %}
  }
{% endif %}
{% for round in rounds %}
  {{ reduce(round, element, 1) | indent(2) }}
{% endfor %}
  if (asked != row) { return; }
{% if rows in sizes %}
  if (member == 0) {{ store(var("row", rows), known, rows) | indent(2) }}
{% endif %}
{% if rows * length in sizes %}
  for (var trip = 0; trip < {{ -(-steps // team) }}; trip++) {
    let j = trip * {{ team }} + member;
    {{ "if (j < %d) " % steps if steps % team }}{{ (store_vec4 if lanes > 1 else store)(element, known, rows * length) | indent(4) }}
  }
{% endif %}
{% endblock %}
