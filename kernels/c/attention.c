{# The three passes of attention. A task holds a block of its own positions across the vector lanes (queries, or keys
   in the pass for their gradients) and meets the other positions a tile at a time, so softmax needs no work across lanes.

     forward:  s = K q;  p = softmax(s), kept running;               first  += Vᵀ p
     queries:  s = K q;  dp = V g;  ds = p (dp - delta);             first  += Kᵀ ds
     keys:     s = Q k;  dp = G v;  ds likewise;  first += Qᵀ ds;    second += Gᵀ p
#}
{% extends "c/kernel.c" %}

{# c (+)= a b, for `rows` rows of the own block's width. #}
{% macro product(rows, depth, a, a_row, a_step, b, c, add) %}
{
  int r = 0;
  for (; r + 4 <= {{ rows }}; r += 4)
    multiply(4, {{ V }}, {{ depth }}, {{ a }} + r * {{ a_row }}, {{ a_row }}, {{ a_step }}, {{ b }}, {{ V }}, {{ c }} + r * {{ V }}, {{ V }}, {{ add }});
  for (; r < {{ rows }}; r++)
    multiply(1, {{ V }}, {{ depth }}, {{ a }} + r * {{ a_row }}, 0, {{ a_step }}, {{ b }}, {{ V }}, {{ c }} + r * {{ V }}, {{ V }}, {{ add }});
}
{%- endmacro %}

{# The own block of an operand, with positions across the lanes. #}
{% macro load_own(name, operand) %}
{% set d = lanes("dv", operand.width) %}
for (int v = 0; v < {{ V }}; v++)
  for (int dv = 0; dv < {{ d.vectors }}; dv++) {
    {{ d.setup }}
    vf square[W];
    UNROLL for (int u = 0; u < W; u++) {
      const int t = MIN(own0 + v * W + u, {{ own - 1 }});
      {{ assign("square[u]", operand.value, operand.index(var("t", own), d.index)) | indent(6) }}
    }
    transpose(square);
    UNROLL for (int u = 0; u < W; u++) {{ name }}[(dv * W + u) * {{ V }} + v] = square[u];
  }
{%- endmacro %}

{# The other positions' tile of an operand as plain rows: where it lies in memory, or else copied. #}
{% macro load_other(name, operand) %}
{% set d = lanes("dv", operand.width) %}
{% set found = rows_in_memory(operand.value, operand.index(var("t", other), var("d", operand.width)), "t", "d") %}
const float *{{ name }} = (float *){{ name }}_copy;
{% if found %}
const long long {{ name }}_row = {{ found.index.stride_in("t") }};
{
  const int t = t0, d = 0;
  {{ point(name, found) | indent(2) }}
}
{% else %}
const long long {{ name }}_row = {{ d.vectors * W }};
for (int t = t0; t < t0 + count; t++)
  for (int dv = 0; dv < {{ d.vectors }}; dv++) {
    {{ d.setup }}
    {{ assign("%s_copy[(t - t0) * %d + dv]" % (name, d.vectors), operand.value, operand.index(var("t", other), d.index)) | indent(4) }}
  }
{% endif %}
{% endmacro %}

{% macro write_own(name, result, factor) %}
{% set d = lanes("dv", result.width) %}
for (int v = 0; v < live; v++)
  for (int dv = 0; dv < {{ d.vectors }}; dv++) {
    {{ d.setup }}
    vf square[W];
    UNROLL for (int u = 0; u < W; u++) square[u] = {{ name }}[(dv * W + u) * {{ V }} + v] * {{ factor }};
    transpose(square);
    UNROLL for (int u = 0; u < W; u++) {
      const int t = own0 + v * W + u;
      if (t < {{ own }}) {{ write(out, result.index(var("t", own), d.index), "square[u]") }}
    }
  }
{%- endmacro %}

{% block body %}
{% set mine = lanes("ov", own) %}
{% set query, key = (var("t", other), mine.index) if part == "keys" else (mine.index, var("t", other)) %}
  const int own0 = task % {{ blocks }} * {{ V }} * W, own_head = task / {{ blocks }} % {{ own_heads }}, b = task / {{ blocks * own_heads }};
  const int live = MIN({{ V }}, {{ mine.vectors }} - own0 / W);
{% for name in ["x", "y", "first", "second", "scores", "slopes", "near_copy", "far_copy"] %}
  vf *const {{ name }} = scratch + {{ loop.index0 * array_length }};
{% endfor %}
  {{ load_own("x", own_near) | indent(2) }}
{% if part != "forward" %}
  {{ load_own("y", own_far) | indent(2) }}
{% endif %}
  for (int i = 0; i < {{ padded_width * V }}; i++) first[i] = second[i] = splat(0);
  vf top[{{ V }}], total[{{ V }}];  // each query's running maximum, and its sum of exponentials
  for (int v = 0; v < {{ V }}; v++) top[v] = splat(-__FLT_MAX__), total[v] = splat(0);

  // The band, and then for a fill what lies after it and before it.
  const int begin = clamp_index(own0 - {{ behind }}, {{ other }}), stop = MAX(begin, MIN(own0 + {{ V }} * W + {{ ahead }}, {{ other }}));
  const int spans[3][2] = { {begin, stop}, {stop, {{ other }}}, {0, begin} };
  for (int span = 0; span < {{ 3 if fill else 1 }}; span++) for (int member = 0; member < {{ members }}; member++)
    for (int t0 = spans[span][0], end = spans[span][1]; t0 < end; t0 += {{ tile }}) {
      const int count = MIN({{ tile }}, end - t0);
      int hidden = {{ "span > 0" if bias is none else 1 }};
{% if bias is not none %}
      // By the mask, as the unfilled part of a cache is.
      for (int ov = own0 / W; hidden && !span && ov < own0 / W + live; ov++) {
        {{ mine.setup }}
        for (int t = t0; hidden && t < t0 + count; t++) {
          vf bias;
          {{ assign("bias", bias, score_index(query, key)) | indent(10) }}
          hidden = !across_min_i32(({{ "abs_f32(bias) != " if filled else "bias != -" }}__builtin_inff()) & (LANES < n))[0];
        }
      }
{% endif %}
{% if fill and part == "forward" %}
      for (int ov = own0 / W; hidden && ov < own0 / W + live; ov++) {
        {{ mine.setup }}
        hidden = !across_min_i32((top[ov - own0 / W] <= {{ clear }}) & (LANES < n))[0];
      }
{% elif fill %}
      for (int t = t0; hidden && t < t0 + count; t++) {
        const int n = W;
        vf peak;
        {{ assign("peak", stats, stat_index(0, query)) | indent(8) }}
        hidden = (peak > {{ clear }})[0];
      }
{% endif %}
      if (hidden) continue;
      {{ load_other("near", other_near) | indent(6) }}
      {{ load_other("far", other_far) | indent(6) }}
      {{ product("count", f.width, "near", "near_row", 1, "x", "scores", 0) | indent(6) }}
{% if part != "forward" %}
      {{ product("count", f.value_width, "far", "far_row", 1, "y", "slopes", 0) | indent(6) }}
{% endif %}
      for (int v = 0; v < live; v++) {
        const int ov = own0 / W + v;
        {{ mine.setup }}
        vf highest = top[v];
        for (int t = t0; t < t0 + count; t++) {
          const int at = (t - t0) * {{ V }} + v;
          const vi lead = t - (ov * W + LANES);
          vi seen = (lead >= {{ -behind }}) & (lead <= {{ ahead }});
          vf s = scores[at] * {{ scale }};
{% if bias is not none %}
          vf bias;
          {{ assign("bias", bias, score_index(query, key)) | indent(10) }}
{% if filled %}
          seen &= bias != __builtin_inff();
          s = where_f32(bias == -__builtin_inff(), bias, s + bias);
{% else %}
          seen &= bias != -__builtin_inff();
          s += bias;
{% endif %}
{% endif %}
          s = where_f32(seen, s, {{ fill or "splat(-__builtin_inff())" }});
{% if part == "forward" %}
          scores[at] = s;
          highest = where_f32(s > highest, s, highest);
        }
        const vf shrink = exp_f32(top[v] - highest);
        for (int d = 0; d < {{ f.value_width }}; d++) first[d * {{ V }} + v] *= shrink;
        vf sum = total[v] * shrink;
        for (int t = t0; t < t0 + count; t++) {
          const int at = (t - t0) * {{ V }} + v;
          const vf p = exp_f32(scores[at] - highest);
          sum += p;
{% else %}
          vf peak, log_total, delta;
{% for name in ["peak", "log_total", "delta"] %}
          {{ assign(name, stats, stat_index(loop.index0, query)) | indent(10) }}
{% endfor %}
          const vf p = exp_f32(s - peak - log_total);
{% endif %}
          vf keep = splat(1);
{% if keep is not none %}
          {{ assign("keep", keep, score_index(query, key)) | indent(10) }}
{% endif %}
          scores[at] = p * keep;
{% if part == "forward" %}
        }
        top[v] = highest, total[v] = sum;
{% else %}
          slopes[at] = {{ "where_f32(seen, p, splat(0))" if fill else "p" }} * (slopes[at] * keep - delta);
        }
{% endif %}
      }
{% if part == "forward" %}
      {{ product(f.value_width, "count", "far", 1, "far_row", "scores", "first", 1) | indent(6) }}
{% else %}
      {{ product(f.width, "count", "near", 1, "near_row", "slopes", "first", 1) | indent(6) }}
{% endif %}
{% if part == "keys" %}
      {{ product(f.value_width, "count", "far", 1, "far_row", "scores", "second", 1) | indent(6) }}
{% endif %}
    }

{% if part == "forward" %}
  for (int v = 0; v < live; v++) {
    const int ov = own0 / W + v;
    {{ mine.setup }}
    const vi blind = total[v] == 0;
    {{ write(out, results[1].index(mine.index, 0), "where_f32(blind, splat(0), top[v])") }}
    {{ write(out, results[2].index(mine.index, 0), "where_f32(blind, splat(0), log_f32(total[v]))") }}
    total[v] = where_f32(blind, splat(0), 1.0f / total[v]);
  }
{% endif %}
  {{ write_own("first", results[0], "total[v]" if part == "forward" else scale) | indent(2) }}
{% if part == "keys" %}
  {{ write_own("second", results[1], "1.0f") | indent(2) }}
{% endif %}
{% endblock %}
