{# One dispatch. A lone kernel has a binding for each slot. A pack binds ranges that hold many, gives each kernel a
   range of workgroups, and looks up in a table where the slots of each launch start.
   All bindings are read_write, because tensors share buffers. #}
{% for type in bindings %}
@group(0) @binding({{ loop.index0 }}) var<storage, read_write> b{{ loop.index0 }}: array<{{ type }}>;
{% endfor %}
{% for name, type, length in pools %}
var<workgroup> {{ name }}: array<{{ type }}, {{ length }}>;
{% endfor %}
{% if table %}
@group(0) @binding({{ bindings | length }}) var<uniform> table: array<vec4<i32>, {{ table }}>;
var<private> entry: i32;  // of the current call
fn start(slot: i32) -> i32 { return table[(entry + slot) >> 2u][(entry + slot) & 3]; }
{% elif sliced %}
@group(0) @binding({{ bindings | length }}) var<uniform> span: vec4<u32>;
{% endif %}
{% for member in members %}

{% for slot in member.slots %}
{% set name, b, t = loop.index0 ~ member.suffix, "b%d" % slot.binding, slot.type %}
{% set at = "start(%d) + i" % loop.index0 if table else "i" %}
{% set stored = bindings[slot.binding] %}
{% set element = "%s[(%s) >> 2u][i & 3]" % (b, at) if stored.startswith("vec4") else "%s[%s]" % (b, at) %}
{% set scalar = "f32" if slot.wide else t %}
fn load{{ name }}(i: i32) -> {{ scalar }} { return bitcast<{{ scalar }}>({{ element }}); }
{% if slot.wide %}
{% set at = "(start(%d) >> 2u) + i" % loop.index0 if table else "i" %}
fn load_vector{{ name }}(i: i32) -> {{ t }} { return bitcast<{{ t }}>({{ b }}[{{ at }}]); }
fn store_vector{{ name }}(i: i32, x: {{ t }}) { {{ b }}[{{ at }}] = bitcast<{{ stored }}>(x); }
{% elif not stored.startswith("vec4") %}
fn store{{ name }}(i: i32, x: {{ t }}) { {{ element }} = bitcast<{{ stored }}>(x); }
{% endif %}
{% endfor %}
{{ member.code }}
{% endfor %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  set_zero(id.z);  // grids have two axes
  let group = id.x{% if grid[1] > 1 %} + id.y * {{ grid[0] }}u{% endif %};
{% if table %}
{% for member in members %}
  {{ "else " if not loop.first }}if (group < {{ member.first_group + member.launches * member.groups }}u) {
    let own = group - {{ member.first_group }}u;
    entry = {{ member.first_entry }} + i32(own / {{ member.groups }}u) * {{ member.slots | length }};
    run{{ member.suffix }}(i32(own % {{ member.groups }}u), thread);
  }
{% endfor %}
{% elif sliced %}
  if (span.x + group < span.y) { run(i32(span.x + group), thread); }
{% elif grid[0] * grid[1] > members[0].groups %}
  if (group < {{ members[0].groups }}u) { run(i32(group), thread); }
{% else %}
  run(i32(group), thread);
{% endif %}
}
