{# A reduction down the middle axis of (outer, length, inner). Neighbouring threads take neighbouring columns. #}
{% extends "wgsl/kernel.wgsl" %}
{% from "wgsl/reduce.wgsl" import declare, reduce with context %}
{% block declarations %}{{ declare([r]) }}{% endblock %}
{% block body %}
{% set result = var("result", outer * inner) %}
  // Threads past the end repeat the last column, because all must reach the barriers.
  let asked = group * {{ threads // team }} + (thread & {{ threads // team - 1 }});
  let result = min(asked, {{ outer * inner - 1 }});
  let member = i32(thread_id / {{ threads // team }}u);
  {{ reduce([r], (result // inner * length + var("j", length)) * inner + result % inner, threads // team) | indent(2) }}
  if ((asked == result) & (member == 0)) {{ store(result, known) | indent(2) }}
{% endblock %}
