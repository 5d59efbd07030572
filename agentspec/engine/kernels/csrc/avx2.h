/* The vector operations that the two 256-bit sets share. */
#define LANES 8
/* What 16 registers hold. */
enum { SLICE = 16, TILE_ROWS = 6, TILE_QUERIES = 3 };
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats load_halves(const uint16_t *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }

INLINE void add_squares(const float *x, strands *sums) { *sums = multiply_add(load(x), load(x), *sums); }
