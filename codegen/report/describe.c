/* Steps in words, for the report, `explain` and the pictures. */
#include "codegen/emit/emit.h"
#include "codegen/emit/traffic.h"
#include "codegen/fuse/body.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/matmul.h"
#include "codegen/steps.h"

const char *bytes_text(Arena *arena, int64_t bytes) {
    static const char *const units[] = {"kB", "MB", "GB", "TB"};
    if (bytes < 10000) return arena_printf(arena, "%lld bytes", LL(bytes));
    int unit = 0;
    int64_t tenths = bytes / 100;
    for (; tenths >= 10000 && unit + 1 < COUNT(units); tenths /= 1000) unit++;
    return arena_printf(arena, "%lld.%lld %s", LL(tenths / 10), LL(tenths % 10), units[unit]);
}

const char *time_text(Arena *arena, int64_t ns) {
    return arena_printf(arena, "%lld.%lld", LL(ns / 1000), LL(ns / 100 % 10));
}

static void add_axes(Text *text, const Mesh *mesh, const AxisList *axes) {
    for (int i = 0; i < axes->count; i++) text_printf(text, "%s%s", i ? ", " : "", mesh->axes[axes->axes[i]].name);
}

const char *port_sharding_text(Arena *arena, const Mesh *mesh, const Port *port) {
    Text text = {.arena = arena};
    text_add(&text, "[");
    for (int d = 0; d < port->shape.rank; d++) {
        const AxisList *axes = &port->sharding.dims[d];
        text_printf(&text, "%s%s", d ? ", " : "", !axes->count ? "null" : axes->count > 1 ? "[" : "");
        add_axes(&text, mesh, axes);
        text_add(&text, axes->count > 1 ? "]" : "");
    }
    text_add(&text, port->sharding.partial.count ? "], partial over " : "]");
    add_axes(&text, mesh, &port->sharding.partial);
    return text_string(&text);
}

const char *group_text(Arena *arena, const Plan *plan, const Node *node) {
    if (node->op == OP_SEND)
        return arena_printf(arena, "from stage %d to stage %d", graph_arg(plan->graph, node, 0)->stage, node->stage);
    if (node->attrs->group.ranks) return arena_printf(arena, "in listed groups of %d", node->attrs->group.size);
    Text text = {.arena = arena};
    text_add(&text, "over ");
    add_axes(&text, &plan->graph->mesh, &node->attrs->group.axes);
    return text_string(&text);
}

const char *collective_name(const Plan *plan, int index) {
    const Node *node = plan_node(plan, index);
    if (node->op == OP_ALL_TO_ALL && plan->values[index].site) return "reduce_scatter";
    if (node->op == OP_EXCHANGE)
        return node->shape.dims[0] == 1 && graph_arg(plan->graph, node, 0)->shape.dims[0] == 1 ? "permute" : "exchange";
    return node->op == OP_SEND ? "send" : op_table[node->op].name;
}

static void sentence(Text *why, const char *format, ...) __attribute__((format(printf, 2, 3)));
static void sentence(Text *why, const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (why->length) text_add(why, "\n");
    text_vprintf(why, format, args);
    va_end(args);
}

static const char *tiling_owner(const Tiling *t) {
    return t->whole_rows           ? "the rows"
           : t->tile_loop >= 0     ? "the transposed tiles"
           : t->words[SPAN_COLUMN] ? "strips of columns"
                                   : "runs that fill the SMs";
}

static void explain_reduction(Text *why, const Plan *plan, const Tiling *t, const Reduction *reduction) {
    static const char *const over[] = {"each row", "each column", "everything"};
    const Node *node = plan_node(plan, reduction->node);
    const char *op = strrchr(op_table[node->op].name, '.');
    sentence(why, "the %s in '%s', over %s, ", op ? op + 1 : op_table[node->op].name, node->name,
             over[t->rows.size == 1 ? SPAN_SCALAR : reduction->span]);
    if (t->finish[reduction->span] == FINISH_DIRECT) {
        text_add(why, "stays within one block");
        return;
    }
    text_printf(why, "is split in %lld parts that follow %s; ", LL(span_parts(t, reduction->span)), tiling_owner(t));
    if (t->finish[reduction->span] == FINISH_ATOMICS) text_add(why, "they meet as integer keys, and ");
    text_add(why, t->second_launch ? "a second launch finishes it" : "the last block finishes it");
}

