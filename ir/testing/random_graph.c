/* A graph grows a node at a time. The reader judges each attempt, so the generator need not know the type rules. */
#include "ir/testing/random_graph.h"

#include "ir/build.h"
#include "ir/testing/harness.h"
#include "lib/random.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BALANCED_SIZE = 12, SMALL_ELEMENTS = 1500, LARGE_ELEMENTS = 50000, LONG_ELEMENTS = 140000 };
#define FORMAT(...) arena_printf(sketch->arena, __VA_ARGS__)

int sketch_below(Sketch *sketch, int limit) { return (int)random_below(&sketch->random, limit); }
static bool one_in(Sketch *sketch, int odds) { return !sketch_below(sketch, odds); }

int64_t sketch_size(Sketch *sketch) {
    static const int sizes[] = {1, 2, 3, 4, 4, 5, 6, 6, 7, 8, 9, BALANCED_SIZE, BALANCED_SIZE, 16};
    static const int large[] = {1, 3, 8, BALANCED_SIZE, 16, 24, 32, 33, 48, 64, 64, 96, 100, 128, 128, 257, 384};
    if (sketch->family == HALF_PRODUCTS) return 48 << sketch_below(sketch, 2);
    return sketch->family ? large[sketch_below(sketch, COUNT(large))] : sizes[sketch_below(sketch, COUNT(sizes))];
}

static const char *axes_text(Sketch *sketch, const AxisList *axes) {
    Text text = {.arena = sketch->arena};
    for (int i = 0; i < axes->count; i++) text_printf(&text, "%s%c", i ? ", " : "", 'a' + axes->axes[i]);
    return FORMAT("[%s]", text_string(&text));
}

static bool may_cut(const Sketch *sketch, int axis, int64_t size, int64_t parts) {
    if (sketch->manual) return size % (parts * sketch->mesh.axes[axis].size) == 0;
    return sketch->mesh.axes[axis].balance == BALANCE_NONE || size == BALANCED_SIZE;
}

static const char *sharding_keys(Sketch *sketch, const DeclaredSharding *sharding, int rank) {
    Text text = {.arena = sketch->arena};
    text_add(&text, ", sharding: [");
    for (int d = 0; d < rank; d++)
        text_printf(&text, "%s%s", d ? ", " : "",
                    sharding->dims[d].count ? axes_text(sketch, &sharding->dims[d]) : "null");
    text_add(&text, "]");
    if (sharding->partial.count) text_printf(&text, ", partial: %s", axes_text(sketch, &sharding->partial));
    return text_string(&text);
}

static const char *draw_sharding(Sketch *sketch, const Shape *shape, bool may_be_partial) {
    DeclaredSharding sharding = {0};
    int first = sketch_below(sketch, 6);
    for (int i = 0; i < sketch->mesh.count; i++) {
        int axis = (first + i) % sketch->mesh.count, dim = shape->rank ? sketch_below(sketch, shape->rank) : -1;
        AxisList *list = may_be_partial && one_in(sketch, 9) ? &sharding.partial : NULL;
        if (!list && dim >= 0 && !one_in(sketch, 3) &&
            may_cut(sketch, axis, shape->dims[dim], axes_size(&sketch->mesh, &sharding.dims[dim])))
            list = &sharding.dims[dim];
        if (list) list->axes[list->count++] = (int8_t)axis;
    }
    return sharding_keys(sketch, &sharding, shape->rank);
}

static Shape draw_order(Sketch *sketch, int rank) {
    Shape order = {.rank = rank};
    for (int d = 0; d < rank; d++) {
        int other = sketch_below(sketch, d + 1);
        order.dims[d] = order.dims[other];
        order.dims[other] = d;
    }
    return order;
}

static const char *draw_layout(Sketch *sketch, int rank) {
    if (rank < 2 || !one_in(sketch, 4)) return "";
    Shape order = draw_order(sketch, rank);
    return FORMAT(", layout: %s", shape_text(sketch->arena, &order));
}

