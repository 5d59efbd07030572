/* Attention over a cache in int16, whose products a CPU does at twice the rate of floats.
 *
 * A query, a key and a value are each stretched to a length just under 2^15, so no dot product of two overflows.
 * A block's weights, with their values' steps folded in, are stretched to add up to as much.
 * Integer sums are exact, so a block's slots may be taken in any pieces. */

enum {
    LINE = 2 * PAGE,             /* numbers in a line of the cache: a pair for each of PAGE slots or dimensions */
    SHORT_STRIDE = 2 * STRIDE,   /* int16 are written over floats */
    SLICE_BYTES = 2 * SLICE * sizeof(int16_t),
    BYTES_AHEAD = 8192,
};
static const float STRETCHED = 32760;

typedef int16_t __attribute__((may_alias)) aliasing_short;

/* Returns what 1 stands for. */
INLINE float round_head(const float *x, int dim, aliasing_short *out) {
    float squares = sum_of_squares(x, dim), length = sqrtf(squares), stretch = squares > 1e-30f ? STRETCHED / length : 0;
    for (int d = 0; d < dim; d++) out[d] = (int16_t)(int32_t)(x[d] * stretch + ROUNDER - ROUNDER);
    return length / STRETCHED;
}

INLINE float *key_steps(const Attention *spec, int kv_head) { return spec->steps + (size_t)kv_head * 2 * spec->capacity; }
INLINE float *value_steps(const Attention *spec, int kv_head) { return key_steps(spec, kv_head) + spec->capacity; }

static void put_integers(const AttentionJob *job, int kv_head, int slot, const float *key, const float *value) {
    const Attention *spec = &job->spec;
    int16_t rounded[MAX_HEAD_DIM];
    key_steps(spec, kv_head)[slot] = round_head(key, spec->head_dim, rounded);
    int16_t *keys = (int16_t *)spec->keys + key_page(spec, kv_head, slot) + slot % PAGE * 2;
    for (int d = 0; d < spec->head_dim; d += 2) memcpy(keys + d * PAGE, rounded + d, 2 * sizeof(int16_t));

    value_steps(spec, kv_head)[slot] = round_head(value, spec->head_dim, rounded);
    for (int strip = 0; strip < job->strips; strip++) {
        /* Another thread may be writing the pairs' other halves, which must not be read and written back. */
        volatile int16_t *line = (int16_t *)spec->values + value_strip(job, kv_head, strip) + (size_t)(slot / 2) * LINE;
        for (int d = 0; d < least(PAGE, spec->head_dim - strip * PAGE); d++) line[2 * d + slot % 2] = rounded[strip * PAGE + d];
    }
}

/* Adds to sums[q] the products of query q's pairs of factors with a slice of each of these lines. */
INLINE void add_lines(const aliasing_short *factors, int stride, const int16_t *lines, int count, const int queries,
                      Reader *reader, ints sums[TILE_ROWS][SLICE_VECTORS]) {
    _Pragma("GCC unroll 2") for (int line = 0; line < count; line++, lines += LINE, factors += 2) {
        ints column[SLICE_VECTORS];
        read_ahead(reader, (SLICE_BYTES + 63) / 64);
        UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) column[v] = load_ints(lines + 2 * v * LANES);
        UNROLLED for (int q = 0; q < queries; q++) {
            ints pair = repeat_word(factors + q * stride);
            UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) sums[q][v] = add_pair_products(column[v], pair, sums[q][v]);
        }
    }
}

