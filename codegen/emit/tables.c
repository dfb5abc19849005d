/* What a generated file's rows point to (tcc_tables.h). Equal descriptions are written once, under a name that comes
 * from what they say, and not from who uses them. */
#include "codegen/emit/tables.h"

#include "codegen/call/call.h"
#include "codegen/matmul/cost.h"
#include "codegen/report/describe.h"
#include "codegen/tuning.h"
#include "lib/escape.h"

#include <stdlib.h>

static int by_key(const void *a, const void *b) { return strcmp(((const Entry *)a)->key, ((const Entry *)b)->key); }

void add_sorted(Text *out, Entries *entries) {
    if (entries->count) qsort(entries->items, (size_t)entries->count, sizeof(Entry), by_key);
    FOR_EACH (entry, *entries) text_add(out, entry->text);
}

/* Returns the name of a constant with this initialiser, which is added if it is new. */
static const char *describe(Tables *t, const char *type, const char *hint, const char *initializer,
                            const char *comment) {
    int *index = map_slot_string(&t->described, arena_printf(t->arena, "%s %s", type, initializer));
    if (*index != MAP_ABSENT) return t->names.items[*index];
    *index = t->names.count;
    const char *name = name_by_content(&t->description_names, hint, initializer);
    vec_push(t->arena, &t->names, name);
    bool is_array = type[strlen(type) - 1] == ']';
    int level = is_array                                                           ? 0
                : !strcmp(type, "tcc_group") || !strcmp(type, "tcc_matmul_kernel") ? 1
                                                                                   : 2; /* of what it points to */
    Text text = {.arena = t->arena};
    if (comment) text_printf(&text, "/* %s */\n", escape_comment(t->arena, comment));
    text_printf(&text, "const %.*s %s%s = %s;\n", (int)strlen(type) - 2 * is_array, type, name, is_array ? "[]" : "",
                initializer);
    vec_push(t->arena, &t->descriptions, (Entry){arena_printf(t->arena, "%d%s", level, name), text_string(&text)});
    t->fingerprint += hash_bytes(initializer, strlen(initializer));
    return name;
}

const char *extent_initializer(Arena *arena, const Extent *extent) {
    if (!extent->total) return "{}";
    return arena_printf(arena, "{%lld, %lld, %s}", LL(extent->total), LL(extent->block),
                        axes_initializer(arena, &extent->axes));
}

static void add_loop(Text *text, const MatmulLoop *loop) {
    int last = MM_OPERANDS;
    while (last && !loop->strides[last - 1]) last--;
    text_add(text, "{");
    if (loop->count) text_printf(text, "%lld", LL(loop->count));
    for (int operand = 0; operand < last; operand++) text_printf(text, ", %lld", LL(loop->strides[operand]));
    text_add(text, "}");
}

static int tuned_for_matmul(const Plan *plan, const Matmul *mm, const char *what, int usual, const char *options) {
    return tuned_number(plan->options.tuning, usual, options, "%s for %lld of %s %lld x %lld x %lld, %c%c", what,
                        LL(mm->batch), dtype_name(plan_node(plan, mm->holders[MM_A])->dtype), LL(mm->m), LL(mm->n),
                        LL(mm->k), mm->matrices[MM_A].column == 1 ? 'N' : 'T',
                        mm->matrices[MM_B].column == 1 ? 'N' : 'T');
}

static const char *describe_matmul_kernel(Tables *t, const Matmul *mm) {
    Gemm slot = matmul_gemm(t->plan->graph, mm);
    int64_t shared = t->plan->target->shared_bytes_per_block;
    int tile = tuned_for_matmul(t->plan, mm, "tile", own_matmul_tile(t->plan->target, &slot, (int)mm->slots.count),
                                shared >= 96 << 10   ? "32 64 128"
                                : shared >= 48 << 10 ? "32 64"
                                                     : "32");
    const char *initializer = arena_printf(
        t->arena, "TCC_MATMUL_KERNEL(%s, %s, %s, %d)", slot.dtype == DT_BF16 ? "tcc_bf16" : "tcc_f16",
        mm->matrices[MM_A].column == 1 ? "true" : "false", mm->matrices[MM_B].column == 1 ? "false" : "true", tile);
    return describe(t, "tcc_matmul_kernel", "own_matmul", initializer, NULL);
}

