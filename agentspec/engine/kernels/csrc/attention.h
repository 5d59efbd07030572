/* Rotates a pass's queries and keys, writes its keys and values to their slots, and attends.
 *
 * The softmax runs over blocks fixed by position, not by slot or by pass. A position that a query may
 * not see gets a weight of exactly 0, so sharing a task with later rows changes nothing. */

enum {
    BLOCK = 512,
    STRIDE = BLOCK + 16, /* between queries, and between their scores: padded, so that they fall in different cache sets */
    PAGE_VECTORS = PAGE / LANES,
    TASK_QUERIES = 96, /* queries that share one read of a KV head */
    FEW_UNITS_PER_THREAD = 4,
    LINES_AHEAD = 128,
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
} Softmax;

/* Without branches, so that a loop over it vectorises. */
INLINE uint16_t to_half(float value) {
    uint32_t bits, tiny_bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff, largest = 0x477fe000;
    size = size < largest ? size : largest;
    /* Adding 0.5 leaves a subnormal half's digits, rounded, in the low bits. */
    float tiny = fabsf(value) + 0.5f;
    memcpy(&tiny_bits, &tiny, sizeof tiny_bits);
    uint32_t normal = (size + 0xfff + (size >> 13 & 1) - (112u << 23)) >> 13, is_tiny = -(uint32_t)(size < 113u << 23);
    return (uint16_t)(sign | (tiny_bits & 0x7ff & is_tiny) | (normal & ~is_tiny));
}

INLINE void put(void *cache, bool half, size_t at, const int step, const float *values, int count) {
    if (half) {
        uint16_t halves[MAX_HEAD_DIM];
        for (int i = 0; i < count; i++) halves[i] = to_half(values[i]);
        for (int i = 0; i < count; i++) ((uint16_t *)cache)[at + i * step] = halves[i];
    } else {
        for (int i = 0; i < count; i++) ((float *)cache)[at + i * step] = values[i];
    }
}

INLINE size_t key_page(const Attention *spec, int kv_head, int slot) {
    return ((size_t)kv_head * spec->capacity + slot / PAGE * PAGE) * spec->head_dim;
}

INLINE size_t value_strip(const AttentionJob *job, int kv_head, int strip) {
    return ((size_t)kv_head * job->strips + strip) * job->spec.capacity * PAGE;
}

INLINE float *head_of(const Attention *spec, int row, int head) {
    return spec->qkv + ((size_t)row * (spec->heads + 2 * spec->kv_heads) + head) * spec->head_dim;
}

static void rotate(const Attention *spec, float *head, const float *norm, int position) {
    if (norm) rms_normalise(head, norm, spec->epsilon, spec->head_dim, head);
    if (!spec->rotation) return;
    int half = spec->rotated / 2;
    const float *cosines = spec->rotation + (size_t)position * spec->rotated, *sines = cosines + half;
    for (int i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = low * cosines[i] - high * sines[i];
        head[half + i] = high * cosines[i] + low * sines[i];
    }
}

static void write_cache(const void *argument, int index, int worker) {
    const AttentionJob *job = argument;
    const Attention *spec = &job->spec;
    const Run *run = &job->runs[index % job->run_count];
    int kv_head = index / job->run_count;
    for (int r = 0; r < run->rows; r++) {
        int slot = run->slots[run->position + r];
        float *key = head_of(spec, run->first_row + r, spec->heads + kv_head);
        const float *value = key + spec->kv_heads * spec->head_dim;
        rotate(spec, key, spec->key_norm, run->position + r);
        put(spec->keys, spec->half, key_page(spec, kv_head, slot) + slot % PAGE, PAGE, key, spec->head_dim);
        for (int strip = 0; strip < job->strips; strip++)
            put(spec->values, spec->half, value_strip(job, kv_head, strip) + (size_t)slot * PAGE, 1, value + strip * PAGE,
                least(PAGE, spec->head_dim - strip * PAGE));
    }
}

/* For each of `count` queries: out[0..PAGE) (+)= the sum over steps of factor[step] * line[step].
 * Lines are PAGE numbers of the cache: a page's dimensions in order, or the given slots of a strip.
 * With `more_lines`, a second page or strip fills out[PAGE..2 * PAGE). */