/* With gaps, aligned or not, and now and then a dim that is broadcast. */
static const char *draw_strides(Sketch *sketch, const Shape *shape) {
    static const int gaps[] = {0, 0, 1, 8, 16};
    Shape order = draw_order(sketch, shape->rank), strides = order;
    int64_t stride = 1 + one_in(sketch, 5);
    for (int i = 0; i < shape->rank; i++) {
        strides.dims[order.dims[i]] = one_in(sketch, 12) ? 0 : stride;
        stride = stride * shape->dims[order.dims[i]] + gaps[sketch_below(sketch, COUNT(gaps))];
    }
    return FORMAT(", strides: %s", shape_text(sketch->arena, &strides));
}

/* Integers stay whole on input, where they may be indices. */
static const char *draw_port_options(Sketch *sketch, const SketchValue *value) {
    const char *layout = draw_layout(sketch, value->shape.rank);
    if (!sketch->manual && one_in(sketch, 10)) return FORMAT(", sharding: auto%s", layout);
    return FORMAT("%s%s", draw_sharding(sketch, &value->shape, FLOATS >> value->dtype & 1), layout);
}

/* Every rank's block of a manual graph's output shows, one after another. */
static const char *every_block(Sketch *sketch, const SketchValue *value) {
    DeclaredSharding sharding = {0};
    AxisList *list = value->shape.rank ? &sharding.dims[0] : &sharding.partial;
    for (; list->count < sketch->mesh.count; list->count++) list->axes[list->count] = list->count;
    return sharding_keys(sketch, &sharding, value->shape.rank);
}

static void draw_output_options(Sketch *sketch, SketchValue *value) {
    value->output_options = sketch->manual ? every_block(sketch, value) : draw_port_options(sketch, value);
}

int sketch_input(Sketch *sketch, Dtype dtype, Shape shape, const char *hints) {
    SketchValue *value = &sketch->values[sketch->count];
    if (!hints)
        hints = dtype == DT_BOOL || dtype_is_int8(dtype)  ? ""
                : sketch->exact || !dtype_is_float(dtype) ? ", x-values: [-3, -2, -1, 0, 1, 2, 3]"
                                                          : "";
    *value = (SketchValue){.dtype = dtype, .shape = shape, .is_input = true};
    draw_output_options(sketch, value);
    value->options = draw_port_options(sketch, value);
    if (!sketch->manual && !*value->options && sketch->mesh.count && sketch->count % 2)
        value->options = FORMAT(", auto_axes: [%s]", sketch->mesh.axes[sketch->mesh.count - 1].name);
    if (sketch->manual) { /* the shape that was asked for is the block's */
        value->options = shape.rank ? value->output_options : "";
        shape.dims[0] *= shape.rank ? mesh_ranks(&sketch->mesh) : 0;
    }
    if (shape.rank && !strstr(value->options, "layout") && !strstr(value->options, "auto") && one_in(sketch, 8))
        value->options = FORMAT("%s%s", value->options, draw_strides(sketch, &value->shape));
    value->text = FORMAT("dtype: %s, shape: %s%s", dtype_name(dtype), shape_text(sketch->arena, &shape), hints);
    return sketch->count++;
}

static bool is_read(const Sketch *sketch, int value) {
    for (int i = value + 1; i < sketch->count; i++)
        for (const char *at = sketch->values[i].text; !sketch->values[i].is_dropped && (at = strchr(at, 'v')); at++)
            if (at[1] >= '0' && at[1] <= '9' && strtol(at + 1, NULL, 10) == value) return true;
    return false;
}

