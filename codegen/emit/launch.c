/* The one or two launches of a step of nests: their blocks, their scratch and their names. */
#include "codegen/emit/traffic.h"
#include "codegen/emit/writer.h"

enum { NAMED_OPS = 4, COUNTER_WORDS = 32, CHAINED_SHARED_BYTES = 32 << 10 };

IntVec step_nodes(Arena *arena, const Plan *plan, const Step *step) {
    IntVec nodes = {0};
    Map seen = {.arena = arena};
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

const char *short_op_name(Op op) {
    const char *name = op_table[op].name, *dot = strchr(name, '.');
    return dot ? dot + 1 : name;
}

/* The costliest ops of the first nest, in their order. */
const char *describe_ops(Arena *arena, const Plan *plan, const Nest *nest) {
    int weights[OP_COUNT] = {0};
    Vec(Op) ops = {0};
    FOR_EACH (expr, nest->body->exprs) {
        bool reduces = expr->kind == EXPR_TOTAL || expr->kind == EXPR_FOLD || expr->kind == EXPR_SEGMENT;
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
    const Node *statement = plan_node(plan, view_root(plan->graph, nest->walks.items[0].node));
    return plan->values[statement - plan->graph->nodes.items].made == MADE_BY_STEP || statement->op == OP_INPUT
               ? "copy"
               : short_op_name(statement->op);
}

static Scratch make_scratch(Emitter *e, const Step *step) {
    int64_t partial_bytes = 0, counter_bytes = 0;
    FOR_EACH (nest, step->nests) {
        const Tiling *t = &(*nest)->tiling;
        partial_bytes += t->partial_bytes;
        if (t->partial_bytes || t->key_bytes) counter_bytes += 4 * COUNTER_WORDS + t->key_bytes;
    }
    Scratch scratch = {.counters_buffer = counter_bytes ? counters_buffer(e, counter_bytes) : NO_BUFFER};
    const char *name = arena_printf(e->plan->arena, "%s partials", plan_node(e->plan, step->node)->name);
    if (partial_bytes)
        scratch.partials_buffer =
            plan_add_buffer(e->plan, (Buffer){name, SPACE_WORKSPACE, partial_bytes, .node = NO_NODE});
    return scratch;
}

static void add_launch(Emitter *e, Writer *w, Step *step, Launch launch) {
    const Plan *plan = e->plan;
    Text sizes = {.arena = w->arena};
    FOR_EACH (nest, step->nests)
        text_printf(&sizes, "%s %lld x %lld elements", nest == step->nests.items ? ":" : ",",
                    LL((*nest)->tiling.rows.size), LL((*nest)->tiling.columns.size));
    const char *ops = launch.finishes ? "finish" : describe_ops(w->arena, plan, step->nests.items[0]);
    launch.peer_sum = w->reads_peers ? step->peer_sum : 0;
    KernelForm form = {ops, step_nodes(w->arena, plan, step), launch.finishes ? "The second stage of " : NULL,
                       text_string(&sizes), .header = launch.peer_sum ? "tcc_peers.cuh" : NULL};
    if (!launch.finishes) form.blocks_on_an_sm = step->nests.items[0]->tiling.blocks_on_an_sm;
    if (form.blocks_on_an_sm) form.bounds = "TCC_ROW_BOUNDS";
    if (launch.cluster) form.header = "tcc_cluster_rows.cuh", form.bounds = "TCC_CLUSTER_BOUNDS";
    launch = finish_kernel(e, w, launch, &form);
    count_traffic(plan, step, &launch);
    vec_push(plan->arena, &step->launches, launch);
}

void emit_nest_step(Emitter *e, Step *step) {
    Writer w = new_writer(e->plan);
    w.reads_peers = step->peer_sum;
    const Scratch first_scratch = make_scratch(e, step);
    const Nest *lead = step->nests.items[0];
    /* Where launches are a large part of the time, a small kernel joins the chain of dependent ones. */
    w.awaits = e->is_beside_thin && !lead->tiling.cluster && tiling_blocks(&lead->tiling) <= e->plan->target->sms &&
               lead->tiling.shared_bytes <= CHAINED_SHARED_BYTES;
    if (w.awaits) line(&w, "tcc_await_predecessor();");
    if (w.awaits && !w.reads_peers) line(&w, "tcc_release_successor();");
    Scratch scratch = first_scratch;
    Launch launch = {.threads = tiling_threads(&lead->tiling), .cluster = lead->tiling.cluster};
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
    launch.blocks = round_up(launch.blocks, blocks_on_a_row(&lead->tiling));
    add_launch(e, &w, step, launch);
    if (lead->tiling.second_launch) {
        w = new_writer(e->plan);
        begin_nest(&w, lead);
        emit_second_stage(&w, &first_scratch, true);
        int shared_bytes = (int)min64(lead->tiling.shared_bytes, 16 + 16 * launch.threads);
        add_launch(e, &w, step,
                   (Launch){second_stage_blocks(&lead->tiling), launch.threads, shared_bytes, .finishes = true});
    }
}
