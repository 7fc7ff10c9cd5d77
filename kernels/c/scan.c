{# The selective scan. A task takes a block of channels, across the vector lanes, through time a chunk at a time.
   The forward pass stores the state before each chunk; the backward pass recomputes a chunk's states from it. #}
{% extends "c/kernel.c" %}

{% block body %}
{% set b, k, t, s, channel = var("b", f.batch), var("k", f.chunks), var("t", f.time), var("s", f.width), lanes("j", f.channels) %}
{% set i = channel.index %}
{% set together = [4, L] | min %}
{% set padded = -(-L // together) * together %}
{% macro each_vector() %}for (int v = 0, j = first; v < count; v++, j++){% endmacro %}
{% macro each_step() %}for (int u = 0, t = k * {{ L }}; u < steps; u++, t++){% endmacro %}
{% macro decays() %}
vf decay[{{ padded }}];
for (int u = 0; u < {{ padded }}; u += {{ together }}) {
  vf some[{{ together }}];
  UNROLL for (int w = 0; w < {{ together }}; w++) some[w] = delta[u + w] * rates[v][s];
  exp_each({{ together }}, some);
  UNROLL for (int w = 0; w < {{ together }}; w++) decay[u + w] = some[w];
}
{%- endmacro %}
  const int b = task / {{ f.blocks }}, block = task % {{ f.blocks }};
  const int first = block * {{ V }}, count = MIN({{ V }}, {{ channel.vectors }} - first);
  // For each vector of channels and each state: a, and the state or its gradient.
  vf (*const rates)[{{ f.width }}] = (void *)scratch, (*const carried)[{{ f.width }}] = rates + {{ V }};
{% if f.part == "backward" %}
  vf (*const da)[{{ f.width }}] = carried + {{ V }}, dd[{{ V }}] = {0};
  // The gradients of b and c, still to be summed across the lanes.
  vf (*const db)[{{ L }}] = (void *)(da + {{ V }}), (*const dc)[{{ L }}] = db + {{ f.width }};
{% endif %}
  {{ each_vector() }} for (int s = 0; s < {{ f.width }}; s++) {
    {{ channel.setup }}
    {{ fetch("rates[v][s]", "a", s, i) | indent(4) }}
    {{ fetch("carried[v][s]", "h0" if f.part == "forward" else "gh", b, s, i) | indent(4) }}
{% if f.part == "backward" %}
    da[v][s] = splat(0);
{% endif %}
  }

  for (int trip = 0; trip < {{ f.chunks }}; trip++) {
    const int k = {{ "trip" if f.part == "forward" else "%d - trip" % (f.chunks - 1) }};
    const int steps = {{ "MIN(%d, %d - k * %d)" % (L, f.time, L) if f.time % L else L }};
{% if f.part == "backward" %}
    for (int s = 0; s < {{ f.width }}; s++) for (int u = 0; u < {{ L }}; u++) db[s][u] = dc[s][u] = splat(0);
{% endif %}
    {{ each_vector() }} {
      {{ channel.setup }}
      vf skip, x[{{ L }}], raw[{{ L }}], delta[{{ padded }}]{{ " = {0}" if f.time % 16 }}, drive[{{ L }}], y[{{ L }}];
      {{ fetch("skip", "d", i) | indent(6) }}
      {{ each_step() }} {
        {{ fetch("x[u]", "x", b, t, i) | indent(8) }}
        {{ fetch("raw[u]", "delta", b, t, i) | indent(8) }}
        delta[u] = {{ "softplus_f32(raw[u])" if f.softplus else "raw[u]" }};
        drive[u] = where_f32(LANES < n, delta[u] * x[u], splat(0));
        y[u] = skip * x[u];
      }
{% if f.part == "forward" %}
      for (int s = 0; s < {{ f.width }}; s++) {
        vf h = carried[v][s], input, output;
        {{ put("states", "h", b, k, s, i) }}
        {{ decays() | indent(8) }}
        {{ each_step() }} {
          {{ fetch("input", "b", b, t, s) | indent(10) }}
          {{ fetch("output", "c", b, t, s) | indent(10) }}
          h = muladd(decay[u], h, drive[u] * input);
          y[u] = muladd(h, output, y[u]);
        }
        carried[v][s] = h;
      }
      {{ each_step() }} {
{% if f.gated %}
        vf z;
        {{ fetch("z", "z", b, t, i) | indent(8) }}
        y[u] *= silu_f32(z);
{% endif %}
        {{ put("y", "y[u]", b, t, i) }}
      }
{% else %}
      vf dy[{{ L }}], dz[{{ L }}], ddrive[{{ L }}], ddelta[{{ L }}];
      {{ each_step() }} {
        {{ fetch("dy[u]", "g", b, t, i) | indent(8) }}
{% if f.gated %}
        vf z;
        {{ fetch("z", "z", b, t, i) | indent(8) }}
        const vf gate = sigmoid_f32(z);
        dz[u] = dy[u] * gate * (1.0f + z * (1.0f - gate));
        dy[u] *= z * gate;
{% endif %}
        dy[u] = where_f32(LANES < n, dy[u], splat(0));
        ddrive[u] = ddelta[u] = splat(0);
      }
      for (int s = 0; s < {{ f.width }}; s++) {
        vf h, input, output, kept[{{ L }}];
        {{ decays() | indent(8) }}
        {{ fetch("h", "states", b, k, s, i) | indent(8) }}
        {{ each_step() }} {
          {{ fetch("input", "b", b, t, s) | indent(10) }}
          kept[u] = decay[u] * h;
          h = muladd(drive[u], input, kept[u]);
          dc[s][u] = muladd(h, dy[u], dc[s][u]);
{% if f.gated %}
          {{ fetch("output", "c", b, t, s) | indent(10) }}
          y[u] = muladd(h, output, y[u]);
{% endif %}
        }
        vf dh = carried[v][s], drate = splat(0);
        for (int u = steps - 1, t = k * {{ L }} + u; u >= 0; u--, t--) {
          {{ fetch("input", "b", b, t, s) | indent(10) }}
          {{ fetch("output", "c", b, t, s) | indent(10) }}
          dh = muladd(dy[u], output, dh);
          ddrive[u] = muladd(dh, input, ddrive[u]);
          db[s][u] = muladd(dh, drive[u], db[s][u]);
          const vf dexponent = dh * kept[u];
          ddelta[u] = muladd(dexponent, rates[v][s], ddelta[u]);
          drate = muladd(dexponent, delta[u], drate);
          dh *= decay[u];
        }
        carried[v][s] = dh;
        da[v][s] += drate;
      }
      vf dskip = splat(0);
      {{ each_step() }} {
        dskip = muladd(dy[u], x[u], dskip);
        {{ put("dx", "ddrive[u] * delta[u] + dy[u] * skip", b, t, i) }}
        {{ put("ddelta", "(ddelta[u] + ddrive[u] * x[u])" ~ (" * sigmoid_f32(raw[u])" if f.softplus else ""), b, t, i) }}
{% if f.gated %}
        {{ put("dz", "dz[u] * y[u]", b, t, i) }}
{% endif %}
      }
      dd[v] += dskip;
{% endif %}
    }
{% if f.part == "backward" %}
    for (int s = 0; s < {{ f.width }}; s++) {{ each_step() }} {
      const int n = 1;
      {{ put("db", "across_sum_f32(db[s][u])", b, var("block", f.blocks), s, t) }}
      {{ put("dc", "across_sum_f32(dc[s][u])", b, var("block", f.blocks), s, t) }}
    }
{% endif %}
  }

  {{ each_vector() }} for (int s = 0; s < {{ f.width }}; s++) {
    {{ channel.setup }}
{% if f.part == "forward" %}
    {{ put("states", "carried[v][s]", b, f.chunks, s, i) }}
{% else %}
    {{ put("dh0", "carried[v][s]", b, s, i) }}
    {{ put("da", "da[v][s]", b, s, i) }}
    {{ put("dd", "dd[v]", b, i) }}
{% endif %}
  }
{% endblock %}