static const char *describe_matmul(Tables *t, const Matmul *mm, bool is_portable_kernel) {
    const Plan *plan = t->plan;
    Text text = {.arena = t->arena};
    text_add(&text, "{");
    for (int operand = MM_A; operand <= MM_D; operand++)
        text_printf(&text, "%s, ", dtype_constant(plan_node(plan, mm->holders[operand])->dtype));
    text_printf(&text, "%lld, %lld, %lld, %lld,\n   ", LL(mm->m), LL(mm->n), LL(mm->k), LL(mm->batch));
    for (const Matrix *matrix = mm->matrices; matrix <= mm->matrices + MM_C; matrix++) {
        if (matrix->row)
            text_printf(&text, " {%lld, %lld, %lld, %lld},", LL(matrix->offset), LL(matrix->row), LL(matrix->column),
                        LL(matrix->batch));
        else
            text_add(&text, " {},");
    }
    const char *scaling = mm->holders[MM_SCALE_A] == NO_NODE ? "TCC_NO_SCALES"
                          : mm->row_scales                   ? "TCC_ROW_SCALES"
                                                             : "TCC_TENSOR_SCALES";
    text_printf(&text, "\n    %s, %s, ", mm->gelu ? "TCC_GELU_TANH" : "TCC_NO_ACTIVATION", scaling);
    text_printf(&text, "%s, ", extent_initializer(t->arena, &mm->extent));
    add_loop(&text, &mm->slots);
    text_add(&text, ", ");
    add_loop(&text, &mm->pieces);
    text_add(&text, ", {");
    for (int i = 0; i < mm->loop_count; i++) {
        text_add(&text, i ? ", " : "");
        add_loop(&text, &mm->loops[i]);
    }
    int algorithm = is_portable_kernel ? 0 : tuned_for_matmul(plan, mm, "cuBLASLt algorithm", 0, "0 1 2 3");
    if (is_portable_kernel)
        text_printf(&text, "}, 0, &%s}", describe_matmul_kernel(t, mm));
    else if (algorithm)
        text_printf(&text, "}, %d, nullptr, %d, %lld}", mm->accumulates, algorithm,
                    LL(plan->options.tuning->cublas_version));
    else
        text_add(&text, mm->accumulates ? "}, 1}" : "}}");
    const char *comment =
        arena_printf(t->arena, "[%lld, %lld] x [%lld, %lld]%s%s", LL(mm->m), LL(mm->k), LL(mm->k), LL(mm->n),
                     mm->batch > 1 ? arena_printf(t->arena, " in a batch of %lld", LL(mm->batch)) : "",
                     mm->slots.count ? arena_printf(t->arena, " for each of %lld slots", LL(mm->slots.count)) : "");
    return describe(t, "tcc_matmul", arena_printf(t->arena, "matmul_%lldx%lldx%lld", LL(mm->m), LL(mm->n), LL(mm->k)),
                    text_string(&text), comment);
}

static const char *describe_group(Tables *t, const Node *node) {
    const Graph *graph = t->plan->graph;
    Group group = node->attrs->group;
    if (node->op == OP_SEND) group = (Group){{1, {(int8_t)graph->pipeline.axis}}, t->plan->stage_count, NULL};
    const char *ranks = "nullptr";
    Text text = {.arena = t->arena}, hint = {.arena = t->arena};
    if (group.ranks) {
        for (int i = 0; i < mesh_ranks(&graph->mesh); i++) text_printf(&text, "%s%d", i ? ", " : "{", group.ranks[i]);
        ranks = describe(t, "int[]", "group_ranks", arena_printf(t->arena, "%s}", text_string(&text)), NULL);
        group.axes.count = 0;
    }
    text_add(&hint, "group");
    for (int i = 0; i < group.axes.count; i++) text_printf(&hint, "_%s", graph->mesh.axes[group.axes.axes[i]].name);
    const char *initializer =
        arena_printf(t->arena, "{%s, %d, %s}", axes_initializer(t->arena, &group.axes), group.size, ranks);
    return describe(t, "tcc_group", text_string(&hint), initializer, NULL);
}