const char *sketch_text(Arena *arena, const Sketch *sketch) {
    Text inputs = {.arena = arena}, nodes = {.arena = arena}, outputs = {.arena = arena};
    for (int i = 0; i < sketch->count; i++) {
        const SketchValue *value = &sketch->values[i];
        if (value->is_dropped) continue;
        text_printf(value->is_input ? &inputs : &nodes, "\n  - {name: v%d, %s%s}", i, value->text, value->options);
        if (value->is_output || !is_read(sketch, i))
            text_printf(&outputs, "\n  - {name: y%d, value: v%d%s}", i, i, value->output_options);
    }
    return arena_printf(arena, "%sinputs:%s\nnodes:%s\noutputs:%s\n", sketch->header,
                        inputs.length ? inputs.data : " []", nodes.length ? nodes.data : " []", text_string(&outputs));
}

/* Whether the reader and decompose take the graph. Sets the type of its last value. */
static bool is_well_formed(Sketch *sketch) {
    Arena scratch = {0};
    Diag diag = {.messages = {.arena = &scratch}};
    const char *text = sketch_text(&scratch, sketch);
    const Graph *graph = read_graph(&scratch, text, strlen(text), NULL, &diag);
    bool holds = graph && decompose(&(PassContext){.arena = &scratch, .diag = &diag}, graph);
    if (holds) {
        const Node *last = graph_node(graph, graph->outputs.items[graph->outputs.count - 1].node);
        sketch->values[sketch->count - 1].dtype = last->dtype;
        sketch->values[sketch->count - 1].shape = last->shape;
        int64_t most = sketch->family == LONG_ROWS ? LONG_ELEMENTS : LARGE_ELEMENTS;
        holds = sketch->family || shape_elements(&last->shape) <= SMALL_ELEMENTS;
        for (int i = 0; i < sketch->count; i++) holds &= shape_elements(&sketch->values[i].shape) <= most;
        holds &= last->shape.rank <= 5;
        holds &= !sketch->manual || last->shape.rank || NUMBERS >> last->dtype & 1;
    }
    arena_free(&scratch);
    return holds;
}

static void alias_an_input(Sketch *sketch, SketchValue *output) {
    for (SketchValue *input = sketch->values + 1; input < output; input++) {
        if (!input->is_input || input->is_aliased || strstr(input->options, "strides") ||
            input->dtype != output->dtype || !shape_equal(&input->shape, &output->shape))
            continue;
        output->output_options = FORMAT("%s, alias: v%d", input->options, (int)(input - sketch->values));
        input->is_aliased = true;
        return;
    }
}

static void draw_node(Sketch *sketch) {
    int before = sketch->count, x = one_in(sketch, 3) ? sketch_below(sketch, before) : before - 1;
    const char *text = draw_op(sketch, x);
    if (sketch->microbatches && sketch->stage < 2 && one_in(sketch, 3))
        text = FORMAT("%s, stage: %d", text, sketch->stage + 1);
    sketch->backward |= one_in(sketch, 25);
    if (sketch->backward) text = FORMAT("%s, phase: backward", text);
    SketchValue *value = &sketch->values[sketch->count++];
    *value = (SketchValue){.text = text, .options = "", .output_options = ""};
    if (!is_well_formed(sketch)) {
        sketch->count = before;
        return;
    }
    sketch->stage += strstr(text, "stage:") != NULL;
    if (!sketch->manual && one_in(sketch, 8)) value->options = draw_sharding(sketch, &value->shape, false);
    if (one_in(sketch, 6)) value->options = FORMAT("%s, recompute: true", value->options);
    value->is_output = one_in(sketch, 5);
    draw_output_options(sketch, value);
    if (sketch->count % 3 == 0 && value->shape.rank) alias_an_input(sketch, value);
}

