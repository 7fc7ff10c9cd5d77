{# A task is a block of the result. For each stretch of k it packs the right operand into panels, which stay in the
   second-level cache, and runs bands of the left operand past them. The epilogue takes each band while it is hot.
   Every element is summed in the same order however the blocks are cut.

   Stretches are counted in words. A word is one term of the sum, or a `pair` of them in bfloat16. #}
{% extends "c/kernel.c" %}
{% macro tiles(rows) %}
{% set call = "a + r * a_row, a_row, a_step, panel, %d, c + r * %d + v, %d, w0 > 0" % (panel_vectors, block_vectors, block_vectors) %}
{% set last = lanes("j", p.n).vectors % panel_vectors %}
{% if last %}
if (v + {{ panel_vectors }} > vectors) multiply{{ "_pairs" * pair }}({{ rows }}, {{ last }}, depth, {{ call }});
else
{% endif %}
multiply{{ "_pairs" * pair }}({{ rows }}, {{ panel_vectors }}, depth, {{ call }});
{%- endmacro %}

{# The vector number `wv` of a line's words. #}
{% macro along(target, operand, index, address) %}
{% set ks = lanes("kv", p.k) %}
{% if not pair %}
const int kv = wv;
{{ ks.setup }}
{{ assign(target, operand, index) }}
{%- elif address and p.k % (2 * W) == 0 %}
const int k = wv * 2 * W;
const float *here;
{{ point("here", address) }}
{{ target }} = load_f32(here, W);
{%- else %}
vf two[2] = {0};
UNROLL for (int kv = 2 * wv; kv < 2 * wv + 2; kv++){{ " if (kv < %d)" % ks.vectors if ks.vectors % 2 }} {
  {{ ks.setup }}
  {{ assign("two[kv - 2 * wv]", unrounded(operand), index) | indent(2) }}
  two[kv - 2 * wv] = where_f32(LANES < n, two[kv - 2 * wv], splat(0));
}
{{ target }} = pairs_along(two[0], two[1]);
{%- endif %}
{% endmacro %}

{# The word number `w` of a vector of lines. #}
{% macro across(target, operand, index) %}
{% if pair %}
vf two[2] = {0};
UNROLL for (int k = 2 * w; k < 2 * w + 2; k++){{ " if (k < %d)" % p.k if p.k < 2 * words }}
  {{ assign("two[k - 2 * w]", unrounded(operand), index) | indent(2) }}
{{ target }} = pairs_across{{ "_rounded" if unrounded(operand) == operand }}(two[0], two[1]);
{%- else %}
const int k = w;
{{ assign(target, operand, index) }}
{%- endif %}
{% endmacro %}

{% block body %}
{% set b, i, j, k = var("b", p.batch), var("i", p.m), var("j", p.n), var("k", p.k) %}
{% set iv, js, ks = lanes("iv", p.m), lanes("jv", p.n), lanes("kv", p.k) %}
  const int b = task / {{ row_blocks * column_blocks }};
  const int first_row = task / {{ column_blocks }} % {{ row_blocks }} * {{ block_rows }};
  const int first_vector = task % {{ column_blocks }} * {{ block_vectors }};
  const int vectors = MIN({{ block_vectors }}, {{ js.vectors }} - first_vector);
  vf *const panels = scratch, *const band = panels + {{ stretch * block_vectors }}, *const sums = band + {{ band_rows * stretch // W }};
#define PANEL(v) (panels + (v) / {{ panel_vectors }} * {{ stretch * panel_vectors }} + (v) % {{ panel_vectors }})

{% if in_tiles %}
  TILES_BEGIN(tile_shapes);
{% endif %}
  for (int w0 = 0; w0 < {{ words }}; w0 += {{ stretch }}) {
    const int depth = MIN({{ stretch }}, {{ words }} - w0);
{% if right_along == "k" %}
    for (int v = 0; v < vectors; v++)
      for (int wv = w0 / W; wv * W < w0 + depth; wv++) {
        vf square[W];
        UNROLL for (int u = 0; u < W; u++) {
          const int j = {{ "MIN((first_vector + v) * W + u, %d)" % (p.n - 1) if p.n % W else "(first_vector + v) * W + u" }};
          {{ along("square[u]", right, right_index(b, ks.index, j), right_address) | indent(10) }}
        }
        transpose(square);
        UNROLL for (int u = 0; u < W; u++) PANEL(v)[(wv * W - w0 + u) * {{ panel_vectors }}] = square[u];
      }
{% else %}
    for (int w = w0; w < w0 + depth; w++)
      for (unsigned v = 0; v < vectors; v++) {
        const int jv = first_vector + v;
        {{ js.setup }}
        {{ across("PANEL(v)[(w - w0) * %d]" % panel_vectors, right, right_index(b, k, js.index)) | indent(8) }}
      }
{% endif %}

    for (int i0 = first_row; i0 < MIN(first_row + {{ block_rows }}, {{ p.m }}); i0 += {{ band_rows }}) {
      const int rows = MIN({{ band_rows }}, {{ p.m }} - i0);
      const float *a = (float *)band;
{% if left_along == "memory" %}
      const long long a_row = {{ left_address.index.stride_in("i") // (1 + pair) }}, a_step = 1;
      const int i = i0, k = w0 * {{ 1 + pair }};
      {{ point("a", left_address) | indent(6) }}
{% elif left_along == "k" %}
      const long long a_row = {{ stretch }}, a_step = 1;
      for (int i = i0; i < i0 + rows; i++)
        for (int wv = w0 / W; wv * W < w0 + depth; wv++) {
          {{ along("band[(i - i0) * %d + wv - w0 / W]" % (stretch // W), left, left_index(b, i, ks.index), left_address) | indent(10) }}
        }
{% elif in_tiles %}
      const long long a_row = {{ stretch }};
      for (int wv = w0 / W; wv * W < w0 + depth; wv++)
        for (int iv = i0 / W; iv * W < i0 + rows; iv++) {
          {{ iv.setup }}
          vf square[W];
          UNROLL for (int w = wv * W; w < wv * W + W; w++) {
            {{ across("square[w - wv * W]", left, left_index(b, iv.index, k)) | indent(12) }}
          }
          transpose(square);
          UNROLL for (int u = 0; u < W; u++) band[(iv * W - i0 + u) * {{ stretch // W }} + wv - w0 / W] = square[u];
        }
{% else %}
      const long long a_row = 1, a_step = {{ band_rows }};
      for (int iv = i0 / W; iv * W < i0 + rows; iv++) {
        {{ iv.setup }}
        for (int w = w0; w < w0 + depth; w++) {
          {{ across("band[(w - w0) * %d + iv - i0 / W]" % (band_rows // W), left, left_index(b, iv.index, k)) | indent(10) }}
{% if left_columns %}
          for (int k = w * {{ 1 + pair }}; k < (w + 1) * {{ 1 + pair }}; k++) {
            const float *here;
            {{ point("here", left_columns) | indent(12) }}
            __builtin_prefetch(here + {{ band_rows // (1 + kernel.slots[left_columns.slot].is_narrow) }}, 0, 2);  // the next band's part of this row
          }
{% endif %}
        }
      }
{% endif %}
      vf *const c = sums{% if stretch < words %} + (i0 - first_row) * {{ block_vectors }}{% endif %};
      for (int v = 0; v < vectors; v += {{ panel_vectors }}) {
        const vf *const panel = PANEL(v);
{% if in_tiles %}
        multiply_tiles(depth, a, a_row, panel, c + v, {{ block_vectors }}, w0 > 0);
{% else %}
        int r = 0;
        for (; r + 6 <= rows; r += 6) {
{% if streamed %}
          // What the epilogue will touch of this tile arrives while it is multiplied.
          if (w0 + depth == {{ words }})
            UNROLL for (int u = 0; u < 6; u++) {
              const long long at = ((long long)b * {{ p.m }} + i0 + r + u) * {{ p.n }} + (first_vector + v) * W;
{% for slot in streamed %}
{% for line in range(0, panel_vectors * W, 16) %}
              __builtin_prefetch(b{{ slot }} + at + {{ line }}, 0, 2);
{% endfor %}
{% endfor %}
            }
{% endif %}
          {{ tiles(6) | indent(10) }}
        }
{% if p.m % 6 %}
        if (r < rows) {
          {{ tiles(p.m % 6) | indent(10) }}
        }
{% endif %}
{% endif %}
      }

      if (w0 + depth == {{ words }})
        for (int i = i0; i < i0 + rows; i++)
          for (int jv = first_vector; jv < first_vector + vectors; jv++) {
            {{ js.setup }}
            const vf product = c[(i - i0) * {{ block_vectors }} + jv - first_vector];
            {{ store((b * p.m + i) * p.n + js.index, {anchor: "product"}) | indent(12) }}
          }
    }
  }
{% if in_tiles %}
  TILES_END();
{% endif %}
#undef PANEL
{% endblock %}
