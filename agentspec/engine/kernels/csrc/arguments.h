/* Reads the kernels' arguments from Python objects, and checks that no kernel can leave its buffers. */

/* After the first failure, further requests do nothing. */
typedef struct {
    Py_buffer views[40];
    int count;
    bool failed;
} Borrowed;

typedef struct {
    void *data;
    const Py_ssize_t *shape;
    char format;
} Array;

enum { READ = 0, WRITE = 1, OPTIONAL = 2 };

static void require(Borrowed *call, bool holds, const char *name) {
    if (holds || call->failed) return;
    PyErr_Format(PyExc_ValueError, "%s has the wrong type, shape or contents", name);
    call->failed = true;
}

static Array borrow(Borrowed *call, PyObject *object, const char *name, const char *formats, int rank, int use) {
    static const Py_ssize_t nothing[4];
    const Array absent = {NULL, nothing, 0};
    if (call->failed || (object == Py_None && use & OPTIONAL)) return absent;
    Py_buffer *view = &call->views[call->count];
    if (PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (use & WRITE ? PyBUF_WRITABLE : 0)) < 0) {
        call->failed = true;
        return absent;
    }
    call->count++;
    bool fits = view->ndim == rank && view->len > 0 && strlen(view->format) == 1 && strchr(formats, view->format[0]);
    for (int axis = 0; fits && axis < rank; axis++) fits = view->shape[axis] < 1 << 28;
    require(call, fits, name);
    return fits ? (Array){view->buf, view->shape, view->format[0]} : absent;
}

static void release(Borrowed *call) {
    while (call->count) PyBuffer_Release(&call->views[--call->count]);
}

static bool is_tuple(Borrowed *call, PyObject *object, const char *name) {
    require(call, PyTuple_Check(object), name);
    return !call->failed;
}

static bool has_shape(Array array, Py_ssize_t first, Py_ssize_t second, Py_ssize_t third) {
    return array.shape[0] == first && array.shape[1] == second && array.shape[2] == third;
}

/* From packing.PackedLinear. It holds this many matrices of one shape, end to end, and the result is the first. */
static Linear read_projections(Borrowed *call, PyObject *projection, float epsilon, bool adds, int count) {
    PyObject *given[5];
    int gated, refines_all;
    Linear spec = {.epsilon = epsilon};
    if (!is_tuple(call, projection, "projection") ||
        !PyArg_ParseTuple(projection, "OOOOiiiOp", &given[0], &given[1], &given[2], &given[3], &spec.inputs, &spec.outputs,
                          &gated, &given[4], &refines_all)) {
        call->failed = true;
        return spec;
    }
    Array weights = borrow(call, given[0], "weights", given[1] == Py_None ? "f" : "B", 3, READ);
    Array scales = borrow(call, given[1], "scales", "e", 3, OPTIONAL);
    Array offsets = borrow(call, given[4], "offsets", "e", 3, OPTIONAL);
    Array bias = borrow(call, given[2], "bias", "f", 1, OPTIONAL);
    Array norm = borrow(call, given[3], "norm", "f", 1, OPTIONAL);
    Py_ssize_t all_tiles = weights.shape[0], tiles = all_tiles / count, groups = weights.shape[1], produced = gated ? TILE / 2 : TILE;
    spec.bits = !scales.data ? 32 : weights.shape[2] == GROUP * TILE / 2 ? 4 : 8;
    require(call, (spec.bits == 4 || weights.shape[2] == GROUP * TILE) && tiles * count == all_tiles, "weights");
    require(call, gated == 0 || ((gated == 1 || gated == 2) && !adds), "gate");
    require(call, ((Py_ssize_t)spec.inputs + GROUP - 1) / GROUP == groups, "inputs");
    require(call, (spec.outputs + produced - 1) / produced == tiles, "outputs");
    require(call, !norm.data || norm.shape[0] == spec.inputs, "norm");
    require(call, !scales.data || has_shape(scales, all_tiles, groups, TILE), "scales");
    require(call, !offsets.data || (spec.bits == 4 && has_shape(offsets, all_tiles, groups, TILE)), "offsets");
    require(call, !bias.data || (count == 1 && bias.shape[0] == tiles * TILE), "bias");
    spec.groups = groups, spec.tiles = tiles, spec.epilogue = gated == 1 ? SWIGLU : gated == 2 ? GEGLU : adds ? ADD : STORE;
    spec.weights = weights.data, spec.scales = scales.data, spec.offsets = offsets.data;
    spec.bias = bias.data, spec.norm = norm.data, spec.refines_all = refines_all;
    return spec;
}