typedef struct {
    const float *factors;
    const char *lines, *more_lines;
    const int32_t *slots;
    int steps;
    float *out;
    int out_stride;
} Product;

INLINE floats line_part(const char *const *lines, int vector, const bool half) {
    const char *line = lines[vector / PAGE_VECTORS];
    int lane = vector % PAGE_VECTORS * LANES;
    return half ? load_halves((const uint16_t *)line + lane) : load((const float *)line + lane);
}

INLINE void product_tile(Product p, const int count, const int pages, const bool half, const bool by_slot) {
    const size_t line_bytes = PAGE * (half ? sizeof(uint16_t) : sizeof(float));
    const int vectors = pages * PAGE_VECTORS;
    floats sums[TILE_QUERIES][2 * PAGE_VECTORS];
    UNROLLED for (int q = 0; q < count; q++) UNROLLED for (int v = 0; v < vectors; v++)
        sums[q][v] = by_slot ? load(p.out + q * p.out_stride + v * LANES) : repeat(0);
    /* A page of keys is followed in memory by the next, and a line of values by the next slot's. */
    size_t ahead = (by_slot ? LINES_AHEAD / pages : pages * p.steps) * line_bytes;
    for (size_t step = 0; step < (size_t)p.steps; step++) {
        size_t at = (by_slot ? (size_t)p.slots[step] : step) * line_bytes;
        const char *lines[2] = {p.lines + at, pages == 2 ? p.more_lines + at : NULL};
        UNROLLED for (int page = 0; page < pages; page++) READ_SOON(lines[page] + ahead);
        /* Whichever are fewer stay in registers beside the sums: the line's vectors, or the factors. */
        if (vectors < count) {
            floats parts[2 * PAGE_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) parts[v] = line_part(lines, v, half);
            UNROLLED for (int q = 0; q < count; q++) UNROLLED for (int v = 0; v < vectors; v++)
                sums[q][v] = multiply_add(repeat(p.factors[q * STRIDE + step]), parts[v], sums[q][v]);
        } else {
            UNROLLED for (int v = 0; v < vectors; v++) UNROLLED for (int q = 0; q < count; q++)
                sums[q][v] = multiply_add(repeat(p.factors[q * STRIDE + step]), line_part(lines, v, half), sums[q][v]);
        }
    }
    UNROLLED for (int q = 0; q < count; q++) UNROLLED for (int v = 0; v < vectors; v++)
        store(p.out + q * p.out_stride + v * LANES, sums[q][v]);
}

/* A few queries alone would leave each sum waiting on itself, so they take two pages at once. */
INLINE void product(Product p, int count, const bool half, const bool by_slot) {
#define TWO_PAGES(n) product_tile(p, n, 2, half, by_slot)
#define ONE_PAGE(n) product_tile(part, n, 1, half, by_slot)
    if (p.more_lines && count <= TILE_QUERIES / 2) {
        WITH_CONSTANT(count, TILE_QUERIES / 2, TWO_PAGES)
        return;
    }
    int size = even_part(count, TILE_QUERIES);
    for (int page = 0; page < (p.more_lines ? 2 : 1); page++) {
        for (int first = 0; first < count; first += size) {
            Product part = p;
            part.factors += first * STRIDE;
            part.lines = page ? p.more_lines : p.lines;
            part.out += first * p.out_stride + page * PAGE;
            WITH_CONSTANT(least(size, count - first), TILE_QUERIES, ONE_PAGE)
        }
    }
}

static void multiply_keys(const Product *p, int count, bool half) {
    if (half) product(*p, count, true, false);
    else product(*p, count, false, false);
}

static void multiply_values(const Product *p, int count, bool half) {
    if (half) product(*p, count, true, true);
    else product(*p, count, false, true);
}

