/* Prints a hash of what the kernel set named by KERNELS computes from fixed inputs, on any CPU. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

enum { ROWS = 700, WIDTH = 192, DIM = 48, HEADS = 2, SLOTS = 704 };

static uint32_t state = 1, hash = 2166136261u;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 16; }

static float *numbers(int count, float size) {
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = ((int)next() - 32768) * (size / 32768);
    return values;
}

static void add_to_hash(const float *values, int count) {
    for (size_t i = 0; i < count * sizeof(float); i++) hash = (hash ^ ((const uint8_t *)values)[i]) * 16777619;
}

int main(void) {
    Pool *pool = pool_create(2);
    float *x = numbers(ROWS * WIDTH, 1), *out = numbers(ROWS * WIDTH, 1), *norm = numbers(WIDTH, 1);
    float *scales = numbers(WIDTH * WIDTH / GROUP, 0.002f), *weights = numbers(WIDTH * WIDTH, 0.2f);
    float *rotation = numbers(ROWS * DIM, 1);
    int32_t slots[ROWS];
    for (int i = 0; i < ROWS; i++) slots[i] = i + 3;
    for (int int8 = 0; int8 < 2; int8++) {
        Linear linear = {ROWS, WIDTH, WIDTH / GROUP, WIDTH / TILE, WIDTH / 2, x, norm, 1e-5f, weights, int8 ? scales : NULL, NULL, int8 ? SWIGLU : GEGLU, out};
        KERNELS.linear(pool, &linear);
        add_to_hash(out, ROWS * WIDTH / 2);
        Attention attention = {
            .rows = ROWS, .heads = HEADS, .kv_heads = 1, .head_dim = DIM, .capacity = SLOTS, .span_count = 1, .half = int8,
            .qkv = x, .soft_cap = int8 ? 0 : 0.5f, .rotated = DIM, .rotation = rotation,
            .keys = calloc(SLOTS * DIM, 4), .values = calloc(SLOTS * 2 * PAGE, 4),
            .spans = &(Span){ROWS, ROWS, ROWS}, .slots = slots, .out = out,
        };
        KERNELS.attention(pool, &attention);
        add_to_hash(out, ROWS * HEADS * DIM);
    }
    printf("%08x\n", hash);
}
