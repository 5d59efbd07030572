/* What attention over a float cache and over an integer cache share: a job's units, and their running softmax. */

enum {
    BLOCK = 512,
    STRIDE = BLOCK + 16, /* between queries, and between their scores: padded, so that they fall in different cache sets */
    PAGE_VECTORS = PAGE / LANES,
    TASK_QUERIES = 96, /* queries that share one read of a KV head */
    FEW_UNITS_PER_THREAD = 4,
};
_Static_assert((int)MAX_HEAD_DIM <= (int)STRIDE, "a query must fit in its stride");

/* Neighbouring rows of one sequence. */
typedef struct {
    int first_row, first_out, rows, position;
    const int32_t *slots;
} Run;

/* A unit is one run against one KV head. Where a few units do not share out evenly among the threads, each is cut
 * along its context into legs. A leg takes over the state of the one before, so the order of operations stays. */
typedef struct {
    Attention spec;
    int group, strips; /* query heads per KV head; strips of values per head */
    Run *runs;
    int run_count, units, legs;
    atomic_int *legs_done; /* [units], with more than one leg */
    float *scratch;
    size_t scratch_floats; /* per worker, or with more than one leg per unit */
} AttentionJob;

/* A unit's working state. Query i is head i % group of row i / group. */
typedef struct {
    int count;
    float *queries, *scores, *mixed, *peaks, *totals;
    /* With an integer cache, a query becomes int16 in place, and so do its weights. These say what 1 stands for. */
    float *query_steps, *weight_steps;
} Softmax;

INLINE size_t key_page(const Attention *spec, int kv_head, int slot) {
    return ((size_t)kv_head * spec->capacity + slot / PAGE * PAGE) * spec->head_dim;
}

INLINE size_t value_strip(const AttentionJob *job, int kv_head, int strip) {
    return ((size_t)kv_head * job->strips + strip) * job->spec.capacity * PAGE;
}

/* How many of these slots follow one another within a page. */
INLINE int neighbours(const int32_t *slots, int count) {
    if (count >= PAGE && slots[0] % PAGE == 0) {
        int differing = 0;
        for (int i = 0; i < PAGE; i++) differing |= slots[i] ^ (slots[0] + i);
        if (!differing) return PAGE;
    }
    int taken = 1;
    while (taken < least(count, PAGE - slots[0] % PAGE) && slots[taken] == slots[0] + taken) taken++;
    return taken;
}

/* Each of scores[0..end) becomes cap * tanh(score / cap). */
static void cap_scores(float *scores, int end, float cap) {
    for (int i = 0; i < end; i += LANES) {
        floats x = load(scores + i) / cap, small = decay(-2 * larger(x, -x));
        floats size = cap * (1 - small) / (1 + small);
        store(scores + i, choose(x < 0, -size, size));
    }
}

INLINE int first_visible(const Attention *spec, int position) {
    return spec->window ? most(0, position + 1 - spec->window) : 0;
}

/* The positions of a block that a run, or one of its queries, may see. */
typedef struct {
    int from, to;
} Range;

INLINE Range visible_in(const Attention *spec, int block, int first_position, int rows) {
    return (Range){most(0, first_visible(spec, first_position) - block), least(BLOCK, first_position + rows - block)};
}

/* Hides a query's scores[0..end) but for the `visible` ones, and returns the peak of all that it has seen. */
INLINE float masked_peak(const Softmax *state, int query, Range visible, int end) {
    float *scores = state->scores + query * STRIDE;
    for (int i = 0; i < visible.from; i++) scores[i] = -INFINITY;
    for (int i = visible.to; i < end; i++) scores[i] = -INFINITY;
    floats even = repeat(state->peaks[query]), odd = even;
    for (int i = 0; i < end; i += 2 * LANES) {
        even = larger(even, load(scores + i));
        odd = larger(odd, load(scores + i + LANES));
    }
    return largest_of(larger(even, odd));
}

/* Takes a block's total weight into a query's state, and fades what came before if the peak has risen. */
INLINE void add_total(const Softmax *state, int query, float peak, float total, int width) {
    if (peak != state->peaks[query]) {
        float fade = decay(repeat(state->peaks[query] - peak))[0];
        float *mixed = state->mixed + query * width;
        for (int d = 0; d < width; d += LANES) store(mixed + d, load(mixed + d) * fade);
        state->totals[query] *= fade;
        state->peaks[query] = peak;
    }
    state->totals[query] += total;
}

INLINE void add_page(const float *numbers, strands *sums) {
    UNROLLED for (int i = 0; i < PAGE; i += STRANDS) {
        strands part;
        memcpy(&part, numbers + i, sizeof part);
        *sums += part;
    }
}
