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

#include "avx512.h"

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

const KernelSet avx512_vnni_kernels = {"avx512_vnni", linear, attention, rms_normalise};
#endif
