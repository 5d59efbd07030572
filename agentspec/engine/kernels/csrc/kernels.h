/* What the kernels take, and the memory layouts that Python packs for them.
 *
 * The rule of every kernel: the operations that produce a row's result, and their order, depend only on
 * that row. Tiles and threads decide what is computed side by side, never how. That is why drafting,
 * caching and batching cannot change a bit of the output. Nor does the width of a vector matter: every build
 * that fuses its multiply-adds gives the same bits. */
#ifndef AGENTSPEC_KERNELS_H
#define AGENTSPEC_KERNELS_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "target.h"

enum {
    TILE = 32,  /* outputs packed side by side */
    GROUP = 32, /* inputs that share a scale */
    QUAD = 4,   /* neighbouring inputs whose weights share a lane */
    PAGE = 32,  /* slots side by side in a page of keys; dimensions in a strip of values */
    MAX_HEAD_DIM = 512,
};

/* Integer weights and inputs keep to two limits, so that a CPU without a dot product can add up a group in 16 bits,
 * at twice the speed of 32:
 * - The front pairs of a group's quads, taken as a vector, are at most this long, and so are the back pairs.
 *   By Cauchy-Schwarz, neither half of a dot product then exceeds 181 * 181.
 * - A pair of inputs adds up to at most 128 in size, so that its products with two unsigned bytes cannot saturate. */
enum { LONGEST_HALF = 181 };

/* The last two multiply each value by its gate's SiLU, or by its GELU in the tanh form. */
typedef enum { STORE, ADD, SWIGLU, GEGLU } Epilogue;

typedef struct {
    int rows, inputs, groups, tiles, outputs;
    const float *x;    /* [rows][inputs] */
    const float *norm; /* [inputs]: RMS-normalise x first; or NULL */
    float epsilon;
    /* 32: float [tiles][groups * GROUP][TILE].
     * 8: uint8 [tiles][groups][GROUP / QUAD][TILE][QUAD], with 128 for zero.
     * 4: the same with 8 for zero, and each odd quad in the high bits of the even one before it.
     * With gates, a tile is TILE / 2 gates, then their values. */
    int bits;
    const void *weights;
    const uint16_t *scales;  /* float16 [tiles][groups][TILE], with integer weights */
    const uint16_t *offsets; /* the same, added to each weight after scaling; only with 4 bits, or NULL */
    const float *bias;       /* [tiles][TILE], or NULL */
    bool refines_all;        /* every group of x is rounded twice, and not only those with outliers */
    Epilogue epilogue;
    float *out; /* [rows][outputs] */
} Linear;

/* One sequence's share of a pass: its last `rows` tokens out of `length`. The last `outputs` of those need logits. */
typedef struct {
    int32_t rows, length, outputs;
} Span;

typedef struct {
    int rows, heads, kv_heads, head_dim, capacity, window, span_count;
    bool outputs_only;                  /* every row is cached, but only the spans' outputs attend */
    float *qkv;                         /* [rows][heads + 2 * kv_heads][head_dim]; rotated in place */
    const float *query_norm, *key_norm; /* [head_dim], or NULL */
    float epsilon;
    float scale, soft_cap; /* of the scores; with 0, 1 / sqrt(head_dim) and no cap */
    int rotated;           /* this many of a head's first dimensions are rotated */
    const float *rotation; /* [position][rotated]: cosines, then sines; or NULL */
    /* Keys are float [kv_heads][capacity / PAGE][head_dim][PAGE], and values [kv_heads][strips][capacity][PAGE].
     * With steps they are int16, in pairs along the axis that is summed over:
     * keys [kv_heads][capacity / PAGE][head_dim / 2][PAGE][2], and values [kv_heads][strips][capacity / 2][PAGE][2]. */
    void *keys, *values;
    float *steps; /* [kv_heads][2][capacity]: what 1 stands for in a slot's key, and in its value; or NULL */
    const Span *spans;
    const int32_t *slots; /* each span's `length` slots, one span after another */
    float *out;           /* [rows that attend][heads][head_dim] */
} Attention;

/* Sends each row to the `used` experts that `scores` ranks highest. */
typedef struct {
    Linear scores;    /* without outputs in a layer that has no experts */
    int used;
    bool renormalise; /* the chosen experts' shares add up to 1 */
} Router;

/* Its parts lack what changes from pass to pass: the rows, and their inputs and outputs. */
typedef struct {
    Linear qkv;
    Attention attention;
    Linear attention_out, gated, mlp_out; /* the last two are the first expert's, and the other experts' follow them */
    const float *attention_out_norm, *mlp_out_norm; /* [width]: applied before the residual is added; or NULL */
    Router router;
} Layer;

typedef struct {
    int rows, span_count;
    const Span *spans;
    const int32_t *slots;
    float *hidden; /* [rows][width]: embeddings. Afterwards its first rows hold the outputs' final states. */
} Pass;

/* One build of the kernels. The first two return false when out of memory. */
typedef struct {
    const char *name;
    bool (*linear)(Pool *, const Linear *);
    bool (*attention)(Pool *, const Attention *);
    void (*normalise)(const float *x, const float *weight, float epsilon, int width, float *out);
} KernelSet;

/* Returns memory that begins on a cache line, or NULL. */
static inline void *allocate_lines(size_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

static inline bool project(const KernelSet *kernels, Pool *pool, Linear spec, int rows, const float *x, float *out) {
    spec.rows = rows, spec.x = x, spec.out = out;
    return rows == 0 || kernels->linear(pool, &spec);
}

/* Older assemblers lack AVX-VNNI. */
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define HAS_AVX_VNNI_KERNELS 1
#endif

extern const KernelSet portable_kernels, neon_dot_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels, avx512_vnni_kernels;

/* Fills `sets` with those that this CPU can run, best first and ending in NULL, and returns it. */
enum { MAX_SETS = 6 };
const KernelSet **usable_sets(const KernelSet *sets[MAX_SETS]);

/* Adds to each row of `hidden` what its experts make of it. */
bool add_experts(const KernelSet *kernels, Pool *pool, const Layer *layer, int rows, float *hidden);

bool run_layers(const KernelSet *kernels, Pool *pool, const Layer *layers, int count, const Pass *pass);

#endif