static void draw_header(Sketch *sketch) {
    static const int meshes[][3] = {{0}, {2}, {3}, {4}, {4}, {5}, {2, 2}, {2, 2}, {2, 3}, {3, 2}, {1, 3}, {2, 2, 2}};
    const int *sizes = meshes[sketch->manual + sketch_below(sketch, COUNT(meshes) - sketch->manual)];
    if (sketch->family == LONG_ROWS || (sketch->family == LARGE_GRAPHS && !sketch->manual && one_in(sketch, 3)))
        sizes = meshes[0];
    if (sketch->family == HALF_PRODUCTS && !sizes[0]) sizes = meshes[1];
    Text text = {.arena = sketch->arena};
    text_printf(&text, "name: random\n%smesh: [", sketch->manual ? "mode: manual\n" : "");
    for (int i = 0; i < 3 && sizes[i]; i++) {
        Axis *axis = &sketch->mesh.axes[sketch->mesh.count++];
        axis->size = sizes[i];
        if (!i && !sketch->manual && one_in(sketch, 5))
            axis->balance = BALANCED_SIZE % (2 * axis->size) || one_in(sketch, 2) ? BALANCE_INPUT : BALANCE_HEAD_TAIL;
        static const char *const balances[] = {"", ", balance: head_tail", ", balance: {input: v0}"};
        text_printf(&text, "%s{name: %c, size: %d%s}", i ? ", " : "", 'a' + i, axis->size, balances[axis->balance]);
    }
    if (sketch->microbatches)
        text_printf(&text, "%s{name: pp, size: 3}]\npipeline: {axis: pp, microbatches: %d, schedule: %s}\n",
                    sizes[0] ? ", " : "", sketch->microbatches, one_in(sketch, 2) ? "gpipe" : "1f1b");
    else
        text_add(&text, "]\n");
    sketch->header = text_string(&text);
    if (sketch->mesh.axes[0].balance == BALANCE_INPUT)
        sketch->values[sketch_input(sketch, DT_I32, SHAPE(BALANCED_SIZE), "")].options = "";
}

/* One dim, any of them, takes most of the room that the others leave. */
static void stretch(Sketch *sketch, Shape *shape) {
    int dim = sketch_below(sketch, shape->rank);
    shape->dims[dim] = 1;
    for (int d = 0; shape_elements(shape) * 8 > LARGE_ELEMENTS; d = (d + 1) % shape->rank)
        shape->dims[d] = ceil_div(shape->dims[d], 4);
    int64_t room = LARGE_ELEMENTS / shape_elements(shape) >> sketch_below(sketch, 4);
    int64_t multiple = one_in(sketch, 4) ? 1 : room >= 256 && one_in(sketch, 2) ? 128 : room >= 8 ? 8 : 1;
    shape->dims[dim] = room / multiple * multiple;
}

static void draw_first_input(Sketch *sketch) {
    static const Dtype dtypes[] = {DT_F32, DT_F32, DT_F32, DT_BF16, DT_BF16, DT_F16, DT_I32};
    Dtype dtype = dtypes[sketch_below(sketch, COUNT(dtypes))];
    if (sketch->exact && dtype_is_half(dtype)) dtype = DT_F32;
    Shape shape = {.rank = 1 + sketch_below(sketch, 3) + one_in(sketch, 4)};
    for (int d = 0; d < shape.rank; d++) {
        shape.dims[d] = sketch_size(sketch);
        if (!sketch->family && d >= 2) shape.dims[d] = min64(shape.dims[d], 16 / shape.rank);
    }
    if (sketch->family == LARGE_GRAPHS) stretch(sketch, &shape);
    if (sketch->family == LONG_ROWS) {
        int64_t rows = 1 + sketch_below(sketch, 3),
                length = LONG_ELEMENTS / rows * (30 + sketch_below(sketch, 70)) / 100;
        shape = SHAPE(rows, one_in(sketch, 4) ? length : length / 8 * 8);
    }
    if (sketch->family == HALF_PRODUCTS) {
        dtype = dtype == DT_F16 ? DT_F16 : DT_BF16;
        shape = shape.rank < 3 ? SHAPE(96, shape.dims[0])
                               : SHAPE(2 + sketch_below(sketch, 3), shape.dims[0], shape.dims[1]);
    }
    if (sketch->microbatches) shape.dims[0] = BALANCED_SIZE;
    SketchValue *value = &sketch->values[sketch_input(sketch, dtype, shape, NULL)];
    if (!sketch->microbatches) return;
    value->text = FORMAT("%s, microbatch_dim: 0", value->text);
    if (!is_well_formed(sketch)) value->options = "";
}

