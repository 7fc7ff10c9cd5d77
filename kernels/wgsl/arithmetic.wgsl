{# The check of an adapter's arithmetic. Each thread has a pair of operands for each expression, and overwrites the first. #}
@group(0) @binding(0) var<storage, read_write> pairs: array<vec2<f32>>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
  set_zero(id.z);
  // Fast-math takes what is computed to be finite, more readily than what is loaded.
  let one = f32(id.x + 1u);
  let nan = from_bits(0x7fc00000);
  let inf = from_bits(0x7f800000);
  let minus_inf = from_bits(-0x800000);
{% for expression in expressions %}
  {
    let at = {{ loop.index0 * threads }}u + thread;
    let a = pairs[at].x * one;
    let b = pairs[at].y * one;
    pairs[at] = vec2(f32({{ expression }}), 0.0);
  }
{% endfor %}
}
