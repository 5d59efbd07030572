/* The kernels on AVX-512 without VNNI. Only this file is built for them, so the module loads on any CPU. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

#include "avx512.h"

INLINE ints add_pair_products(pairs a, pairs b, ints sum) {
    sum += (ints)_mm512_madd_epi16(a, b);
    /* Stops the compiler from regrouping unrolled sums, which spills registers. */
    __asm__("" : "+v"(sum));
    return sum;
}

#include "attention.h"
#include "linear.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const KernelSet avx512_kernels = {"avx512", linear, attention, rms_normalise};
#endif
