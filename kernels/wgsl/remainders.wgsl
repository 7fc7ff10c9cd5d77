{# % and // of floats, with the bits of NumPy's. A driver's division is approximate and it may rearrange floats, so the
   work is done in integers. There are no loops, which lavapipe would count against the kernel's own. #}
fn size_bits(x: f32) -> i32 { return bits_of(x) & 0x7fffffff; }
fn digits_of(x: f32) -> vec2<i32> {
  // |x| = first * 2^second, with the first from 2^23 to 2^24
  let field = size_bits(x) >> 23u;
  let digits = (bits_of(x) & 0x7fffff) | select(0, 0x800000, field > 0);
  let shift = countLeadingZeros(digits) - 8;
  return vec2(digits << u32(shift), max(field, 1) - 150 - shift);
}
fn from_digits(digits: u32, exponent: i32) -> f32 {
  // digits * 2^exponent, which must have no more digits than a float there holds
  let bits = bits_of(f32(digits));
  let field = (bits >> 23u) + exponent;
  let subnormal = ((bits & 0x7fffff) | 0x800000) >> u32(clamp(1 - field, 0, 31));
  return from_bits(select(select(subnormal, bits + (exponent << 23u), field > 0), 0, digits == 0u));
}
fn product_mod(a: u32, b: u32, m: u32) -> u32 {
  // For a < m < 2^24 and b < 2^25. The guess is off by less than 32, so what it leaves fits in 32 bits.
  let guess = u32(f32(a) * f32(b) / f32(m));
  return (a * b - (guess - 32u) * m) % m;
}
fn left_over(a: vec2<i32>, b: vec2<i32>) -> u32 {
  // The remainder of a >= b > 0, in units of b's last digit.
  let gap = u32(a.y - b.y);
  let m = u32(b.x);
  if (gap <= 8u) { return (u32(a.x) << gap) % m; }
  var power = 1u << (gap >> 4u);  // becomes 2^gap % m
{% for bit in [3, 2, 1, 0] %}
  power = product_mod(power, power << ((gap >> {{ bit }}u) & 1u), m);
{% endfor %}
  return product_mod(power, u32(a.x), m);
}
fn has_remainder(a: f32, b: f32) -> bool { return isfinite_f32(a) & to_bool_f32(b) & !isnan_f32(b); }
fn mod_f32(a: f32, b: f32) -> f32 {
  if (!has_remainder(a, b)) { return from_bits(0x7fc00000); }
  var rest = a;
  if (size_bits(a) >= size_bits(b)) { rest = from_digits(left_over(digits_of(a), digits_of(b)), digits_of(b).y); }
  if (to_bool_f32(rest) & ((bits_of(a) ^ bits_of(b)) < 0)) { return with_sign(rest, a) + b; }
  return with_sign(rest, b);
}
fn rounded_quotient(a: vec2<i32>, b: vec2<i32>) -> f32 {
  // Long division to 24 digits, for a >= b > 0. What is left is never exactly a half.
  let m = u32(b.x);
  let low = u32(a.x < b.x);
  var rest = u32(a.x) << low;
  var digits = 0u;
{% for count in [7, 8, 8] %}
  digits = (digits << {{ count }}u) + (rest << {{ count }}u) / m;
  rest = (rest << {{ count }}u) % m;
{% endfor %}
  let field = a.y - b.y - i32(low) + 126;  // the leading digit adds one
  return from_bits(select(min((field << 23u) + i32(digits) + i32(2u * rest > m), 0x7f800000), 0x7f800000, field > 253));
}
fn floordiv_f32(a: f32, b: f32) -> f32 {
  let sign = from_bits(bits_of(a) ^ bits_of(b));
  if (!has_remainder(a, b)) {
    let infinite = !to_bool_f32(b) & to_bool_f32(a) & !isnan_f32(a);
    return with_sign(from_bits(select(0x7fc00000, 0x7f800000, infinite)), sign);
  }
  var size = 0.0;
  var inexact = to_bool_f32(a);
  if (size_bits(a) >= size_bits(b)) {
    let top = digits_of(a);
    let bottom = digits_of(b);
    let gap = top.y - bottom.y;
    let rest = left_over(top, bottom);
    inexact = rest != 0u;
    if (gap <= 8) {
      size = f32((u32(top.x) << u32(gap)) / u32(bottom.x));
    } else {  // NumPy takes off the remainder and divides, and rounds both times
      size = rounded_quotient(digits_of(f32(top.x) - from_digits(rest, -min(gap, 64))) + vec2(0, top.y), bottom);
    }
  }
  let quotient = with_sign(size, sign) - select(0.0, 1.0, inexact & (bits_of(sign) < 0));
  let whole = floor(quotient);
  return with_sign(select(size, select(whole, whole + 1.0, quotient - whole > 0.5), isfinite_f32(size)), sign);
}
