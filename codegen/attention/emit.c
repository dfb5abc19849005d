/* The launches of an attend op, and what each kernel's problem has of its own. */
#include "codegen/attention/problem.h"

enum { SURVEY_THREADS = 512, JOB_ROWS = 128, STATES_AT_ONCE = 8 };

/* The table that tcc_survey fills in. */
typedef struct {
    int buffer; /* NO_BUFFER if there is no survey */
    int64_t batch, heads, jobs, pitch;
} Survey;

/* Of a buffer that holds some of its tensors, a kernel moves only those. */
static int64_t bytes_moved(const Plan *plan, const Attention *a, int buffer) {
    int64_t bytes = 0, all = plan_buffer(plan, buffer)->bytes;
    FOR_EACH_OF (rows, a->tensors, AT_TENSORS)
        if (rows->node != NO_NODE && plan->values[rows->holder].buffer == buffer)
            bytes += node_bytes(plan_node(plan, rows->node));
    return plan_buffer(plan, buffer)->space == SPACE_COUNTERS ? 0 : bytes ? min64(bytes, all) : all;
}

static Launch finish(Emitter *e, Writer *w, Step *step, const AttentionTiling *t, KernelForm *form,
                     const char *prefix) {
    const Node *node = step->attention->node;
    form->name = phrase(w, "%s%s", prefix, short_op_name(node->op));
    form->nodes = (IntVec){&step->node, 1, 1};
    Launch launch = finish_kernel(e, w, (Launch){t->blocks, 32 * t->warps, .shared_bytes = t->shared_bytes}, form);
    for (int i = 0; i < launch.buffer_count; i++)
        *(i < launch.read_count ? &launch.bytes_read : &launch.bytes_written) +=
            bytes_moved(e->plan, step->attention, launch.buffers[i]);
    return launch;
}

static int add_scratch(Plan *plan, const Attention *a, const char *what, int64_t bytes) {
    const char *name = arena_printf(plan->arena, "%s %s", a->node->name, what);
    return plan_add_buffer(plan, (Buffer){name, SPACE_WORKSPACE, bytes, .node = NO_NODE});
}

static void emit_splits(Emitter *e, Writer *w, const Attention *a) {
    const AttentionTiling *t = &a->portable;
    int64_t rows = t->decodes ? group_queries(a) : 16 * (int64_t)t->warps;
    int partials = add_scratch(e->plan, a, "partials", t->blocks * rows * (2 + round_up(a->v_size, 2)) * 4);
    line(w, "TCC_METHOD float *partials() const { return %s; }", buffer_parameter(w, partials, "float", true));
    line(w, "TCC_METHOD uint32_t *counters() const { return %s; }",
         buffer_parameter(w, counters_buffer(e, 4 * (t->blocks / t->parts)), "uint32_t", true));
}

static Launch emit_portable(Emitter *e, Step *step, const Body *scores) {
    const Attention *a = step->attention;
    const AttentionTiling *t = &a->portable;
    Writer writer = new_writer(e->plan), *w = &writer;
    w->awaits = t->decodes;
    emit_sizes(w, a);
    line(w, "static constexpr bool aligned = %s, paged = %s;", truth(a->aligned),
         truth(a->tensors[AT_K].table != NO_NODE || a->tensors[AT_V].table != NO_NODE));
    line(w, "static constexpr int parts = %d, shared_bytes = %d;", t->parts, t->shared_bytes);
    int64_t k_pitch, v_pitch;
    run_of_rows(e->plan, &a->tensors[AT_K], &k_pitch);
    run_of_rows(e->plan, &a->tensors[AT_V], &v_pitch);
    if (t->decodes)
        line(w, "static constexpr int k_pitch = %lld, v_pitch = %lld;", LL(k_pitch), LL(v_pitch));
    else
        line(w, "static constexpr int warps = %d, tile_rows = %d, stages = %d;", t->warps, t->tile_rows, t->stages);
    if (sums_in_bins(a->node->op))
        line(w, "static constexpr int bins = %lld, sharers = %d;", LL(a->node->shape.dims[3]), bin_sharers(a));
    for (int i = 0; i < AT_TENSORS; i++) emit_address(w, a, i);
    if (a->node->op == OP_ATTEND && t->parts > 1) emit_splits(e, w, a);
    emit_scores(w, scores);
    KernelForm form = {.solver = t->decodes ? "tcc_decode_attention" : phrase(w, "tcc_%s", short_op_name(a->node->op)),
                       .header = t->decodes ? "tcc_decode_attention.cuh" : "tcc_attention.cuh"};
    return finish(e, w, step, t, &form, "");
}

