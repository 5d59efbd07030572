/* Builds the code between BEGIN_TARGET and END_TARGET for an instruction set, so that the rest loads on any CPU. */
#ifndef AGENTSPEC_TARGET_H
#define AGENTSPEC_TARGET_H

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

/* Stops the compiler from regrouping unrolled sums, which spills registers. */
#define KEEP_IN_REGISTER(sum) __asm__("" : "+v"(sum))

/* Given VNNI's intrinsics, GCC copies each sum to another register and back. */
#define ACCUMULATE(instruction, sum, a, b) __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define VPDPBUSD(encoding, sum, unsigned_bytes, signed_bytes) ACCUMULATE(encoding "vpdpbusd", sum, unsigned_bytes, signed_bytes)
#define VPDPWSSD(encoding, sum, a, b) ACCUMULATE(encoding "vpdpwssd", sum, a, b)

#endif
