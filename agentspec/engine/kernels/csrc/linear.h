/* out = epilogue(normalise(x) * weights + bias), over int8 or float32 weights.
 *
 * For int8 weights each row of x becomes int16 under its own scale. A group's sum is then an exact
 * integer (64 * 127 * 32767 fits in 32 bits), and 16 bits leave room for outlier activations.
 *
 * The registers hold a block of up to TILE_ROWS rows by a SLICE of a tile's outputs. */

enum {
    SLICE_VECTORS = SLICE / LANES,
    BAND_BYTES = 1 << 19, /* rows taken together, so that they stay in L2 while the weights stream by */
    TASKS_PER_THREAD = 4,
    READ_AHEAD = 8192,
};

typedef struct {
    Linear spec;
    int width; /* inputs, padded with zeros to whole groups */
    int block_rows, blocks, band_blocks, band_tasks;
    /* int16 or float [blocks][groups][TILE_ROWS][GROUP], so that a block is read in order and at fixed offsets */
    void *inputs;
    float *row_scales;
    float *normalised; /* [workers][width] */
} LinearJob;

INLINE size_t block_start(const LinearJob *job, int block) { return (size_t)block * TILE_ROWS * job->width; }

static float round_row(const float *x, int width, int16_t *out) {
    floats peaks = {0};
    for (int i = 0; i < width; i += LANES) peaks = larger(peaks, larger(load(x + i), -load(x + i)));
    float peak = largest_of(peaks), stretch = peak > 1e-30f ? 32767 / peak : 0;
    for (int at = 0; at < width; at += GROUP, out += TILE_ROWS * GROUP)
        for (int i = 0; i < GROUP; i++) out[i] = (int16_t)(int32_t)(x[at + i] * stretch + ROUNDER - ROUNDER);
    return peak / 32767;
}

static void prepare_block(const void *argument, int block, int worker) {
    const LinearJob *job = argument;
    const Linear *spec = &job->spec;
    float *normalised = job->normalised + (size_t)worker * job->width;
    memset(normalised + spec->inputs, 0, (job->width - spec->inputs) * sizeof(float));
    for (int r = 0, row = block * job->block_rows; r < job->block_rows && row < spec->rows; r++, row++) {
        const float *x = spec->x + (size_t)row * spec->inputs;
        if (spec->norm) rms_normalise(x, spec->norm, spec->epsilon, spec->inputs, normalised);
        else memcpy(normalised, x, spec->inputs * sizeof(float));
        size_t start = block_start(job, block) + r * GROUP;
        if (spec->scales) job->row_scales[row] = round_row(normalised, job->width, (int16_t *)job->inputs + start);
        else
            for (int at = 0; at < job->width; at += GROUP)
                memcpy((float *)job->inputs + start + (size_t)at * TILE_ROWS, normalised + at, GROUP * sizeof(float));
    }
}

