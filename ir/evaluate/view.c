/* The evaluator's ops that only move elements, each with its bound. */
#include "ir/evaluate/evaluator.h"

#include <string.h>

Tensor new_tensor(const Evaluator *e, Dtype dtype, Shape shape) {
    return (Tensor){dtype, shape, 1, arena_array(e->arena, Element, shape_elements(&shape))};
}

Tensor filled(const Evaluator *e, Dtype dtype, Shape shape, Element element) {
    Tensor result = new_tensor(e, dtype, shape);
    for (int64_t i = 0, n = tensor_size(&result); i < n; i++) result.elements[i] = element;
    return result;
}

Tensor real_scalar(const Evaluator *e, double value) {
    return filled(e, DT_F32, (Shape){0}, (Element){.value.f = value});
}

Element padding_element(Dtype dtype) {
    Scalar wild = dtype_is_float(dtype) ? (Scalar){.f = NAN} : (Scalar){.i = 0x5a5a5a5a & dtype_highest(dtype)};
    if (dtype == DT_BOOL) wild.i = 1;
    return (Element){.value = wild, .error = INFINITY};
}

Tensor reshaped(Tensor x, Shape shape) {
    x.shape = shape;
    return x;
}

static int64_t stride_of(const Shape *shape, int dim) {
    int64_t stride = 1;
    for (int d = dim + 1; d < shape->rank; d++) stride *= shape->dims[d];
    return stride;
}

static Tensor strided(const Evaluator *e, Tensor x, Shape shape, const int64_t *strides, int64_t offset) {
    Tensor result = new_tensor(e, x.dtype, shape);
    int64_t index[MAX_DIMS] = {0};
    for (int64_t i = 0, n = tensor_size(&result); i < n; i++) {
        result.elements[i] = x.elements[offset];
        for (int d = shape.rank - 1; d >= 0; d--) {
            offset += strides[d];
            if (++index[d] < shape.dims[d]) break;
            offset -= strides[d] * index[d];
            index[d] = 0;
        }
    }
    return result;
}

Tensor permuted(const Evaluator *e, Tensor x, const int8_t *perm) {
    Shape shape = x.shape;
    int64_t strides[MAX_DIMS];
    bool moved = false;
    for (int d = 0; d < shape.rank; d++) {
        shape.dims[d] = x.shape.dims[perm[d]];
        strides[d] = stride_of(&x.shape, perm[d]);
        moved |= perm[d] != d;
    }
    return moved ? strided(e, x, shape, strides, 0) : x;
}

Tensor broadcast_to(const Evaluator *e, Tensor x, Shape shape) {
    if (tensor_size(&x) == shape_elements(&shape)) return reshaped(x, shape);
    int64_t strides[MAX_DIMS] = {0};
    for (int d = 0; d < x.shape.rank; d++)
        if (x.shape.dims[d] > 1) strides[d + shape.rank - x.shape.rank] = stride_of(&x.shape, d);
    return strided(e, x, shape, strides, 0);
}

Tensor sliced(const Evaluator *e, Tensor x, int dim, int64_t start, int64_t size, int64_t step) {
    Shape shape = x.shape;
    int64_t strides[MAX_DIMS];
    for (int d = 0; d < shape.rank; d++) strides[d] = stride_of(&x.shape, d) * (d == dim ? step : 1);
    shape.dims[dim] = size;
    return strided(e, x, shape, strides, start * stride_of(&x.shape, dim));
}

static void paste(Tensor *into, const Tensor *part, int dim, int64_t start) {
    int64_t inner = stride_of(&into->shape, dim), run = part->shape.dims[dim] * inner;
    for (int64_t outer = 0; outer * run < tensor_size(part); outer++)
        memcpy(into->elements + (outer * into->shape.dims[dim] + start) * inner, part->elements + outer * run,
               (size_t)run * sizeof(Element));
}

Tensor concatenated(const Evaluator *e, const Tensor *parts, int count, int dim) {
    Shape shape = parts[0].shape;
    for (int i = 1; i < count; i++) shape.dims[dim] += parts[i].shape.dims[dim];
    Tensor result = new_tensor(e, parts[0].dtype, shape);
    int64_t start = 0;
    for (int i = 0; i < count; start += parts[i++].shape.dims[dim]) paste(&result, &parts[i], dim, start);
    return result;
}

static Tensor copied(const Evaluator *e, Tensor x) {
    x.elements = arena_copy(e->arena, x.elements, (size_t)tensor_size(&x) * sizeof(Element));
    return x;
}

static Tensor unknown_if(bool uncertain, Tensor x) {
    for (int64_t i = 0, n = uncertain ? tensor_size(&x) : 0; i < n; i++) x.elements[i].error = INFINITY;
    return x;
}