/* Without a mask, and with positions that rise by one, the kernel works out for itself which tiles are hidden. */
static Survey plan_survey(Plan *plan, const Attention *a, const Body *scores) {
    const Store *results = scores->stores.items;
    int mask = results[GIVES_MASK].value;
    bool is_regular =
        !a->node->attrs->causal || (rises_by_one(scores, results[GIVES_QUERY_POSITION].value, SCORE_QUERY) &&
                                    rises_by_one(scores, results[GIVES_KEY_POSITION].value, SCORE_KEY));
    if (mask == NO_EXPR && is_regular) return (Survey){.buffer = NO_BUFFER};
    uint32_t varies = mask == NO_EXPR ? 0 : scores->exprs.items[mask].variables;
    bool owns_keys = a->node->op == OP_ATTEND_DKV;
    Survey survey = {.batch = varies >> SCORE_BATCH & 1 ? a->batch : 1,
                     .heads = varies >> SCORE_HEAD & 1 ? a->heads : 1};
    survey.jobs = ceil_div(owns_keys ? a->keys : a->queries, JOB_ROWS);
    survey.pitch = round_up(ceil_div(owns_keys ? a->queries : a->keys, a->hopper.tile_rows), STATES_AT_ONCE);
    survey.buffer = add_scratch(plan, a, "survey", survey.batch * survey.heads * survey.jobs * survey.pitch);
    return survey;
}

static Writer begin_hopper_problem(Emitter *e, const Attention *a, const Survey *survey, bool is_survey) {
    Writer writer = new_writer(e->plan), *w = &writer;
    Op op = a->node->op;
    emit_sizes(w, a);
    line(w, "static constexpr int pass = %s, tile_rows = %d;",
         op == OP_ATTEND      ? "TCC_FORWARD"
         : op == OP_ATTEND_DQ ? "TCC_DQ"
                              : "TCC_DKV",
         a->hopper.tile_rows);
    line(w, "static constexpr bool surveyed = %s;", truth(survey->buffer));
    if (!survey->buffer) return writer;
    line(w, "static constexpr int surveyed_batch = %lld, surveyed_heads = %lld;", LL(survey->batch), LL(survey->heads));
    line(w, "TCC_METHOD auto states(int64_t row) const { return &%s[row * %lld]; }",
         buffer_parameter(w, survey->buffer, "bool", is_survey), LL(survey->pitch));
    return writer;
}

static Launch emit_survey(Emitter *e, Step *step, const Body *scores, const Survey *survey) {
    Writer w = begin_hopper_problem(e, step->attention, survey, true);
    emit_scores(&w, scores);
    AttentionTiling t = {.warps = SURVEY_THREADS / 32,
                         .blocks = min64(INT32_MAX, survey->batch * survey->heads * survey->jobs * survey->pitch / 4)};
    KernelForm form = {.before_nodes = "The hidden tiles of ",
                       .solver = "tcc_survey",
                       .header = "tcc_hopper_attention.cuh",
                       .map_slots = 1};
    return finish(e, &w, step, &t, &form, "survey_");
}

static Launch emit_hopper(Emitter *e, Step *step, const Body *scores, const Survey *survey) {
    const Attention *a = step->attention;
    Writer writer = begin_hopper_problem(e, a, survey, false), *w = &writer;
    KernelForm form = {.solver = "tcc_hopper_attention", .header = "tcc_hopper_attention.cuh"};
    line(w, "static constexpr int stages = %d, shared_bytes = %d;", a->hopper.stages, a->hopper.shared_bytes);
    for (int i = 0; i < AT_TENSORS; i++) {
        const Rows *rows = &a->tensors[i];
        Boxes boxes;
        if (i > AT_DOUT || rows->node == NO_NODE) {
            emit_address(w, a, i);
            continue;
        }
        find_boxes(e->plan, rows, &boxes);
        emit_corner(w, a, i, &boxes);
        node_parameter(w, rows->holder, false);
        TensorMap map = {e->plan->values[rows->holder].buffer, a->dtype, boxes.box_rows, .offset = rows->layout.offset};
        memcpy(map.sizes, boxes.sizes, sizeof map.sizes);
        memcpy(map.strides, boxes.strides, sizeof map.strides);
        vec_push(w->arena, &form.maps, map);
    }
    form.map_slots = form.maps.count;
    line(w, "TCC_METHOD uint32_t *claims() const { return %s; }",
         buffer_parameter(w, counters_buffer(e, 4), "uint32_t", true));
    emit_scores(w, scores);
    return finish(e, w, step, &a->hopper, &form, "hopper_");
}

void emit_attention(Emitter *e, Step *step) {
    Plan *plan = e->plan;
    const Body *scores = build_score_body(&plan->scratch, plan, step->attention);
    if (!has_hopper_form(step->attention)) {
        Launch launch = emit_portable(e, step, scores);
        vec_push(plan->arena, &step->launches, launch);
        return;
    }
    Survey survey = plan_survey(plan, step->attention, scores);
    if (survey.buffer) {
        Launch launch = emit_survey(e, step, scores, &survey);
        vec_push(plan->arena, &step->launches, launch);
    }
    Launch launch = emit_hopper(e, step, scores, &survey), fallback = emit_portable(e, step, scores);
    vec_push(plan->arena, &step->launches, launch);
    vec_push(plan->arena, &step->fallbacks, fallback);
}
