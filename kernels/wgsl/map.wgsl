{# Elementwise: a thread for each element. #}
{% extends "wgsl/kernel.wgsl" %}
{% block body %}
  let i = group * {{ threads }} + thread;
  if (i >= {{ kernel.size }}) { return; }
  {{ store(var("i", kernel.size)) | indent(2) }}
{% endblock %}
