{# The built-in sine is only accurate to 2^-11, and only up to pi. #}
{% import "math.jinja" as math %}
{# 2 / pi, from 32 places before the point. #}
{% set DIGITS = "0x00000000u 0xA2F9836Eu 0x4E441529u 0xFC2757D1u 0xF534DDC0u 0xDB629599u 0x3C439041u 0xFE5163ABu".split() %}
fn high_word(digits: u32, word: u32) -> u32 {
  // Of the product, for digits < 2^24.
  let middle = (digits >> 16u) * (word & 0xffffu) + (((digits & 0xffffu) * (word & 0xffffu)) >> 16u);
  let cross = (digits & 0xffffu) * (word >> 16u);
  return (digits >> 16u) * (word >> 16u) + (cross >> 16u) + ((middle + (cross & 0xffffu)) >> 16u);
}
fn quarter_turns(x: f32) -> vec2<f32> {
  // For |x| > 1: the nearest multiple of pi / 2 modulo 4, and the angle from there. Of the binary digits of 2 / pi,
  // earlier ones than these 96 give whole turns, and later ones nothing that a float could hold.
  let place = u32(max(digits_of(x).y + 30, 0));
  var words = vec4({{ DIGITS[:4] | join(", ") }});
{% for i in range(1, 5) %}
  words = select(words, vec4({{ DIGITS[i:i + 4] | join(", ") }}), place >= {{ 32 * i }}u);
{% endfor %}
  let window = (words.xyz << vec3(place & 31u)) | ((words.yzw >> vec3(1u)) >> vec3(31u - (place & 31u)));
  let digits = u32(digits_of(x).x);
  let low = digits * window.y + high_word(digits, window.z);
  let high = digits * window.x + high_word(digits, window.y) + u32(low < digits * window.y);
  let fraction = f32(bitcast<i32>((high << 2u) | (low >> 30u))) + f32(low << 2u) * 0x1p-32f;
  return vec2(f32((high + 0x20000000u) >> 30u), fraction * 3.65729520e-10);  // pi / 2^33
}
fn mirrored(y: f32, by: f32) -> f32 { return from_bits(bits_of(y) ^ (bits_of(by) & ~0x7fffffff)); }
fn sine_after(x: f32, quarters: i32) -> f32 {
  // pi / 2 is taken off in parts of few bits. Flipping signs between them keeps a driver from adding them up first.
  var n = round(abs(x) * 0.636619772);
  var r = mirrored(fma(n, -1.5703125, abs(x)), x);
  r = fma(n, -7.54978995e-08, mirrored(fma(mirrored(n, x), -4.83751297e-04, r), x));
  // The parts are too few for a large angle, and for one that is very near a multiple.
  if ((n >= 8192.0) | (abs(r) < n * 0x1p-23f)) {
    let exact = quarter_turns(x);
    n = exact.x;
    r = exact.y;
  }
  let z = r * r;
  let quarter = i32(n) + quarters;
  let sine = r * {{ math.horner("z", [1.0, -0.166666667, 0.00833333333, -0.000198412698, 2.75573192e-06]) }};
  let cosine = {{ math.horner("z", [1.0, -0.5, 0.0416666667, -0.00138888889, 2.48015873e-05]) }};
  let y = select(sine, cosine, (quarter & 1) != 0);
  return from_bits(select(0x7fc00000, bits_of(y) ^ ((quarter & 2) << 30u), isfinite_f32(x)));
}
fn sin_f32(x: f32) -> f32 { return mirrored(sine_after(x, 0), x); }
fn cos_f32(x: f32) -> f32 { return sine_after(x, 1); }
