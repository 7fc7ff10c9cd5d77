{# What every C kernel may call. Values are vectors of W lanes; a bool is a lane of all ones or all zeros. #}
{% import "math.jinja" as math %}
{% macro fn(name) %}INLINE vf {{ name }}(vf x){% endmacro %}
{% macro shuffle(a, b, lanes) %}SHUFFLE({{ a }}, {{ b }}, {{ lanes | join(", ") }}){% endmacro %}
#define W {{ W }}
#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LANES ((vi){ {{- range(W) | join(", ") -}} })
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi){__VA_ARGS__})
#endif

typedef float vf __attribute__((vector_size(4 * W)));
typedef int vi __attribute__((vector_size(4 * W)));
typedef unsigned vu __attribute__((vector_size(4 * W)));

{% for t, v, s, splat in [("f32", "vf", "float", "splat"), ("i32", "vi", "int", "splat_int")] %}
typedef {{ s }} unaligned_{{ t }} __attribute__((vector_size(4 * W), aligned(4)));
INLINE {{ v }} {{ splat }}({{ s }} x) { return ({{ v }}){ {{- (["x"] * W) | join(", ") -}} }; }
// Memory is touched in the first n lanes only.
INLINE {{ v }} gather_{{ t }}(const {{ s }} *p, vi at, int n) {
  if (n == W) return ({{ v }}){ {%- for lane in range(W) %}p[at[{{ lane }}]], {% endfor -%} };
  return ({{ v }}){ {%- for lane in range(W) %}{{ lane }} < n ? p[at[{{ lane }}]] : 0, {% endfor -%} };
}
INLINE {{ v }} load_{{ t }}(const {{ s }} *p, int n) {
  return n == W ? ({{ v }})*(const unaligned_{{ t }} *)p : gather_{{ t }}(p, LANES, n);
}
INLINE void store_{{ t }}({{ s }} *p, {{ v }} x, int n) {
  if (n == W) *(unaligned_{{ t }} *)p = x;
  else UNROLL for (int lane = 0; lane < W - 1; lane++) if (lane < n) p[lane] = x[lane];
}
INLINE {{ v }} where_{{ t }}(vi c, {{ v }} a, {{ v }} b) { return ({{ v }})((c & (vi)a) | (~c & (vi)b)); }
INLINE {{ v }} sum_{{ t }}({{ v }} a, {{ v }} b) { return a + b; }
INLINE {{ v }} max_{{ t }}({{ v }} a, {{ v }} b) { return where_{{ t }}((a > b) | (a != a), a, b); }
INLINE {{ v }} min_{{ t }}({{ v }} a, {{ v }} b) { return where_{{ t }}((a < b) | (a != a), a, b); }
{% for name, sign in [("eq", "=="), ("lt", "<"), ("le", "<=")] %}
INLINE vi {{ name }}_{{ t }}({{ v }} a, {{ v }} b) { return a {{ sign }} b; }
{% endfor %}
INLINE vi to_bool_{{ t }}({{ v }} x) { return x != 0; }
{% for kind in ["sum", "max", "min"] %}
INLINE {{ v }} across_{{ kind }}_{{ t }}({{ v }} x) {
{% for bit in [8, 4, 2, 1] if bit < W %}
  x = {{ kind }}_{{ t }}(x, SHUFFLE(x, x{% for lane in range(W) %}, {{ lane + bit - 2 * bit * (lane // bit % 2) }}{% endfor %}));
{% endfor %}
  return x;
}
{% endfor %}
{% endfor %}

INLINE int clamp_index(int x, int high) { return x < 0 ? 0 : x > high ? high : x; }
INLINE vi clamp_lanes(vi x, int high) { return min_i32(max_i32(x, splat_int(0)), splat_int(high)); }
INLINE vi bits_of(vf x) { return (vi)x; }
INLINE vi bits_f32(vf x) { return bits_of(x); }
INLINE vf from_bits(vi x) { return (vf)x; }
INLINE vi where_bool(vi c, vi a, vi b) { return where_i32(c, a, b); }
INLINE vi not_bool(vi x) { return ~x; }
INLINE vi not_i32(vi x) { return ~x; }
INLINE vi abs_i32(vi x) { return where_i32(x < 0, -x, x); }
INLINE vf abs_f32(vf x) { return (vf)((vi)x & 0x7fffffff); }
INLINE vf with_sign(vf size, vf sign) { return (vf)((vi)abs_f32(size) | ((vi)sign & ~0x7fffffff)); }
INLINE vi isnan_f32(vf x) { return x != x; }
INLINE vi isfinite_f32(vf x) { return ((vi)x & 0x7fffffff) < 0x7f800000; }
INLINE vi to_int32_bool(vi x) { return x & 1; }
INLINE vf to_float32_bool(vi x) { return (vf)(x & 0x3f800000); }
INLINE vf to_float32_i32(vi x) { return __builtin_convertvector(x, vf); }
// A 16-bit float is loaded and stored as its bits.
typedef short shorts __attribute__((vector_size(2 * W)));
typedef unsigned short halves __attribute__((vector_size(2 * W), aligned(2)));
{% for t, widened in math.WIDENED.items() %}
INLINE vf to_float32_{{ t }}(vi x) { return {{ widened }}; }
INLINE vi gather_{{ t }}(const unsigned short *p, vi at, int n) {
  return (vi){ {%- for lane in range(W) %}{{ lane }} < n ? p[at[{{ lane }}]] : 0, {% endfor -%} };
}
INLINE vi load_{{ t }}(const unsigned short *p, int n) {
  return n == W ? __builtin_convertvector(*(const halves *)p, vi) : gather_{{ t }}(p, LANES, n);
}
{% endfor %}
INLINE void store_bf16(unsigned short *p, vf x, int n) {
  const halves bits = __builtin_convertvector((vu)x >> 16, halves);
  if (n == W) *(halves *)p = bits;
  else UNROLL for (int lane = 0; lane < W - 1; lane++) if (lane < n) p[lane] = bits[lane];
}
INLINE vf to_bfloat16_f32(vf x) {
  const vi nearest = (vi)((vu)x + 0x7fff + ((vu)x >> 16 & 1));
  const vi bits = where_i32(x != x, splat_int(0x7fc00000), where_i32(abs_f32(x) > 3.39e38f, (vi)x, nearest));
  return (vf)(bits & ~0xffff);
}
INLINE vi to_int32_f32(vf x) {
  const vi fits = abs_f32(x) < 2147483648.0f;
  const vi limit = ((x > 0) & 0x7fffffff) | ((x < 0) & ~0x7fffffff);
  return where_i32(fits, __builtin_convertvector((vf)(fits & (vi)x), vi), limit);
}

INLINE vi shift_i32(vi x, vi bits) { return x >> bits; }
INLINE vf as_float32_i32(vi x) { return (vf)x; }
INLINE vf as_float16_i32(vi x) {
#if defined(__clang__) && defined(__F16C__)
  typedef __fp16 floats16 __attribute__((vector_size(2 * W)));
  return __builtin_convertvector((floats16)__builtin_convertvector(x, shorts), vf);
#elif W == 16 && defined(__AVX512F__)
  return __builtin_ia32_vcvtph2ps512_mask(__builtin_convertvector(x, shorts), (vf)x, -1, 4);
#elif W == 8 && defined(__F16C__)
  return __builtin_ia32_vcvtph2ps256(__builtin_convertvector(x, shorts));
#else
  return to_float32_f16(x);
#endif
}
INLINE vf as_nf4_i32(vi x) {
  static const union { float each[16]; vf vectors[16 / W]; } levels = { { {{- NF4_LEVELS | join("f, ") }}f} };
#if W >= 8 && !defined(__clang__)
  return __builtin_shuffle(levels.vectors[0], {{ "levels.vectors[1], " if W == 8 }}x);
#else
  return gather_f32(levels.each, x, W);
#endif
}

INLINE vi hash_i32(vi key, vi index) {
  vu x = (vu)index, salt = (vu)key;
  UNROLL for (int round = 0; round < 2; round++, salt = salt * 0x9E3779B9u + 1) {
    x ^= salt;
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    x ^= x >> 16;
  }
  return (vi)x;
}

// Division rounds down and the remainder has the divisor's sign, as in NumPy.
INLINE int mod_int(int a, int b) {
  const int r = b == 0 || b == -1 ? 0 : a % b;
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}
INLINE int floordiv_int(int a, int b) { return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
OUTLINE float mod_float(float a, float b) {
  const float r = __builtin_fmodf(a, b);
  return r != 0 && (r < 0) != (b < 0) ? r + b : __builtin_copysignf(r, b);
}
OUTLINE float floordiv_float(float a, float b) {
  const float r = __builtin_fmodf(a, b), q = (a - r) / b - (r != 0 && (r < 0) != (b < 0)), whole = __builtin_floorf(q);
  return b == 0 ? a / b : __builtin_copysignf(whole + (q - whole > 0.5f), a / b);
}
OUTLINE int pow_int(int base, int power) {
  int result = power < 0 && base != 1 && base != -1 ? 0 : 1;
  for (; power; power /= 2, base *= base) result *= power % 2 ? base : 1;
  return result;
}

#define BY_LANE(type, expression) \
  type y; \
  for (int i = 0; i < W; i++) y[i] = expression; \
  return y;
// a b + c, rounded once where the processor can. No other product is fused, so the source alone decides each bit.
INLINE vf muladd(vf a, vf b, vf c) {
#if defined(__clang__)
#pragma STDC FP_CONTRACT ON
  return a * b + c;
#elif !defined(__FP_FAST_FMAF)
  return a * b + c;
#elif W == 16 && defined(__AVX512F__)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif W == 8 && defined(__FMA__)
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif W == 4 && defined(__aarch64__)
  return __builtin_aarch64_fmav4sf(a, b, c);
#else
  BY_LANE(vf, __builtin_fmaf(a[i], b[i], c[i]))
#endif
}
float sinf(float), cosf(float), powf(float, float);
INLINE vf sqrt_f32(vf x) { BY_LANE(vf, __builtin_sqrtf(x[i])) }
INLINE vf rsqrt_f32(vf x) { return 1.0f / sqrt_f32(x); }
OUTLINE vf sin_f32(vf x) { BY_LANE(vf, sinf(x[i])) }
OUTLINE vf cos_f32(vf x) { BY_LANE(vf, cosf(x[i])) }
OUTLINE vf pow_f32(vf a, vf b) { BY_LANE(vf, powf(a[i], b[i])) }
OUTLINE vf mod_f32(vf a, vf b) { BY_LANE(vf, mod_float(a[i], b[i])) }
OUTLINE vf floordiv_f32(vf a, vf b) { BY_LANE(vf, floordiv_float(a[i], b[i])) }
OUTLINE vi pow_i32(vi a, vi b) { BY_LANE(vi, pow_int(a[i], b[i])) }
INLINE vi mod_i32(vi a, vi b) { BY_LANE(vi, mod_int(a[i], b[i])) }
INLINE vi floordiv_i32(vi a, vi b) { BY_LANE(vi, floordiv_int(a[i], b[i])) }

// e^x of `count` vectors, a stage at a time: one alone is a chain too long for the processor to overlap with the next.
// Results below the smallest normal float are 0, because subnormals are slow on many processors.
#define EACH UNROLL for (int u = 0; u < count; u++)
INLINE void exp_each(int count, vf *x) {
  vf rounded[4], r[4], y[4];
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits. log 2 is in two parts, the first with few bits.
  EACH rounded[u] = muladd(x[u], splat(1.44269504f), splat(12582912.0f));
  EACH r[u] = rounded[u] - 12582912.0f;
  EACH r[u] = muladd(r[u], splat(-1.42860677e-06f), muladd(r[u], splat(-0.693145752f), x[u]));
  EACH y[u] = splat({{ math.EXP_TAIL[-1] }}f);
{% for coefficient in ([1.0, 1.0] + math.EXP_TAIL[:-1]) | reverse %}
  EACH y[u] = muladd(y[u], r[u], splat({{ coefficient }}f));
{% endfor %}
  EACH y[u] = (vf)((vi)((vu)y[u] + ((vu)rounded[u] << 23)) & (x[u] > -87.3365f));
  EACH x[u] = where_f32(x[u] < 88.72283f, y[u], x[u] + __builtin_inff());
}
INLINE vf exp_f32(vf x) {
  exp_each(1, &x);
  return x;
}
{{ math.functions(fn, "const vf") }}
// Rows become columns. The first two rounds stay within groups of four lanes, where shuffles are cheapest.
INLINE void transpose(vf *rows) {
  vf a, b;
{% for first, second, low, high in transpose_steps %}
  a = rows[{{ first }}], b = rows[{{ second }}];
  rows[{{ first }}] = {{ shuffle("a", "b", low) }}, rows[{{ second }}] = {{ shuffle("a", "b", high) }};
{% endfor %}
}

// The register tile of every product: c[r] (+)= sum over k of a[r, k] * b[k], for rows of `vectors` vectors.
// `rows` and `vectors` are constants wherever this is used.
{% macro multiply(name, instruction) %}
INLINE void {{ name }}(int rows, int vectors, int depth, const float *a, long long a_row, long long a_step,
                     const vf *b, int b_step, vf *c, int c_row, int add) {
  vf sums[6][4];
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
  _Pragma("GCC unroll 4") for (int k = 0; k < depth; k++, a += a_step, b += b_step) {
    UNROLL for (int r = 0; r < rows; r++) {
      const vf x = splat(a[r * a_row]);
      UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = {{ instruction }}(x, b[v], sums[r][v]);
    }
  }
  if (add) UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sums[r][v] += c[r * c_row + v];
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) c[r * c_row + v] = sums[r][v];
}
{%- endmacro %}
{{ multiply("multiply", "muladd") }}
{% if W == 16 %}
{% include "c/pairs.c" %}
{% endif %}
