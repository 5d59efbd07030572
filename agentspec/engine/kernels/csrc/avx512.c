/* The kernels on AVX-512 without VNNI. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#include "avx512.h"
#include "narrow_sums.h"

INLINE ints add_pair_products(ints a, ints b, ints sum) {
    sum += (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
    KEEP_IN_REGISTER(sum);
    return sum;
}

INLINE ints add_quad_products(ints weights, ints inputs, ints sum) {
    sum = (ints)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs));
    KEEP_IN_REGISTER(sum);
    return sum;
}

INLINE ints whole_sum(ints sum) { return (ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }

#include "attention.h"
#include "linear.h"
END_TARGET

const KernelSet avx512_kernels = {"avx512", linear, attention, rms_normalise};
#endif
