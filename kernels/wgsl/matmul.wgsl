{# A workgroup takes a tile of the result, and each thread squares of 4 x 4 in named registers. The operands pass
   through workgroup memory a stretch of k at a time, while the next stretch is already being fetched. A small
   tile has threads to spare, so several teams each take a share of every stretch, and add their sums at the end. #}
{% extends "wgsl/kernel.wgsl" %}
{% set b = var("b", p.batch) %}

{% block declarations %}
var<workgroup> tiles: array<f32, {{ tile.floats }}>;  // [k][row], then [k][column]
{% for side in sides %}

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
  store_four{{ slot }}((b * {{ p.m }} + i) * {{ p.n // 4 }} + (j >> 2u), results{{ slot }});
{% else %}
{% for lane in range(4) %}
  if (j + {{ lane }} < {{ p.n }}) { {{ write(slot, element + lane, "results%d[%d]" % (slot, lane)) }} }
{% endfor %}
{% endif %}
{% endfor %}
}
{% endblock %}

{# The line and the four that a thread fetches in a turn. Along k, four neighbouring threads share a line. #}
{% macro line(side, turn) %}{{ side.name }}_line + {{ turn * threads // 4 % side.span if side.along_k else turn * threads * 4 // side.span }}{% endmacro %}
{% macro quad(side, turn) %}{{ side.name }}_quad + {{ turn * threads // (4 * side.span) * 4 if side.along_k else 0 }}{% endmacro %}
{% macro tile_at(side, k, at) %}tiles[{{ tile.depth * sides[0].pitch if side.name == "right" else 0 }} + ({{ k }}) * {{ side.pitch }} + {{ at }}]{% endmacro %}

{% macro fetch(k0) %}
{% for side in sides %}
{% for turn in range(side.turns) %}
{% if side.along_k %}
{{ side.name }}{{ turn }} = fetch_{{ side.name }}(b, {{ side.name }}_first + {{ line(side, turn) }}, (({{ k0 }}) >> 2u) + {{ quad(side, turn) }});
{% else %}
{{ side.name }}{{ turn }} = fetch_{{ side.name }}(b, {{ k0 }} + {{ line(side, turn) }}, ({{ side.name }}_first >> 2u) + {{ quad(side, turn) }});
{% endif %}
{% endfor %}
{% endfor %}
{% endmacro %}

{% block body %}
{% set left, right = sides %}
{% set team_size, share = threads // tile.teams, tile.depth // tile.teams %}
  let b = group / {{ left.tiles * right.tiles }};
  let left_first = group / {{ right.tiles }} % {{ left.tiles }} * {{ tile.rows }};
  let right_first = group % {{ right.tiles }} * {{ tile.columns }};
  let team = i32(thread_id / {{ team_size }}u);
  let left_mine = i32(thread_id % {{ team_size }}u / {{ right.spacing // 4 }}u) * 4;
  let right_mine = (thread & {{ right.spacing // 4 - 1 }}) * 4;
{% for side in sides %}
{% if side.along_k %}
  let {{ side.name }}_line = (thread >> 2u) & {{ side.span - 1 }};
  let {{ side.name }}_quad = (thread & 3) + i32(thread_id / {{ 4 * side.span }}u) * 4;
{% else %}
  let {{ side.name }}_line = i32(thread_id / {{ side.span // 4 }}u);
  let {{ side.name }}_quad = thread & {{ side.span // 4 - 1 }};
{% endif %}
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
{% set at = "(%s) * 4 + %d" % (quad(side, turn), lane) %}
    {{ tile_at(side, at, line(side, turn)) if side.along_k else tile_at(side, line(side, turn), at) }} = {{ side.name }}{{ turn }}[{{ lane }}];
{% endfor %}
{% endfor %}
{% endfor %}
    workgroupBarrier();
    if (k0 + {{ tile.depth }} < {{ p.k }}) {
      {{ fetch("k0 + %d" % tile.depth) | indent(6) }}
    }
    for (var k = 0; k < {{ share }}; k++) {
{% set k = "k * %d + team" % tile.teams if tile.teams > 1 else "k" %}
{% for side in sides %}
{% for square in range(side.squares) %}
      let {{ side.name[0] }}{{ square }} = vec4({% for lane in range(4) %}{{ tile_at(side, k, "%s_mine + %d" % (side.name, square * side.spacing + lane)) }}, {% endfor %});
{% endfor %}
{% endfor %}
{% for r in range(left.squares * 4) %}
      {% for c in range(right.squares) %}sum{{ r }}_{{ c }} += l{{ r // 4 }}[{{ r % 4 }}] * r{{ c }}; {% endfor %}

{% endfor %}
    }
    workgroupBarrier();
  }

{% if tile.teams == 1 %}
{% for r in range(left.squares * 4) %}
{% for c in range(right.squares) %}
  finish(b, left_first + left_mine + {{ r // 4 * left.spacing + r % 4 }}, right_first + right_mine + {{ c * right.spacing }}, sum{{ r }}_{{ c }});
{% endfor %}
{% endfor %}
{% else %}
{% for r in range(4) %}
  {% for lane in range(4) %}tiles[(team * {{ tile.rows }} + left_mine + {{ r }}) * {{ tile.columns }} + right_mine + {{ lane }}] = sum{{ r }}_0[{{ lane }}]; {% endfor %}

{% endfor %}
  workgroupBarrier();
  for (var four = thread; four < {{ tile.rows * tile.columns // 4 }}; four += {{ threads }}) {
    var total = vec4<f32>();
    for (var part = 0; part < {{ tile.teams }}; part++) {
      total += vec4({% for lane in range(4) %}tiles[part * {{ tile.rows * tile.columns }} + four * 4 + {{ lane }}], {% endfor %});
    }
    finish(b, left_first + i32(u32(four) / {{ tile.columns // 4 }}u), right_first + (four & {{ tile.columns // 4 - 1 }}) * 4, total);
  }
{% endif %}
{% endblock %}
