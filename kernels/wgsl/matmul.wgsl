{# A workgroup takes a tile of the result, and each thread squares of 4 x 4 in named registers. The operands pass
   through workgroup memory a stretch of k at a time, while the next stretch is already being fetched. A small
   tile has threads to spare, so several teams each take a share of every stretch, and add their sums at the end. #}
{% extends "wgsl/kernel.wgsl" %}
{% from "wgsl/grid.wgsl" import stand %}
{% set b = var("b", p.batch) %}

{% block declarations %}
var<workgroup> tiles: array<f32, {{ tile.floats }}>;  // [k][row], then [k][column]
{% for operand in operands %}

// Four elements along the direction in which the operand is contiguous. Past the end of k they are zeros. Past the
// other end they repeat the last, and go into results that are dropped.
fn fetch_{{ operand.name }}(b: i32, asked_line: i32, asked_quad: i32) -> vec4<f32> {
{% set quads, line = -(-operand.length // 4), var("line", operand.lines) %}
  let line = {{ "min(asked_line, %d)" % (operand.lines - 1) if operand.ragged_lines else "asked_line" }};
  let quad = {{ "min(asked_quad, %d)" % (quads - 1) if operand.ragged_quads else "asked_quad" }};
  var vector: vec4<f32>;
{% if operand.length % 4 %}
{% for lane in range(4) %}
  {
    let at = min(quad * 4 + {{ lane }}, {{ operand.length - 1 }});
    {{ assign("vector[%d]" % lane, operand.value, operand.index(b, line, var("at", operand.length))) | indent(4) }}
  }
{% endfor %}
{% else %}
  {{ assign_vec4("vector", operand.value, operand.index(b, line, var("quad", quads) * 4), operand.step) | indent(2) }}
{% endif %}
{% if p.k % tile.depth %}
  vector = select(vec4<f32>(), vector, {{ "asked_quad * 4 + vec4(0, 1, 2, 3) < vec4(%d)" % p.k if operand.along_k else "asked_line == line" }});
{% endif %}
  return vector;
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
  {{ store_vec4(row + var("j", p.n // 4) * 4, {anchor: "products[#]"}) | indent(2) }}
{% endif %}
}
{% endblock %}

{# The line and the vector that a thread fetches in a trip. Along k, up to four neighbouring threads share a line. #}
{% set run = [4, tile.depth // 4] | min %}
{% macro line(operand, trip) %}{{ operand.name }}_line + {{ trip * threads // run % operand.span if operand.along_k else trip * threads * 4 // operand.span }}{% endmacro %}
{% macro quad(operand, trip) %}{{ operand.name }}_quad + {{ trip * threads // (run * operand.span) * run if operand.along_k else 0 }}{% endmacro %}
{% macro tile_at(operand, k, at) %}tiles[{{ "half + " if tile.double }}{{ tile.depth * operands[0].pitch if operand.name == "right" else 0 }} + ({{ k }}) * {{ operand.pitch }} + {{ at }}]{% endmacro %}

{% macro fetch(k0) %}
{% for operand in operands %}
{% for trip in range(operand.trips) %}
{% if operand.along_k %}
{{ operand.name }}{{ trip }} = fetch_{{ operand.name }}(b, {{ operand.name }}_first + {{ line(operand, trip) }}, (({{ k0 }}) >> 2u) + {{ quad(operand, trip) }});
{% else %}
{{ operand.name }}{{ trip }} = fetch_{{ operand.name }}(b, {{ k0 }} + {{ line(operand, trip) }}, ({{ operand.name }}_first >> 2u) + {{ quad(operand, trip) }});
{% endif %}
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro multiply(k) %}
{% for operand in operands %}
{% for square in range(operand.squares) %}
let {{ operand.name[0] }}{{ square }} = vec4({% for lane in range(4) %}{{ tile_at(operand, k, "%s_mine + %d" % (operand.name, square * operand.spacing + lane)) }}, {% endfor %});
{% endfor %}
{% endfor %}
{# Down one column and up the next: each product shares a register with the one before, which spares a read. #}
{% for c in range(operands[1].squares * 4) %}
{% for r in range(operands[0].squares * 4) | sort(reverse=c is odd) %}sum{{ r }}_{{ c // 4 }}[{{ c % 4 }}] += l{{ r // 4 }}[{{ r % 4 }}] * r{{ c // 4 }}[{{ c % 4 }}]; {% endfor %}

{% endfor %}
{% endmacro %}

{% block body %}
{% set left, right = operands %}
{% set team_size, share = threads // tile.teams, tile.depth // tile.teams %}
  let b = group / {{ left.tiles * right.tiles }};
  let left_first = group / {{ right.tiles }} % {{ left.tiles }} * {{ tile.rows }};
  let right_first = group % {{ right.tiles }} * {{ tile.columns }};
  let team = i32(thread_id / {{ team_size }}u);
  {{ stand("(thread & %d)" % (team_size - 1), right.spacing // 4) | indent(2) }}
  let left_mine = y * 4;
  let right_mine = x * 4;
{% for operand in operands %}
{% if operand.along_k %}
  let {{ operand.name }}_line = i32(thread_id / {{ run }}u) & {{ operand.span - 1 }};
  let {{ operand.name }}_quad = (thread & {{ run - 1 }}) + i32(thread_id / {{ run * operand.span }}u) * {{ run }};
{% else %}
  let {{ operand.name }}_line = i32(thread_id / {{ operand.span // 4 }}u);
  let {{ operand.name }}_quad = thread & {{ operand.span // 4 - 1 }};
{% endif %}
{% for trip in range(operand.trips) %}
  var {{ operand.name }}{{ trip }}: vec4<f32>;
{% endfor %}
{% endfor %}
{% for r in range(left.squares * 4) %}
  {% for c in range(right.squares) %}var sum{{ r }}_{{ c }} = vec4<f32>(); {% endfor %}

{% endfor %}

  {{ fetch("0") | indent(2) }}
  for (var k0 = 0; k0 < {{ p.k }}; k0 += {{ tile.depth }}) {
{% if tile.double %}
    // Stretches alternate between the two halves of the memory, which saves a barrier.
    let half = (k0 & {{ tile.depth }}) * {{ left.pitch + right.pitch }};
{% endif %}
{% for operand in operands %}
{% for trip in range(operand.trips) %}
{% for lane in range(4) %}
{% set at = "(%s) * 4 + %d" % (quad(operand, trip), lane) %}
    {{ tile_at(operand, at, line(operand, trip)) if operand.along_k else tile_at(operand, line(operand, trip), at) }} = {{ operand.name }}{{ trip }}[{{ lane }}];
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
  for (var vector = thread; vector < {{ tile.rows * tile.columns // 4 }}; vector += {{ threads }}) {
    var total = vec4<f32>();
    for (var part = 0; part < {{ tile.teams }}; part++) {
      total += vec4({% for lane in range(4) %}tiles[part * {{ tile.rows * tile.columns }} + vector * 4 + {{ lane }}], {% endfor %});
    }
    finish(b, left_first + i32(u32(vector) / {{ tile.columns // 4 }}u), right_first + (vector & {{ tile.columns // 4 - 1 }}) * 4, total);
  }
{% endif %}
{% endblock %}
