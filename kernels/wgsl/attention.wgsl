{# The three passes of attention; see c/attention.c for what each computes. A workgroup holds a block of its own
   positions and meets the other side's a block at a time. Its threads stand 16 x 16, and each has R own positions
   (the lanes of `Own`) by R other positions, or by R columns of the result. #}
{% extends "wgsl/kernel.wgsl" %}
{% set B, pitch = 16 * R, 16 * R + 4 %}

{% macro fetcher(name, operand, positions) %}
fn fetch_{{ name }}(b: i32, own_head: i32, member: i32, t: i32, d: i32) -> f32 {
  var value = 0.0;
  if ((t < {{ positions }}) & (d < {{ operand.width }})) {{ assign("value", operand.value, operand.index(var("t", positions), var("d", operand.width))) | indent(2) }}
  return value;
}
{% endmacro %}

{% block declarations %}
{% set query, key = (var("t", other), var("o", own)) if part == "keys" else (var("o", own), var("t", other)) %}
alias Own = vec{{ R }}<f32>;
const LOWEST = -0x1.fffffep+127f;  // stands for minus infinity
var<workgroup> mine: array<f32, {{ step * pitch }}>;
var<workgroup> theirs: array<f32, {{ [step * pitch, f.width + B, f.value_width + B] | max }}>;
var<workgroup> weights: array<Own, {{ B * 17 }}>;  // [other][own]
{{ fetcher("x", own_near, own) }}
{{ fetcher("y", own_far, own) if part != "forward" }}
{{ fetcher("near", other_near, other) }}
{{ fetcher("far", other_far, other) }}
// For one pair of positions: the score, whether it counts, and dropout's multiplier.
fn score(b: i32, own_head: i32, member: i32, o: i32, t: i32, product: f32) -> vec3<f32> {
  if ((o >= {{ own }}) | (t >= {{ other }}) | (t - o < {{ -behind }}) | (t - o > {{ ahead }})) { return vec3(LOWEST, 0.0, 0.0); }
  var s = product * {{ scale }};
  var keep = 1.0;
{% if bias is not none %}
  var bias: f32;
  {{ assign("bias", bias, score_index(query, key)) | indent(2) }}
  if (bits_of(bias) == -0x800000) { return vec3(LOWEST, 0.0, 0.0); }
  s += bias;
{% endif %}
{% if keep is not none %}
  {{ assign("keep", keep, score_index(query, key)) | indent(2) }}
{% endif %}
  return vec3(s, 1.0, keep);
}
{% if part != "forward" %}

// The pair's weight, and the gradient of its score.
fn gradients(b: i32, own_head: i32, member: i32, o: i32, t: i32, product: f32, slope: f32) -> vec2<f32> {
  let s = score(b, own_head, member, o, t, product);
  if (s.y == 0.0) { return vec2<f32>(); }
{% for name in ["peak", "log_total", "delta"] %}
  var {{ name }}: f32;
  {{ assign(name, stats, stat_index(loop.index0, query)) | indent(2) }}
{% endfor %}
  let p = exp(s.x - peak - log_total);
  return vec2(p * s.z, p * (slope * s.z - delta));
}
{% endif %}
{% endblock %}

{% macro own_lanes(expression) %}Own({% for r in range(R) %}{{ expression | replace("#", r) }}, {% endfor %}){% endmacro %}

{# name[c] = own · other, over the operands' width. #}
{% macro dots(name, own_name, other_name, width) %}
{% for c in range(R) %}var {{ name }}{{ c }} = Own(); {% endfor %}

for (var d0 = 0; d0 < {{ width }}; d0 += {{ step }}) {
{% for turn in range(B * step // 256) %}
  {
    let t = i32(thread_id / {{ step }}u) + {{ turn * 256 // step }};
    let d = thread & {{ step - 1 }};
    mine[d * {{ pitch }} + t] = fetch_{{ own_name }}(b, own_head, member, own0 + t, d0 + d);
    theirs[d * {{ pitch }} + t] = fetch_{{ other_name }}(b, own_head, member, t0 + t, d0 + d);
  }
{% endfor %}
  workgroupBarrier();
  for (var d = 0; d < {{ [step, width] | min }}; d++) {
    let x = {{ own_lanes("mine[d * %d + y * %d + #]" % (pitch, R)) }};
    {% for c in range(R) %}{{ name }}{{ c }} += x * theirs[d * {{ pitch }} + column + {{ c }}]; {% endfor %}

  }
  workgroupBarrier();
}
{% endmacro %}

{# total += weightsᵀ · other operand. #}
{% macro accumulate(total, factors, other_name, width) %}
{% for c in range(R) %}
weights[(column + {{ c }}) * 17 + y] = {{ factors }}{{ c }};
{% endfor %}
{% set bands = -(-width // B) %}
{% set rows = rows_that_fit(bands * B) %}
for (var t1 = 0; t1 < {{ B }}; t1 += {{ rows }}) {
  for (var turn = 0; turn < {{ -(-rows * bands * B // 256) }}; turn++) {
    let at = thread_id + u32(turn) * 256u;
    if (at < {{ rows * bands * B }}u) {
      theirs[at] = fetch_{{ other_name }}(b, own_head, member, t0 + t1 + i32(at / {{ bands * B }}u), i32(at % {{ bands * B }}u));
    }
  }
  workgroupBarrier();
  for (var t = 0; t < {{ rows }}; t++) {
    let w = weights[(t1 + t) * 17 + y];
{% for band in range(bands) %}
    {% for c in range(R) %}{{ total }}{{ band * R + c }} += w * theirs[t * {{ bands * B }} + column + {{ band * B + c }}]; {% endfor %}

{% endfor %}
  }
  workgroupBarrier();
}
{% endmacro %}

{# Combines a value over the 16 threads that share own positions. #}
{% macro across(name, value, combine) %}
weights[(thread & 15) * 17 + y] = {{ value }};
workgroupBarrier();
var {{ name }} = weights[y];
{% for other_thread in range(1, 16) %}
{{ name }} = {{ combine % (name, "weights[%d + y]" % (other_thread * 17)) }};
{% endfor %}
workgroupBarrier();
{% endmacro %}

{% block body %}
{% set totals = [("first", results[0])] + ([("second", results[1])] if part == "keys" else []) %}
  let own0 = group % {{ blocks }} * {{ B }};
  let own_head = group / {{ blocks }} % {{ own_heads }};
  let b = group / {{ blocks * own_heads }};
  let y = thread >> 4u;
  let row = own0 + y * {{ R }};
  let column = (thread & 15) * {{ R }};
{% for name, result in totals %}
  {% for c in range(-(-result.width // B) * R) %}var {{ name }}{{ c }} = Own(); {% endfor %}

{% endfor %}
  var top = Own(LOWEST);  // each query's running maximum, and this thread's part of its sum of exponentials
  var total = Own();

  for (var member = 0; member < {{ members }}; member++) {
    for (var t0 = max(own0 - {{ behind }}, 0); t0 < min(own0 + {{ B + ahead }}, {{ other }}); t0 += {{ B }}) {
      {{ dots("s", "x", "near", f.width) | indent(6) }}
{% if part == "forward" %}
      var highest = top;
{% for c in range(R) %}
{% for r in range(R) %}
      let pair{{ c }}_{{ r }} = score(b, own_head, member, row + {{ r }}, t0 + column + {{ c }}, s{{ c }}[{{ r }}]);
{% endfor %}
      s{{ c }} = {{ own_lanes("pair%d_#.x" % c) }};
      highest = max(highest, s{{ c }});
{% endfor %}
      {{ across("new_top", "highest", "max(%s, %s)") | indent(6) }}
      let shrink = exp(top - new_top);
      top = new_top;
      total *= shrink;
      {% for c in range(-(-f.value_width // B) * R) %}first{{ c }} *= shrink; {% endfor %}

{% for c in range(R) %}
      s{{ c }} = exp(s{{ c }} - top) * {{ own_lanes("pair%d_#.y" % c) }};
      total += s{{ c }};
{% if keep is not none %}
      s{{ c }} *= {{ own_lanes("pair%d_#.z" % c) }};
{% endif %}
{% endfor %}
      {{ accumulate("first", "s", "far", f.value_width) | indent(6) }}
{% else %}
      {{ dots("slope", "y", "far", f.value_width) | indent(6) }}
{% for c in range(R) %}
{% for r in range(R) %}
      let pair{{ c }}_{{ r }} = gradients(b, own_head, member, row + {{ r }}, t0 + column + {{ c }}, s{{ c }}[{{ r }}], slope{{ c }}[{{ r }}]);
{% endfor %}
      s{{ c }} = {{ own_lanes("pair%d_#.x" % c) }};
      slope{{ c }} = {{ own_lanes("pair%d_#.y" % c) }};
{% endfor %}
      {{ accumulate("first", "slope", "near", f.width) | indent(6) }}
{% if part == "keys" %}
      {{ accumulate("second", "s", "far", f.value_width) | indent(6) }}
{% endif %}
{% endif %}
    }
  }

{% if part == "forward" %}
  {{ across("sum", "total", "%s + %s") | indent(2) }}
  let factor = select(1.0 / sum, Own(), sum == Own());
{% else %}
  let factor = Own({{ scale }});
{% endif %}
{% for r in range(R) %}
  if (row + {{ r }} < {{ own }}) {
    let t = row + {{ r }};
{% if part == "forward" %}
    if (column == 0) {
      {{ write(out, results[1].index(var("t", own), 0), "select(top[%d], 0.0, sum[%d] == 0.0)" % (r, r)) }}
      {{ write(out, results[2].index(var("t", own), 0), "select(log_f32(sum[%d]), 0.0, sum[%d] == 0.0)" % (r, r)) }}
    }
{% endif %}
{% for name, result in totals %}
{% for c in range(-(-result.width // B) * R) %}
    { let d = column + {{ c // R * B + c % R }}; if (d < {{ result.width }}) { {{ write(out, result.index(var("t", own), var("d", result.width)), "%s%d[%d]" % (name, c, r) ~ (" * factor[%d]" % r if name == "first" else "")) }} } }
{% endfor %}
{% endfor %}
  }
{% endfor %}
{% endblock %}
