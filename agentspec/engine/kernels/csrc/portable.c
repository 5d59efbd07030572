/* The kernels on the compiler's own 128-bit vectors, for any CPU. */
#include "kernels.h"

#if defined(__aarch64__)
#include "neon.h"
#else
#define LANES 4
enum { SLICE = 8, TILE_ROWS = 4, TILE_QUERIES = 1 };
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

/* No scale is infinite, so moving the exponent is the whole conversion. */
INLINE floats load_halves(const uint16_t *from) {
    typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
    halves packed;
    memcpy(&packed, from, sizeof packed);
    words bits = __builtin_convertvector(packed, words);
    return (floats)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
}

INLINE void add_squares(const float *x, strands *sums) {
    for (int at = 0; at < STRANDS; at += LANES)
        store((float *)sums + at, multiply_add(load(x + at), load(x + at), load((float *)sums + at)));
}

INLINE ints add_pair_products(ints a, ints b, ints sum) {
    return sum + ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

#include "narrow_sums.h"

typedef int16_t shorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t short_bits __attribute__((vector_size(LANES * 4)));

INLINE ints add_quad_products(ints weights, ints inputs, ints sum) {
    short_bits even = (short_bits)((shorts)((short_bits)inputs << 8) >> 8), odd = (short_bits)((shorts)inputs >> 8);
    return (ints)((short_bits)sum + ((short_bits)weights & 0xff) * even + ((short_bits)weights >> 8) * odd);
}

INLINE ints whole_sum(ints sum) { return ((ints)((words)sum << 16) >> 16) + (sum >> 16); }

#include "attention.h"
#include "linear.h"

const KernelSet portable_kernels = {"portable", linear, attention, rms_normalise};
