/* Writes each kernel step as a function, keeps each distinct function once, and counts what its launches move. */
#include "codegen/emit/traffic.h"
#include "codegen/emit/writer.h"
#include "lib/escape.h"

enum { NAMED_OPS = 3, LISTED_NODES = 12, COUNTER_WORDS = 32 };

typedef struct {
    Plan *plan;
    Map by_text, names;
    int counters; /* one buffer serves all kernels: they run in turn, and each leaves it zero */
} Emitter;

IntVec step_nodes(Arena *arena, const Plan *plan, const Step *step) {
    IntVec nodes = {0};
    Map seen = {.arena = arena};
    if (step->kind == STEP_ATTENTION) vec_push(arena, &nodes, step->node);
    FOR_EACH (nest, step->nests) {
        const Body *body = (*nest)->body;
        for (int i = 0; i < body->exprs.count + body->stores.count; i++) {
            const Expr *expr = i < body->exprs.count ? &body->exprs.items[i] : NULL;
            if (expr && (expr->kind == EXPR_LOAD || expr->kind == EXPR_CONSTANT)) continue;
            int node = expr ? expr->origin : body->stores.items[i - body->exprs.count].node;
            int *listed = map_slot_string(&seen, plan_node(plan, node)->name);
            if (*listed == MAP_ABSENT) vec_push(arena, &nodes, node);
            *listed = 1;
        }
    }
    return nodes;
}

static const char *short_op_name(Op op) {
    const char *name = op_table[op].name, *dot = strchr(name, '.');
    return dot ? dot + 1 : name;
}

/* The costliest ops of the first nest, in their order. */
static const char *describe_ops(Arena *arena, const Plan *plan, const Nest *nest) {
    int weights[OP_COUNT] = {0};
    Vec(Op) ops = {0};
    FOR_EACH (expr, nest->body->exprs) {
        bool reduces = expr->kind == EXPR_TOTAL || expr->kind == EXPR_FOLD;
        if (!reduces && expr->kind != EXPR_OP && expr->kind != EXPR_ROUND) continue;
        Op op = plan_node(plan, expr->kind == EXPR_FOLD ? expr->node : expr->origin)->op;
        if (expr->kind == EXPR_ROUND && (op != OP_CAST || plan_node(plan, expr->origin)->attrs->soft)) continue;
        if (!weights[op]) vec_push(arena, &ops, op);
        weights[op] = reduces ? 1000 : op == OP_CAST ? 100 : 1 + op_table[op].cost;
    }
    Text text = {.arena = arena};
    FOR_EACH (op, ops) {
        int ahead = 0;
        FOR_EACH (other, ops)
            ahead += weights[*other] > weights[*op] || (weights[*other] == weights[*op] && other < op);
        if (ahead < NAMED_OPS) text_printf(&text, "%s_", short_op_name(*op));
    }
    if (ops.count) return text_string(&text);
    const Node *member = plan_node(plan, view_root(plan->graph, nest->walks.items[0].node));
    return plan->values[member - plan->graph->nodes.items].made == MADE_BY_STEP || member->op == OP_INPUT
               ? "copy"
               : short_op_name(member->op);
}

static void add_comment(Text *text, Arena *arena, const Plan *plan, const Step *step, bool finishes) {
    IntVec nodes = step_nodes(arena, plan, step);
    text_add(text, finishes ? "/* The second stage of " : "/* ");
    for (int i = 0; i < nodes.count && i < LISTED_NODES; i++)
        text_printf(text, "%s%s", i ? ", " : "", escape_comment(arena, plan_node(plan, nodes.items[i])->name));
    if (nodes.count > LISTED_NODES) text_printf(text, " and %d more", nodes.count - LISTED_NODES);
    FOR_EACH (nest, step->nests)
        text_printf(text, "%s %lld x %lld elements", nest == step->nests.items ? ":" : ",",
                    (long long)(*nest)->tiling.rows.size, (long long)(*nest)->tiling.columns.size);
    text_add(text, " */\n");
}