/* One group of one slice. `ahead` moves through the coming weights at the pace at which these are used. */
INLINE void int8_group(const int8_t *weights, const int8_t *ahead, const float *scales, const int16_t *x,
                       const int rows, float *result) {
    ints sums[TILE_ROWS][SLICE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) sums[r][v] = (ints){0};
    _Pragma("GCC unroll 2") for (int pair = 0; pair < GROUP / 2; pair++) {
        READ_SOON(ahead + pair * 2 * SLICE);
        pairs column[SLICE_VECTORS];
        UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
            column[v] = load_weight_pairs(weights + pair * 2 * TILE + 2 * v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            pairs input = repeat_input_pair(x + r * GROUP + 2 * pair);
            UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) sums[r][v] = add_pair_products(column[v], input, sums[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++) {
        float *total = result + r * TILE + v * LANES;
        store(total, multiply_add(__builtin_convertvector(sums[r][v], floats), load(scales + v * LANES), load(total)));
    }
}

INLINE void int8_tile(const LinearJob *job, int tile, int block, const int rows, float (*result)[TILE]) {
    const int8_t *weights = (const int8_t *)job->spec.weights + (size_t)tile * job->width * TILE;
    const float *scales = job->spec.scales + (size_t)tile * job->spec.groups * TILE;
    const int16_t *x = (const int16_t *)job->inputs + block_start(job, block);
    memset(result, 0, rows * sizeof *result);
    for (int group = 0; group < job->spec.groups; group++) {
        __builtin_prefetch(scales + 4 * TILE);
        __builtin_prefetch(scales + 4 * TILE + TILE / 2);
        for (int at = 0; at < TILE; at += SLICE)
            int8_group(weights + 2 * at, weights + READ_AHEAD + at * GROUP, scales + at, x, rows, result[0] + at);
        weights += GROUP * TILE, scales += TILE, x += TILE_ROWS * GROUP;
    }
    for (int r = 0; r < rows; r++)
        for (int i = 0; i < TILE; i++) result[r][i] *= job->row_scales[block * job->block_rows + r];
}

INLINE void float_tile(const LinearJob *job, int tile, int block, const int rows, float (*result)[TILE]) {
    for (int at = 0; at < TILE; at += SLICE) {
        const float *weights = (const float *)job->spec.weights + (size_t)tile * job->width * TILE + at;
        const float *x = (const float *)job->inputs + block_start(job, block);
        floats sums[TILE_ROWS][SLICE_VECTORS] = {0};
        for (int group = 0; group < job->spec.groups; group++, x += TILE_ROWS * GROUP) {
            for (int i = 0; i < GROUP; i++, weights += TILE) {
                __builtin_prefetch((const char *)weights + READ_AHEAD);
                __builtin_prefetch((const char *)(weights + SLICE - 1) + READ_AHEAD);
                UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
                    sums[r][v] = multiply_add(load(weights + v * LANES), repeat(x[r * GROUP + i]), sums[r][v]);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < SLICE_VECTORS; v++)
            store(result[r] + at + v * LANES, sums[r][v]);
    }
}

/* x times the sigmoid of z. */
INLINE floats times_sigmoid(floats x, floats z) {
    floats small = decay(-larger(z, -z));
    return x * choose(z < 0, small, repeat(1)) / (1 + small);
}

INLINE floats activate(floats x, Epilogue epilogue) {
    if (epilogue == SWIGLU) return times_sigmoid(x, x);
    /* (1 + tanh(y)) / 2 is the sigmoid of 2y. */
    return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x));
}

INLINE void finish_row(const Linear *spec, int tile, int row, float *restrict result) {
    if (spec->bias)
        for (int i = 0; i < TILE; i++) result[i] += spec->bias[tile * TILE + i];
    int produced = TILE;
    if (spec->epilogue == SWIGLU || spec->epilogue == GEGLU) {
        produced = TILE / 2;
        for (int i = 0; i < produced; i += LANES)
            store(result + i, activate(load(result + i), spec->epilogue) * load(result + produced + i));
    }
    float *out = spec->out + (size_t)row * spec->outputs + tile * produced;
    int count = least(produced, spec->outputs - tile * produced), i = 0;
    bool adding = spec->epilogue == ADD;
    for (; i + LANES <= count; i += LANES) store(out + i, adding ? load(out + i) + load(result + i) : load(result + i));
    for (; i < count; i++) out[i] = adding ? out[i] + result[i] : result[i];
}

/* Tasks shrink toward the end: the first read long runs of memory, and the last even out the threads. */
INLINE int first_tile(const LinearJob *job, int task) {
    int64_t all = job->band_tasks, left = all - task;
    return job->spec.tiles - (int)(job->spec.tiles * left * left / (all * all));
}

static void multiply_tiles(const void *argument, int index, int worker) {
    const LinearJob *job = argument;
    const Linear *spec = &job->spec;
    int task = index % job->band_tasks, first_block = index / job->band_tasks * job->band_blocks;
    float result[TILE_ROWS][TILE] __attribute__((aligned(64)));
    for (int tile = first_tile(job, task), end = first_tile(job, task + 1); tile < end; tile++) {
        for (int block = first_block; block < least(job->blocks, first_block + job->band_blocks); block++) {
            int row = block * job->block_rows, rows = least(job->block_rows, spec->rows - row);
#define MULTIPLY(n) (spec->scales ? int8_tile(job, tile, block, n, result) : float_tile(job, tile, block, n, result))
            WITH_CONSTANT(rows, TILE_ROWS, MULTIPLY)
            for (int r = 0; r < rows; r++) finish_row(spec, tile, row + r, result[r]);
        }
    }
}

static bool linear(Pool *pool, const Linear *spec) {
    LinearJob job = {.spec = *spec, .width = spec->groups * GROUP, .block_rows = even_part(spec->rows, TILE_ROWS)};
    job.blocks = ceil_div(spec->rows, job.block_rows);
    size_t block_bytes = block_start(&job, 1) * (spec->scales ? sizeof(int16_t) : sizeof(float));
    size_t normalised_floats = (size_t)pool_size(pool) * job.width;
    job.inputs = aligned_alloc(64, job.blocks * block_bytes + (normalised_floats + ceil_div(spec->rows, 16) * 16) * sizeof(float));
    if (!job.inputs) return false;
    job.normalised = (float *)((char *)job.inputs + job.blocks * block_bytes);
    job.row_scales = job.normalised + normalised_floats;
    job.band_blocks = even_part(job.blocks, most(32 / TILE_ROWS + 1, BAND_BYTES / block_bytes));
    job.band_tasks = pool_size(pool) * TASKS_PER_THREAD;

    pool_run(pool, prepare_block, &job, job.blocks);
    pool_run(pool, multiply_tiles, &job, ceil_div(job.blocks, job.band_blocks) * job.band_tasks);
    free(job.inputs);
    return true;
}
