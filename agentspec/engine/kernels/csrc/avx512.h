/* The vector operations that the two AVX-512 sets share. */
#define LANES 16
/* What 32 registers hold. */
enum { SLICE = 32, TILE_ROWS = 12, TILE_QUERIES = 12 };
#include "vector.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats load_halves(const uint16_t *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }

INLINE void add_squares(const float *x, strands *sums) {
    *sums = _mm256_fmadd_ps(_mm256_loadu_ps(x), _mm256_loadu_ps(x), *sums);
}
