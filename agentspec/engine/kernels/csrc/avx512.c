/* The kernels on AVX-512 with VNNI. Only this file is built for them, so the module loads on any CPU. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#endif

#define LANES 16
/* What 32 registers hold. */
enum { SLICE = 32, TILE_ROWS = 12, TILE_QUERIES = 12 };
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats load_halves(const uint16_t *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }

INLINE void add_squares(const float *x, strands *sums) {
    *sums = _mm256_fmadd_ps(_mm256_loadu_ps(x), _mm256_loadu_ps(x), *sums);
}

typedef __m512i pairs;

INLINE pairs load_weight_pairs(const int8_t *from) {
    return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
}

INLINE pairs repeat_input_pair(const int16_t *from) {
    int32_t both;
    memcpy(&both, from, sizeof both);
    return _mm512_set1_epi32(both);
}

INLINE ints add_pair_products(pairs a, pairs b, ints sum) {
    /* Given the intrinsic, GCC copies each sum to another register and back. */
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#include "attention.h"
#include "linear.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const KernelSet avx512_kernels = {"avx512", linear, attention};
#endif
