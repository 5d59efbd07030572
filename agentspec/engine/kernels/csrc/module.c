/* The Python face of the kernels: checks every buffer, then runs without the GIL. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

#include "kernels.h"

#include "arguments.h"

typedef struct {
    Pool *pool;
    const KernelSet *kernels;
    float epsilon;
} Context;

/* A model's layers, checked once. It holds their buffers. */
typedef struct {
    int count, width;
    Limits limits;
    Layer *layers;
    Borrowed *buffers;
} Stack;

static const char CONTEXT[] = "agentspec.kernels", STACK[] = "agentspec.layers";
static const Limits UNLIMITED = {INT32_MAX, INT32_MAX};

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    const KernelSet *sets[MAX_SETS];
    for (const KernelSet **set = usable_sets(sets); names && *set; set++) {
        PyObject *name = PyUnicode_FromString((*set)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static void close_context(PyObject *capsule) {
    Context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    pool_destroy(context->pool);
    PyMem_Free(context);
}

static PyObject *open_context(PyObject *module, PyObject *args) {
    const char *name;
    int threads;
    float epsilon;
    if (!PyArg_ParseTuple(args, "sif", &name, &threads, &epsilon)) return NULL;
    const KernelSet *sets[MAX_SETS], **set = usable_sets(sets);
    while (*set && strcmp((*set)->name, name) != 0) set++;
    if (!*set) return PyErr_Format(PyExc_ValueError, "this CPU cannot run the %s kernels", name);
    if (threads < 1) return PyErr_Format(PyExc_ValueError, "the kernels need at least one thread");
    Context *context = PyMem_Malloc(sizeof(Context));
    if (!context) return PyErr_NoMemory();
    *context = (Context){pool_create(threads), *set, epsilon};
    if (!context->pool) {
        PyMem_Free(context);
        return PyErr_Format(PyExc_OSError, "could not start %d threads", threads);
    }
    return PyCapsule_New(context, CONTEXT, close_context);
}

static PyObject *give_back(Borrowed *call, bool had_memory) {
    release(call);
    if (call->failed) return NULL;
    return had_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *linear(PyObject *module, PyObject *args) {
    PyObject *capsule, *projection, *given_x, *given_out;
    int adds;
    if (!PyArg_ParseTuple(args, "OOOOp", &capsule, &projection, &given_x, &given_out, &adds)) return NULL;
    Context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    if (!context) return NULL;

    Borrowed call = {0};
    Linear spec = read_projection(&call, projection, context->epsilon, adds);
    Array x = borrow(&call, given_x, "x", "f", 2, READ), out = borrow(&call, given_out, "out", "f", 2, WRITE);
    require(&call, x.shape[1] == spec.inputs, "x");
    require(&call, out.shape[0] == x.shape[0] && out.shape[1] == spec.outputs, "out");
    spec.rows = x.shape[0], spec.x = x.data, spec.out = out.data;

    bool had_memory = true;
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        had_memory = context->kernels->linear(context->pool, &spec);
        Py_END_ALLOW_THREADS
    }
    return give_back(&call, had_memory);
}

static PyObject *attention(PyObject *module, PyObject *args) {
    PyObject *capsule, *layer, *given_qkv, *spans, *slots, *given_out;
    if (!PyArg_ParseTuple(args, "OOOOOO", &capsule, &layer, &given_qkv, &spans, &slots, &given_out)) return NULL;
    Context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    if (!context) return NULL;

    Borrowed call = {0};
    Limits limits = UNLIMITED;
    Array qkv = borrow(&call, given_qkv, "qkv", "f", 2, WRITE), out = borrow(&call, given_out, "out", "f", 2, WRITE);
    Attention spec = read_attention(&call, layer, context->epsilon, qkv.shape[1], &limits);
    Pass pass = read_pass(&call, qkv, spans, slots, limits);
    require(&call, out.shape[0] == pass.rows && out.shape[1] == spec.heads * spec.head_dim, "out");
    spec.rows = pass.rows, spec.span_count = pass.span_count, spec.spans = pass.spans, spec.slots = pass.slots;
    spec.qkv = qkv.data, spec.out = out.data;

    bool had_memory = true;
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        had_memory = context->kernels->attention(context->pool, &spec);
        Py_END_ALLOW_THREADS
    }
    return give_back(&call, had_memory);
}

static void free_stack(Stack *stack) {
    for (int at = 0; at < stack->count; at++) release(&stack->buffers[at]);
    PyMem_Free(stack->buffers);
    PyMem_Free(stack->layers);
    PyMem_Free(stack);
}

static void close_stack(PyObject *capsule) { free_stack(PyCapsule_GetPointer(capsule, STACK)); }

static PyObject *open_stack(PyObject *module, PyObject *args) {
    PyObject *capsule, *layers;
    int width;
    if (!PyArg_ParseTuple(args, "OO!i", &capsule, &PyTuple_Type, &layers, &width)) return NULL;
    Context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    if (!context) return NULL;
    Py_ssize_t count = PyTuple_Size(layers);
    if (count == 0) return PyErr_Format(PyExc_ValueError, "a model needs a layer");
    Stack *stack = PyMem_Malloc(sizeof(Stack));
    if (!stack) return PyErr_NoMemory();
    *stack = (Stack){0, width, UNLIMITED, PyMem_Calloc(count, sizeof(Layer)), PyMem_Calloc(count, sizeof(Borrowed))};
    bool failed = !stack->layers || !stack->buffers;
    if (failed) PyErr_NoMemory();
    for (int at = 0; !failed && at < count; at++, stack->count++) {
        Borrowed *call = &stack->buffers[at];
        stack->layers[at] = read_layer(call, PyTuple_GetItem(layers, at), context->epsilon, width, &stack->limits);
        failed = call->failed;
    }
    PyObject *opened = failed ? NULL : PyCapsule_New(stack, STACK, close_stack);
    if (!opened) free_stack(stack);
    return opened;
}

static PyObject *run_stack(PyObject *module, PyObject *args) {
    PyObject *capsule, *given_stack, *given_hidden, *spans, *slots;
    if (!PyArg_ParseTuple(args, "OOOOO", &capsule, &given_stack, &given_hidden, &spans, &slots)) return NULL;
    Context *context = PyCapsule_GetPointer(capsule, CONTEXT);
    Stack *stack = context ? PyCapsule_GetPointer(given_stack, STACK) : NULL;
    if (!stack) return NULL;

    Borrowed call = {0};
    Array hidden = borrow(&call, given_hidden, "hidden", "f", 2, WRITE);
    require(&call, hidden.shape[1] == stack->width, "hidden");
    Pass pass = read_pass(&call, hidden, spans, slots, stack->limits);

    bool had_memory = true;
    if (!call.failed) {
        Py_BEGIN_ALLOW_THREADS
        had_memory = run_layers(context->kernels, context->pool, stack->layers, stack->count, &pass);
        Py_END_ALLOW_THREADS
    }
    return give_back(&call, had_memory);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"open_context", open_context, METH_VARARGS, NULL},
    {"linear", linear, METH_VARARGS, NULL},
    {"attention", attention, METH_VARARGS, NULL},
    {"open_stack", open_stack, METH_VARARGS, NULL},
    {"run_stack", run_stack, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