/* The offset in x of element i of `indices`, which differs from x in `dim` alone, with its index there set to 0. */
static int64_t line_of(const Tensor *x, const Tensor *indices, int dim, int64_t inner, int64_t i) {
    return i / (inner * indices->shape.dims[dim]) * inner * x->shape.dims[dim] + i % inner;
}

static bool is_inside(const Element *index, int64_t size) { return index->value.i >= 0 && index->value.i < size; }

Tensor gathered(const Evaluator *e, Tensor x, Tensor indices, int dim) {
    Tensor result = new_tensor(e, x.dtype, indices.shape);
    for (int64_t i = 0, n = tensor_size(&result), inner = stride_of(&x.shape, dim); i < n; i++) {
        const Element *index = &indices.elements[i];
        if (is_inside(index, x.shape.dims[dim]))
            result.elements[i] = x.elements[line_of(&x, &indices, dim, inner, i) + index->value.i * inner];
        if (index->error) result.elements[i].error = INFINITY;
    }
    return result;
}

static void add_into(const Evaluator *e, Element *sum, const Element *term, Dtype dtype) {
    sum->error += term->error;
    if (!dtype_is_float(dtype)) {
        sum->value.i = (int64_t)((uint64_t)sum->value.i + (uint64_t)term->value.i);
        *sum = wrapped(*sum, dtype);
        return;
    }
    sum->addends = hypot(fmax(sum->addends, fabs(sum->value.f)), fmax(term->addends, fabs(term->value.f)));
    sum->value.f += term->value.f;
    allow_rounding(sum, DT_F32, e->hops);
}

static Tensor scattered(const Evaluator *e, Tensor x, Tensor indices, Tensor source, int dim, bool adds) {
    Tensor result = copied(e, x);
    bool uncertain = false;
    for (int64_t i = 0, n = tensor_size(&indices), inner = stride_of(&x.shape, dim); i < n; i++) {
        const Element *index = &indices.elements[i];
        uncertain |= index->error > 0;
        if (!is_inside(index, x.shape.dims[dim])) continue;
        Element *place = &result.elements[line_of(&x, &indices, dim, inner, i) + index->value.i * inner];
        if (adds)
            add_into(e, place, &source.elements[i], x.dtype);
        else
            *place = source.elements[i];
    }
    return unknown_if(uncertain, adds && dtype_is_float(x.dtype) ? converted(e, result, x.dtype, true) : result);
}

/* The indices of a take, as a gather would have them. */
static Tensor along_dim(const Evaluator *e, Tensor x, Tensor indices, int dim) {
    Shape line = {.rank = x.shape.rank};
    for (int d = 0; d < line.rank; d++) line.dims[d] = 1;
    line.dims[dim] = x.shape.dims[dim] = tensor_size(&indices);
    return broadcast_to(e, reshaped(indices, line), x.shape);
}

static Tensor windowed(const Evaluator *e, const Node *node, const Tensor *args) {
    int dim = node->attrs->dim;
    const Element *given = args[node->arg_count - 1].elements;
    int64_t size = node->op == OP_DYNAMIC_SLICE ? node->shape.dims[dim] : args[1].shape.dims[dim];
    int64_t start = min64(max64(given->value.i, 0), args[0].shape.dims[dim] - size);
    Tensor result = node->op == OP_DYNAMIC_SLICE ? sliced(e, args[0], dim, start, size, 1) : copied(e, args[0]);
    if (node->op == OP_DYNAMIC_UPDATE) paste(&result, &args[1], dim, start);
    return unknown_if(given->error > 0, result);
}

Tensor evaluate_indexing(const Evaluator *e, const Node *node, const Tensor *args) {
    const Attrs *attrs = node->attrs;
    int dim = attrs->dim;
    Tensor x = args[0];
    switch (node->op) {
    case OP_RESHAPE: return reshaped(x, node->shape);
    case OP_TRANSPOSE: return permuted(e, x, attrs->perm);
    case OP_EXPAND: return broadcast_to(e, x, node->shape);
    case OP_SLICE: return sliced(e, x, dim, attrs->start, node->shape.dims[dim], attrs->step);
    case OP_CONCAT: return concatenated(e, args, node->arg_count, dim);
    case OP_PAD:
        x = filled(e, x.dtype, node->shape, (Element){.value = attrs->value});
        paste(&x, &args[0], dim, attrs->start);
        return x;
    case OP_TAKE: return reshaped(gathered(e, x, along_dim(e, x, args[1], dim), dim), node->shape);
    case OP_INDEX_ADD: return scattered(e, x, along_dim(e, x, args[1], dim), args[2], dim, true);
    case OP_GATHER: return gathered(e, x, args[1], dim);
    case OP_SCATTER:
    case OP_SCATTER_ADD: return scattered(e, x, args[1], args[2], dim, node->op == OP_SCATTER_ADD);
    default: return windowed(e, node, args);
    }
}
