{# Elementwise: a thread for each element, or for each vec4. #}
{% extends "wgsl/kernel.wgsl" %}
{% block body %}
{% set count = kernel.size // lanes %}
  let i = group * {{ threads }} + thread;
  if (i >= {{ count }}) { return; }
  {{ (store_vec4 if lanes > 1 else store)(var("i", count) * lanes) | indent(2) }}
{% endblock %}
