{# Products in bfloat16. Their instructions take two neighbouring terms of a sum in each 32-bit word, and W is 16. #}
{% set interleaved %}{% for lane in range(W) %}{{ lane }}, {{ W + lane }}{{ ", " if not loop.last }}{% endfor %}{% endset %}
#if !defined(EMULATED) && defined(__AVX512BF16__)
// The lanes of both, rounded, one after the other.
INLINE vf narrowed(vf first, vf second) {
  __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return first;
}
INLINE vf dot_pairs(vf a, vf b, vf sum) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
// AMX has eight registers, each a tile of 16 rows of 16 words.
#define TILES_BEGIN(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes))
#define TILES_END() __asm__ volatile("tilerelease")
#define TILE_ZERO(t) __asm__ volatile("tilezero %%tmm" #t ::)
#define TILE_LOAD(t, p, pitch) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #t ::"r"(p), "r"((long long)(pitch)) : "memory")
#define TILE_STORE(t, p, pitch) __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,1)" ::"r"(p), "r"((long long)(pitch)) : "memory")
#define TILE_DOT(sum, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sum ::)
#endif

#ifdef TILE_DOT
typedef unsigned short pairs __attribute__((vector_size(4 * W)));
// The instruction would round the largest numbers to infinity.
INLINE vf kept_finite(vf x) { return (vf)((vi)x & ~((abs_f32(x) > 3.39e38f) & 0xffff)); }
INLINE vf pairs_along(vf first, vf second) { return narrowed(kept_finite(first), kept_finite(second)); }
INLINE vf pairs_across(vf first, vf second) {
  const pairs both = (pairs)pairs_along(first, second);
#if defined(__clang__) || __GNUC__ >= 12
  return (vf)__builtin_shufflevector(both, both, {{ interleaved }});
#else
  return (vf)__builtin_shuffle(both, (pairs){ {{- interleaved -}} });
#endif
}
INLINE vf pairs_across_rounded(vf first, vf second) { return (vf)((vu)first >> 16 | (vu)second); }

{{ multiply("multiply_pairs", "dot_pairs") }}

static const struct __attribute__((aligned(64))) {
  unsigned char palette, unused[15];
  unsigned short row_bytes[16];
  unsigned char rows[16];
} tile_shapes = {1, {0}, { {{- "64, " * 8 -}} }, { {{- "16, " * 8 -}} }};

// 32 rows of two vectors, as four tiles. `depth` is a multiple of 16.
INLINE void multiply_tiles(int depth, const float *a, long long a_row, const vf *b, vf *c, int c_row, int add) {
{% for t in range(4) %}
  if (add) TILE_LOAD({{ t }}, c + {{ t // 2 * 16 }} * c_row + {{ t % 2 }}, 64 * c_row);
  else TILE_ZERO({{ t }});
{% endfor %}
  for (int k = 0; k < depth; k += 16) {
    TILE_LOAD(4, a + k, 4 * a_row);
    TILE_LOAD(6, b + 2 * k, 128);
    TILE_DOT(0, 4, 6);
    TILE_LOAD(7, b + 2 * k + 1, 128);
    TILE_DOT(1, 4, 7);
    TILE_LOAD(5, a + 16 * a_row + k, 4 * a_row);
    TILE_DOT(2, 5, 6);
    TILE_DOT(3, 5, 7);
  }
{% for t in range(4) %}
  TILE_STORE({{ t }}, c + {{ t // 2 * 16 }} * c_row + {{ t % 2 }}, 64 * c_row);
{% endfor %}
}
#endif
