{# Elementwise: a thread for each element, or for each four. #}
{% extends "wgsl/kernel.wgsl" %}
{% block body %}
{% set count = kernel.size // lanes %}
  let i = group * {{ threads }} + thread;
  if (i >= {{ count }}) { return; }
  {{ (store_four if lanes > 1 else store)(var("i", count) * lanes) | indent(2) }}
{% endblock %}