static const char *describe_transfers(Tables *t, const Node *node) {
    int64_t row = shape_elements(&node->shape) / node->shape.dims[0];
    Text text = {.arena = t->arena};
    text_add(&text, "{");
    FOR_EACH_OF (x, node->attrs->transfers, node->attrs->transfer_count)
        text_printf(&text, "\n    {%d, %d, %lld, %lld, %lld},", x->from, x->to, LL(x->from_row * row),
                    LL(x->to_row * row), LL(x->rows * row));
    text_add(&text, "\n}");
    return describe(t, "tcc_transfer[]", "transfers", text_string(&text), NULL);
}

static const char *describe_collective(Tables *t, const Step *step, const Collective *collective) {
    static const char *const kinds[OP_COUNT] = {
        [OP_ALL_GATHER] = "TCC_ALL_GATHER", [OP_REDUCE_SCATTER] = "TCC_REDUCE_SCATTER",
        [OP_ALL_TO_ALL] = "TCC_ALL_TO_ALL", [OP_ALL_REDUCE] = "TCC_ALL_REDUCE",
        [OP_REDUCE] = "TCC_REDUCE",         [OP_BROADCAST] = "TCC_BROADCAST",
        [OP_EXCHANGE] = "TCC_EXCHANGE",     [OP_SEND] = "TCC_RECEIVE"};
    static const char *const reductions[] = {"TCC_SUM", "TCC_MAX", "TCC_MIN"};
    static const char *const strategies[] = {"TCC_STRATEGY_NONE", "TCC_STRATEGY_RING", "TCC_STRATEGY_PEER",
                                             "TCC_STRATEGY_KERNEL"};
    const Node *node = plan_node(t->plan, collective->node), *source = graph_arg(t->plan->graph, node, 0);
    bool sends = step_sends_from(t->plan, step, t->stage),
         in_slots = node->op == OP_ALL_GATHER || node->op == OP_ALL_TO_ALL;
    int root = node->op != OP_SEND ? node->attrs->root : sends ? node->stage : source->stage;
    const char *group = describe_group(t, node);
    const char *transfers = node->attrs->transfer_count ? describe_transfers(t, node) : NULL;
    Text text = {.arena = t->arena};
    text_printf(&text, "{\n    %s, &%s, %s, %lld, %s, %d, %s, %d", sends ? "TCC_SEND" : kinds[node->op], group,
                dtype_constant(node->dtype), LL(shape_elements(&node->shape) / (in_slots ? node->shape.dims[0] : 1)),
                reductions[node->attrs->reduce], root, strategies[step->strategy], collective->keeps_own_slot);
    if (transfers) text_printf(&text, ", %d, %s", node->attrs->transfer_count, transfers);
    text_add(&text, "}");
    const char *kind = node->op == OP_SEND && !sends ? "receive" : collective_name(t->plan, collective->node);
    return describe(t, "tcc_collective", kind, text_string(&text), NULL);
}

static void add_row(Tables *t, Rows *rows, const char *name, const char *kind, const char *what, const int *buffers,
                    int count) {
    Row row = {name, kind, what, .buffer_count = count, .kernel = -1};
    memcpy(row.buffers, buffers, sizeof(int) * (size_t)count);
    while (row.buffer_count && !buffers[row.buffer_count - 1]) row.buffer_count--;
    vec_push(t->arena, rows, row);
}

static void add_matmuls(Tables *t, Rows *rows, const Step *step) {
    FOR_EACH (matmul, step->matmuls) {
        if ((*matmul)->grouping) continue;
        int buffers[MM_OPERANDS];
        for (int i = 0; i < MM_OPERANDS; i++)
            buffers[i] = (*matmul)->holders[i] == NO_NODE ? 0 : t->plan->values[(*matmul)->holders[i]].buffer;
        const char *what = arena_printf(t->arena, "shapes::%s", describe_matmul(t, *matmul, has_portable_matmul(step)));
        add_row(t, rows, plan_node(t->plan, (*matmul)->node)->name, "TCC_STEP_MATMUL", what, buffers, MM_OPERANDS);
    }
}

