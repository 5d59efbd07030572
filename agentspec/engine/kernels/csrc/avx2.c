/* The kernels on AVX2, FMA and F16C. Only this file is built for them, so the module loads on any CPU. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
/* What 16 registers hold. */
enum { SLICE = 16, TILE_ROWS = 4, TILE_QUERIES = 3 };
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats load_halves(const uint16_t *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }

INLINE void add_squares(const float *x, strands *sums) { *sums = multiply_add(load(x), load(x), *sums); }

typedef __m256i pairs;

INLINE pairs load_weight_pairs(const int8_t *from) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
}

INLINE pairs repeat_input_pair(const int16_t *from) {
    int32_t both;
    memcpy(&both, from, sizeof both);
    return _mm256_set1_epi32(both);
}

INLINE ints add_pair_products(pairs a, pairs b, ints sum) {
    sum += (ints)_mm256_madd_epi16(a, b);
    /* Stops the compiler from regrouping unrolled sums, which spills registers. */
    __asm__("" : "+x"(sum));
    return sum;
}

#include "attention.h"
#include "linear.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const KernelSet avx2_kernels = {"avx2", linear, attention, rms_normalise};
#endif
