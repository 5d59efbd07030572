/* The kernels on the compiler's own 128-bit vectors, for any CPU. On Arm three primitives are named,
 * because GCC does not find their instructions by itself. */
#include "kernels.h"

#define LANES 4
#if defined(__aarch64__)
#include <arm_neon.h>
enum { SLICE = 16, TILE_ROWS = 4, TILE_QUERIES = 3 };
#else
enum { SLICE = 8, TILE_ROWS = 4, TILE_QUERIES = 1 };
#endif
#include "vector.h"

typedef int16_t shorts __attribute__((vector_size(LANES * 2)));
typedef uint16_t short_bits __attribute__((vector_size(LANES * 2)));

#if defined(__aarch64__)
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats load_halves(const uint16_t *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE ints add_wide_products(shorts a, shorts b, ints sum) { return vmlal_s16(sum, a, b); }
#else
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

/* The cache holds no infinities, so moving the exponent is the whole conversion. */
INLINE floats load_halves(const uint16_t *from) {
    typedef uint32_t words __attribute__((vector_size(LANES * 4)));
    short_bits packed;
    memcpy(&packed, from, sizeof packed);
    words bits = __builtin_convertvector(packed, words);
    return (floats)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
}

INLINE ints add_wide_products(shorts a, shorts b, ints sum) {
    return sum + __builtin_convertvector(a, ints) * __builtin_convertvector(b, ints);
}
#endif

INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

INLINE void add_squares(const float *x, strands *sums) {
    for (int at = 0; at < STRANDS; at += LANES)
        store((float *)sums + at, multiply_add(load(x + at), load(x + at), load((float *)sums + at)));
}

typedef struct {
    shorts first, second;
} pairs;

INLINE pairs load_weight_pairs(const int8_t *from) {
    short_bits both;
    memcpy(&both, from, sizeof both);
    return (pairs){(shorts)(both << 8) >> 8, (shorts)both >> 8};
}

INLINE pairs repeat_input_pair(const int16_t *from) { return (pairs){(shorts){0} + from[0], (shorts){0} + from[1]}; }

INLINE ints add_pair_products(pairs a, pairs b, ints sum) {
    return add_wide_products(a.second, b.second, add_wide_products(a.first, b.first, sum));
}

#include "attention.h"
#include "linear.h"

const KernelSet portable_kernels = {"portable", linear, attention, rms_normalise};
