{# Attention's forward pass where there are too few queries to fill the lanes, as in decoding. A task is one query. It
   meets a vector's worth of keys at a time: their products run along the width, and their scores lie across the lanes. #}
{% extends "c/kernel.c" %}
{% block body %}
{% set query, key, keys = var("o", own), var("t", other), lanes("tv", other) %}
{% set near, far = lanes("dv", f.width), lanes("dv", f.value_width) %}
  const int o = task % {{ own }}, own_head = task / {{ own }} % {{ own_heads }}, b = task / {{ own * own_heads }};
  vf *const x = scratch, *const sums = x + {{ near.vectors }};
  for (int dv = 0; dv < {{ near.vectors }}; dv++) {
    {{ near.setup }}
    {{ assign("x[dv]", own_near.value, own_near.index(query, near.index)) | indent(4) }}
  }
  for (int dv = 0; dv < {{ far.vectors }}; dv++) sums[dv] = splat(0);
  vf top = splat(-__FLT_MAX__), total = splat(0);  // the running maximum, and each lane's sum of exponentials

{% if fill %}
  for (int trip = 0; trip < {{ keys.vectors }}; trip++) {
    const int tv = (MAX(o - {{ behind }}, 0) / W + trip) % {{ keys.vectors }};  // the band first
{% else %}
  for (int tv = MAX(o - {{ behind }}, 0) / W; tv * W < MIN(o + 1 + {{ ahead }}, {{ other }}); tv++) {
{% endif %}
    {{ keys.setup }}
    const int count = n;
    const vi lead = tv * W + LANES - o;
    vi seen = (lead >= {{ -behind }}) & (lead <= {{ ahead }}) & (LANES < count);
    vf bias = splat(0), keep = splat(1), square[W];
{% if bias is not none %}
    {{ assign("bias", bias, score_index(query, keys.index)) | indent(4) }}
{% endif %}
{% if fill %}
    const vi filled = (~seen | (bias == __builtin_inff())) & (LANES < count);
    seen &= abs_f32(bias) != __builtin_inff();
    if (!across_min_i32(seen)[0] && (top > {{ clear }})[0]) continue;
{% elif bias is not none %}
    seen &= bias != -__builtin_inff();
    if (!across_min_i32(seen)[0]) continue;
{% endif %}
{% if keep is not none %}
    {{ assign("keep", keep, score_index(query, keys.index)) | indent(4) }}
{% endif %}
    UNROLL for (int u = 0; u < W; u++) square[u] = splat(0);
    for (int dv = 0; dv < {{ near.vectors }}; dv++) {
      {{ near.setup }}
      UNROLL for (int u = 0; u < W; u++) {
        const int t = tv * W + MIN(u, count - 1);
        vf part;
        {{ assign("part", other_near.value, other_near.index(key, near.index)) | indent(8) }}
        const vf more = muladd(part, x[dv], square[u]);
        square[u] = n < W ? where_f32(LANES < n, more, square[u]) : more;
      }
    }
    transpose(square);
    UNROLL for (int u = 1; u < W; u++) square[0] += square[u];
    vf s = where_f32(seen, square[0] * {{ scale }} + bias, splat(-__builtin_inff()));
{% if fill %}
    s = where_f32(filled, {{ fill }}, s);
{% endif %}
    const vf highest = max_f32(top, across_max_f32(s));
    vf both[2] = {s - highest, top - highest};
    exp_each(2, both);
    const vf p = both[0] * keep, shrink = both[1];
    top = highest, total = total * shrink + both[0];
    for (int dv = 0; dv < {{ far.vectors }}; dv++) {
      {{ far.setup }}
      vf sum = sums[dv] * shrink;
      UNROLL for (int u = 0; u < W; u++) {
        if (u >= count) break;
        const int t = tv * W + u;
        vf part;
        {{ assign("part", other_far.value, other_far.index(key, far.index)) | indent(8) }}
        sum = muladd(splat(p[u]), part, sum);
      }
      sums[dv] = sum;
    }
  }

  total = across_sum_f32(total);
  const vi blind = total == 0;
  const vf share = where_f32(blind, splat(0), 1.0f / total);
  for (int dv = 0; dv < {{ far.vectors }}; dv++) {
    {{ far.setup }}
    {{ write(out, results[0].index(query, far.index), "sums[dv] * share") }}
  }
  const int n = 1;
  {{ write(out, results[1].index(query, 0), "where_f32(blind, splat(0), top)") }}
  {{ write(out, results[2].index(query, 0), "where_f32(blind, splat(0), log_f32(total))") }}
{% endblock %}
