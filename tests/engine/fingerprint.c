/* Prints, for each of the kernel sets named by SETS, a hash of what it computes from fixed inputs, on any CPU. */
#include <stdio.h>

#include "kernels.h"

enum { ROWS = 700, WIDTH = 192, DIM = 48, HEADS = 2, SLOTS = 736 };

static uint32_t state, hash;
static uint32_t next(void) { return (state = state * 1664525 + 1013904223) >> 16; }

static float *numbers(int count, float size) {
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = ((int)next() - 32768) * (size / 32768);
    return values;
}

/* Within the limits on int8 weights, whatever their signs. */
static uint8_t *codes(int count, int bits) {
    uint8_t *values = malloc(count);
    for (int i = 0; i < count; i++) values[i] = bits == 4 ? next() : 128 - 44 + next() % 89;
    return values;
}

static uint16_t *halves(int count) {
    uint16_t *values = malloc(count * sizeof(uint16_t));
    for (int i = 0; i < count; i++) values[i] = 0x1800 + (next() & 0x87ff);
    return values;
}

static void add_to_hash(const float *values, int count) {
    for (size_t i = 0; i < count * sizeof(float); i++) hash = (hash ^ ((const uint8_t *)values)[i]) * 16777619;
}

static void add_linear(const KernelSet *kernels, Pool *pool, int bits, int rows) {
    Linear linear = {
        .rows = rows, .inputs = WIDTH, .groups = WIDTH / GROUP, .tiles = WIDTH / TILE, .outputs = WIDTH / 2, .bits = bits,
        .norm = numbers(WIDTH, 1), .epsilon = 1e-5f, .epilogue = bits == 32 ? GEGLU : SWIGLU,
    };
    float *x = numbers(rows * WIDTH, 1);
    for (int i = 0; i < rows * WIDTH; i += 301) x[i] *= 100;
    linear.x = x;
    linear.out = numbers(rows * WIDTH, 1);
    linear.weights = bits == 32 ? (void *)numbers(WIDTH * WIDTH, 0.2f) : codes(WIDTH * WIDTH, bits);
    if (bits != 32) linear.scales = halves(WIDTH * WIDTH / GROUP);
    if (bits == 4 && rows % 2) linear.offsets = halves(WIDTH * WIDTH / GROUP);
    kernels->linear(pool, &linear);
    add_to_hash(linear.out, rows * WIDTH / 2);
}

static void add_attention(const KernelSet *kernels, Pool *pool, bool integers, float soft_cap) {
    int32_t slots[ROWS];
    for (int i = 0; i < ROWS; i++) slots[i] = i + 3 + i / 201;
    Attention attention = {
        .rows = ROWS, .heads = HEADS, .kv_heads = 1, .head_dim = DIM, .capacity = SLOTS, .span_count = 1,
        .soft_cap = soft_cap, .rotated = DIM, .spans = &(Span){ROWS, ROWS, ROWS}, .slots = slots,
        .keys = calloc(SLOTS * DIM, 4), .values = calloc(SLOTS * 2 * PAGE, 4), .steps = integers ? calloc(2 * SLOTS, 4) : NULL,
    };
    attention.qkv = numbers(ROWS * WIDTH, 3);
    attention.rotation = numbers(ROWS * DIM, 1);
    attention.out = numbers(ROWS * HEADS * DIM, 1);
    kernels->attention(pool, &attention);
    add_to_hash(attention.out, ROWS * HEADS * DIM);
}

int main(void) {
    Pool *pool = pool_create(2);
    for (const KernelSet **set = (const KernelSet *[]){SETS, NULL}; *set; set++) {
        state = 1, hash = 2166136261u;
        for (int rows = 1; rows < 26; rows++) {
            add_linear(*set, pool, 4, rows);
            add_linear(*set, pool, 8, rows);
            add_linear(*set, pool, 32, rows);
        }
        add_attention(*set, pool, false, 0.5f);
        add_attention(*set, pool, true, 0);
        printf("%08x\n", hash);
    }
}
