/* The kernels on AVX2, FMA and F16C. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")
#include "avx2.h"
#include "narrow_sums.h"

INLINE ints add_pair_products(ints a, ints b, ints sum) {
    sum += (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    KEEP_IN_REGISTER(sum);
    return sum;
}

INLINE ints add_quad_products(ints weights, ints inputs, ints sum) {
    sum = (ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
    KEEP_IN_REGISTER(sum);
    return sum;
}

INLINE ints whole_sum(ints sum) { return (ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

#include "attention.h"
#include "linear.h"
END_TARGET

const KernelSet avx2_kernels = {"avx2", linear, attention, rms_normalise};
#endif
