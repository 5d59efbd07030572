/* The vector operations that the two Arm sets share. GCC does not find these instructions by itself. */
#include <arm_neon.h>

#define LANES 4
enum { SLICE = 16, TILE_ROWS = 4, TILE_QUERIES = 3 };
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats larger(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE floats load_halves(const uint16_t *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

INLINE void add_squares(const float *x, strands *sums) {
    for (int at = 0; at < STRANDS; at += LANES)
        store((float *)sums + at, multiply_add(load(x + at), load(x + at), load((float *)sums + at)));
}

INLINE ints add_pair_products(ints a, ints b, ints sum) {
    sum = vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b));
    return vmlal_s16(sum, vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}
