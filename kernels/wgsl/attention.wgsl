{# The three passes of attention; see c/attention.c for what each computes. A workgroup holds a block of its own
   positions and meets the other positions a block at a time. Each thread has R own positions (the lanes of `Own`), and for
   them every X-th other position and every X-th vector of the result's columns. The operands' blocks lie in workgroup
   memory if they fit, as rows of vectors with an odd pitch. #}
{% extends "wgsl/kernel.wgsl" %}
{% from "wgsl/grid.wgsl" import stand %}
{% set R, C, X, Y = block.own_each, block.other_each, block.columns, block.rows %}
{# Not a WGSL alias: naga's HLSL would define the type's helpers once for each name, which does not compile. #}
{% set Own = "vec%d<f32>" % R %}
{% set owns = [("x", own_near)] + ([("y", own_far)] if part != "forward" else []) %}
{% set others = [("near", other_near), ("far", other_far)] %}
{% macro own_lanes(expression) %}{{ Own }}({% for r in range(R) %}{{ expression | replace("#", r) }}, {% endfor %}){% endmacro %}

{% macro declare(name, operand, positions, count) %}
{% set t = var("t", positions) %}
{% if staged %}
var<workgroup> {{ name }}_block: array<vec4<f32>, {{ count * pitch(operand.width) }}>;
{% endif %}
// Zeros past the width. Past the last position, zeros where they would be summed.
fn fetch_{{ name }}(b: i32, own_head: i32, member: i32, position: i32, quad: i32) -> vec4<f32> {
  let t = min(position, {{ positions - 1 }});
  var vector = vec4<f32>();
{% if operand.width % 4 %}
{% for lane in range(4) %}
  {
    let d = min(quad * 4 + {{ lane }}, {{ operand.width - 1 }});
    {{ assign("vector[%d]" % lane, operand.value, operand.index(t, var("d", operand.width))) | indent(4) }}
  }
{% endfor %}
  vector = select(vec4<f32>(), vector, quad * 4 + vec4(0, 1, 2, 3) < vec4({{ operand.width }}));
{% else %}
  {{ assign_vec4("vector", operand.value, operand.index(t, var("quad", operand.width // 4) * 4)) | indent(2) }}
{% endif %}
  return {{ "select(vec4<f32>(), vector, t == position)" if overshoots and name in ["near", "far"] else "vector" }};
}
{% endmacro %}

{% block declarations %}
{% set query, key = (var("t", other), var("o", own)) if part == "keys" else (var("o", own), var("t", other)) %}
const LOWEST = -0x1.fffffep+127f;  // stands for minus infinity
var<workgroup> weights: array<vec{{ R }}<f32>, {{ C * X * (Y + 1) }}>;  // [other][own]
var<workgroup> spare: array<vec{{ R }}<f32>, {{ (C if part == "keys" else 1) * X * (Y + 1) }}>;
{% for name, operand in owns %}{{ declare(name, operand, own, R * Y) }}{% endfor %}
{% for name, operand in others %}{{ declare(name, operand, other, C * X) }}{% endfor %}
{% for name, value in [("bias", bias), ("keep", keep)] if value is not none %}
fn fetch_{{ name }}(b: i32, own_head: i32, member: i32, own: i32, other: i32) -> f32 {
  let o = min(own, {{ own - 1 }});
  let t = min(other, {{ other - 1 }});
  var value: f32;
  {{ assign("value", value, score_index(query, key)) | indent(2) }}
  return value;
}
{% endfor %}
{% if part != "forward" %}
fn fetch_stats(b: i32, own_head: i32, member: i32, position: i32) -> vec3<f32> {
  let query = min(position, {{ f.queries - 1 }});
  var three: vec3<f32>;
{% for i in range(3) %}
  {{ assign("three[%d]" % i, stats, stat_index(i, var("query", f.queries))) | indent(2) }}
{% endfor %}
  return three;
}
{% endif %}
{% endblock %}

{# A block goes through registers, so that the next can be on its way while this one is used. #}
{% macro fetch(operands, first, count, keyword="") %}
{% for name, operand in operands if staged %}
{% set quads = -(-operand.width // 4) %}
{% for start in range(0, count * quads, threads) %}
{{ keyword }}{{ name }}_next{{ loop.index0 }} = fetch_{{ name }}(b, own_head, member, {{ first }} + i32((thread_id + {{ start }}u) / {{ quads }}u), i32((thread_id + {{ start }}u) % {{ quads }}u));
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro stage(operands, count) %}
{% for name, operand in operands if staged %}
{% set quads = -(-operand.width // 4) %}
{% for start in range(0, count * quads, threads) %}
{{ "if (thread < %d) " % (count * quads - start) if start + threads > count * quads }}{ {{ name }}_block[(thread_id + {{ start }}u) / {{ quads }}u * {{ pitch(operand.width) }}u + (thread_id + {{ start }}u) % {{ quads }}u] = {{ name }}_next{{ loop.index0 }}; }
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro vector(name, width, first, position, quad) -%}
{{ "%s_block[(%s) * %d + %s]" % (name, position, pitch(width), quad) if staged else "fetch_%s(b, own_head, member, %s + %s, %s)" % (name, first, position, quad) }}
{%- endmacro %}

{# name[c] = own · other, over the operands' width. #}
{% macro dots(name, own_name, other_name, width) %}
{% for c in range(C) %}var {{ name }}{{ c }} = {{ Own }}(); {% endfor %}

for (var quad = 0; quad < {{ -(-width // 4) }}; quad++) {
{% for r in range(R) %}
  let mine{{ r }} = {{ vector(own_name, width, "own0", "y * %d + %d" % (R, r), "quad") }};
{% endfor %}
{% for c in range(C) %}
  let theirs{{ c }} = {{ vector(other_name, width, "t0", "x + %d" % (c * X), "quad") }};
{% endfor %}
{% for d in "xyzw" %}
  {% for c in range(C) %}{{ name }}{{ c }} += {{ own_lanes("mine#." ~ d) }} * theirs{{ c }}.{{ d }}; {% endfor %}

{% endfor %}
}
{% endmacro %}

{# total += factorsᵀ · other operand. Threads past the width repeat its last vector. #}
{% macro accumulate(total, factors, other_name, width) %}
{% set quads = -(-width // 4) %}
for (var t = 0; t < {{ C * X }}; t++) {
  let w = {{ factors }}[t * {{ Y + 1 }} + y];
{% for band in range(-(-quads // X)) %}
  let theirs{{ band }} = {{ vector(other_name, width, "t0", "t", "min(x + %d, %d)" % (band * X, quads - 1) if (band + 1) * X > quads else "x + %d" % (band * X)) }};
  {% for r in range(R) %}{{ total }}{{ band }}_{{ r }} += w[{{ r }}] * theirs{{ band }}; {% endfor %}

{% endfor %}
}
{% endmacro %}

{# Combines a value over the threads that share own positions. #}
{% macro across(name, value, combine) %}
spare[x * {{ Y + 1 }} + y] = {{ value }};
workgroupBarrier();
var {{ name }} = spare[y];
for (var i = 1; i < {{ X }}; i++) { {{ name }} = {{ combine % (name, "spare[i * %d + y]" % (Y + 1)) }}; }
{% endmacro %}

{# Leaves the loop unless some query's top score is near enough to the fill for that to have a weight. #}
{% macro leave_if_clear() %}
{% if part == "forward" %}
let lowest = select({{ Own }}(-LOWEST), top, row + vec{{ R }}({{ range(R) | join(", ") }}) < vec{{ R }}({{ own }}));
{% else %}
var peaks = {{ Own }}(-LOWEST);
for (var i = thread; i < {{ members * other }}; i += {{ threads }}) {
  peaks = min(peaks, {{ Own }}(fetch_stats(b, own_head, i / {{ other }}, i % {{ other }}).x));
}
{{ across("lowest", "peaks", "min(%s, %s)") }}
{% endif %}
if (x == 0) { weights[y] = lowest; }
workgroupBarrier();
if (thread == 0) {
  var least = lowest;
  for (var i = 1; i < {{ Y }}; i++) { least = min(least, weights[i]); }
  spare[0] = least;
}
if (all(workgroupUniformLoad(&spare[0]) > {{ Own }}({{ clear }}))) { break; }
{% endmacro %}

{% block body %}
{% set beyond = fill and (behind < own - 1 or ahead < other - 1) %}
{% set totals = [("first", results[0])] + ([("second", results[1])] if part == "keys" else []) %}
  // Under a causal mask the longest blocks start first.
  let own0 = ({{ "%d - " % (blocks - 1) if behind > ahead }}group / {{ f.batch * own_heads }}) * {{ R * Y }};
  let own_head = group % {{ own_heads }};
  let b = group / {{ own_heads }} % {{ f.batch }};
  {{ stand("thread", X) | indent(2) }}
  let row = own0 + y * {{ R }};
{% for name, result in totals %}
{% for band in range(-(-result.width // (4 * X))) %}
  {% for r in range(R) %}var {{ name }}{{ band }}_{{ r }} = vec4<f32>(); {% endfor %}

{% endfor %}
{% endfor %}
  var member = 0;
  let start = clamp(own0 - {{ behind }}, 0, {{ other }});
  var begin = start;
  var end = clamp(own0 + {{ R * Y + ahead }}, start, {{ other }});
  {{ fetch(owns, "own0", R * Y, "let ") | indent(2) }}
  {{ fetch(others, "begin", C * X, "var ") | indent(2) }}
  {{ stage(owns, R * Y) | indent(2) }}
{% if part == "forward" %}
  var top = {{ Own }}(LOWEST);  // each query's running maximum, and this thread's part of its sum of exponentials
  var total = {{ Own }}();
{% elif part == "queries" %}
  {% for r in range(R) %}let stats{{ r }} = fetch_stats(b, own_head, 0, row + {{ r }}); {% endfor %}

  let peak = {{ own_lanes("stats#.x") }};
  let log_total = {{ own_lanes("stats#.y") }};
  let delta = {{ own_lanes("stats#.z") }};
{% endif %}

{% if beyond %}
  // The band, and then what lies after it and before it.
  for (var span = 0; span < 3; span++) {
  if (span == 1) {
    {{ leave_if_clear() | indent(4) }}
    begin = end;
    end = {{ other }};
  } else if (span == 2) {
    begin = 0;
    end = start;
  }
{% endif %}
  for (member = 0; member < {{ members }}; member++) {
{% if members > 1 or beyond %}
    if (member{{ " + span" if beyond }} > 0) {
      {{ fetch(others, "begin", C * X) | indent(6) }}
    }
{% endif %}
    for (var t0 = begin; t0 < end; t0 += {{ C * X }}) {
      {{ stage(others, C * X) | indent(6) }}
{% for c in range(C) if part == "keys" %}
      let stats{{ c }} = fetch_stats(b, own_head, member, t0 + x + {{ c * X }});
{% endfor %}
      workgroupBarrier();
      {{ fetch(others, "t0 + %d" % (C * X), C * X) | indent(6) }}
      {{ dots("s", "x", "near", f.width) | indent(6) }}
{% if part != "forward" %}
      {{ dots("slope", "y", "far", f.value_width) | indent(6) }}
{% endif %}
{% for c in range(C) %}
      let t{{ c }}_at = t0 + x + {{ c * X }};
      let lead{{ c }} = t{{ c }}_at - row - vec{{ R }}({{ range(R) | join(", ") }});
      var seen{{ c }} = (lead{{ c }} >= vec{{ R }}({{ -behind }})) & (lead{{ c }} <= vec{{ R }}({{ ahead }}));
{% if filled %}
      var filled{{ c }} = !seen{{ c }};
{% endif %}
      s{{ c }} *= {{ scale }};
{% if bias is not none %}
      let bias{{ c }} = {{ own_lanes("fetch_bias(b, own_head, member, row + #, t%d_at)" % c) }};
      let bits{{ c }} = vec{{ R }}({% for r in range(R) %}bits_of(bias{{ c }}[{{ r }}]), {% endfor %});
      seen{{ c }} &= bits{{ c }} != vec{{ R }}(-0x800000);
{% if filled %}
      filled{{ c }} |= bits{{ c }} == vec{{ R }}(0x7f800000);
      seen{{ c }} &= !filled{{ c }};
{% endif %}
      s{{ c }} += bias{{ c }};
{% endif %}
{% if fill %}
      s{{ c }} = select(s{{ c }}, {{ Own }}({{ fill }}), filled{{ c }});
      seen{{ c }} |= filled{{ c }};
{% endif %}
      seen{{ c }} &= vec{{ R }}(t{{ c }}_at < {{ "end" if beyond else other }});
      let keep{{ c }} = {{ own_lanes("fetch_keep(b, own_head, member, row + #, t%d_at)" % c) if keep is not none else "1.0" }};
{% endfor %}
{% if part == "forward" %}
      var highest = top;
{% for c in range(C) %}
      highest = max(highest, select({{ Own }}(LOWEST), s{{ c }}, seen{{ c }}));
{% endfor %}
      {{ across("new_top", "highest", "max(%s, %s)") | indent(6) }}
      let shrink = exp(top - new_top);
      top = new_top;
      total *= shrink;
{% for band in range(-(-f.value_width // (4 * X))) %}
      {% for r in range(R) %}first{{ band }}_{{ r }} *= shrink[{{ r }}]; {% endfor %}

{% endfor %}
{% endif %}
{% for c in range(C) %}
{% set at = "(x + %d) * %d + y" % (c * X, Y + 1) %}
{% if part == "forward" %}
      let p{{ c }} = select({{ Own }}(), exp(s{{ c }} - top), seen{{ c }});
      total += p{{ c }};
      weights[{{ at }}] = p{{ c }} * keep{{ c }};
{% else %}
{% set peak, log_total, delta = ["stats%d.x" % c, "stats%d.y" % c, "stats%d.z" % c] if part == "keys" else ["peak", "log_total", "delta"] %}
      let below{{ c }} = {{ own_lanes("difference(s%d[#], %s)" % (c, peak if part == "keys" else "peak[#]")) }};
      let p{{ c }} = select({{ Own }}(), exp(below{{ c }} - {{ log_total }}), seen{{ c }});
      weights[{{ at }}] = select({{ Own }}(), p{{ c }} * (slope{{ c }} * keep{{ c }} - {{ delta }}), seen{{ c }}{{ " & !filled%d" % c if fill }});
{% if part == "keys" %}
      spare[{{ at }}] = p{{ c }} * keep{{ c }};
{% endif %}
{% endif %}
{% endfor %}
      workgroupBarrier();
{% if part == "forward" %}
      {{ accumulate("first", "weights", "far", f.value_width) | indent(6) }}
{% else %}
      {{ accumulate("first", "weights", "near", f.width) | indent(6) }}
{% endif %}
{% if part == "keys" %}
      {{ accumulate("second", "spare", "far", f.value_width) | indent(6) }}
{% endif %}
      workgroupBarrier();
    }
  }
{% if beyond %}
  }
{% endif %}

{% if part == "forward" %}
  {{ across("sum", "total", "%s + %s") | indent(2) }}
  let factor = select(1.0 / sum, {{ Own }}(), sum == {{ Own }}());
{% else %}
  let factor = {{ Own }}({{ scale }});
{% endif %}
{% for r in range(R) %}
  if (row + {{ r }} < {{ own }}) {
    let t = row + {{ r }};
{% if part == "forward" %}
    if (x == 0) {
      {{ write(out, results[1].index(var("t", own), 0), "select(top[%d], 0.0, sum[%d] == 0.0)" % (r, r)) }}
      {{ write(out, results[2].index(var("t", own), 0), "select(log_f32(sum[%d]), 0.0, sum[%d] == 0.0)" % (r, r)) }}
    }
{% endif %}
{% for name, result in totals %}
{% for band in range(-(-result.width // (4 * X))) %}
{% for lane in range(4) %}
    { let d = x * 4 + {{ band * 4 * X + lane }}; {{ "if (d < %d) " % result.width if result.width % (4 * X) }}{ {{ write(out, result.index(var("t", own), var("d", result.width)), "%s%d_%d[%d]" % (name, band, r, lane) ~ (" * factor[%d]" % r if name == "first" else "")) }} } }
{% endfor %}
{% endfor %}
{% endfor %}
  }
{% endfor %}
{% endblock %}