/* Scores some queries, from the `first` on, against the whole page that holds `slot`. */
INLINE void score_tile(const Attention *spec, const Softmax *state, int kv_head, int slot, int first, const int queries,
                       Reader *reader, float *out, int stride) {
    const int16_t *page = (const int16_t *)spec->keys + key_page(spec, kv_head, slot);
    const float *steps = key_steps(spec, kv_head) + slot / PAGE * PAGE, *query_steps = state->query_steps + first;
    const aliasing_short *factors = (const aliasing_short *)(state->queries + first * STRIDE);
    _Pragma("GCC unroll 1") for (int at = 0; at < PAGE; at += SLICE) {
        ints sums[TILE_ROWS][SLICE_VECTORS];
        UNROLLED for (int q = 0; q < queries; q++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) sums[q][v] = (ints){0};
        add_lines(factors, SHORT_STRIDE, page + 2 * at, spec->head_dim / 2, queries, reader, sums);
        UNROLLED for (int q = 0; q < queries; q++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
            store(out + q * stride + at + v * LANES, as_floats(sums[q][v]) * (load(steps + at + v * LANES) * query_steps[q]));
    }
}

/* Scores every query against slots[from..to), by pages of keys. */
static void score_integers(const Attention *spec, const Softmax *state, int kv_head, const int32_t *slots, int from, int to) {
    int size = even_part(state->count, TILE_ROWS), pace = ceil_div(SLICE_BYTES, ceil_div(state->count, size));
    for (int taken; from < to; from += taken) {
        taken = neighbours(slots + from, to - from);
        const int16_t *keys = (const int16_t *)spec->keys + key_page(spec, kv_head, slots[from]);
        Reader reader = {(const char *)keys + BYTES_AHEAD, pace};
        for (int first = 0; first < state->count; first += size) {
            int count = least(size, state->count - first);
            float page[TILE_ROWS][PAGE], *scores = state->scores + first * STRIDE + from;
            bool whole = taken == PAGE;
#define SCORE_TILE(n) score_tile(spec, state, kv_head, slots[from], first, n, &reader, whole ? scores : page[0], whole ? STRIDE : PAGE)
            WITH_CONSTANT(count, TILE_ROWS, SCORE_TILE)
            for (int q = 0; !whole && q < count; q++) memcpy(scores + q * STRIDE, page[q] + slots[from] % PAGE, taken * sizeof(float));
        }
    }
}

/* e^x for x <= 0, within 4e-6, which is finer than the weights will be rounded. Exactly 0 below -60. */
INLINE floats rough_decay(floats x) {
    floats shifted = multiply_add(x, repeat(1.44269504f), repeat(ROUNDER));
    floats rest = multiply_add(x, repeat(1.44269504f), ROUNDER - shifted);
    floats series = repeat(9.570102e-3f);
    series = multiply_add(series, rest, repeat(5.591786e-2f));
    series = multiply_add(series, rest, repeat(2.402474e-1f));
    series = multiply_add(series, rest, repeat(6.931218e-1f));
    series = multiply_add(series, rest, repeat(9.999993e-1f));
    return (floats)(~(x < -60) & (ints)((words)series + ((words)shifted << 23)));
}

/* Turns one query's scores[0..end) into int16 weights, of which only the visible may be above 0. */
static void weigh_integers(const Softmax *state, int query, Range visible, int end, const float *steps, int width) {
    float *scores = state->scores + query * STRIDE;
    aliasing_short *weights = (aliasing_short *)scores;
    state->weight_steps[query] = 0;
    if (visible.from >= visible.to) {
        memset(weights, 0, end * sizeof *weights);
        return;
    }
    float peak = masked_peak(state, query, visible, end);
    strands total = {0}, stepped_total = {0};
    for (int page = 0; page < end; page += PAGE) {
        float plain[PAGE] __attribute__((aligned(64)));
        UNROLLED for (int i = 0; i < PAGE; i += LANES) {
            floats weight = rough_decay(load(scores + page + i) - peak);
            store(plain + i, weight);
            store(scores + page + i, weight * load(steps + page + i));
        }
        add_page(plain, &total);
        add_page(scores + page, &stepped_total);
    }
    add_total(state, query, peak, sum_of_strands(&total), width);

    float sum = sum_of_strands(&stepped_total), stretch = sum > 1e-30f ? STRETCHED / sum : 0;
    state->weight_steps[query] = sum / STRETCHED;
    for (int page = 0; page < end; page += PAGE) {
        int32_t whole[PAGE] __attribute__((aligned(64)));
        /* The integer is in the low bits. */
        UNROLLED for (int i = 0; i < PAGE; i += LANES)
            store_ints(whole + i, (ints)multiply_add(load(scores + page + i), repeat(stretch), repeat(ROUNDER)));
        for (int i = 0; i < PAGE; i++) weights[page + i] = (int16_t)whole[i];
    }
}

/* Positions whose slots fill whole lines of values, or one position whose slot shares its line with a stranger. */
typedef struct {
    int position, slot, lines;
} Piece;

static int cut_into_pieces(const int32_t *slots, Range seen, Piece *pieces) {
    int count = 0;
    for (int at = seen.from, taken; at < seen.to; at += taken) {
        taken = slots[at] % 2 ? 1 : neighbours(slots + at, seen.to - at);
        if (taken > 1) taken -= taken % 2;
        Piece *last = pieces + most(0, count - 1);
        bool goes_on = count && last->lines && taken > 1 && slots[at] == last->slot + 2 * last->lines;
        if (goes_on) last->lines += taken / 2;
        else pieces[count++] = (Piece){at, slots[at], taken / 2};
    }
    return count;
}

/* Adds one strip of the pieces' weighted values to some queries' `mixed`, from the `first` query on. */
INLINE void mix_tile(const Softmax *state, const int16_t *strip, const Piece *pieces, int count, int first,
                     const int queries, Reader *reader, float *mixed, int width) {
    const aliasing_short *weights = (const aliasing_short *)(state->scores + first * STRIDE);
    _Pragma("GCC unroll 1") for (int at = 0; at < PAGE; at += SLICE) {
        ints sums[TILE_ROWS][SLICE_VECTORS];
        UNROLLED for (int q = 0; q < queries; q++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) sums[q][v] = (ints){0};
        for (const Piece *piece = pieces; piece < pieces + count; piece++) {
            const int16_t *lines = strip + (size_t)(piece->slot / 2) * LINE + 2 * at;
            if (piece->lines) {
                add_lines(weights + piece->position, SHORT_STRIDE, lines, piece->lines, queries, reader, sums);
                continue;
            }
            int16_t lone[TILE_ROWS][2] = {0};
            for (int q = 0; q < queries; q++) lone[q][piece->slot % 2] = weights[q * SHORT_STRIDE + piece->position];
            add_lines(lone[0], 2, lines, 1, queries, reader, sums);
        }
        UNROLLED for (int q = 0; q < queries; q++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) {
            float *total = mixed + q * width + at + v * LANES;
            store(total, multiply_add(as_floats(sums[q][v]), repeat(state->weight_steps[first + q]), load(total)));
        }
    }
}

static void mix_integers(const AttentionJob *job, const Softmax *state, int kv_head, const int32_t *slots, Range seen) {
    Piece pieces[BLOCK];
    int count = cut_into_pieces(slots, seen, pieces), size = even_part(state->count, TILE_ROWS), width = job->strips * PAGE;
    int pace = ceil_div(SLICE_BYTES, ceil_div(state->count, size));
    for (int strip = 0; strip < job->strips; strip++) {
        const int16_t *values = (const int16_t *)job->spec.values + value_strip(job, kv_head, strip);
        /* What comes next is this block's next strip, or else the next block's first. */
        size_t next = strip + 1 < job->strips ? value_strip(job, kv_head, strip + 1) : value_strip(job, kv_head, 0) + BLOCK * PAGE;
        Reader reader = {(const char *)((const int16_t *)job->spec.values + next + (size_t)slots[seen.from] * PAGE), pace};
        for (int first = 0; first < state->count; first += size) {
#define MIX_TILE(n) mix_tile(state, values, pieces, count, first, n, &reader, state->mixed + first * width + strip * PAGE, width)
            WITH_CONSTANT(least(size, state->count - first), TILE_ROWS, MIX_TILE)
        }
    }
}

static void attend_integers(const AttentionJob *job, const Run *run, int kv_head, const Softmax *state, int block) {
    const Attention *spec = &job->spec;
    const int32_t *slots = run->slots + block;
    Range seen = visible_in(spec, block, run->position, run->rows);
    int end = ceil_div(seen.to, PAGE) * PAGE;
    float steps[BLOCK] __attribute__((aligned(64))) = {0};
    for (int i = seen.from; i < seen.to; i++) steps[i] = value_steps(spec, kv_head)[slots[i]];

    score_integers(spec, state, kv_head, slots, seen.from, seen.to);
    for (int query = 0; query < state->count; query++) {
        if (spec->soft_cap) cap_scores(state->scores + query * STRIDE, end, spec->soft_cap);
        Range visible = visible_in(spec, block, run->position + query / job->group, 1);
        weigh_integers(state, query, visible, end, steps, job->strips * PAGE);
    }
    mix_integers(job, state, kv_head, slots, seen);
}
