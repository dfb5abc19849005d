#include "ir/propagate/sharding.h"

#include <assert.h>

bool cut_equal(const Cut *a, const Cut *b) {
    return a->axis == b->axis && a->dim == b->dim && a->stride == b->stride && a->unit == b->unit;
}

bool cuts_nest(const Cut *a, const Cut *b) {
    if (a->dim != b->dim) return true;
    return !a->unit && !b->unit && (a->stride % cut_span(b) == 0 || b->stride % cut_span(a) == 0);
}

bool sharding_admits(const Sharding *sharding, const Cut *cut) {
    for (int i = 0; i < sharding->count; i++)
        if (!cuts_nest(&sharding->cuts[i], cut)) return false;
    return true;
}

static bool comes_before(const Cut *a, const Cut *b) {
    return a->dim != b->dim ? a->dim < b->dim : a->stride > b->stride;
}

void sharding_add(Sharding *sharding, Cut cut) {
    assert(sharding_admits(sharding, &cut));
    int i = sharding->count++;
    for (; i && comes_before(&cut, &sharding->cuts[i - 1]); i--) sharding->cuts[i] = sharding->cuts[i - 1];
    sharding->cuts[i] = cut;
}

void sharding_remove(Sharding *sharding, const Cut *cut) {
    Cut gone = *cut;
    int kept = 0;
    for (int i = 0; i < sharding->count; i++)
        if (!cut_equal(&sharding->cuts[i], &gone)) sharding->cuts[kept++] = sharding->cuts[i];
    sharding->count = kept;
}

const Cut *sharding_cut_of(const Sharding *sharding, int axis) {
    for (int i = 0; i < sharding->count; i++)
        if (sharding->cuts[i].axis == axis) return &sharding->cuts[i];
    return NULL;
}

bool sharding_has(const Sharding *sharding, const Cut *cut) {
    const Cut *own = sharding_cut_of(sharding, cut->axis);
    return own && cut_equal(own, cut);
}

bool sharding_refines(const Sharding *narrow, const Sharding *wide) {
    for (int i = 0; i < wide->count; i++)
        if (!sharding_has(narrow, &wide->cuts[i])) return false;
    return narrow->partial == wide->partial;
}

bool sharding_equal(const Sharding *a, const Sharding *b) { return a->count == b->count && sharding_refines(a, b); }

Sharding sharding_on(const Sharding *sharding, uint32_t dims) {
    Sharding part = {0};
    for (int i = 0; i < sharding->count; i++)
        if (dims >> sharding->cuts[i].dim & 1) part.cuts[part.count++] = sharding->cuts[i];
    return part;
}

AxisSet set_of_axes(AxisList axes) {
    AxisSet set = 0;
    for (int i = 0; i < axes.count; i++) set |= 1u << axes.axes[i];
    return set;
}

AxisList axes_of_set(AxisSet set) {
    AxisList list = {0};
    for (int axis = 0; axis < MAX_AXES; axis++)
        if (set >> axis & 1) list.axes[list.count++] = (int8_t)axis;
    return list;
}

AxisList axes_of_cuts(const Sharding *sharding) {
    AxisList list = {0};
    for (int i = 0; i < sharding->count; i++) list.axes[list.count++] = (int8_t)sharding->cuts[i].axis;
    return list;
}

int64_t padded_size(const Sharding *sharding, int dim, int64_t size) {
    for (int i = 0; i < sharding->count; i++)
        if (sharding->cuts[i].dim == dim) return round_up(size, cut_span(&sharding->cuts[i]));
    return size;
}

int64_t local_size(const Sharding *sharding, int dim, int64_t size) {
    size = padded_size(sharding, dim, size);
    for (int i = 0; i < sharding->count; i++)
        if (sharding->cuts[i].dim == dim) size /= sharding->cuts[i].size;
    return size;
}

Shape local_shape(const Sharding *sharding, const Shape *shape) {
    Shape local = *shape;
    for (int i = 0; i < sharding->count; i++) {
        int dim = sharding->cuts[i].dim;
        local.dims[dim] = local_size(sharding, dim, shape->dims[dim]);
    }
    return local;
}

