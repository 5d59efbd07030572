/* Rounds a row of activations to int8, in groups that each have a step of their own.
 *
 * An outlier makes its group's step coarse. Such a group is refined: what rounding left of it is rounded as a further
 * group, so that the two together hold about as many bits as int16. All this depends on the row alone. */

/* A group is refined if its step is this many times the geometric mean of the row's. */
static const float COARSE = 3;

typedef struct {
    int8_t inputs[GROUP];
    float step;
    float total;       /* of the rounded inputs, for weights that have offsets */
    int32_t first_sum; /* takes the weights' zero point back out of a sum */
    int32_t group;     /* of a refinement: which group it belongs to */
} RoundedGroup;

typedef int32_t strand_ints __attribute__((vector_size(STRANDS * 4)));

/* These are macros because a function may not take a vector that is wider than its CPU's. */
#define SWAPPED(v, by) ((__typeof__(v)){v[0 ^ by], v[1 ^ by], v[2 ^ by], v[3 ^ by], v[4 ^ by], v[5 ^ by], v[6 ^ by], v[7 ^ by]})
#define RAISE(peaks, to)                                                                                             \
    do {                                                                                                             \
        strands others = (to);                                                                                       \
        strand_ints above = others > peaks;                                                                          \
        peaks = (strands)((above & (strand_ints)others) | (~above & (strand_ints)peaks));                            \
    } while (0)

/* The finest step that keeps a group within the limits in kernels.h, or 0 if the group is all but zero. */
INLINE float finest_step(const float *x) {
    strands peaks = {0}, squares = {0};
    UNROLLED for (int at = 0; at < GROUP; at += STRANDS) {
        strands part;
        memcpy(&part, x + at, sizeof part);
        strands pairs = part + SWAPPED(part, 1);
        squares += part * part;
        RAISE(peaks, part * part);
        RAISE(peaks, pairs * pairs);
    }
    squares += SWAPPED(squares, 4);
    squares += SWAPPED(squares, 1);
    /* The comparisons below would lose a NaN, and the sampler must see it. */
    if (!isfinite(squares[0] + squares[2])) return NAN;
    peaks *= 1.0f / (127 * 127);
    /* Rounding 16 numbers can lengthen them by 2. */
    RAISE(peaks, squares * (1.0f / ((LONGEST_HALF - 2) * (LONGEST_HALF - 2))));
    RAISE(peaks, SWAPPED(peaks, 4));
    RAISE(peaks, SWAPPED(peaks, 2));
    RAISE(peaks, SWAPPED(peaks, 1));
    return peaks[0] < 1e-30f ? 0 : sqrtf(peaks[0]);
}

INLINE void round_group(const float *x, float step, int zero_point, RoundedGroup *out) {
    float stretch = step ? 1 / step : 0;
    int32_t whole[GROUP] __attribute__((aligned(64)));
    for (int at = 0; at < GROUP; at += LANES) store_ints(whole + at, nearest(load(x + at) * stretch));
    for (int i = 0; i < GROUP; i++) out->inputs[i] = (int8_t)whole[i];
    strand_ints sums = {0}, part;
    UNROLLED for (int at = 0; at < GROUP; at += STRANDS) {
        memcpy(&part, whole + at, sizeof part);
        sums += part;
    }
    sums += SWAPPED(sums, 4);
    sums += SWAPPED(sums, 1);
    out->step = step;
    out->total = (sums[0] + sums[2]) * step;
    out->first_sum = first_sum(-zero_point * sums[0], -zero_point * sums[2]);
}

/* The mean of floats' bits is close to their geometric mean, and is exact. */
static float usual_step(const RoundedGroup *rounded, int groups) {
    uint64_t sum = 0;
    uint32_t bits, count = 0;
    for (int group = 0; group < groups; group++) {
        memcpy(&bits, &rounded[group * TILE_ROWS].step, sizeof bits);
        sum += bits;
        count += bits != 0;
    }
    float usual;
    bits = count ? sum / count : 0;
    memcpy(&usual, &bits, sizeof usual);
    return usual;
}

/* Fills every TILE_ROWS-th of `rounded`, and returns how many `refinements` it wrote. Spoils `x`. */
static int round_row(const Linear *spec, float *x, RoundedGroup *rounded, RoundedGroup *refinements) {
    int groups = spec->groups, zero_point = spec->bits == 4 ? 8 : SIGNED_WEIGHTS ? 0 : 128;
    for (int group = 0; group < groups; group++) rounded[group * TILE_ROWS].step = finest_step(x + group * GROUP);
    float coarse = spec->refines_all ? 0 : COARSE * usual_step(rounded, groups);
    int refined = 0;
    for (int group = 0; group < groups; group++, x += GROUP, rounded += TILE_ROWS) {
        round_group(x, rounded->step, zero_point, rounded);
        if (!(rounded->step > coarse)) continue;
        for (int i = 0; i < GROUP; i++) x[i] -= rounded->inputs[i] * rounded->step;
        round_group(x, finest_step(x), zero_point, &refinements[refined]);
        refinements[refined++].group = group;
    }
    return refined;
}
