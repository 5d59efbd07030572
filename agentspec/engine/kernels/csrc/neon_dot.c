/* The kernels on Arm with `sdot`, as in Apple's chips and Graviton since 2. */
#include "kernels.h"

#if defined(__aarch64__)
/* `sdot` takes signed bytes on both sides. */
#define SIGNED_WEIGHTS 1
#include "neon.h"
#include "wide_sums.h"

INLINE ints add_quad_products(ints weights, ints inputs, ints sum) {
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs);
#else
    /* Compilers disagree on how a function asks for the extension, and their assemblers agree on this. */
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(inputs));
    return sum;
#endif
}

#include "attention.h"
#include "linear.h"

const KernelSet neon_dot_kernels = {"neon_dot", linear, attention, rms_normalise};
#endif