int64_t local_stride(const Sharding *others, const Cut *cut) {
    int64_t stride = cut->stride;
    for (int i = 0; i < others->count; i++)
        if (others->cuts[i].dim == cut->dim && others->cuts[i].stride < cut->stride) stride /= others->cuts[i].size;
    return stride;
}

Sharding sharding_from_declared(const Mesh *mesh, const DeclaredSharding *declared, const Shape *shape) {
    Sharding sharding = {0};
    for (int i = 0; i < declared->partial.count; i++)
        if (mesh->axes[declared->partial.axes[i]].size > 1) sharding.partial |= 1u << declared->partial.axes[i];
    for (int d = 0; d < min64(shape->rank, MAX_FILE_DIMS); d++) {
        const AxisList *axes = &declared->dims[d];
        int64_t stride = ceil_div(shape->dims[d], axes_size(mesh, axes));
        for (int i = axes->count - 1; i >= 0; i--) {
            const Axis *axis = &mesh->axes[axes->axes[i]];
            bool permuted = axes->count == 1 && axis->balance != BALANCE_NONE;
            if (axis->size > 1 || (permuted && axis->balance == BALANCE_INPUT))
                sharding_add(&sharding, (Cut){axes->axes[i], d, axis->size, stride, permuted});
            stride *= axis->size;
        }
    }
    return sharding;
}

static bool fits_balance(const Graph *graph, const Axis *axis, int64_t size) {
    if (axis->balance == BALANCE_INPUT) return graph->inputs.items[axis->balance_input].shape.dims[0] == size;
    return axis->balance == BALANCE_NONE || size % (2 * (int64_t)axis->size) == 0;
}

DeclaredSharding sharding_to_declared(const Graph *graph, const Sharding *sharding, const Shape *shape) {
    DeclaredSharding declared = {0};
    for (int i = 0; i < sharding->count; i++) {
        AxisList *axes = &declared.dims[sharding->cuts[i].dim];
        axes->axes[axes->count++] = (int8_t)sharding->cuts[i].axis;
    }
    for (int d = 0; d < shape->rank; d++) {
        AxisList *axes = &declared.dims[d];
        if (axes->count == 1 && !fits_balance(graph, &graph->mesh.axes[axes->axes[0]], shape->dims[d])) axes->count = 0;
    }
    return declared;
}

/* Runs are mentioned only where the blocks are not those of a file. */
static void add_dim_text(Text *text, const Mesh *mesh, const Sharding *cuts, int64_t size) {
    AxisList axes = axes_of_cuts(cuts);
    int64_t usual = ceil_div(size, axes_size(mesh, &axes)) * axes_size(mesh, &axes);
    text_add(text, !cuts->count ? "null" : cuts->count > 1 ? "[" : "");
    for (int i = 0; i < cuts->count; i++) {
        const Cut *cut = &cuts->cuts[i];
        text_printf(text, "%s%s", i ? ", " : "", mesh->axes[cut->axis].name);
        if (cut->stride != (usual /= cut->size)) text_printf(text, " in runs of %lld", (long long)cut->stride);
        if (cut->unit) text_add(text, " balanced");
    }
    if (cuts->count > 1) text_add(text, "]");
}

const char *sharding_text(Arena *arena, const Mesh *mesh, const Sharding *sharding, const Shape *shape) {
    Text text = {.arena = arena};
    if (!sharding->count && !sharding->partial) return "replicated";
    for (int d = 0; sharding->count && d < shape->rank; d++) {
        Sharding cuts = sharding_on(sharding, 1u << d);
        text_add(&text, d ? ", " : "[");
        add_dim_text(&text, mesh, &cuts, shape->dims[d]);
    }
    if (sharding->count) text_add(&text, sharding->partial ? "] " : "]");
    AxisList partial = axes_of_set(sharding->partial);
    for (int i = 0; i < partial.count; i++)
        text_printf(&text, "%s%s", i ? " and " : "partial over ", mesh->axes[partial.axes[i]].name);
    return text_string(&text);
}
