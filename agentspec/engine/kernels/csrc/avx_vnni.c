/* The kernels on AVX2 with VNNI, as in Intel's laptops and desktops since Alder Lake. */
#include "kernels.h"

#if HAS_AVX_VNNI_KERNELS
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")
#include "avx2.h"
#define VNNI_ENCODING "%{vex%} "
#include "vnni.h"

#include "attention.h"
#include "linear.h"
END_TARGET

const KernelSet avx_vnni_kernels = {"avx_vnni", linear, attention, rms_normalise};
#endif
