/* The kernels on AVX-512 with VNNI. */
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#include "avx512.h"
#define VNNI_ENCODING ""
#include "vnni.h"

#include "attention.h"
#include "linear.h"
END_TARGET

const KernelSet avx512_vnni_kernels = {"avx512_vnni", linear, attention, rms_normalise};
#endif