static const char *parameter_list(Writer *w, Launch *launch) {
    Text text = {.arena = w->arena};
    for (int written = 0; written < 2; written++) {
        FOR_EACH (parameter, w->parameters) {
            if (parameter->written != written) continue;
            text_printf(&text, "%s\n    %s%s *__restrict__ %s", launch->buffer_count ? "," : "",
                        written ? "" : "const ", parameter->type, parameter->name);
            launch->buffers[launch->buffer_count++] = parameter->buffer;
            launch->read_count += !written;
        }
    }
    if (w->takes_place) text_add(&text, ",\n    const tcc_place place");
    if (w->reads_peers) text_add(&text, ",\n    const tcc_peers peers");
    launch->takes_place = w->takes_place;
    return text_string(&text);
}

static const char *group_key(Writer *w, const Group *group) {
    Text key = {.arena = w->arena};
    for (int i = 0; i < group->axes.count; i++) text_printf(&key, "a%d", group->axes.axes[i]);
    for (int i = 0; group->ranks && i < mesh_ranks(&w->plan->graph->mesh); i++)
        text_printf(&key, "r%d", group->ranks[i]);
    return text_string(&key);
}

/* Stands for the kernel's name, which depends on whether the text is new. */
#define OWN_NAME "\2"

static const char *with_name(Writer *w, const char *text, const char *name) {
    Text named = {.arena = w->arena};
    for (const char *mark; (mark = strstr(text, OWN_NAME)); text = mark + 1)
        text_printf(&named, "%.*s%s", (int)(mark - text), text, name);
    text_add(&named, text);
    return text_string(&named);
}

/* What has been written is the problem's members. The kernel only fills in its pointers. */
static const char *attention_text(Writer *w, const Step *step, const char *heading) {
    Text fields = {.arena = w->arena}, values = {.arena = w->arena};
    FOR_EACH (parameter, w->parameters) {
        text_printf(&fields, "    %s%s *%s;\n", parameter->written ? "" : "const ", parameter->type, parameter->name);
        text_printf(&values, "%s%s", values.length ? ", " : "", parameter->name);
    }
    return phrase(w, "struct " OWN_NAME "_problem {\n%s%s%s};\n\n%s {\n    tcc_%s(" OWN_NAME "_problem{%s%s});\n}\n",
                  text_string(&fields), w->takes_place ? "    tcc_place place;\n" : "", text_string(&w->text), heading,
                  short_op_name(plan_node(w->plan, step->node)->op), text_string(&values),
                  w->takes_place ? ", place" : "");
}

static void add_launch(Emitter *e, Writer *w, Step *step, Launch launch) {
    Plan *plan = e->plan;
    const char *parameters = parameter_list(w, &launch);
    const char *heading =
        phrase(w, "__global__ void __launch_bounds__(%d) " OWN_NAME "(%s)", launch.threads, parameters);
    const char *text = step->kind == STEP_ATTENTION ? attention_text(w, step, heading)
                                                    : phrase(w, "%s {\n%s}\n", heading, text_string(&w->text));
    launch.peer_sum = w->reads_peers ? step->peer_sum : 0;
    const char *group = launch.peer_sum ? group_key(w, &plan_node(plan, launch.peer_sum)->attrs->group) : "";
    int *index = map_slot_string(
        &e->by_text, phrase(w, "%lld %d %s %s", (long long)launch.blocks, launch.shared_bytes, group, text));
    if (*index == MAP_ABSENT) {
        *index = plan->kernels.count;
        const Node *node = plan_node(plan, step->node);
        const char *ops = launch.finishes     ? "finish"
                          : step->nests.count ? describe_ops(w->arena, plan, step->nests.items[0])
                                              : short_op_name(node->op);
        const char *name = unique_identifier(&e->names, phrase(w, "%s_%s", ops, node->name));
        unique_identifier(&e->names, phrase(w, "%s_launch", name));
        unique_identifier(&e->names, phrase(w, "%s_problem", name));
        Text source = {.arena = plan->arena};
        add_comment(&source, w->arena, plan, step, launch.finishes);
        text_add(&source, resolve_names(w, with_name(w, text, name)));
        vec_push(plan->arena, &plan->kernels, (Kernel){name, text_string(&source), launch});
    }
    launch.kernel = *index;
    count_traffic(plan, step, &launch);
    vec_push(plan->arena, &step->launches, launch);
}

