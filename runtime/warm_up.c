/* At a collective's first use NCCL connects and allocates, and at a matmul's cuBLASLt loads its kernel. A run must do
 * neither, so create does, on scratch memory: there are no arguments yet, and a shared workspace may be in use. */
#include "runtime/gemm.h"

/* Gives each buffer of an action's messages a place in `scratch`, or only counts if that is NULL. */
static int64_t place_messages(const tcc_plan *plan, const tcc_action *action, char *scratch) {
    int64_t used = 0;
    if (action->kind != ACTION_MESSAGES || plan->transport != &tcc_nccl_transport) return 0;
    for (int i = 0; i < action->span_count; i++) {
        tcc_message *message = &plan->messages.items[action->messages.first + i / 2];
        if (scratch) *(i % 2 ? &message->to : &message->from) = scratch + used;
        used += tcc_round_up(plan->spans.items[action->first_span + i].bytes + 1, TCC_ALIGNMENT);
    }
    return used;
}

/* The same for a matmul, whose sources all lie on each other. Loading waits only for the devices of its process, and a
 * rank that has one to itself loses nothing by that, so it is spared the memory. */
static int64_t place_operands(const tcc_plan *plan, const tcc_action *action, char *scratch, char **operands) {
    if (action->kind != ACTION_MATMUL || plan->threads == 1) return 0;
    const tcc_span *spans = &plan->spans.items[action->first_span];
    int64_t written = tcc_round_up(spans[TCC_MATMUL_D].bytes + TCC_ALIGNMENT, TCC_ALIGNMENT), used = 0;
    for (int i = 0; i < MATMUL_OPERANDS; i++) {
        int64_t offset = (spans[i].written ? 0 : written) + spans[i].offset % TCC_ALIGNMENT;
        if (scratch) operands[i] = spans[i].bytes ? scratch + offset + action->matmul.offsets[i] : NULL;
        used = tcc_max(used, offset + spans[i].bytes);
    }
    return used;
}

static tcc_status load_matmuls(tcc_plan *plan) {
    int last_loaded = -1;
    TCC_FOR_EACH (action, plan->actions.items, plan->actions.count) {
        char *operands[MATMUL_OPERANDS];
        if (!place_operands(plan, action, plan->scratch, operands) || action->matmul.gemm <= last_loaded) continue;
        last_loaded = action->matmul.gemm;
        tcc_platform_rehearse(true);
        tcc_status status =
            tcc_run_gemm(plan, last_loaded, operands, (void *)plan->bases[BASE_CUBLAS], plan->streams[LANE_COMM]);
        tcc_platform_rehearse(false);
        TRY(tcc_in_step(status, plan->steps.items[action->step].name));
    }
    return TCC_OK;
}

tcc_status tcc_warm_up_alone(tcc_plan *plan) {
    int64_t bytes = 0;
    TCC_FOR_EACH (action, plan->actions.items, plan->actions.count)
        bytes = tcc_max(bytes, place_messages(plan, action, NULL) + place_operands(plan, action, NULL, NULL));
    if (bytes) TRY_CUDA(cudaMalloc((void **)&plan->scratch, (size_t)bytes));
    return load_matmuls(plan);
}

tcc_status tcc_warm_up_together(tcc_plan *plan) {
    TCC_FOR_EACH (action, plan->actions.items, plan->actions.count) {
        if (!place_messages(plan, action, plan->scratch)) continue;
        const char *name = plan->steps.items[action->step].name;
        tcc_platform_begin_step(name, NULL, 0, false);
        tcc_status status = plan->transport->exchange(plan, &plan->messages.items[action->messages.first],
                                                      action->messages.count, plan->streams[LANE_COMM]);
        tcc_platform_end_step(false);
        TRY(tcc_in_step(status, name));
    }
    TRY(tcc_await_stream(plan, plan->streams[LANE_COMM], plan->options.timeout_ms));
    TRY(tcc_meet_threads(plan));
    if (plan->scratch) cudaFree(plan->scratch);
    plan->scratch = NULL;
    return tcc_meet_threads(plan);
}
