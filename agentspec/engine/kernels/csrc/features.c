/* Finds out which kernel sets this CPU can run. */
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

static const KernelSet **add_tuned_sets(const KernelSet **next) {
    unsigned a = 0, b, c = 0, d;
    __get_cpuid(1, &a, &b, &c, &d);
    if (!(__builtin_cpu_supports("avx2") && (c & bit_FMA) && (c & bit_F16C))) return next;
    bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl");
    if (wide && __builtin_cpu_supports("avx512vnni")) *next++ = &avx512_vnni_kernels;
    if (wide) *next++ = &avx512_kernels;
#if HAS_AVX_VNNI_KERNELS
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI)) *next++ = &avx_vnni_kernels;
#endif
    *next++ = &avx2_kernels;
    return next;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static const KernelSet **add_tuned_sets(const KernelSet **next) {
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) *next++ = &neon_dot_kernels;
    return next;
}

#else
static const KernelSet **add_tuned_sets(const KernelSet **next) {
#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD) /* as on every Mac */
    *next++ = &neon_dot_kernels;
#endif
    return next;
}
#endif

const KernelSet **usable_sets(const KernelSet *sets[MAX_SETS]) {
    const KernelSet **next = add_tuned_sets(sets);
    next[0] = &portable_kernels;
    next[1] = NULL;
    return sets;
}