static Writer new_writer(Plan *plan) { return (Writer){plan, &plan->scratch, {.arena = &plan->scratch}, .depth = 1}; }

static Scratch make_scratch(Emitter *e, const Step *step) {
    int64_t partial_bytes = 0, counter_bytes = 0;
    FOR_EACH (nest, step->nests) {
        const Tiling *t = &(*nest)->tiling;
        partial_bytes += t->partial_bytes;
        if (t->partial_bytes || t->key_bytes) counter_bytes += 4 * COUNTER_WORDS + t->key_bytes;
    }
    if (counter_bytes && !e->counters)
        e->counters = plan_add_buffer(e->plan, (Buffer){"counters", SPACE_COUNTERS, .node = NO_NODE});
    if (counter_bytes)
        plan_buffer(e->plan, e->counters)->bytes = max64(plan_buffer(e->plan, e->counters)->bytes, counter_bytes);
    Scratch scratch = {.counters_buffer = e->counters};
    const char *name = arena_printf(e->plan->arena, "%s partials", plan_node(e->plan, step->node)->name);
    if (partial_bytes)
        scratch.partials_buffer =
            plan_add_buffer(e->plan, (Buffer){name, SPACE_WORKSPACE, partial_bytes, .node = NO_NODE});
    return scratch;
}

static void emit_step(Emitter *e, Step *step) {
    Writer w = new_writer(e->plan);
    w.reads_peers = step->peer_sum;
    const Scratch first_scratch = make_scratch(e, step);
    const Nest *lead = step->nests.items[0];
    Scratch scratch = first_scratch;
    Launch launch = {.threads = tiling_threads(&lead->tiling)};
    FOR_EACH (nest, step->nests) {
        const Tiling *t = &(*nest)->tiling;
        const char *block = launch.blocks ? phrase(&w, "(blockIdx.x - %lld)", (long long)launch.blocks) : "blockIdx.x";
        if (step->nests.count > 1) open_block(&w, "if (%s < %lld)", block, (long long)tiling_blocks(t));
        emit_nest(&w, *nest, &scratch, block);
        if (step->nests.count > 1) close_block(&w);
        launch.blocks += tiling_blocks(t);
        launch.shared_bytes = (int)max64(launch.shared_bytes, t->shared_bytes);
        scratch.partials_at += t->partial_bytes / 4;
        if (t->partial_bytes || t->key_bytes) scratch.counters_at += COUNTER_WORDS + t->key_bytes / 4;
    }
    add_launch(e, &w, step, launch);
    if (lead->tiling.second_launch) {
        w = new_writer(e->plan);
        begin_nest(&w, lead);
        emit_second_stage(&w, &first_scratch, true);
        int shared_bytes = (int)min64(lead->tiling.shared_bytes, 16 + 16 * launch.threads);
        add_launch(e, &w, step,
                   (Launch){second_stage_blocks(&lead->tiling), launch.threads, shared_bytes, .finishes = true});
    }
    arena_reset(&e->plan->scratch);
}

static void emit_attention(Emitter *e, Step *step) {
    Writer w = new_writer(e->plan);
    add_launch(e, &w, step, emit_attention_problem(&w, step));
    arena_reset(&e->plan->scratch);
}

bool emit_kernels(Plan *plan) {
    Emitter e = {plan, {.arena = plan->arena}, {.arena = plan->arena}, NO_BUFFER};
    plan->kernels.count = 0;
    for (Stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++)
        FOR_EACH (step, stage->steps)
            if ((*step)->kind == STEP_KERNEL)
                emit_step(&e, *step);
            else if ((*step)->kind == STEP_ATTENTION)
                emit_attention(&e, *step);
    return true;
}
