/* The pipeline. */
#include "codegen/attention.h"
#include "ir/verify.h"

static const struct {
    const char *name;
    Graph *(*run)(PassContext *, const Graph *);
} graph_passes[] = {
    {"decompose", decompose},
    {"simplify", simplify},
    {"propagate", propagate},
    {"partition", partition},
    {"lower collectives", lower_collectives},
    {"lower attention", lower_attention},
    {"simplify", simplify},
    {"repeat aliased outputs", repeat_aliased_outputs},
};

static bool (*const plan_passes[])(Plan *) = {
    legalize, overlap, choose_layouts, fuse, split, order_aliases, schedule, emit_kernels, allocate, estimate,
};

Plan *compile(Arena *arena, const Graph *graph, const CompileOptions *options, Diag *diag) {
    Plan *plan = arena_new(arena, Plan);
    *plan = (Plan){arena,
                   .diag = diag,
                   .options = *options,
                   .target = options->target,
                   .layout_ids = {.arena = arena},
                   .notes = {.arena = arena}};
    PassContext context = {arena, diag, options->target, options->context_parallel,
                           .notes = options->explain ? &plan->notes : NULL};
    for (int i = 0; i < COUNT(graph_passes); i++) {
        bool has_flash_kernels =
            !options->unoptimised && graph_passes[i].run == lower_attention && attention_fits(options->target, graph);
        if (has_flash_kernels) continue;
        const Graph *before = graph;
        graph = graph_passes[i].run(&context, before);
        if (i && graph != before && before != plan->spmd) graph_release(before);
        if (!graph || (options->verify && !graph_verify(graph, graph_passes[i].name, diag))) return NULL;
        if (graph_passes[i].run == partition) plan->spmd = graph;
    }
    plan->lowered = options->unoptimised || options->overlap == OVERLAP_NONE ? graph : even_slots(&context, graph);
    plan->copied_aliases = arena_array(arena, bool, graph->outputs.count);
    bool fine = true;
    for (int i = 0; fine && i < COUNT(plan_passes); i = plan->again ? 0 : i + 1) {
        plan->again = false;
        fine = plan_passes[i](plan);
    }
    arena_free(&plan->scratch);
    if (!fine) return NULL;
    plan->graph->outputs.count = plan->spmd->outputs.count; /* without the repeated ones */
    return plan;
}
