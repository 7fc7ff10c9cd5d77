{# A workgroup takes a tile of the result, and each thread squares of 4 x 4 in named registers. The operands pass
   through workgroup memory a stretch of k at a time, while the next stretch is already being fetched. A small
   tile has threads to spare, so several teams each take a share of every stretch, and add their sums at the end. #}
{% extends "wgsl/kernel.wgsl" %}
{% from "wgsl/grid.wgsl" import stand %}
{% set b = var("b", p.batch) %}

{% block declarations %}
var<workgroup> tiles: array<f32, {{ tile.floats }}>;  // [k][row], then [k][column]
{% for side in sides %}

// Four elements along the direction in which the operand is contiguous. Past the end of k they are zeros. Past the
// other end they repeat the last, and go into results that are dropped.
fn fetch_{{ side.name }}(b: i32, asked_line: i32, asked_quad: i32) -> vec4<f32> {
{% set quads, line = -(-side.length // 4), var("line", side.lines) %}
  let line = {{ "min(asked_line, %d)" % (side.lines - 1) if side.ragged_lines else "asked_line" }};
  let quad = {{ "min(asked_quad, %d)" % (quads - 1) if side.ragged_quads else "asked_quad" }};
  var four: vec4<f32>;
{% if side.length % 4 %}
{% for lane in range(4) %}
  {
    let at = min(quad * 4 + {{ lane }}, {{ side.length - 1 }});
    {{ assign("four[%d]" % lane, side.value, side.index(b, line, var("at", side.length))) | indent(4) }}
  }
{% endfor %}
{% else %}
  {{ assign_four("four", side.value, side.index(b, line, var("quad", quads) * 4), side.step) | indent(2) }}
{% endif %}
{% if p.k % tile.depth %}
  four = select(vec4<f32>(), four, {{ "asked_quad * 4 + vec4(0, 1, 2, 3) < vec4(%d)" % p.k if side.along_k else "asked_line == line" }});
{% endif %}
  return four;
}
{% endfor %}

fn finish(b: i32, i: i32, column: i32, products: vec4<f32>) {
{% if p.m % tile.rows or p.n % tile.columns %}
  if ((i >= {{ p.m }}) | (column >= {{ p.n }})) { return; }
{% endif %}
{% set row = (b * p.m + var("i", p.m)) * p.n %}
{% if p.n % 4 %}
  for (var j = column; j < min(column + 4, {{ p.n }}); j++) {{ store(row + var("j", p.n), {anchor: "products[j - column]"}) | indent(2) }}
{% else %}
  let j = column >> 2u;
  {{ store_four(row + var("j", p.n // 4) * 4, {anchor: "products[#]"}) | indent(2) }}
{% endif %}
}
{% endblock %}

{# The line and the four that a thread fetches in a turn. Along k, up to four neighbouring threads share a line. #}
{% set run = [4, tile.depth // 4] | min %}
{% macro line(side, turn) %}{{ side.name }}_line + {{ turn * threads // run % side.span if side.along_k else turn * threads * 4 // side.span }}{% endmacro %}
{% macro quad(side, turn) %}{{ side.name }}_quad + {{ turn * threads // (run * side.span) * run if side.along_k else 0 }}{% endmacro %}
{% macro tile_at(side, k, at) %}tiles[{{ "half + " if tile.double }}{{ tile.depth * sides[0].pitch if side.name == "right" else 0 }} + ({{ k }}) * {{ side.pitch }} + {{ at }}]{% endmacro %}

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

{% macro multiply(k) %}
{% for side in sides %}
{% for square in range(side.squares) %}
let {{ side.name[0] }}{{ square }} = vec4({% for lane in range(4) %}{{ tile_at(side, k, "%s_mine + %d" % (side.name, square * side.spacing + lane)) }}, {% endfor %});
{% endfor %}
{% endfor %}
{# Down one column and up the next: each product shares a register with the one before, which spares a read. #}
{% for c in range(sides[1].squares * 4) %}
{% for r in range(sides[0].squares * 4) | sort(reverse=c is odd) %}sum{{ r }}_{{ c // 4 }}[{{ c % 4 }}] += l{{ r // 4 }}[{{ r % 4 }}] * r{{ c // 4 }}[{{ c % 4 }}]; {% endfor %}

{% endfor %}
{% endmacro %}

{% block body %}
{% set left, right = sides %}
{% set team_size, share = threads // tile.teams, tile.depth // tile.teams %}
  let b = group / {{ left.tiles * right.tiles }};
  let left_first = group / {{ right.tiles }} % {{ left.tiles }} * {{ tile.rows }};
  let right_first = group % {{ right.tiles }} * {{ tile.columns }};
  let team = i32(thread_id / {{ team_size }}u);
  {{ stand("(thread & %d)" % (team_size - 1), right.spacing // 4) | indent(2) }}
  let left_mine = y * 4;
  let right_mine = x * 4;
{% for side in sides %}
{% if side.along_k %}
  let {{ side.name }}_line = i32(thread_id / {{ run }}u) & {{ side.span - 1 }};
  let {{ side.name }}_quad = (thread & {{ run - 1 }}) + i32(thread_id / {{ run * side.span }}u) * {{ run }};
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
{% if tile.double %}
    // Stretches take turns in two halves of the memory, which saves a barrier.
    let half = (k0 & {{ tile.depth }}) * {{ left.pitch + right.pitch }};
{% endif %}
{% for side in sides %}
{% for turn in range(side.turns) %}
{% for lane in range(4) %}
{% set at = "(%s) * 4 + %d" % (quad(side, turn), lane) %}
    {{ tile_at(side, at, line(side, turn)) if side.along_k else tile_at(side, line(side, turn), at) }} = {{ side.name }}{{ turn }}[{{ lane }}];
{% endfor %}
{% endfor %}
{% endfor %}
    workgroupBarrier();
    let next = min(k0 + {{ tile.depth }}, {{ (p.k - 1) // tile.depth * tile.depth }});
    {{ fetch("next") | indent(4) }}
{% for k in range(share) if tile.large %}
    {
      {{ multiply(k) | indent(6) }}
    }
{% else %}
    for (var k = 0; k < {{ share }}; k++) {
      {{ multiply("k * %d + team" % tile.teams if tile.teams > 1 else "k") | indent(6) }}
    }
{% endfor %}
{% if not tile.double %}
    workgroupBarrier();
{% endif %}
  }

{% if tile.teams == 1 %}
{% for r in range(left.squares * 4) %}
{% for c in range(right.squares) %}
  finish(b, left_first + left_mine + {{ r // 4 * left.spacing + r % 4 }}, right_first + right_mine + {{ c * right.spacing }}, sum{{ r }}_{{ c }});
{% endfor %}
{% endfor %}
{% else %}
{% if tile.double %}
  workgroupBarrier();
{% endif %}
{% for r in range(left.squares * 4) %}
{% for c in range(right.squares) %}
  {% for lane in range(4) %}tiles[(team * {{ tile.rows }} + left_mine + {{ r // 4 * left.spacing + r % 4 }}) * {{ tile.columns }} + right_mine + {{ c * right.spacing + lane }}] = sum{{ r }}_{{ c }}[{{ lane }}]; {% endfor %}

{% endfor %}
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
