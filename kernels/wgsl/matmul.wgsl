{# A workgroup takes a tile of the result, and each thread squares of 4 x 4 in named registers. The operands pass
   through workgroup memory a stretch of k at a time, while the next stretch is already being fetched. #}
{% extends "wgsl/kernel.wgsl" %}
{% set b = var("b", p.batch) %}

{% block declarations %}
{% for side in sides %}
var<workgroup> {{ side.name }}_tile: array<f32, {{ tile.depth * side.pitch }}>;  // [k][row or column]

// Four elements along the direction in which the operand is contiguous; zeros outside it.
fn fetch_{{ side.name }}(b: i32, line: i32, quad: i32) -> vec4<f32> {
  var four = vec4<f32>();
{% if side.ragged %}
  if ((line >= {{ side.lines }}) | (quad * 4 >= {{ side.length }})) { return four; }
{% endif %}
{% if side.wide %}
  {{ assign_four("four", side.wide) | indent(2) }}
{% else %}
{% for lane in range(4) %}
  {
    let at = quad * 4 + {{ lane }};
    {{ "if (at < %d) " % side.length if side.length % 4 }}{{ assign("four[%d]" % lane, side.value, side.index(b, var("line", side.lines), var("at", side.length))) | indent(4) }}
  }
{% endfor %}
{% endif %}
  return four;
}
{% endfor %}

{% set element = (b * p.m + var("i", p.m)) * p.n + var("j", p.n) %}
{% for value, slot in kernel.stores %}
fn epilogue{{ slot }}(b: i32, i: i32, j: i32, product: f32) -> {{ type_of(kernel.slots[slot]) }} {
  var result: {{ type_of(kernel.slots[slot]) }};
  {{ assign("result", value, element, known) | indent(2) }}
  return result;
}
{% endfor %}

fn finish(b: i32, i: i32, j: i32, products: vec4<f32>) {
{% if p.m % tile.rows or p.n % tile.columns %}
  if ((i >= {{ p.m }}) | (j >= {{ p.n }})) { return; }
{% endif %}
{% for _, slot in kernel.stores %}
  let results{{ slot }} = vec4(
{% for lane in range(4) %}
    epilogue{{ slot }}(b, i, {{ ("min(j + %d, %d)" % (lane, p.n - 1)) if p.n % 4 else "j + %d" % lane }}, products[{{ lane }}]),
{% endfor %}
  );
{% endfor %}
{% for _, slot in kernel.stores %}
{% if slot in wide %}
  b{{ slot }}[(b * {{ p.m }} + i) * {{ p.n // 4 }} + (j >> 2u)] = results{{ slot }};
{% else %}
{% for lane in range(4) %}
  if (j + {{ lane }} < {{ p.n }}) { {{ write(slot, element + lane, "results%d[%d]" % (slot, lane)) }} }
{% endfor %}
{% endif %}
{% endfor %}
}
{% endblock %}

{% macro fetch(k0) %}
{% for side in sides %}
{% for turn in range(side.turns) %}
{% set line, quad = "%s_line + %d" % (side.name, turn * side.lines_a_turn), side.name ~ "_quad" %}
{% if side.along_k %}
{{ side.name }}{{ turn }} = fetch_{{ side.name }}(b, {{ side.name }}_first + {{ line }}, ({{ k0 }}) / 4 + {{ quad }});
{% else %}
{{ side.name }}{{ turn }} = fetch_{{ side.name }}(b, {{ k0 }} + {{ line }}, {{ side.name }}_first / 4 + {{ quad }});
{% endif %}
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro four(side, start) %}
vec4({% for lane in range(4) %}{{ side.name }}_tile[k * {{ side.pitch }} + {{ side.name }}_mine + {{ start + lane }}], {% endfor %})
{%- endmacro %}

{% block body %}
{% set left, right = sides %}
  let b = group / {{ left.tiles * right.tiles }};
  let left_first = group / {{ right.tiles }} % {{ left.tiles }} * {{ tile.rows }};
  let right_first = group % {{ right.tiles }} * {{ tile.columns }};
  let left_mine = i32(thread_id / {{ right.spacing // 4 }}u) * 4;
  let right_mine = (thread & {{ right.spacing // 4 - 1 }}) * 4;
{% for side in sides %}
  let {{ side.name }}_line = i32(thread_id / {{ threads // side.lines_a_turn }}u);
  let {{ side.name }}_quad = thread & {{ threads // side.lines_a_turn - 1 }};
{% for turn in range(side.turns) %}
  var {{ side.name }}{{ turn }}: vec4<f32>;
{% endfor %}
{% endfor %}
{% for r in range(left.squares * 4) %}
  {% for c in range(right.squares) %}var sum{{ r }}_{{ c }} = vec4<f32>(); {% endfor %}

{% endfor %}

  {{ fetch("0") | indent(2) }}
  for (var k0 = 0; k0 < {{ p.k }}; k0 += {{ tile.depth }}) {
{% for side in sides %}
{% for turn in range(side.turns) %}
{% for lane in range(4) %}
{% set line, at = "(%s_line + %d)" % (side.name, turn * side.lines_a_turn), "(%s_quad * 4 + %d)" % (side.name, lane) %}
    {{ side.name }}_tile[{{ at if side.along_k else line }} * {{ side.pitch }} + {{ line if side.along_k else at }}] = {{ side.name }}{{ turn }}[{{ lane }}];
{% endfor %}
{% endfor %}
{% endfor %}
    workgroupBarrier();
    if (k0 + {{ tile.depth }} < {{ p.k }}) {
      {{ fetch("k0 + %d" % tile.depth) | indent(6) }}
    }
    for (var k = 0; k < {{ tile.depth }}; k++) {
{% for side in sides %}
{% for square in range(side.squares) %}
      let {{ side.name[0] }}{{ square }} = {{ four(side, square * side.spacing) }};
{% endfor %}
{% endfor %}
{% for r in range(left.squares * 4) %}
      {% for c in range(right.squares) %}sum{{ r }}_{{ c }} += l{{ r // 4 }}[{{ r % 4 }}] * r{{ c }}; {% endfor %}

{% endfor %}
    }
    workgroupBarrier();
  }

{% for r in range(left.squares * 4) %}
{% for c in range(right.squares) %}
  finish(b, left_first + left_mine + {{ r // 4 * left.spacing + r % 4 }}, right_first + right_mine + {{ c * right.spacing }}, sum{{ r }}_{{ c }});
{% endfor %}
{% endfor %}
{% endblock %}