static Linear read_projection(Borrowed *call, PyObject *projection, float epsilon, bool adds) {
    return read_projections(call, projection, epsilon, adds, 1);
}

/* What a pass must stay within. */
typedef struct {
    Py_ssize_t slots, positions;
} Limits;

/* From cpu.PackedAttention. Narrows `limits` to this layer's. */
static Attention read_attention(Borrowed *call, PyObject *layer, float epsilon, Py_ssize_t qkv_width, Limits *limits) {
    PyObject *given[6];
    Attention spec = {.epsilon = epsilon};
    if (!is_tuple(call, layer, "attention") ||
        !PyArg_ParseTuple(layer, "OOOOOiffO", &given[0], &given[1], &given[2], &given[3], &given[4], &spec.window,
                          &spec.scale, &spec.soft_cap, &given[5])) {
        call->failed = true;
        return spec;
    }
    Array keys = borrow(call, given[0], "keys", given[5] == Py_None ? "f" : "h", 4, WRITE);
    Array values = borrow(call, given[1], "values", "hf", 4, WRITE);
    Array steps = borrow(call, given[5], "steps", "f", 3, WRITE | OPTIONAL);
    Array rotation = borrow(call, given[2], "rotation", "f", 2, OPTIONAL);
    Array query_norm = borrow(call, given[3], "query_norm", "f", 1, OPTIONAL);
    Array key_norm = borrow(call, given[4], "key_norm", "f", 1, OPTIONAL);
    if (call->failed) return spec;

    Py_ssize_t kv_heads = keys.shape[0], dim = keys.shape[2], capacity = keys.shape[1] * PAGE;
    require(call, keys.shape[3] == PAGE && dim % 2 == 0 && dim <= MAX_HEAD_DIM, "keys");
    require(call, values.format == keys.format && values.shape[0] == kv_heads &&
                  values.shape[1] == (dim + PAGE - 1) / PAGE && values.shape[2] == capacity && values.shape[3] == PAGE, "values");
    require(call, !steps.data || has_shape(steps, kv_heads, 2, capacity), "steps");
    require(call, qkv_width > 2 * kv_heads * dim && qkv_width % (kv_heads * dim) == 0, "qkv");
    require(call, !query_norm.data || query_norm.shape[0] == dim, "query_norm");
    require(call, !key_norm.data || key_norm.shape[0] == dim, "key_norm");
    require(call, rotation.shape[1] <= dim && rotation.shape[1] % 2 == 0, "rotation");
    require(call, spec.window >= 0, "window");
    if (capacity < limits->slots) limits->slots = capacity;
    if (rotation.data && rotation.shape[0] < limits->positions) limits->positions = rotation.shape[0];
    spec.heads = qkv_width / dim - 2 * kv_heads, spec.kv_heads = kv_heads, spec.head_dim = dim;
    spec.capacity = capacity, spec.keys = keys.data, spec.values = values.data, spec.steps = steps.data;
    spec.rotation = rotation.data, spec.rotated = rotation.shape[1];
    spec.query_norm = query_norm.data, spec.key_norm = key_norm.data;
    return spec;
}