static void add_collectives(Tables *t, Rows *rows, const Step *step, bool after_products) {
    FOR_EACH (collective, step->collectives) {
        const Node *node = plan_node(t->plan, collective->node);
        bool scatters = step->exchange ? node->op == OP_REDUCE_SCATTER
                                       : step->kind == STEP_COLLECTIVE_MATMUL && step->site->scatters;
        if (scatters != after_products) continue;
        int buffers[] = {t->plan->values[collective->source].buffer, t->plan->values[collective->node].buffer};
        if (node->op == OP_SEND) buffers[step_sends_from(t->plan, step, t->stage)] = NO_BUFFER;
        const char *what = arena_printf(t->arena, "shapes::%s", describe_collective(t, step, collective));
        add_row(t, rows, node->name, "TCC_STEP_COLLECTIVE", what, buffers, 2);
    }
}

static void add_call(Tables *t, Rows *rows, const Step *step) {
    const Node *node = plan_node(t->plan, step->node);
    const Callee *callee = node->attrs->callee;
    int64_t sizes[MAX_CALL_FACTORS];
    int buffers[MAX_STEP_BUFFERS], count = call_buffers(t->plan, step, buffers);
    size_factors(t->plan->graph, node, sizes);
    Text text = {.arena = t->arena};
    text_printf(&text, "{\n    " CALLEE_PREFIX "%s, %d, %d, %d, {", callee->symbol, callee->operand_count,
                callee->result_count, callee->has_workspace);
    for (int f = 0; f < callee->factor_count; f++) text_printf(&text, f ? ", %lld" : "%lld", LL(sizes[f]));
    text_add(&text, "}, {");
    for (int i = 0; i < callee->number_count; i++) text_printf(&text, i ? ", %#.17g" : "%#.17g", callee->numbers[i]);
    text_add(&text, "}}");
    const char *what = describe(t, "tcc_callee", callee->symbol, text_string(&text), NULL);
    add_row(t, rows, node->name, "TCC_STEP_CALL", arena_printf(t->arena, "shapes::%s", what), buffers, count);
}

const char *summary_of(Tables *t, const Step *step) {
    if (!step_communicates(step)) return NULL;
    const Node *node = plan_node(t->plan, step->collectives.items[0].node);
    const char *name = collective_name(t->plan, step->collectives.items[0].node),
               *group = group_text(t->arena, t->plan, node);
    if (step->kind == STEP_COLLECTIVE) return arena_printf(t->arena, "%s %s", name, group);
    return arena_printf(t->arena, "%s %s, hidden by %s", name, group, strategy_name(step->strategy));
}

static void add_launch(Tables *t, Rows *rows, const Step *step, const Launch *launch) {
    const Kernel *kernel = &t->plan->kernels.items[launch->kernel];
    add_row(t, rows, plan_node(t->plan, step->node)->name, kernel->maps ? "TCC_STEP_HOPPER" : "TCC_STEP_KERNEL",
            arena_printf(t->arena, "kernels::%s_launch", kernel->name), launch->buffers, launch->buffer_count);
    rows->items[rows->count - 1].kernel = launch->kernel;
}

Rows rows_of(Tables *t, const Step *step) {
    int count = step->collectives.count + step->matmuls.count + step->launches.count + step->fallbacks.count;
    Rows rows = {arena_array(t->arena, Row, count), .capacity = count};
    if (step->kind == STEP_CALL) add_call(t, &rows, step);
    FOR_EACH (launch, step->launches) add_launch(t, &rows, step, launch);
    add_collectives(t, &rows, step, false);
    add_matmuls(t, &rows, step);
    FOR_EACH (launch, step->fallbacks) add_launch(t, &rows, step, launch);
    add_collectives(t, &rows, step, true);
    return rows;
}

const char *describe_constant(Tables *t, const Buffer *buffer) {
    const Node *node = plan_node(t->plan, buffer->node);
    int bytes = dtype_bytes(node->dtype);
    Text text = {.arena = t->arena};
    text_add(&text, "{");
    for (int64_t i = 0; i < shape_elements(&node->shape); i++) {
        unsigned long long bits = 0;
        scalar_store(node->dtype, node->attrs->values[i], &bits);
        text_printf(&text, "%s0x%llx,", i % (bytes > 2 ? 8 : 12) ? " " : "\n    ", bits);
    }
    text_add(&text, "\n}");
    return describe(t, arena_printf(t->arena, "uint%d_t[]", 8 * bytes), "constant", text_string(&text), NULL);
}

