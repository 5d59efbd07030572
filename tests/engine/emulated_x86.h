/* Stands in for target.h and immintrin.h, so that the sets for wider CPUs can run on one with AVX2 alone.
 * Each instruction is written out as Intel's manual defines it. */
#define AGENTSPEC_TARGET_H
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define BEGIN_TARGET(features)
#define END_TARGET
#define KEEP_IN_REGISTER(sum)

#define EMULATED static __attribute__((noinline))

EMULATED void dot_bytes(void *sum, const void *a, const void *b, int lanes) {
    for (int i = 0; i < 4 * lanes; i++) ((int32_t *)sum)[i / 4] += ((const uint8_t *)a)[i] * ((const int8_t *)b)[i];
}

EMULATED void dot_words(void *sum, const void *a, const void *b, int lanes) {
    for (int i = 0; i < 2 * lanes; i++) ((int32_t *)sum)[i / 2] += ((const int16_t *)a)[i] * ((const int16_t *)b)[i];
}

#define VPDPBUSD(encoding, sum, a, b) dot_bytes(&sum, &a, &b, sizeof sum / 4)
#define VPDPWSSD(encoding, sum, a, b) dot_words(&sum, &a, &b, sizeof sum / 4)

/* These instructions do to each half what their 256-bit forms do. */
#define BY_HALVES(name, wide, narrow, expression)                    \
    EMULATED wide emulated_##name(wide first, wide second, wide third) { \
        for (int half = 0; half < 2; half++) {                       \
            narrow a = ((narrow *)&first)[half], b = ((narrow *)&second)[half], c = ((narrow *)&third)[half]; \
            ((narrow *)&first)[half] = expression;                   \
        }                                                            \
        return first;                                                \
    }

BY_HALVES(fmadd, __m512, __m256, _mm256_fmadd_ps(a, b, c))
BY_HALVES(max, __m512, __m256, _mm256_max_ps(a, b))
BY_HALVES(madd, __m512i, __m256i, _mm256_madd_epi16(a, b))
BY_HALVES(maddubs, __m512i, __m256i, _mm256_maddubs_epi16(a, b))
BY_HALVES(add, __m512i, __m256i, _mm256_add_epi16(a, b))

EMULATED __m512 emulated_cvtph(__m256i halves) {
    __m512 wide;
    for (int half = 0; half < 2; half++) ((__m256 *)&wide)[half] = _mm256_cvtph_ps(((__m128i *)&halves)[half]);
    return wide;
}

#define _mm512_fmadd_ps(a, b, c) emulated_fmadd(a, b, c)
#define _mm512_max_ps(a, b) emulated_max(a, b, b)
#define _mm512_madd_epi16(a, b) emulated_madd(a, b, b)
#define _mm512_maddubs_epi16(a, b) emulated_maddubs(a, b, b)
#define _mm512_add_epi16(a, b) emulated_add(a, b, (__m512i){0})
#define _mm512_cvtph_ps(halves) emulated_cvtph(halves)
#define _mm512_set1_epi16(value) ((__m512i)((__v32hi){0} + value))
