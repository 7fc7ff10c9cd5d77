{# What a WGSL kernel may call; a shader gets only the functions that it uses.
   Drivers assume that no float is NaN or infinite, so those are made and tested by their bits.
   A compiler that sees through the bits still folds such tests away. In the form "opaque", bits pass through a zero
   that is known only at run time. runtime/wgpu/arithmetic.py finds the form that an adapter needs. #}
{% import "math.jinja" as math %}
{% macro fn(name) %}fn {{ name }}(x: f32) -> f32{% endmacro %}
fn splat(x: f32) -> f32 { return x; }
fn splat_int(x: i32) -> i32 { return x; }
fn muladd(a: f32, b: f32, c: f32) -> f32 { return c + a * b; }
{% if form | default("plain") == "opaque" %}
fn set_zero(zero: u32) { opaque_zero = i32(zero); }
var<private> opaque_zero: i32;
{# Two operators, so that the one does not cancel the other. #}
fn bits_of(x: f32) -> i32 { return bitcast<i32>(x) ^ opaque_zero; }
fn from_bits(x: i32) -> f32 { return bitcast<f32>(x | opaque_zero); }
fn where_f32(c: bool, a: f32, b: f32) -> f32 { return from_bits(select(bitcast<i32>(b), bitcast<i32>(a), c)); }
{% else %}
fn set_zero(zero: u32) {}
fn bits_of(x: f32) -> i32 { return bitcast<i32>(x); }
fn from_bits(x: i32) -> f32 { return bitcast<f32>(x); }
fn where_f32(c: bool, a: f32, b: f32) -> f32 { return select(b, a, c); }
{% endif %}
fn bits_f32(x: f32) -> i32 { return bits_of(x); }
fn clamp_index(x: i32, high: i32) -> i32 { return clamp(x, 0, high); }
{% for t in ["i32", "bool"] %}
fn where_{{ t }}(c: bool, a: {{ t }}, b: {{ t }}) -> {{ t }} { return select(b, a, c); }
{% endfor %}
fn isnan_f32(x: f32) -> bool { return (bits_of(x) & 0x7fffffff) > 0x7f800000; }
fn isfinite_f32(x: f32) -> bool { return (bits_of(x) & 0x7fffffff) < 0x7f800000; }
{# The choice keeps a driver from regrouping the difference with a later term. #}
fn difference(a: f32, b: f32) -> f32 { return where_f32(a == b, 0.0, a - b); }
{% for kind in ["max", "min"] %}
fn {{ kind }}_i32(a: i32, b: i32) -> i32 { return {{ kind }}(a, b); }
fn {{ kind }}_f32(a: f32, b: f32) -> f32 {
  return from_bits(select(bits_of({{ kind }}(a, b)), 0x7fc00000, isnan_f32(a) | isnan_f32(b)));
}
{% endfor %}
fn sum_i32(a: i32, b: i32) -> i32 { return a + b; }
fn sum_f32(a: f32, b: f32) -> f32 { return a + b; }
{# The tests of bits also keep a driver from turning select(x, low, x < low) into a max, which drops NaN. #}
{% for name, sign in [("eq", "=="), ("lt", "<"), ("le", "<=")] %}
fn {{ name }}_i32(a: i32, b: i32) -> bool { return a {{ sign }} b; }
fn {{ name }}_f32(a: f32, b: f32) -> bool { return (a {{ sign }} b) & !isnan_f32(a) & !isnan_f32(b); }
{% endfor %}
fn not_bool(x: bool) -> bool { return !x; }
fn not_i32(x: i32) -> i32 { return ~x; }
fn abs_i32(x: i32) -> i32 { return abs(x); }
fn abs_f32(x: f32) -> f32 { return abs(x); }
fn with_sign(size: f32, sign: f32) -> f32 { return from_bits((bits_of(size) & 0x7fffffff) | (bits_of(sign) & ~0x7fffffff)); }
fn to_bool_i32(x: i32) -> bool { return x != 0; }
fn to_bool_f32(x: f32) -> bool { return (bits_of(x) & 0x7fffffff) != 0; }
fn to_int32_bool(x: bool) -> i32 { return i32(x); }
fn to_float32_bool(x: bool) -> f32 { return select(0.0, 1.0, x); }
fn to_float32_i32(x: i32) -> f32 { return f32(x); }
fn to_int32_f32(x: f32) -> i32 { return select(select(i32(x), 0x7fffffff, x >= 2147483648.0), 0, isnan_f32(x)); }
{% for t, widened in math.WIDENED.items() %}
fn to_float32_{{ t }}(x: i32) -> f32 { return {{ widened }}; }
{% endfor %}
fn shift_i32(x: i32, bits: i32) -> i32 { return x >> u32(bits); }
fn as_float32_i32(x: i32) -> f32 { return from_bits(x); }
fn as_float16_i32(x: i32) -> f32 { return to_float32_f16(x); }
fn as_nf4_i32(x: i32) -> f32 { return {{ math.picked(NF4_LEVELS) }}; }
fn hash_round(value: u32) -> u32 {
  let x = (value ^ (value >> 16u)) * 0x85EBCA6Bu;
  let y = (x ^ (x >> 13u)) * 0xC2B2AE35u;
  return y ^ (y >> 16u);
}
fn hash_i32(key: i32, index: i32) -> i32 {
  return i32(hash_round(hash_round(u32(index ^ key)) ^ (u32(key) * 0x9E3779B9u + 1u)));
}
fn floordiv_i32(a: i32, b: i32) -> i32 {
  let q = a / b;
  return select(q - i32((q * b != a) & ((a < 0) != (b < 0))), 0, b == 0);
}
fn mod_i32(a: i32, b: i32) -> i32 { return select(a - floordiv_i32(a, b) * b, 0, b == 0); }
{% include "wgsl/remainders.wgsl" %}

fn pow_i32(base: i32, power: i32) -> i32 {
  var result = select(1, 0, (power < 0) & (abs(base) != 1));
  var square = base;
  for (var left = u32(abs(power)); left != 0u; left >>= 1u) {
    result *= select(1, square, (left & 1u) != 0u);
    square *= square;
  }
  return result;
}
fn pow_f32(base: f32, power: f32) -> f32 {
  let whole = floor(power) == power;
  if (whole & (abs(power) < 32.0) & !isnan_f32(power)) {
    var result = 1.0;
    var square = select(base, 1.0 / base, power < 0.0);
    let n = i32(abs(power));
{% for bit in [1, 2, 4, 8, 16] %}
    result *= select(1.0, square, (n & {{ bit }}) != 0);
    square *= square;
{% endfor %}
    return result;
  }
  if ((base < 0.0) & !whole & isfinite_f32(base)) { return from_bits(0x7fc00000); }
  let size = where_f32(eq_f32(abs(base), 1.0), 1.0, exp(power * log_f32(abs(base))));
  return select(size, -size, (base < 0.0) & whole & (fract(power * 0.5) != 0.0));
}
fn exp_f32(x: f32) -> f32 { return exp(x); }
fn sqrt_f32(x: f32) -> f32 { return sqrt(x); }
fn rsqrt_f32(x: f32) -> f32 { return inverseSqrt(x); }
{% include "wgsl/sines.wgsl" %}

{{ math.functions(fn, "let") }}
