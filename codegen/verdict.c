/* The verdict of a graph's checks (ir/rewrite/checks.h) is planned as an argument, and then leaves the interface: it
 * moves to the end of the counters, where the runtime reads it. */
#include "codegen/plan.h"

void hide_verdict(Plan *plan) {
    if (!plan->spmd->checks.count) return;
    int verdict = --plan->graph->inputs.count;
    FOR_EACH_OF (stage, plan->stages, plan->stage_count) {
        FOR_EACH (placement, stage->buffers) {
            const Buffer *buffer = plan_buffer(plan, placement->buffer);
            if (buffer->space == SPACE_ARGUMENT && buffer->argument == verdict)
                placement->offset = stage->bytes[SPACE_COUNTERS];
        }
        stage->bytes[SPACE_COUNTERS] += sizeof(int32_t);
    }
    FOR_EACH (buffer, plan->buffers) {
        if (buffer->space != SPACE_ARGUMENT || buffer->argument < verdict) continue;
        if (buffer->argument-- == verdict) buffer->space = SPACE_COUNTERS;
    }
}