/* From cpu.PackedExpertRouter, or None. */
static Router read_router(Borrowed *call, PyObject *given, float epsilon, int width) {
    Router router = {0};
    PyObject *scores;
    int renormalise;
    if (given == Py_None) return router;
    if (!is_tuple(call, given, "router") || !PyArg_ParseTuple(given, "Oip", &scores, &router.used, &renormalise)) {
        call->failed = true;
        return router;
    }
    router.scores = read_projection(call, scores, epsilon, false);
    router.renormalise = renormalise;
    require(call, router.scores.inputs == width && router.used >= 1 && router.used <= router.scores.outputs, "router");
    return router;
}

static const float *read_out_norm(Borrowed *call, PyObject *given, int width) {
    Array norm = borrow(call, given, "norm", "f", 1, OPTIONAL);
    require(call, !norm.data || norm.shape[0] == width, "norm");
    return norm.data;
}

/* From cpu.PackedLayer. */
static Layer read_layer(Borrowed *call, PyObject *given, float epsilon, int width, Limits *limits) {
    Layer layer = {0};
    require(call, PyTuple_Check(given) && PyTuple_Size(given) == 8, "layer");
    if (call->failed) return layer;
    layer.qkv = read_projection(call, PyTuple_GetItem(given, 0), epsilon, false);
    layer.attention = read_attention(call, PyTuple_GetItem(given, 1), epsilon, layer.qkv.outputs, limits);
    layer.attention_out_norm = read_out_norm(call, PyTuple_GetItem(given, 5), width);
    layer.mlp_out_norm = read_out_norm(call, PyTuple_GetItem(given, 6), width);
    layer.router = read_router(call, PyTuple_GetItem(given, 7), epsilon, width);
    if (call->failed) return layer;
    int experts = layer.router.used ? layer.router.scores.outputs : 1;
    layer.attention_out = read_projection(call, PyTuple_GetItem(given, 2), epsilon, true);
    layer.gated = read_projections(call, PyTuple_GetItem(given, 3), epsilon, false, experts);
    layer.mlp_out = read_projections(call, PyTuple_GetItem(given, 4), epsilon, true, experts);
    require(call, !(layer.router.used && layer.mlp_out_norm), "layer");
    require(call, layer.qkv.inputs == width && layer.attention_out.outputs == width && layer.gated.inputs == width &&
                  layer.mlp_out.outputs == width && layer.mlp_out.inputs == layer.gated.outputs &&
                  layer.attention_out.inputs == layer.attention.heads * layer.attention.head_dim, "layer");
    return layer;
}

static bool spans_fit(Array spans, Py_ssize_t rows, Py_ssize_t slots, Py_ssize_t positions) {
    if (spans.shape[1] != 3) return false;
    for (const Span *span = spans.data, *end = span + spans.shape[0]; span < end; span++) {
        if (span->rows < 1 || span->length < span->rows || span->length > positions) return false;
        if (span->outputs < 0 || span->outputs > span->rows) return false;
        rows -= span->rows;
        slots -= span->length;
    }
    return rows == 0 && slots == 0;
}

static bool slots_fit(Array slots, uint32_t capacity) {
    const uint32_t *numbers = slots.data;
    uint32_t outside = 0;
    for (Py_ssize_t i = 0; i < slots.shape[0]; i++) outside |= numbers[i] >= capacity;
    return !outside;
}

static Pass read_pass(Borrowed *call, Array rows, PyObject *given_spans, PyObject *given_slots, Limits limits) {
    Array spans = borrow(call, given_spans, "spans", "i", 2, READ);
    Array slots = borrow(call, given_slots, "slots", "i", 1, READ);
    require(call, spans_fit(spans, rows.shape[0], slots.shape[0], limits.positions), "spans");
    require(call, slots_fit(slots, limits.slots), "slots");
    return (Pass){rows.shape[0], spans.shape[0], spans.data, slots.data, rows.data};
}