static bool has_tiled_load(const Body *body) {
    FOR_EACH (expr, body->exprs)
        if (expr->transposed) return true;
    return false;
}

static void explain_nest(Text *why, const Plan *plan, const Nest *nest) {
    const Tiling *t = &nest->tiling;
    sentence(why, "%lld x %lld elements in %lld block%s of %d threads, %d at a time", LL(t->rows.size),
             LL(t->columns.size), LL(tiling_blocks(t)), tiling_blocks(t) > 1 ? "s" : "", tiling_threads(t), t->width);
    if (t->tile_loop >= 0) text_printf(why, ", transposed through tiles of %d x %d", t->tile_rows, tile_pitch(t));
    if (nest->body->passes > 1) {
        const char *held = t->register_steps && t->shared_steps            ? "held in registers and shared memory"
                           : t->register_steps                             ? "held in registers"
                           : t->shared_steps || has_tiled_load(nest->body) ? "held in shared memory"
                                                                           : "read again";
        text_printf(why, "; %d passes over each row, which is %s", nest->body->passes, held);
    }
    FOR_EACH (reduction, nest->body->reductions) explain_reduction(why, plan, t, reduction);
}

/* It computes nothing, and what it reads is not written by a kernel that could have done its work. */
static bool is_copy(const Plan *plan, const Step *step) {
    FOR_EACH (nest, step->nests)
        FOR_EACH (walk, (*nest)->walks)
            if (walk->kind == WALK_DOMAIN && (node_class(plan_node(plan, walk->node)) != CLASS_VIEW ||
                                              plan->values[view_root(plan->graph, walk->node)].made == MADE_INLINE))
                return false;
    return step->kind == STEP_KERNEL;
}

static void explain_kernel(Text *why, const Plan *plan, const Step *step) {
    FOR_EACH (node, step->writes)
        if (is_copy(plan, step) && plan->values[*node].note)
            sentence(why, "'%s' is copied: %s", plan_node(plan, *node)->name, plan->values[*node].note);
    if (step->kind == STEP_ATTENTION)
        sentence(why, "flash attention in %lld blocks of %d threads; no score is stored, and masked tiles are skipped",
                 LL(step->launches.items[0].blocks), step->launches.items[0].threads);
    if (step->nests.count > 1) sentence(why, "%d independent parts share the launch", step->nests.count);
    FOR_EACH (nest, step->nests) explain_nest(why, plan, *nest);
    const Step *apart = step->apart.from ? merged_step(step->apart.from) : step;
    if (apart != step && apart->launches.count)
        sentence(why, "apart from %s: %s", plan->kernels.items[apart->launches.items[0].kernel].name, step->apart.why);
}

static void explain_matmul(Text *why, const Plan *plan, const Matmul *mm) {
    sentence(why, "'%s' is %lld call%s of [%lld, %lld] x [%lld, %lld]", plan_node(plan, mm->node)->name,
             LL(matmul_calls(mm)), matmul_calls(mm) > 1 ? "s" : "", LL(mm->m), LL(mm->k), LL(mm->k), LL(mm->n));
    if (mm->batch > 1) text_printf(why, " in a batch of %lld", LL(mm->batch));
    if (mm->pieces.count) text_printf(why, ", with each slot in %lld pieces", LL(mm->pieces.count));
    if (mm->extent.total) text_add(why, ", without the padding of k");
    if (mm->holders[MM_C] != NO_NODE) text_printf(why, ", added to '%s'", plan_node(plan, mm->holders[MM_C])->name);
    if (mm->holders[MM_BIAS] != NO_NODE)
        text_printf(why, ", with the bias '%s'", plan_node(plan, mm->holders[MM_BIAS])->name);
    if (mm->gelu) text_add(why, ", then gelu");
}