INLINE const char *cache_at(const void *cache, bool half, size_t at) {
    return (const char *)cache + at * (half ? sizeof(uint16_t) : sizeof(float));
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

/* Scores every query against slots[from..to), by pages of keys. */
static void score(const Attention *spec, const Softmax *state, int kv_head, const int32_t *slots, int from, int to) {
    while (from < to) {
        int taken = neighbours(slots + from, to - from);
        Product p = {state->queries, cache_at(spec->keys, spec->half, key_page(spec, kv_head, slots[from])), NULL,
                     NULL, spec->head_dim, state->scores + from, STRIDE};
        if (taken == PAGE) {
            if (to - from >= 2 * PAGE && neighbours(slots + from + PAGE, PAGE) == PAGE) {
                p.more_lines = cache_at(spec->keys, spec->half, key_page(spec, kv_head, slots[from + PAGE]));
                taken += PAGE;
            }
            multiply_keys(&p, state->count, spec->half);
        } else {
            float page[TILE_QUERIES][PAGE];
            p.out = page[0];
            p.out_stride = PAGE;
            for (int first = 0; first < state->count; first += TILE_QUERIES) {
                int count = least(TILE_QUERIES, state->count - first);
                p.factors = state->queries + first * STRIDE;
                multiply_keys(&p, count, spec->half);
                for (int q = 0; q < count; q++)
                    memcpy(state->scores + (first + q) * STRIDE + from, page[q] + slots[from] % PAGE, taken * sizeof(float));
            }
        }
        from += taken;
    }
}

/* Each of scores[0..end) becomes cap * tanh(score / cap). */
static void cap_scores(float *scores, int end, float cap) {
    for (int i = 0; i < end; i += LANES) {
        floats x = load(scores + i) / cap, small = decay(-2 * larger(x, -x));
        floats size = cap * (1 - small) / (1 + small);
        store(scores + i, choose(x < 0, -size, size));
    }
}

/* Turns one query's scores[0..end) into weights, of which only [from, to) may be above 0. */
static void weigh(const Softmax *state, int query, int from, int to, int end, int width) {
    float *scores = state->scores + query * STRIDE;
    if (from >= to) {
        memset(scores, 0, end * sizeof(float));
        return;
    }
    end = ceil_div(end, PAGE) * PAGE;
    for (int i = 0; i < from; i++) scores[i] = -INFINITY;
    for (int i = to; i < end; i++) scores[i] = -INFINITY;

    floats peaks = repeat(state->peaks[query]);
    for (int i = 0; i < end; i += 2 * LANES) peaks = larger(peaks, larger(load(scores + i), load(scores + i + LANES)));
    float peak = largest_of(peaks);
    strands total = {0}, weights;
    for (int page = 0; page < end; page += PAGE) {
        UNROLLED for (int i = 0; i < PAGE; i += LANES) store(scores + page + i, decay(load(scores + page + i) - peak));
        UNROLLED for (int i = 0; i < PAGE; i += STRANDS) {
            memcpy(&weights, scores + page + i, sizeof weights);
            total += weights;
        }
    }
    float fade = decay(repeat(state->peaks[query] - peak))[0];
    state->peaks[query] = peak;
    state->totals[query] = state->totals[query] * fade + sum_of_strands(&total);
    float *mixed = state->mixed + query * width;
    for (int d = 0; d < width; d += LANES) store(mixed + d, load(mixed + d) * fade);
}

INLINE int first_visible(const Attention *spec, int position) {
    return spec->window ? most(0, position + 1 - spec->window) : 0;
}

static void attend_block(const AttentionJob *job, const Run *run, int kv_head, const Softmax *state, int block) {
    const Attention *spec = &job->spec;
    int from = most(0, first_visible(spec, run->position) - block), to = least(BLOCK, run->position + run->rows - block);
    int width = job->strips * PAGE;
    score(spec, state, kv_head, run->slots + block, from, to);
    for (int query = 0; query < state->count; query++) {
        int position = run->position + query / job->group;
        if (spec->soft_cap) cap_scores(state->scores + query * STRIDE, to, spec->soft_cap);
        weigh(state, query, most(0, first_visible(spec, position) - block), least(to, position + 1 - block), to, width);
    }
    for (int strip = 0; strip < job->strips; strip += 2) {
        Product p = {state->scores + from, cache_at(spec->values, spec->half, value_strip(job, kv_head, strip)), NULL,
                     run->slots + block + from, to - from, state->mixed + strip * PAGE, width};
        if (strip + 1 < job->strips) p.more_lines = cache_at(spec->values, spec->half, value_strip(job, kv_head, strip + 1));
        multiply_values(&p, state->count, spec->half);
    }
}

static void begin_unit(const AttentionJob *job, const Run *run, int kv_head, const Softmax *state) {
    const Attention *spec = &job->spec;
    memset(state->mixed, 0, state->count * job->strips * PAGE * sizeof(float));
    float scale = spec->scale ? spec->scale : 1 / sqrtf(spec->head_dim);
    for (int query = 0; query < state->count; query++) {
        int r = query / job->group;
        float *head = head_of(spec, run->first_row + r, kv_head * job->group + query % job->group);
        rotate(spec, head, spec->query_norm, run->position + r);
        for (int d = 0; d < spec->head_dim; d++) state->queries[query * STRIDE + d] = head[d] * scale;
        state->peaks[query] = -INFINITY;
        state->totals[query] = 0;
    }
}

static void end_unit(const AttentionJob *job, const Run *run, int kv_head, const Softmax *state) {
    const Attention *spec = &job->spec;
    int dim = spec->head_dim;
    for (int query = 0; query < state->count; query++) {
        size_t head = (size_t)(run->first_out + query / job->group) * spec->heads + kv_head * job->group + query % job->group;
        float total = state->totals[query];
        for (int d = 0; d < dim; d++) spec->out[head * dim + d] = state->mixed[query * job->strips * PAGE + d] / total;
    }
}

static void attend(const void *argument, int index, int worker) {
    const AttentionJob *job = argument;
    int unit = index % job->units, leg = index / job->units, kv_head = unit / job->run_count;
    const Run *run = &job->runs[unit % job->run_count];

    Softmax state = {.count = run->rows * job->group};
    state.scores = job->scratch + (job->legs > 1 ? unit : worker) * job->scratch_floats;
    state.queries = state.scores + state.count * STRIDE;
    state.mixed = state.queries + state.count * STRIDE;
    state.peaks = state.mixed + state.count * job->strips * PAGE;
    state.totals = state.peaks + state.count;

    if (leg == 0) begin_unit(job, run, kv_head, &state);
    else pool_wait_for(&job->legs_done[unit], leg);
    int first = first_visible(&job->spec, run->position) / BLOCK, blocks = ceil_div(run->position + run->rows, BLOCK) - first;
    for (int block = blocks * leg / job->legs; block < blocks * (leg + 1) / job->legs; block++)
        attend_block(job, run, kv_head, &state, (first + block) * BLOCK);
    if (leg == job->legs - 1) end_unit(job, run, kv_head, &state);
    else atomic_store(&job->legs_done[unit], leg + 1);
}

/* Returns the rows in the longest run. */
static int cut_into_runs(AttentionJob *job, bool outputs_only) {
    const Attention *spec = &job->spec;
    const int32_t *slots = spec->slots;
    int end_row = 0, out = 0, longest = 0;
    job->run_count = 0;
    for (const Span *span = spec->spans; span < spec->spans + spec->span_count; span++) {
        end_row += span->rows;
        for (int left = outputs_only ? span->outputs : span->rows, rows; left; left -= rows, out += rows) {
            rows = even_part(left, most(1, TASK_QUERIES / job->group));
            job->runs[job->run_count++] = (Run){end_row - left, out, rows, span->length - left, slots};
            longest = most(longest, rows);
        }
        slots += span->length;
    }
    job->units = job->run_count * spec->kv_heads;
    return longest;
}

static bool attention(Pool *pool, const Attention *spec) {
    AttentionJob job = {.spec = *spec, .group = spec->heads / spec->kv_heads, .strips = ceil_div(spec->head_dim, PAGE)};
    if (!(job.runs = malloc(spec->rows * sizeof(Run)))) return false;
    cut_into_runs(&job, false);
    pool_run(pool, write_cache, &job, job.units);

    int queries = most(1, cut_into_runs(&job, spec->outputs_only)) * job.group, threads = pool_size(pool);
    bool uneven = job.units > threads && job.units < FEW_UNITS_PER_THREAD * threads && job.units % threads;
    job.legs = uneven ? least(threads, 4) : 1;
    job.scratch_floats = (size_t)queries * (2 * STRIDE + job.strips * PAGE + 16);
    job.scratch = aligned_alloc(64, (uneven ? job.units : threads) * job.scratch_floats * sizeof(float));
    job.legs_done = calloc(job.units + 1, sizeof(atomic_int));
    bool allocated = job.scratch && job.legs_done;
    if (allocated) pool_run(pool, attend, &job, job.units * job.legs);
    free(job.legs_done);
    free(job.scratch);
    free(job.runs);
    return allocated;
}
