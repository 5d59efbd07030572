/* What the kernels take, and the memory layouts that Python packs for them.
 *
 * The rule of every kernel: the operations that produce a row's result, and their order, depend only on
 * that row. Tiles and threads decide what is computed side by side, never how. That is why drafting,
 * caching and batching cannot change a bit of the output. Nor does the width of a vector matter: every build
 * that fuses its multiply-adds gives the same bits. */
#ifndef AGENTSPEC_KERNELS_H
#define AGENTSPEC_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

enum {
    TILE = 32,  /* outputs packed side by side */
    GROUP = 64, /* inputs that share a weight scale */
    PAGE = 32,  /* slots side by side in a page of keys; dimensions in a strip of values */
    MAX_HEAD_DIM = 512,
};

/* The last two multiply each value by its gate's SiLU, or by its GELU in the tanh form. */
typedef enum { STORE, ADD, SWIGLU, GEGLU } Epilogue;

typedef struct {
    int rows, inputs, groups, tiles, outputs;
    const float *x;    /* [rows][inputs] */
    const float *norm; /* [inputs]: RMS-normalise x first; or NULL */
    float epsilon;
    /* With scales: int8 [tiles][groups * GROUP / 2][TILE][2]. Without: float [tiles][groups * GROUP][TILE].
     * With gates, a tile is TILE / 2 gates, then their values. */
    const void *weights;
    const float *scales; /* [tiles][groups][TILE], or NULL */
    const float *bias;   /* [tiles][TILE], or NULL */
    Epilogue epilogue;
    float *out; /* [rows][outputs] */
} Linear;

/* One sequence's share of a pass: its last `rows` tokens out of `length`. The last `outputs` of those need logits. */
typedef struct {
    int32_t rows, length, outputs;
} Span;

typedef struct {
    int rows, heads, kv_heads, head_dim, capacity, window, span_count;
    bool half;                          /* the cache holds float16, not float32 */
    bool outputs_only;                  /* every row is cached, but only the spans' outputs attend */
    float *qkv;                         /* [rows][heads + 2 * kv_heads][head_dim]; rotated in place */
    const float *query_norm, *key_norm; /* [head_dim], or NULL */
    float epsilon;
    float scale, soft_cap; /* of the scores; with 0, 1 / sqrt(head_dim) and no cap */
    int rotated;           /* this many of a head's first dimensions are rotated */
    const float *rotation; /* [position][rotated]: cosines, then sines; or NULL */
    void *keys;            /* [kv_heads][capacity / PAGE][head_dim][PAGE] */
    void *values;          /* [kv_heads][ceil(head_dim / PAGE)][capacity][PAGE] */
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

static inline bool project(const KernelSet *kernels, Pool *pool, Linear spec, int rows, const float *x, float *out) {
    spec.rows = rows, spec.x = x, spec.out = out;
    return rows == 0 || kernels->linear(pool, &spec);
}

extern const KernelSet portable_kernels;
#if defined(__x86_64__)
extern const KernelSet avx2_kernels, avx512_kernels, avx512_vnni_kernels;
#endif

/* Adds to each row of `hidden` what its experts make of it. */
bool add_experts(const KernelSet *kernels, Pool *pool, const Layer *layer, int rows, float *hidden);

bool run_layers(const KernelSet *kernels, Pool *pool, const Layer *layers, int count, const Pass *pass);

#endif