static void explain_collective(Text *why, const Plan *plan, const Step *step, const Collective *collective) {
    const Node *node = plan_node(plan, collective->node);
    sentence(why, "%s %s: %s", collective_name(plan, collective->node), group_text(why->arena, plan, node),
             node->why ? node->why
                       : arena_printf(why->arena, "'%s', as written at line %d", node->name, node->pos.line));
    if (collective->keeps_own_slot) sentence(why, "later steps read it too, so this rank's slot is copied in");
    const char *note = plan->values[collective->node].note;
    Strategy strategy = plan->values[collective->node].strategy;
    if (strategy)
        sentence(why, "%s over peer memory (%s)", strategy == STRATEGY_KERNEL ? "one-shot" : "two-shot", note);
    else if (step->kind == STEP_COLLECTIVE && note)
        sentence(why, "left to NCCL: %s", note);
}

static void add_node(Arena *arena, const Plan *plan, IntVec *nodes, int node) {
    FOR_EACH (listed, *nodes)
        if (!strcmp(plan_node(plan, *listed)->name, plan_node(plan, node)->name)) return;
    vec_push(arena, nodes, node);
}

static void describe_library_step(Arena *arena, const Plan *plan, const Step *step, StepFacts *facts, Text *why) {
    FOR_EACH (collective, step->collectives) {
        add_node(arena, plan, &facts->nodes, collective->node);
        explain_collective(why, plan, step, collective);
    }
    if (step->kind == STEP_COLLECTIVE_MATMUL)
        sentence(why, "hidden by %s (%s)", strategy_name(step->strategy), step->site->why);
    FOR_EACH (matmul, step->matmuls) {
        int node = (*matmul)->node;
        for (; node != (*matmul)->holders[MM_D]; node = plan->values[node].last_user)
            add_node(arena, plan, &facts->nodes, node);
        add_node(arena, plan, &facts->nodes, node);
        explain_matmul(why, plan, *matmul);
    }
    FOR_EACH (node, step->reads) facts->bytes_read += node_bytes(plan_node(plan, *node));
    FOR_EACH (node, step->writes) facts->bytes_written += node_bytes(plan_node(plan, *node));
}

StepFacts describe_step(Arena *arena, const Plan *plan, const Step *step) {
    static const char *const kinds[] = {"kernel", "matmul", "collective", "collective_matmul", "kernel"};
    StepFacts facts = {is_copy(plan, step) ? "copy" : kinds[step->kind], .name = plan_node(plan, step->node)->name};
    Text why = {.arena = arena};
    facts.bytes_sent = step_bytes_sent(plan, step);
    facts.flops = step_flops(plan, step);
    facts.collective_node = step_communicates(step) ? step->collectives.items[0].node : step->peer_sum;
    facts.strategy = step->peer_sum ? STRATEGY_KERNEL : step->strategy;
    if (facts.collective_node) facts.collective = collective_name(plan, facts.collective_node);
    if (step->peer_sum) {
        facts.kind = "collective";
        explain_collective(&why, plan, step, &(Collective){.node = step->peer_sum});
    }
    if (step->launches.count) {
        facts.name = plan->kernels.items[step->launches.items[0].kernel].name;
        facts.nodes = step_nodes(arena, plan, step);
        explain_kernel(&why, plan, step);
        FOR_EACH (launch, step->launches) {
            facts.bytes_read += launch->bytes_read;
            facts.bytes_written += launch->bytes_written;
        }
    } else {
        describe_library_step(arena, plan, step, &facts, &why);
    }
    facts.why = text_string(&why);
    return facts;
}