static void add_kernel(Tables *t, Text *out, const Kernel *kernel) {
    const Launch *launch = &kernel->launch;
    text_add(out, kernel->text);
    if (kernel->maps && *kernel->maps)
        text_printf(
            out,
            "/* buffer, offset, {element bytes, rows of a box, sizes, strides} */\nconst tcc_map %s_maps[] = {\n%s};\n",
            kernel->name, kernel->maps);
    text_printf(out, "const %s %s_launch = {\n    %sTCC_KERNEL(%s), %lld, %d, %d, %d, %d, %d",
                kernel->maps ? "tcc_hopper_kernel" : "tcc_kernel", kernel->name, kernel->maps ? "{" : "", kernel->name,
                LL(launch->blocks), launch->threads, launch->shared_bytes, launch->read_count,
                launch->buffer_count - launch->read_count, launch->takes_place);
    if (launch->peer_sum) {
        const Node *sum = plan_node(t->plan, launch->peer_sum);
        int buffer = summed_buffer(t->plan, launch->peer_sum), position = 0;
        while (launch->buffers[position] != buffer) position++;
        text_printf(out, ", &shapes::%s, %d", describe_group(t, sum), position);
    } else {
        text_add(out, ", nullptr, 0");
    }
    text_printf(out, ", 0x%08x", (unsigned)kernel->fingerprint);
    if (launch->awaits || launch->cluster) text_printf(out, ", %d", launch->awaits);
    if (launch->cluster) text_printf(out, ", %d", launch->cluster);
    text_add(out, "}");
    int maps = 0;
    for (const char *c = kernel->maps; c && *c; c++) maps += *c == '\n';
    if (maps) text_printf(out, ", %d, %s_maps", maps, kernel->name);
    text_add(out, kernel->maps ? "};\n\n" : ";\n\n");
}

static bool add_shared_kernel(Text *out, SharedKernels *shared, const Kernel *kernel) {
    int *home = map_slot_string(
        &shared->homes, arena_printf(out->arena, "%s %llx", kernel->name, (unsigned long long)kernel->fingerprint));
    if (*home == MAP_ABSENT) return *home = shared->spaces.count - 1, false;
    text_printf(out, "using %s::kernels::%s_launch;\n\n", shared->spaces.items[*home], kernel->name);
    return true;
}

uint64_t emit_stages(Text *out, const Plan *plan, SharedKernels *shared) {
    Arena arena = {0};
    Tables t = {&arena, plan, .described = {.arena = &arena}, .description_names = {.arena = &arena}};
    t.first_rows = arena_array(&arena, int, plan->kernels.count);
    Text stages = {.arena = &arena}, list = {.arena = &arena};
    for (t.stage = 0; t.stage < plan->stage_count; t.stage++) add_stage(&t, &stages, &list);
    Entries kernels = {0};
    FOR_EACH (kernel, plan->kernels) {
        Text text = {.arena = &arena};
        if (!shared || !add_shared_kernel(&text, shared, kernel)) add_kernel(&t, &text, kernel);
        vec_push(
            &arena, &kernels,
            (Entry){arena_printf(&arena, "%09d", abs(t.first_rows[kernel - plan->kernels.items])), text_string(&text)});
    }
    if (t.descriptions.count) text_add(out, "namespace shapes {\n\n");
    add_sorted(out, &t.descriptions);
    if (t.descriptions.count) text_add(out, "\n} // namespace shapes\n\n");
    if (kernels.count) text_add(out, "namespace kernels {\n\n");
    add_sorted(out, &kernels);
    if (kernels.count) text_add(out, "} // namespace kernels\n\n");
    text_append(out, stages.data, stages.length);
    text_add(out, "/* buffers, rows, and the bytes of workspace, of symmetric memory and of counters */\n");
    text_printf(out, "const tcc_listed_stage stages[] = {\n%s};\n\n", text_string(&list));
    arena_free(&arena);
    return t.fingerprint;
}
