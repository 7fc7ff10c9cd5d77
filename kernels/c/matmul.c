{# A task is a block of the result. For each stretch of k it packs the right operand into panels, which stay in the
   second-level cache, and runs bands of the left operand past them. The epilogue takes each band while it is hot.
   Every element is summed in the same order however the blocks are cut. #}
{% extends "c/kernel.c" %}
{% macro tiles(rows) %}
{% set call = "a + r * a_row, a_row, a_step, panel, %d, c + r * %d + v, %d, k0 > 0" % (panel_vectors, block_vectors, block_vectors) %}
{% set last = lanes("j", p.n).vectors % panel_vectors %}
{% if last %}
if (v + {{ panel_vectors }} > vectors) multiply({{ rows }}, {{ last }}, depth, {{ call }});
else
{% endif %}
multiply({{ rows }}, {{ panel_vectors }}, depth, {{ call }});
{%- endmacro %}
{% block body %}
{% set b, i, j, k = var("b", p.batch), var("i", p.m), var("j", p.n), var("k", p.k) %}
{% set iv, js, ks = lanes("iv", p.m), lanes("jv", p.n), lanes("kv", p.k) %}
  const int b = task / {{ row_blocks * column_blocks }};
  const int first_row = task / {{ column_blocks }} % {{ row_blocks }} * {{ block_rows }};
  const int first_vector = task % {{ column_blocks }} * {{ block_vectors }};
  const int vectors = MIN({{ block_vectors }}, {{ js.vectors }} - first_vector);
  vf *const panels = scratch, *const band = panels + {{ stretch * block_vectors }}, *const sums = band + {{ band_rows * stretch // W }};
#define PANEL(v) (panels + (v) / {{ panel_vectors }} * {{ stretch * panel_vectors }} + (v) % {{ panel_vectors }})

  for (int k0 = 0; k0 < {{ p.k }}; k0 += {{ stretch }}) {
    const int depth = MIN({{ stretch }}, {{ p.k }} - k0);
{% if right_along == "k" %}
    for (int v = 0; v < vectors; v++)
      for (int kv = k0 / W; kv * W < k0 + depth; kv++) {
        {{ ks.setup }}
        vf square[W];
        UNROLL for (int u = 0; u < W; u++) {
          const int j = {{ "MIN((first_vector + v) * W + u, %d)" % (p.n - 1) if p.n % W else "(first_vector + v) * W + u" }};
          {{ assign("square[u]", right, right_index(b, ks.index, j)) | indent(10) }}
        }
        transpose(square);
        UNROLL for (int u = 0; u < W; u++) PANEL(v)[(kv * W - k0 + u) * {{ panel_vectors }}] = square[u];
      }
{% else %}
    for (int k = k0; k < k0 + depth; k++)
      for (unsigned v = 0; v < vectors; v++) {
        const int jv = first_vector + v;
        {{ js.setup }}
        {{ assign("PANEL(v)[(k - k0) * %d]" % panel_vectors, right, right_index(b, k, js.index)) | indent(8) }}
      }
{% endif %}

    for (int i0 = first_row; i0 < MIN(first_row + {{ block_rows }}, {{ p.m }}); i0 += {{ band_rows }}) {
      const int rows = MIN({{ band_rows }}, {{ p.m }} - i0);
      const float *a = (float *)band;
{% if left_along == "memory" %}
      const long a_row = {{ left_address.index.stride_in("i") }}, a_step = 1;
      const int i = i0, k = k0;
      {{ point("a", left_address) | indent(6) }}
{% elif left_along == "k" %}
      const long a_row = {{ stretch }}, a_step = 1;
      for (int i = i0; i < i0 + rows; i++)
        for (int kv = k0 / W; kv * W < k0 + depth; kv++) {
          {{ ks.setup }}
          {{ assign("band[(i - i0) * %d + kv - k0 / W]" % (stretch // W), left, left_index(b, i, ks.index)) | indent(10) }}
        }
{% else %}
      const long a_row = 1, a_step = {{ band_rows }};
      for (int iv = i0 / W; iv * W < i0 + rows; iv++) {
        {{ iv.setup }}
        for (int k = k0; k < k0 + depth; k++) {
          {{ assign("band[(k - k0) * %d + iv - i0 / W]" % (band_rows // W), left, left_index(b, iv.index, k)) | indent(10) }}
{% if left_columns %}
          {
            const float *here;
            {{ point("here", left_columns) | indent(12) }}
            __builtin_prefetch(here + {{ band_rows }}, 0, 2);  // the next band's part of this row
          }
{% endif %}
        }
      }
{% endif %}
      vf *const c = sums{% if stretch < p.k %} + (i0 - first_row) * {{ block_vectors }}{% endif %};
      for (int v = 0; v < vectors; v += {{ panel_vectors }}) {
        const vf *const panel = PANEL(v);
        int r = 0;
        for (; r + 6 <= rows; r += 6) {
{% if streamed %}
          // What the epilogue will touch of this tile arrives while it is multiplied.
          if (k0 + depth == {{ p.k }})
            UNROLL for (int u = 0; u < 6; u++) {
              const long at = ((long)b * {{ p.m }} + i0 + r + u) * {{ p.n }} + (first_vector + v) * W;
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
      }

      if (k0 + depth == {{ p.k }})
        for (int i = i0; i < i0 + rows; i++)
          for (int jv = first_vector; jv < first_vector + vectors; jv++) {
            {{ js.setup }}
            const vf product = c[(i - i0) * {{ block_vectors }} + jv - first_vector];
            {{ store((b * p.m + i) * p.n + js.index, {anchor: "product"}) | indent(12) }}
          }
    }
  }
#undef PANEL
{% endblock %}