Sketch *draw_sketch(Arena *arena, uint64_t number, Family family) {
    Sketch *sketch = arena_new(arena, Sketch);
    *sketch = (Sketch){.arena = arena, .random = number, .family = family};
    sketch->exact = family < LONG_ROWS && one_in(sketch, 3);
    sketch->manual = family != LONG_ROWS && one_in(sketch, 10);
    if (!sketch->manual && family != LONG_ROWS && one_in(sketch, 7)) sketch->microbatches = 2 + sketch_below(sketch, 2);
    draw_header(sketch);
    draw_first_input(sketch);
    for (int attempts = 2 + sketch_below(sketch, 14); attempts; attempts--) draw_node(sketch);
    return sketch;
}

const char *judge_passes(Arena *arena, const Sketch *sketch, uint64_t number, Verdict *verdict) {
    Arena scratch = {0};
    Setting setting = {number % 2 ? "tiny" : "h100", (ContextParallel)(number % 3), sketch->exact, {0}};
    Outcome outcome = run_passes(&scratch, sketch_text(&scratch, sketch), &setting);
    bool is_bad_input = outcome.error && !strstr(outcome.error, "internal");
    if (is_bad_input && (!outcome.core || strstr(outcome.error, "microbatches"))) *verdict = REFUSED;
    const char *fault = *verdict == REFUSED ? NULL : find_mismatch(&scratch, &outcome, &setting, number);
    if (outcome.proves_nothing) *verdict = UNPROVEN;
    if (fault) fault = arena_strdup(arena, fault);
    arena_free(&scratch);
    return fault;
}

static SketchValue simpler(SketchValue value, int way, bool manual) {
    value.is_dropped |= way == 0;
    value.is_output &= way != 1;
    if (way == 2 && !manual) value.options = "";
    if (way == 3 && !manual) value.output_options = "";
    return value;
}

static const char *check_random_graph(Arena *arena, uint64_t number, Family family, Judge *judge, Verdict *verdict) {
    Sketch *sketch = draw_sketch(arena, number, family);
    const char *fault = judge(arena, sketch, number, verdict);
    if (!fault) return NULL;
    for (int way = 0; way < 8; way++)
        for (int i = sketch->count - 1; i >= 0; i--) {
            SketchValue before = sketch->values[i];
            const char *text = sketch_text(arena, sketch);
            sketch->values[i] = simpler(before, way % 4, sketch->manual);
            bool changed = strcmp(text, sketch_text(arena, sketch)) != 0;
            const char *still = changed ? judge(arena, sketch, number, &(Verdict){PROVEN}) : NULL;
            if (still)
                fault = still;
            else
                sketch->values[i] = before;
        }
    return arena_printf(arena, "graph %llu: %s\n%s", (unsigned long long)number, fault, sketch_text(arena, sketch));
}

bool check_random_graphs(uint64_t first, uint64_t count, Family (*family_of)(uint64_t number), Judge *judge) {
    enum { MOST_FAULTS = 5 };
    unsigned long long verdicts[VERDICT_COUNT] = {0}, faults = 0;
    for (uint64_t number = first; number < first + count && faults < MOST_FAULTS; number++) {
        Arena arena = {0};
        Verdict verdict = PROVEN;
        const char *fault =
            check_random_graph(&arena, number, family_of ? family_of(number) : SMALL_GRAPHS, judge, &verdict);
        if (fault) fprintf(stderr, "%s\n", fault);
        ++*(fault ? &faults : &verdicts[verdict]);
        arena_free(&arena);
    }
    printf("%llu graphs passed, %llu proved nothing, %llu were refused; ", verdicts[PROVEN], verdicts[UNPROVEN],
           verdicts[REFUSED]);
    return !faults && verdicts[REFUSED] <= 3 + count / 20 && verdicts[UNPROVEN] <= 3 + count / 10;
}
