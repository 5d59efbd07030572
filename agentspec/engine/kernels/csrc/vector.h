/* Vectors of LANES numbers. An instruction set's file defines LANES and its tiles' sizes, includes this,
 * defines the primitives declared here, and then includes the kernels. */

#ifndef SIGNED_WEIGHTS
#define SIGNED_WEIGHTS 0
#endif

#define INLINE static inline __attribute__((always_inline))
/* Into L2: it keeps more reads in flight than L1. */
#define READ_SOON(address) __builtin_prefetch(address, 0, 2)
/* Stops the compiler from hoisting later loads above this point, which spills registers. */
#define IN_ORDER() __asm__ volatile("" ::: "memory")
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Runs `call(n)` with n as a constant, which lets a tile's sums live in registers. */
#define SIZE_CASE(n, largest, call) case n: if (n <= (largest)) call((n <= (largest) ? n : 1)); break;
#define WITH_CONSTANT(size, largest, call)                                                                           \
    switch (size) {                                                                                                  \
        SIZE_CASE(1, largest, call) SIZE_CASE(2, largest, call) SIZE_CASE(3, largest, call)                          \
        SIZE_CASE(4, largest, call) SIZE_CASE(5, largest, call) SIZE_CASE(6, largest, call)                          \
        SIZE_CASE(7, largest, call) SIZE_CASE(8, largest, call) SIZE_CASE(9, largest, call)                          \
        SIZE_CASE(10, largest, call) SIZE_CASE(11, largest, call) SIZE_CASE(12, largest, call)                       \
    }

enum { SLICE_VECTORS = SLICE / LANES };

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef int32_t ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));

INLINE floats multiply_add(floats a, floats b, floats c);
INLINE floats larger(floats a, floats b);
INLINE floats load_halves(const uint16_t *from);

/* Each lane of `a` and of `b` is a pair of int16. */
INLINE ints add_pair_products(ints a, ints b, ints sum);

/* Each lane of `weights` is a quad of unsigned bytes, and each of `inputs` a quad of signed ones.
 * A sum of their products begins as `first_sum` gives it, and is a plain integer only after `whole_sum`. */
INLINE ints add_quad_products(ints weights, ints inputs, ints sum);
INLINE int32_t first_sum(int32_t front, int32_t back);
INLINE ints whole_sum(ints sum);

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

/* The size of the fewest parts of at most `limit` that cover `count`, made as even as they can be. */
INLINE int even_part(int count, int limit) { return ceil_div(count, ceil_div(count, limit)); }

INLINE floats repeat(float value) { return value - (floats){0}; }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE void store(float *to, floats value) { memcpy(to, &value, sizeof value); }

INLINE floats load(const float *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store_ints(void *to, ints value) { memcpy(to, &value, sizeof value); }
INLINE floats as_floats(ints value) { return __builtin_convertvector(value, floats); }

INLINE ints load_ints(const void *from) {
    ints value;
    memcpy(&value, from, sizeof value);
    return value;
}

/* These four bytes in every lane. */
INLINE ints repeat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (ints){0};
}

/* Asks for memory ahead of its use, at an even pace. When several passes go over the same data, the later ones would
 * otherwise leave the memory idle, and the first would wait for it. */
typedef struct {
    const char *next;
    size_t pace; /* bytes for each call of `read_ahead`, of which at most `lines` cache lines */
} Reader;

INLINE void read_ahead(Reader *reader, const int lines) {
    UNROLLED for (int line = 0; line < lines; line++) READ_SOON(reader->next + 64 * line);
    reader->next += reader->pace;
}

/* A long sum runs in this many strands whatever LANES is, so that every build adds in one order. */
enum { STRANDS = 8 };
typedef float strands __attribute__((vector_size(STRANDS * 4)));

INLINE float sum_of_strands(const strands *partial) {
    float sum = (*partial)[0];
    UNROLLED for (int strand = 1; strand < STRANDS; strand++) sum += (*partial)[strand];
    return sum;
}

INLINE float largest_of(floats value) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
        floats others;
        UNROLLED for (int lane = 0; lane < LANES; lane++) others[lane] = value[lane ^ half];
        value = larger(value, others);
    }
    return value[0];
}

/* Adding this rounds a float below 2^22 to an integer, which then sits in the low bits. */
static const float ROUNDER = 0x1.8p23f;

INLINE ints nearest(floats x) { return (ints)((words)(x + ROUNDER) - (words)repeat(ROUNDER)); }

/* e^x for x <= 0, within 3e-7. Exactly 1 at 0, and exactly 0 below -60, which keeps subnormals away. */
INLINE floats decay(floats x) {
    floats shifted = multiply_add(x, repeat(1.44269504f), repeat(ROUNDER));
    floats twos = shifted - ROUNDER;
    floats rest = multiply_add(twos, repeat(-0.693359375f), x);
    rest = multiply_add(twos, repeat(2.12194440e-4f), rest);
    floats series = repeat(1.0f / 720);
    series = multiply_add(series, rest, repeat(1.0f / 120));
    series = multiply_add(series, rest, repeat(1.0f / 24));
    series = multiply_add(series, rest, repeat(1.0f / 6));
    series = multiply_add(series, rest, repeat(0.5f));
    series = multiply_add(series, rest, repeat(1));
    series = multiply_add(series, rest, repeat(1));
    floats power = (floats)((((ints)shifted + 127) & 0xff) << 23);
    return choose(x < -60, repeat(0), series * power);
}

INLINE void add_squares(const float *x, strands *sums);

INLINE float sum_of_squares(const float *x, int width) {
    strands squares = {0};
    int i = 0;
    for (; i + STRANDS <= width; i += STRANDS) add_squares(x + i, &squares);
    float sum = sum_of_strands(&squares);
    for (; i < width; i++) sum += x[i] * x[i];
    return sum;
}

/* `out` may be `x`. */
static void rms_normalise(const float *x, const float *weight, float epsilon, int width, float *out) {
    float scale = 1 / sqrtf(sum_of_squares(x, width) / width + epsilon);
    for (int i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}
