/* A pass through every layer of a Llama-family model, as five fused operations a layer. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static bool project(const KernelSet *kernels, Pool *pool, Linear spec, int rows, const float *x, float *out) {
    spec.rows = rows, spec.x = x, spec.out = out;
    return rows == 0 || kernels->linear(pool, &spec);
}

/* Moves the rows that need logits to the front, and counts them. */
static int keep_outputs(const Pass *pass, size_t width) {
    int end = 0, kept = 0;
    for (const Span *span = pass->spans; span < pass->spans + pass->span_count; span++) {
        end += span->rows;
        memmove(pass->hidden + kept * width, pass->hidden + (end - span->outputs) * width,
                span->outputs * width * sizeof(float));
        kept += span->outputs;
    }
    return kept;
}

bool run_layers(const KernelSet *kernels, Pool *pool, const Layer *layers, int count, const Pass *pass) {
    size_t widest = 0;
    for (const Layer *layer = layers; layer < layers + count; layer++) {
        size_t attending = (size_t)layer->qkv.outputs + layer->attention_out.inputs, gating = layer->gated.outputs;
        widest = attending > widest ? attending : widest;
        widest = gating > widest ? gating : widest;
    }
    float *scratch = aligned_alloc(64, (pass->rows * widest * sizeof(float) + 63) / 64 * 64);
    bool had_memory = scratch != NULL;
    for (const Layer *layer = layers; had_memory && layer < layers + count; layer++) {
        Attention attention = layer->attention;
        attention.rows = pass->rows, attention.span_count = pass->span_count;
        attention.spans = pass->spans, attention.slots = pass->slots;
        attention.qkv = scratch, attention.out = scratch + (size_t)pass->rows * layer->qkv.outputs;
        /* Later tokens need only the last layer's keys and values, so most of a prompt stops there. */
        attention.outputs_only = layer == layers + count - 1;
        had_memory = project(kernels, pool, layer->qkv, pass->rows, pass->hidden, attention.qkv) &&
                     kernels->attention(pool, &attention);
        int rows = attention.outputs_only ? keep_outputs(pass, layer->qkv.inputs) : pass->rows;
        had_memory = had_memory && project(kernels, pool, layer->attention_out, rows, attention.out, pass->hidden) &&
                     project(kernels, pool, layer->gated, rows, pass->hidden, scratch) &&
                     project(kernels, pool, layer->mlp_out, rows, scratch, pass->hidden);
    }
    free(scratch);
    return had_memory;
}
